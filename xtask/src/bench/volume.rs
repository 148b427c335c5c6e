//! Whether npu-trace keeps up with a flood of events, and what it needs for that in time, memory and disk.

use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::context::Bench;
use super::job::{HOST_BOUND, Job, REAL_SHAPED, Workload};
use super::process::Process;
use super::results::{COUNT, MEGABYTES, PER_SECOND, RATIO, Target, Unit};
use super::tracer::{CALIBRATION_TIME, EVERY_PROBE, Tracer};
use crate::paths;
use crate::shell::command;

/// Eight of these make somewhat more than the 400,000 events a second that are to be kept up with.
const FLOOD: Workload = Workload {
    options: "--step-ms 30",
    kernels: 4000,
};
const NEARLY_IDLE: Workload = Workload {
    options: "--step-ms 500 --collectives 0",
    kernels: 4,
};
/// A tenth of this must outlast the second for which steps are held before they are written.
const LONG_WINDOW: Duration = Duration::from_secs(25);
/// The tracer's memory may grow by this factor, in a capture ten times as long, and still count as flat.
const MAX_MEMORY_GROWTH: f64 = 1.1;

/// The measurements of one capture of eight busy ranks.
struct FloodRound {
    events_a_second: f64,
    peak_megabytes: f64,
    /// The part of the peak that is the same memory as another part.
    megabytes_counted_twice: f64,
    lost_events: f64,
    /// How many kernels the ranks have more or fewer than were launched.
    wrong_kernels: f64,
    is_incomplete: bool,
}

pub fn eight_ranks(bench: &mut Bench) -> Result<()> {
    let rounds = bench.repeat(3, |_| flood_round(bench))?;

    let results = &mut bench.results;
    let none = Target::AtMost(0.0);
    results.section("8 busy ranks, sharing the cores with the tracer");
    let rates = rounds.iter().map(|round| round.events_a_second);
    results.add(
        "events, all ranks together",
        rates,
        PER_SECOND,
        Target::AtLeast(400_000.0),
    );
    let lost = rounds.iter().map(|round| round.lost_events).sum();
    results.add("events reported lost, in all rounds", [lost], COUNT, none);
    let wrong = rounds.iter().map(|round| round.wrong_kernels).sum();
    results.add("kernels more or fewer than were launched", [wrong], COUNT, none);
    let incomplete = rounds.iter().filter(|round| round.is_incomplete).count();
    results.add("incomplete captures", [incomplete as f64], COUNT, none);
    let peaks = rounds.iter().map(|round| round.peak_megabytes);
    results.add(
        "the tracer's peak memory",
        peaks,
        MEGABYTES,
        Target::AtMost(128.0),
    );
    let counted_twice = rounds.iter().map(|round| round.megabytes_counted_twice);
    results.add(
        "  of which Linux has counted twice",
        counted_twice,
        MEGABYTES,
        Target::None,
    );
    Ok(())
}

fn flood_round(bench: &Bench) -> Result<FloodRound> {
    let steps = if bench.quick { 4 } else { 16 };
    let job = Job::ranks(FLOOD, 8, bench.cores.all)?;
    let options = format!("--iterations {steps} {EVERY_PROBE}");
    let tracer = Tracer::attach_with(&job.pids, &options, bench.cores.all, |_| {})?;
    tracer.time_of("armed")?;
    let megabytes_counted_twice = tracer.process.memory_counted_twice();
    let peak_megabytes = tracer.peak_memory()?;
    let is_incomplete = tracer.process.wait()?.status != Some(0);
    let summary = tracer.summary()?;
    tracer.check_spooled()?;
    let window = tracer.last_time_of("MSPTI stopped")? - tracer.time_of("armed")?;

    let launched = f64::from(steps * FLOOD.kernels);
    let mut wrong_kernels = 0.0;
    for rank in 0..job.pids.len() {
        wrong_kernels += (launched - summary.number(&format!("/ranks/{rank}/kernels"))?).abs();
    }
    job.finish()?;
    Ok(FloodRound {
        events_a_second: summary.events()? / window.as_secs_f64(),
        peak_megabytes,
        megabytes_counted_twice,
        lost_events: summary.number("/lost/agent")? + summary.number("/lost/probes")?,
        wrong_kernels,
        is_incomplete,
    })
}

/// The measurements of a long capture, and of one a tenth as long. Sizes are in megabytes.
struct LongRound {
    microseconds_in_window: f64,
    events_a_cpu_second: f64,
    short_peak: f64,
    long_peak: f64,
    growth_of_job: f64,
}

