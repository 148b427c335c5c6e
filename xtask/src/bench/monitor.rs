//! What `monitor` costs the job and the host, and whether it grows.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::Bench;
use super::job::{Cost, Job, NEARLY_EMPTY, REAL_SHAPED, Workload};
use super::report::{FINE_RATIO, MEGABYTES, MICROSECONDS, RATIO, Target, Unit};
use super::tracer::{EVERY_PROBE, Tracer};

const WITH_KERNELS: &str = "--on-slow-step 10s";
const STEPS_ALONE: &str = "--mspti-activity-kind none";
const STRETCH: Duration = Duration::from_millis(1100);
const BRIEF_STEPS: Workload = Workload {
    options: "--step-ms 0.4",
    kernels: 8,
};

pub fn left_on(bench: &mut Bench) -> Result<()> {
    let (kernels, steps) = (
        rounds(bench, REAL_SHAPED, WITH_KERNELS)?,
        rounds(bench, REAL_SHAPED, STEPS_ALONE)?,
    );
    let (empty, shares, sizes) = (
        rounds(bench, NEARLY_EMPTY, STEPS_ALONE)?,
        core_shares(bench)?,
        sizes(bench)?,
    );

    let report = &mut bench.report;
    report.section("monitor, real-shaped job");
    let ratio = |(untraced, watched): &(Cost, Cost)| watched.wall / untraced.wall;
    report.add(
        "step time / untraced, kernels and recorder",
        kernels.iter().map(ratio),
        FINE_RATIO,
        Target::AtMost(1.005),
    );
    report.add(
        "step time / untraced, steps alone",
        steps.iter().map(ratio),
        FINE_RATIO,
        Target::AtMost(1.001),
    );
    let added = empty
        .iter()
        .map(|(untraced, watched)| 1e3 * (watched.process - untraced.process));
    report.add(
        "CPU time that this adds to a nearly empty step",
        added,
        MICROSECONDS,
        Target::None,
    );
    report.add(
        "its share of a core, for 8 ranks",
        shares,
        Unit("%", 1),
        Target::AtMost(5.0),
    );
    for (whose, [early, late]) in ["its", "the job's"].into_iter().zip(sizes) {
        report.add(
            &format!("{whose} memory at the end of the long run"),
            [late],
            MEGABYTES,
            Target::None,
        );
        report.add(
            "that / after a fifth of the steps",
            [late / early],
            RATIO,
            Target::AtMost(1.1),
        );
    }
    Ok(())
}

fn watch(bench: &Bench, job: &Job, options: &str) -> Result<Tracer> {
    let arguments = format!("monitor --json --report-interval-s 0.5 {EVERY_PROBE} {options}");
    Tracer::watch(&arguments, &job.pids, r#""event":"interval""#, bench.cores.tracer)
}

/// The cost of a step without and with the monitor.
fn rounds(bench: &Bench, workload: Workload, options: &str) -> Result<Vec<(Cost, Cost)>> {
    let stretch = if workload.kernels == NEARLY_EMPTY.kernels {
        STRETCH / 5
    } else {
        STRETCH
    };
    let round = |_| {
        let job = Job::trainer(workload, bench.cores.job)?;
        let untraced = job.measure(stretch)?;
        let monitor = watch(bench, &job, options)?;
        let watched = job.measure(stretch)?;
        monitor.interrupt()?;
        job.finish().map(|()| (untraced, watched))
    };
    (0..bench.rounds(7)).map(round).collect()
}

fn core_shares(bench: &Bench) -> Result<Vec<f64>> {
    let job = Job::ranks(REAL_SHAPED, 8, bench.cores.job)?;
    let monitor = watch(bench, &job, WITH_KERNELS)?;
    job.observe(STRETCH);
    let round = |_| {
        let (started, before) = (Instant::now(), monitor.process.cpu_time()?);
        thread::sleep(2 * STRETCH);
        Ok(100.0 * (monitor.process.cpu_time()? - before).div_duration_f64(started.elapsed()))
    };
    let shares = (0..bench.rounds(3)).map(round).collect();
    monitor.interrupt().and(job.finish()).and(shares)
}

/// The resident size of the monitor and of the job, after a fifth of the steps and after all.
fn sizes(bench: &Bench) -> Result<[[f64; 2]; 2]> {
    let job = Job::trainer(BRIEF_STEPS, bench.cores.job)?;
    let monitor = watch(bench, &job, WITH_KERNELS)?;
    let (first, steps) = (
        job.process.stdout.lines().len(),
        if bench.quick { 5_000 } else { 100_000 },
    );
    let after = |steps: usize| -> Result<[f64; 2]> {
        let is_there = || (job.process.stdout.lines().len() >= first + steps).then_some(());
        job.process.wait_until(&format!("made {steps} steps"), is_there)?;
        let size = |process: &super::process::Process| process.memory("VmRSS").context("a process has ended");
        Ok([size(&monitor.process)?, size(&job.process)?])
    };
    let (early, late) = (
        after(steps / 5)?,
        after(steps * 3 / 5).and_then(|_| after(steps))?,
    );
    monitor.interrupt()?;
    job.finish().map(|()| [0, 1].map(|nth| [early[nth], late[nth]]))
}
