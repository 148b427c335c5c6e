//! Merging the traces of a large job.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use super::context::Bench;
use super::job::{Job, REAL_SHAPED};
use super::results::{MEGABYTES, RATIO, SECONDS, Target};
use super::tracer::{EVERY_PROBE, Tracer, Usage};
use crate::paths;
use crate::shell::{Run, command};

/// The example of tracer-analysis that makes many ranks' traces from one.
pub const GENERATOR: &str = "many_ranks";
const RANKS: u32 = 1024;
/// The time for each rank may grow by this factor, with four times the ranks, and still count as linear.
const MAX_GROWTH: f64 = 1.25;

pub fn many_ranks(bench: &mut Bench) -> Result<()> {
    let job = Job::trainer(REAL_SHAPED, bench.cores.job)?;
    let options = format!("--iterations 2 {EVERY_PROBE}");
    let tracer = Tracer::attach(job.pid(), &options, bench.cores.tracer)?;
    tracer.finish()?;
    job.finish()?;
    let quarter_merges = merge(bench, &tracer.file, RANKS / 4)?;
    let merges = merge(bench, &tracer.file, RANKS)?;
    let reports = bench.repeat(3, |_| {
        Tracer::on_files("report", "merged.pftrace", bench.cores.all)?.finish_with_usage()
    })?;

    let results = &mut bench.results;
    results.section("Merging 1,024 traces of two real-shaped steps, from 128 hosts");
    let seconds = |usage: &Usage| usage.seconds;
    let peak = |usage: &Usage| usage.peak_megabytes;
    let time_limit = Target::AtMost(30.0);
    let memory_limit = Target::AtMost(1000.0);
    results.add("time", merges.iter().map(seconds), SECONDS, time_limit);
    results.add("peak memory", merges.iter().map(peak), MEGABYTES, memory_limit);
    let growth = merges
        .iter()
        .zip(&quarter_merges)
        .map(|(all, quarter)| all.seconds / quarter.seconds / 4.0);
    results.add(
        "time a rank / the same with 256 ranks",
        growth,
        RATIO,
        Target::AtMost(MAX_GROWTH),
    );
    results.add(
        "report on the merged trace",
        reports.iter().map(seconds),
        SECONDS,
        time_limit,
    );
    results.add(
        "its peak memory",
        reports.iter().map(peak),
        MEGABYTES,
        memory_limit,
    );
    Ok(())
}

/// Merges `ranks` copies of one trace, once in each round.
fn merge(bench: &Bench, trace: &Path, ranks: u32) -> Result<Vec<Usage>> {
    let directory = format!("ranks-{ranks}");
    fs::create_dir(&directory)?;
    let mut generator = command(paths::target().join("release/examples").join(GENERATOR), "");
    generator
        .arg(trace)
        .args([&ranks.to_string(), &directory])
        .run()?;
    bench.repeat(3, |_| {
        let tracer = Tracer::convert(&directory, bench.cores.all)?;
        let usage = tracer.finish_with_usage()?;
        let summary = tracer.summary()?;
        let matched = summary.number("/collectives/matched")?;
        ensure!(
            matched == summary.number("/ranks/0/collectives")?,
            "the ranks were not aligned"
        );
        Ok(usage)
    })
}
