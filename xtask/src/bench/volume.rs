//! Whether npu-trace keeps up with a flood of events, and what it needs for that in time, memory and disk.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::Bench;
use super::job::{HOST_BOUND, Job, REAL_SHAPED, Workload};
use super::process::Process;
use super::report::{COUNT, MEGABYTES, PER_SECOND, RATIO, Target, Unit};
use super::tracer::{EVERY_PROBE, Tracer};
use crate::paths;
use crate::shell::command;

/// Eight of these make somewhat more than the 400,000 events a second that are to be kept up with.
const FLOOD: Workload = Workload {
    options: "--step-ms 30",
    kernels: 4000,
};
const ALL_BUT_IDLE: Workload = Workload {
    options: "--step-ms 500 --collectives 0",
    kernels: 4,
};
/// A tenth of it must outlast the second for which steps are held before they are written.
const LONG_WINDOW: Duration = Duration::from_secs(25);
/// What a capture ten times as long may add to the tracer's memory and still count as flat.
const FLAT: f64 = 1.1;

pub fn eight_ranks(bench: &mut Bench) -> Result<()> {
    let (mut rates, mut peaks, mut lost, mut missing, mut incomplete) = (Vec::new(), Vec::new(), 0.0, 0.0, 0);
    let steps = if bench.quick { 4 } else { 16 };
    for _ in 0..bench.rounds(3) {
        let job = Job::ranks(FLOOD, 8, bench.cores.all)?;
        let tracer = Tracer::attach_with(
            &job.pids,
            &format!("--iterations {steps} {EVERY_PROBE}"),
            bench.cores.all,
            |_| {},
        )?;
        peaks.push(tracer.peak_memory()?);
        incomplete += u32::from(tracer.process.wait()?.status != Some(0));
        let summary = tracer.summary()?;
        rates.push(
            summary.events()?
                / (tracer.last_time_of("MSPTI stopped")? - tracer.time_of("armed")?).as_secs_f64(),
        );
        lost += summary.number("/lost/agent")? + summary.number("/lost/probes")?;
        for rank in 0..job.pids.len() {
            missing +=
                (f64::from(steps * FLOOD.kernels) - summary.number(&format!("/ranks/{rank}/kernels"))?).abs();
        }
        job.finish()?;
    }
    let (report, none) = (&mut bench.report, Target::AtMost(0.0));
    report.section("8 busy ranks, sharing the cores with the tracer");
    report.add(
        "events, all ranks together",
        rates,
        PER_SECOND,
        Target::AtLeast(400_000.0),
    );
    report.add("events reported lost, in all rounds", [lost], COUNT, none);
    report.add("kernels more or fewer than were launched", [missing], COUNT, none);
    report.add("incomplete captures", [incomplete.into()], COUNT, none);
    report.add(
        "the tracer's peak memory",
        peaks,
        MEGABYTES,
        Target::AtMost(128.0),
    );
    Ok(())
}

struct LongRound {
    events_a_cpu_second: f64,
    short_peak: f64,
    long_peak: f64,
    growth_of_job: f64,
}

pub fn long_capture(bench: &mut Bench) -> Result<()> {
    let rounds: Vec<LongRound> = (0..bench.rounds(3))
        .map(|_| long_round(bench))
        .collect::<Result<_>>()?;
    let seconds = bench.window(LONG_WINDOW).as_secs();
    bench
        .report
        .section(&format!("A capture of {seconds} s, host-bound job"));
    let mut add = |what, figure: fn(&LongRound) -> f64, unit, target| {
        bench.report.add(what, rounds.iter().map(figure), unit, target);
    };
    add(
        "events decoded to file, on one core",
        |it| it.events_a_cpu_second,
        PER_SECOND,
        Target::AtLeast(1e6),
    );
    add(
        "the tracer's peak memory",
        |it| it.long_peak,
        MEGABYTES,
        Target::AtMost(128.0),
    );
    add(
        "the same / that of a tenth of the time",
        |it| it.long_peak / it.short_peak,
        RATIO,
        Target::AtMost(FLAT),
    );
    add(
        "the job's growth: agent, ring and libmspti",
        |it| it.growth_of_job,
        MEGABYTES,
        Target::AtMost(32.0),
    );
    Ok(())
}

fn long_round(bench: &Bench) -> Result<LongRound> {
    let (window, cores) = (bench.window(LONG_WINDOW), &bench.cores);
    let job = Job::trainer(HOST_BOUND, cores.job)?;
    let (_, short_peak) =
        Tracer::record(job.pid(), EVERY_PROBE, window / 10, cores.tracer)?.finish_with_peak_memory()?;
    job.finish()?;

    let (job, idle_job) = (
        Job::trainer(HOST_BOUND, cores.job)?,
        Job::trainer(ALL_BUT_IDLE, cores.job)?,
    );
    let size_of_job = |field| job.process.memory(field).context("the job has ended");
    let untraced_size = size_of_job("VmRSS")?;
    let idle = Tracer::record(idle_job.pid(), EVERY_PROBE, window, cores.tracer)?;
    let (long, long_peak) =
        Tracer::record(job.pid(), EVERY_PROBE, window, cores.tracer)?.finish_with_peak_memory()?;
    let (idle, growth_of_job) = (idle.finish()?, size_of_job("VmHWM")? - untraced_size);
    job.finish()?;
    idle_job.finish()?;

    let cpu_time = long
        .exit
        .cpu_time
        .checked_sub(idle.exit.cpu_time)
        .context("idling took more CPU time")?;
    let events_a_cpu_second = (long.summary.events()? - idle.summary.events()?) / cpu_time.as_secs_f64();
    Ok(LongRound {
        events_a_cpu_second,
        short_peak,
        long_peak,
        growth_of_job,
    })
}

pub fn trace_size(bench: &mut Bench) -> Result<()> {
    bench
        .report
        .section("Trace size, ten steps of the real-shaped job");
    let job = Job::trainer(REAL_SHAPED, bench.cores.job)?;
    for level in [0, 1] {
        let options = format!("--level {level} --iterations 10 {EVERY_PROBE}");
        let tracer = Tracer::attach(job.pid(), &options, bench.cores.tracer)?;
        let (slices, bytes) = (
            tracer.finish()?.summary.slices()?,
            fs::metadata(&tracer.file)?.len() as f64,
        );
        let what = format!("level {level}: bytes a slice");
        bench
            .report
            .add(&what, [bytes / slices], Unit("", 1), Target::AtMost(16.0));
        if level == 0 {
            let unseen = (slices - slices_in_ui(bench, &tracer)?).abs();
            bench.report.add(
                "slices that the Perfetto UI does not show",
                [unseen],
                COUNT,
                Target::AtMost(0.0),
            );
        }
    }
    job.finish()
}

fn slices_in_ui(bench: &Bench, tracer: &Tracer) -> Result<f64> {
    let mut node = command("node", "");
    node.arg(paths::repository().join("tests/ui/open.mjs"))
        .arg(paths::tools())
        .arg(&tracer.file);
    let node = Process::spawn(&mut node, bench.cores.all)?;
    node.wait_for_success()?;
    let (_, line) = node.wait_until("described the page", || node.stdout.find(node.started, |_| true))?;
    let page: Value = serde_json::from_str(&line)?;
    ensure!(
        page["errors"] == 0,
        "the Perfetto UI reports {} errors",
        page["errors"]
    );
    page["slices"]
        .as_f64()
        .context("the Perfetto UI gave no count of slices")
}
