//! What `monitor` costs the job and the host, and whether its memory grows.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::context::Bench;
use super::job::{Job, NEARLY_EMPTY, REAL_SHAPED, StepCost, Workload};
use super::results::{FINE_RATIO, MEGABYTES, MICROSECONDS, RATIO, Results, Target, Unit};
use super::tracer::{CALIBRATION_TIME, EVERY_PROBE, Tracer};

const WITH_KERNELS: &str = "--on-slow-step 10s";
const STEPS_ALONE: &str = "--mspti-activity-kind none";
const PERIOD: Duration = Duration::from_millis(1100);
/// This is 0.1% of the real-shaped job's step.
const MAX_ADDED_MICROSECONDS: f64 = 156.0;
const BRIEF_STEPS: Workload = Workload {
    options: "--step-ms 0.4",
    kernels: 8,
};

/// The cost of a step without and with the monitor, in one process.
struct MonitorRound {
    untraced: StepCost,
    monitored: StepCost,
}

/// The resident sizes at one moment, in megabytes.
struct MemorySizes {
    monitor: f64,
    job: f64,
}

/// The resident sizes after a fifth of the long run's steps, and after all of them.
struct MemoryGrowth {
    early: MemorySizes,
    late: MemorySizes,
}

pub fn cost_and_growth(bench: &mut Bench) -> Result<()> {
    let with_kernels = measure_rounds(bench, 15, REAL_SHAPED, WITH_KERNELS, PERIOD)?;
    let steps_alone = measure_rounds(bench, 7, REAL_SHAPED, STEPS_ALONE, PERIOD)?;
    let nearly_empty = measure_rounds(bench, 7, NEARLY_EMPTY, STEPS_ALONE, PERIOD / 5)?;
    let core_shares = measure_core_shares(bench, WITH_KERNELS)?;
    let floor_shares = measure_core_shares(bench, STEPS_ALONE)?;
    let memory = measure_memory(bench)?;

    let results = &mut bench.results;
    results.section("monitor, real-shaped job");
    let slowdown = |round: &MonitorRound| round.monitored.median_wall / round.untraced.median_wall;
    results.add(
        "step time / untraced, kernels and recorder",
        with_kernels.iter().map(slowdown),
        FINE_RATIO,
        Target::AtMost(1.005),
    );
    results.add(
        "step time / untraced, steps alone",
        steps_alone.iter().map(slowdown),
        FINE_RATIO,
        Target::None,
    );
    let added = nearly_empty
        .iter()
        .map(|round| 1e3 * (round.monitored.process_cpu - round.untraced.process_cpu));
    results.add(
        "CPU time that this adds to a nearly empty step",
        added,
        MICROSECONDS,
        Target::AtMost(MAX_ADDED_MICROSECONDS),
    );
    results.add(
        "its share of a core, for 8 ranks",
        core_shares,
        Unit::new("%", 1),
        Target::AtMost(2.0),
    );
    results.add(
        "  the floor: the same with steps alone",
        floor_shares,
        Unit::new("%", 1),
        Target::None,
    );
    add_memory(results, "its", memory.early.monitor, memory.late.monitor);
    add_memory(results, "the job's", memory.early.job, memory.late.job);
    Ok(())
}

fn add_memory(results: &mut Results, owner: &str, early: f64, late: f64) {
    let label = format!("{owner} memory at the end of the long run");
    results.add(&label, [late], MEGABYTES, Target::None);
    results.add(
        "that / after a fifth of the steps",
        [late / early],
        RATIO,
        Target::AtMost(1.1),
    );
}

fn start_monitor(bench: &Bench, job: &Job, options: &str) -> Result<Tracer> {
    let arguments = format!("monitor --json --report-interval-s 0.5 {EVERY_PROBE} {options}");
    Tracer::watch(&arguments, &job.pids, r#""event":"interval""#, bench.cores.tracer)
}

fn measure_rounds(
    bench: &Bench,
    round_count: usize,
    workload: Workload,
    options: &str,
    period: Duration,
) -> Result<Vec<MonitorRound>> {
    bench.repeat(round_count, |_| {
        let job = Job::trainer(workload, bench.cores.job)?;
        let untraced = job.measure(period)?;
        let monitor = start_monitor(bench, &job, options)?;
        job.observe(CALIBRATION_TIME);
        let monitored = job.measure(period)?;
        monitor.interrupt()?;
        job.finish()?;
        Ok(MonitorRound { untraced, monitored })
    })
}

/// Returns the percentage of a core that the monitor uses in each round.
fn measure_core_shares(bench: &Bench, options: &str) -> Result<Vec<f64>> {
    let job = Job::ranks(REAL_SHAPED, 8, bench.cores.job)?;
    let monitor = start_monitor(bench, &job, options)?;
    job.observe(2 * CALIBRATION_TIME);
    let shares = bench.repeat(7, |_| {
        let started = Instant::now();
        let cpu_time_before = monitor.process.cpu_time()?;
        thread::sleep(2 * PERIOD);
        let used = monitor.process.cpu_time()? - cpu_time_before;
        Ok(100.0 * used.div_duration_f64(started.elapsed()))
    })?;
    monitor.interrupt()?;
    job.finish()?;
    Ok(shares)
}

fn measure_memory(bench: &Bench) -> Result<MemoryGrowth> {
    let job = Job::trainer(BRIEF_STEPS, bench.cores.job)?;
    let monitor = start_monitor(bench, &job, WITH_KERNELS)?;
    let steps_made = || job.process.stdout.lines().len();
    let first_step = steps_made();
    let sizes_after = |steps: usize| -> Result<MemorySizes> {
        let has_made_them = || (steps_made() >= first_step + steps).then_some(());
        job.process
            .wait_until(&format!("made {steps} steps"), has_made_them)?;
        Ok(MemorySizes {
            monitor: monitor.process.memory("VmRSS").context("the monitor has ended")?,
            job: job.process.memory("VmRSS").context("the job has ended")?,
        })
    };

    let steps = if bench.quick { 5_000 } else { 100_000 };
    let early = sizes_after(steps / 5)?;
    // One wait for all the remaining steps could time out.
    sizes_after(steps * 3 / 5)?;
    let late = sizes_after(steps)?;
    monitor.interrupt()?;
    job.finish()?;
    Ok(MemoryGrowth { early, late })
}
