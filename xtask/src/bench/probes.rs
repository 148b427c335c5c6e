//! What one call costs its thread when entry and return are recorded: by an empty BPF program, by npu-trace,
//! and by bpftrace. Each records, or would, the thread, both times, one argument and the result.

use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::Bench;
use super::job::{self, Cost, Job, SETTLING_TIME};
use super::process::Process;
use super::report::{MICROSECONDS, RATIO, Target, Unit};
use super::tracer::{EVERY_PROBE, Tracer};
use crate::shell::command;

const CALLS_A_STEP: u32 = 500;
const STRETCH: Duration = Duration::from_millis(250);
const LANDING_PAD: &str = if cfg!(target_arch = "x86_64") {
    "endbr64"
} else {
    "bti"
};

/// A round in which the calls' ends are seen in one way.
struct Round {
    untraced: Cost,
    floor: Cost,
    traced: Cost,
}

pub fn one_call(bench: &mut Bench) -> Result<()> {
    for (function, start) in [
        ("plain_callee", "saving a register"),
        ("padded_callee", LANDING_PAD),
    ] {
        let (mut returns, mut exits, mut bpftrace) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..bench.rounds(6) {
            let job = start_calls(bench, function, "return")?;
            returns.push(round(bench, &job, function, "return")?);
            bpftrace.push(under_bpftrace(bench, &job, function)?);
            job.finish()?;
            let job = start_calls(bench, function, "exits")?;
            exits.push(round(bench, &job, function, "exits")?);
            job.finish()?;
        }

        let report = &mut bench.report;
        report.section(&format!("One probed call of a function that starts with {start}"));
        let bpftrace: Vec<f64> = returns
            .iter()
            .zip(bpftrace)
            .map(|(it, cost)| it.added(cost))
            .collect();
        report.add("bpftrace", bpftrace.iter().copied(), MICROSECONDS, Target::None);
        for (end, rounds) in [("return", returns), ("exits", exits)] {
            let mut add = |what, figure: fn(&Round) -> f64, unit, target| {
                report.add(
                    &format!("end = {end:?}: {what}"),
                    rounds.iter().map(figure),
                    unit,
                    target,
                );
            };
            add("floor", |it| it.added(it.floor), MICROSECONDS, Target::None);
            add("npu-trace", |it| it.added(it.traced), MICROSECONDS, Target::None);
            add(
                "npu-trace / floor",
                |it| it.added(it.traced) / it.added(it.floor),
                RATIO,
                Target::AtMost(1.25),
            );
            add(
                "the same in CPU time",
                Round::ratio_of_cpu_time,
                RATIO,
                Target::None,
            );
            let gains = rounds
                .iter()
                .zip(&bpftrace)
                .map(|(it, theirs)| theirs / it.added(it.traced));
            report.add(
                &format!("end = {end:?}: bpftrace / npu-trace"),
                gains,
                Unit("x", 1),
                Target::AtLeast(5.0),
            );
        }
    }
    Ok(())
}

impl Round {
    /// In microseconds a call.
    fn added(&self, cost: Cost) -> f64 {
        1e3 * (cost.wall - self.untraced.wall) / f64::from(CALLS_A_STEP)
    }

    fn ratio_of_cpu_time(&self) -> f64 {
        (self.traced.threads - self.untraced.threads) / (self.floor.threads - self.untraced.threads)
    }
}

fn start_calls(bench: &Bench, function: &str, end: &str) -> Result<Job> {
    let mut calls = command(
        job::programs().join("calls"),
        &format!("{function} {end} {CALLS_A_STEP}"),
    );
    Job::start(&mut calls, 1, bench.cores.job)
}

fn round(bench: &Bench, job: &Job, function: &str, end: &str) -> Result<Round> {
    let untraced = job.measure(STRETCH / 5)?;
    let floor = job.measure_baseline(STRETCH)?;

    let catalogue = format!(
        "[[probe]]\nlibrary = 'calls'\nsymbol = '{function}'\nend = '{end}'\nreturns_status = true\n\
         args = [{{ name = 'argument', at = 1, as = 'u64' }}]\n"
    );
    fs::write("calls.toml", catalogue)?;
    let (options, window) = (
        format!("--no-agent --level 1 --symbols calls.toml {EVERY_PROBE}"),
        STRETCH + SETTLING_TIME,
    );
    let tracer = Tracer::record(job.pid(), &options, window, bench.cores.tracer)?;
    let (slices, steady) = (tracer.finish()?.summary.slices()?, tracer.steady_part(window)?);
    let calls = job.step_times(steady.clone()).len() as f64 * f64::from(CALLS_A_STEP);
    ensure!(
        slices >= calls,
        "npu-trace recorded {slices} slices of at least {calls} calls"
    );
    Ok(Round {
        untraced,
        floor,
        traced: job.cost(steady)?,
    })
}

/// One line for each call, which is cheaper than one for each probe.
fn under_bpftrace(bench: &Bench, job: &Job, function: &str) -> Result<Cost> {
    const OUTPUT: &str = "bpftrace.txt";
    let site = format!("{}:{function}", job::programs().join("calls").display());
    let script = format!(
        r#"uprobe:{site} {{ @start[tid] = nsecs; @argument[tid] = arg0; }}
           uretprobe:{site} {{
               printf("call %d %lu %lu %lu %lu\n", tid, @start[tid], nsecs, @argument[tid], retval);
           }}"#
    );
    let _ = fs::remove_file(OUTPUT);
    let mut bpftrace = command("bpftrace", &format!("-p {} -B full -o {OUTPUT} -e", job.pid()));
    let bpftrace = Process::spawn(bpftrace.arg(script), bench.cores.tracer)?;
    let has_recorded = || fs::read_to_string(OUTPUT).is_ok_and(|text| text.contains("call "));
    bpftrace.wait_until("recorded a call", || has_recorded().then_some(()))?;
    let cost = job.measure(STRETCH);
    bpftrace.signal(libc::SIGINT);
    bpftrace.wait_for_success()?;
    cost
}