pub fn long_capture(bench: &mut Bench) -> Result<()> {
    let rounds = bench.repeat(3, |_| long_round(bench))?;
    let seconds = bench.window(LONG_WINDOW).as_secs();
    bench
        .results
        .section(&format!("A capture of {seconds} s, host-bound job"));
    let mut add = |label, metric: fn(&LongRound) -> f64, unit, target| {
        bench.results.add(label, rounds.iter().map(metric), unit, target);
    };
    add(
        "CPU time for an event while the window is open",
        |round| round.microseconds_in_window,
        Unit::new(" us", 3),
        Target::AtMost(0.15),
    );
    add(
        "events decoded to file, on one core",
        |round| round.events_a_cpu_second,
        PER_SECOND,
        Target::AtLeast(2e6),
    );
    add(
        "the tracer's peak memory",
        |round| round.long_peak,
        MEGABYTES,
        Target::AtMost(128.0),
    );
    add(
        "the same / that of a tenth of the time",
        |round| round.long_peak / round.short_peak,
        RATIO,
        Target::AtMost(MAX_MEMORY_GROWTH),
    );
    add(
        "the job's growth: agent, ring and libmspti",
        |round| round.growth_of_job,
        MEGABYTES,
        Target::AtMost(32.0),
    );
    Ok(())
}

fn long_round(bench: &Bench) -> Result<LongRound> {
    let window = bench.window(LONG_WINDOW);
    let cores = &bench.cores;
    let job = Job::trainer(HOST_BOUND, cores.job)?;
    let short_tracer = Tracer::record(job.pid(), EVERY_PROBE, window / 10, cores.tracer)?;
    let short_peak = short_tracer.finish_with_usage()?.peak_megabytes;
    job.finish()?;

    // The capture of an idle job shows the CPU time that is not spent on events.
    let job = Job::trainer(HOST_BOUND, cores.job)?;
    let idle_job = Job::trainer(NEARLY_IDLE, cores.job)?;
    let size_of_job = |field| job.process.memory(field).context("the job has ended");
    let untraced_size = size_of_job("VmRSS")?;
    let idle_tracer = Tracer::record(idle_job.pid(), EVERY_PROBE, window, cores.tracer)?;
    let long_tracer = Tracer::record(job.pid(), EVERY_PROBE, window, cores.tracer)?;
    let armed = long_tracer.time_of("armed")?;
    let cpu_time_at = |time: Instant| {
        thread::sleep(time.saturating_duration_since(Instant::now()));
        long_tracer.process.cpu_time()
    };
    let sampled = armed + CALIBRATION_TIME..armed + window * 3 / 4;
    let cpu_time_before = cpu_time_at(sampled.start)?;
    let cpu_time_in_window = cpu_time_at(sampled.end)? - cpu_time_before;
    let long_peak = long_tracer.peak_memory()?;
    let long = long_tracer.finish()?;
    long_tracer.check_spooled()?;
    let idle = idle_tracer.finish()?;
    let growth_of_job = size_of_job("VmHWM")? - untraced_size;
    let step_count = |period| job.step_times(period).len() as f64;
    let sampled_share = step_count(sampled) / step_count(armed..long_tracer.time_of("MSPTI stopped")?);
    job.finish()?;
    idle_job.finish()?;

    let cpu_time = long
        .exit
        .cpu_time
        .checked_sub(idle.exit.cpu_time)
        .context("idling took more CPU time")?;
    let events_a_cpu_second = (long.summary.events()? - idle.summary.events()?) / cpu_time.as_secs_f64();
    Ok(LongRound {
        microseconds_in_window: 1e6 * cpu_time_in_window.as_secs_f64()
            / (sampled_share * long.summary.events()?),
        events_a_cpu_second,
        short_peak,
        long_peak,
        growth_of_job,
    })
}

pub fn trace_size(bench: &mut Bench) -> Result<()> {
    bench
        .results
        .section("Trace size, ten steps of the real-shaped job");
    let job = Job::trainer(REAL_SHAPED, bench.cores.job)?;
    for level in [0, 1] {
        let options = format!("--level {level} --iterations 10 {EVERY_PROBE}");
        let tracer = Tracer::attach(job.pid(), &options, bench.cores.tracer)?;
        let slices = tracer.finish()?.summary.slices()?;
        let bytes = fs::metadata(&tracer.file)?.len() as f64;
        let label = format!("level {level}: bytes a slice");
        bench
            .results
            .add(&label, [bytes / slices], Unit::new("", 1), Target::AtMost(16.0));
        if level == 0 {
            let unseen = (slices - slices_in_ui(bench, &tracer)?).abs();
            bench.results.add(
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
    let line = node.wait_until("described the page", || node.stdout.find(node.started, |_| true))?;
    let page: Value = serde_json::from_str(&line.text)?;
    ensure!(
        page["errors"] == 0,
        "the Perfetto UI reports {} errors",
        page["errors"]
    );
    page["rankSlices"]
        .as_f64()
        .context("the Perfetto UI gave no count of slices")
}
