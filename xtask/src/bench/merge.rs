//! Merging the traces of a large job.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use super::Bench;
use super::job::{Job, REAL_SHAPED};
use super::report::{MEGABYTES, RATIO, SECONDS, Target};
use super::tracer::{EVERY_PROBE, Tracer};
use crate::paths;
use crate::shell::{Run, command};

pub const GENERATOR: &str = "many_ranks";
const RANKS: u32 = 1024;
/// What four times the ranks may cost, over four, and still count as linear.
const LINEAR: f64 = 1.25;

pub fn many_ranks(bench: &mut Bench) -> Result<()> {
    let job = Job::trainer(REAL_SHAPED, bench.cores.job)?;
    let one = Tracer::attach(
        job.pid(),
        &format!("--iterations 2 {EVERY_PROBE}"),
        bench.cores.tracer,
    )?;
    one.finish()?;
    job.finish()?;
    let (few, all) = (
        merge(bench, &one.file, RANKS / 4)?,
        merge(bench, &one.file, RANKS)?,
    );

    let read = |_| Tracer::report("merged.pftrace", bench.cores.all)?.time_and_memory();
    let reports: Vec<_> = (0..bench.rounds(3)).map(read).collect::<Result<_>>()?;

    let report = &mut bench.report;
    report.section("Merging 1,024 traces of two real-shaped steps, from 128 hosts");
    report.add("time", all.iter().map(|it| it.0), SECONDS, Target::AtMost(30.0));
    report.add(
        "peak memory",
        all.iter().map(|it| it.1),
        MEGABYTES,
        Target::AtMost(1000.0),
    );
    let growth = all.iter().zip(&few).map(|(all, few)| all.0 / few.0 / 4.0);
    report.add(
        "time a rank / the same with 256 ranks",
        growth,
        RATIO,
        Target::AtMost(LINEAR),
    );
    report.add(
        "report on the merged trace",
        reports.iter().map(|it| it.0),
        SECONDS,
        Target::AtMost(30.0),
    );
    report.add(
        "its peak memory",
        reports.iter().map(|it| it.1),
        MEGABYTES,
        Target::AtMost(1000.0),
    );
    Ok(())
}

/// The seconds and the megabytes of each round.
fn merge(bench: &Bench, one: &Path, ranks: u32) -> Result<Vec<(f64, f64)>> {
    let directory = format!("ranks-{ranks}");
    fs::create_dir(&directory)?;
    let mut generator = command(paths::target().join("release/examples").join(GENERATOR), "");
    generator.arg(one).args([&ranks.to_string(), &directory]).run()?;
    let round = |_| {
        let tracer = Tracer::convert(&directory, bench.cores.all)?;
        let (capture, peak) = tracer.finish_with_peak_memory()?;
        let matched = capture.summary.number("/collectives/matched")?;
        ensure!(
            matched == capture.summary.number("/ranks/0/collectives")?,
            "the ranks were not lined up"
        );
        Ok(((capture.exit.at - tracer.process.started).as_secs_f64(), peak))
    };
    (0..bench.rounds(3)).map(round).collect()
}
