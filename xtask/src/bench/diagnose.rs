//! `diagnose` on a job of 10,240 ranks, whose hosts replay a recording over the real protocol.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::context::Bench;
use super::job::{Job, Workload};
use super::process::Process;
use super::results::{MEGABYTES, RATIO, SECONDS, Target, Unit};
use super::tracer::{EVERY_PROBE, Tracer, Usage};
use crate::paths;
use crate::shell::{Run, command};

/// The example of npu-trace that takes the place of ssh and of a host.
pub const REPLAYED_HOST: &str = "replayed_host";
const KILOBYTES: Unit = Unit::new(" kB", 1);
const RANKS_PER_HOST: u32 = 8;
const SLOW_RANK: u32 = 3;
const RECORDED: Workload = Workload {
    options: "--step-ms 156 --collectives 16 --slow-rank 3 --slow-cause device",
    kernels: 670,
};
/// Ten times as many hosts may take this many times as much, and still count as linear.
const MAX_GROWTH: f64 = 10.0;

/// What one diagnosis took.
struct Round {
    usage: Usage,
    kilobytes_per_rank: f64,
}

pub fn many_hosts(bench: &mut Bench) -> Result<()> {
    record(bench)?;
    let few = bench.repeat(3, |_| diagnose(bench, 128))?;
    let many = bench.repeat(3, |_| diagnose(bench, 1280))?;

    let results = &mut bench.results;
    results.section("diagnose on hosts of 8 ranks, with 1,024 open files");
    let seconds = |round: &Round| round.usage.seconds;
    let peak = |round: &Round| round.usage.peak_megabytes;
    let growth = |figure: fn(&Round) -> f64| {
        many.iter()
            .zip(&few)
            .map(move |(many, few)| figure(many) / figure(few))
    };
    results.add("128 hosts: time", few.iter().map(seconds), SECONDS, Target::None);
    results.add(
        "128 hosts: peak memory",
        few.iter().map(peak),
        MEGABYTES,
        Target::None,
    );
    results.add(
        "1,280 hosts: time",
        many.iter().map(seconds),
        SECONDS,
        Target::AtMost(60.0),
    );
    results.add(
        "1,280 hosts: peak memory",
        many.iter().map(peak),
        MEGABYTES,
        Target::AtMost(2000.0),
    );
    results.add(
        "time, 1,280 hosts / 128",
        growth(seconds),
        RATIO,
        Target::AtMost(MAX_GROWTH),
    );
    results.add(
        "memory, 1,280 hosts / 128",
        growth(peak),
        RATIO,
        Target::AtMost(MAX_GROWTH),
    );
    for (label, rounds) in [
        ("a rank's summary, 128 hosts", &few),
        ("a rank's summary, 1,280 hosts", &many),
    ] {
        let sizes = rounds.iter().map(|round| round.kilobytes_per_rank);
        results.add(label, sizes, KILOBYTES, Target::AtMost(100.0));
    }
    Ok(())
}

fn replayed_host() -> PathBuf {
    paths::target().join("release/examples").join(REPLAYED_HOST)
}

fn record(bench: &Bench) -> Result<()> {
    let job = Job::ranks(RECORDED, RANKS_PER_HOST as usize, bench.cores.all)?;
    let launcher = job.process.pid();
    let tracer = Tracer::attach(
        launcher,
        &format!("--duration 5s --host-sys cpu,mem,disk {EVERY_PROBE}"),
        bench.cores.all,
    )?;
    tracer.finish()?;
    fs::create_dir("recording")?;
    fs::rename(&tracer.file, "recording/trace.pftrace")?;
    command(replayed_host(), &format!("record recording {launcher}")).run()?;
    job.finish()
}

fn diagnose(bench: &Bench, hosts: u32) -> Result<Round> {
    let mut limited = command("prlimit", "--nofile=1024:1024");
    limited
        .arg(paths::tracer())
        .args(["diagnose", "--json", "--verbose"]);
    limited.arg(format!("--hosts=node[0-{}]", hosts - 1));
    limited.arg(format!("--ssh='{}' recording {hosts}", replayed_host().display()));
    let tracer = Tracer {
        process: Process::spawn(&mut limited, bench.cores.all)?,
        file: PathBuf::new(),
    };
    let usage = tracer.finish_with_usage()?;

    let result = tracer.summary()?;
    let culprit = hosts * 3 / 4 * RANKS_PER_HOST + SLOW_RANK;
    let is_right = result.text("/state") == Some("slow")
        && result.text("/cause") == Some("device")
        && result.number("/culprits/0").ok() == Some(culprit.into())
        && result.number("/culprits/1").is_err();
    ensure!(
        is_right,
        "diagnose is wrong on {hosts} hosts: {:?}",
        result.text("/text")
    );
    let line = tracer.logged("received ")?.text;
    let bytes = line.split(' ').rev().find_map(|word| word.parse::<f64>().ok());
    Ok(Round {
        usage,
        kilobytes_per_rank: bytes.context("the log has no size")?
            / 1000.0
            / f64::from(hosts * RANKS_PER_HOST),
    })
}
