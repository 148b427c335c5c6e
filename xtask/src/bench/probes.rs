//! What one call costs its thread when entry and return are recorded, by an empty BPF program and by npu-trace.

use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::context::Bench;
use super::job::{self, Job, SETTLING_TIME, StepCost};
use super::results::{MICROSECONDS, RATIO, Results, Target};
use super::tracer::{EVERY_PROBE, Tracer};
use crate::shell::command;

const CALLS_A_STEP: u32 = 500;
const PERIOD: Duration = Duration::from_millis(150);
const LANDING_PAD: &str = if cfg!(target_arch = "x86_64") {
    "endbr64"
} else {
    "bti"
};

/// The costs in one process, with one way of seeing the calls' ends: a return probe, or probes on the exits.
struct ProbeRound {
    untraced: StepCost,
    /// With an empty BPF program.
    floor: StepCost,
    traced: StepCost,
}

pub fn one_call(bench: &mut Bench) -> Result<()> {
    for (function, start) in [
        ("plain_callee", "saving a register"),
        ("padded_callee", LANDING_PAD),
    ] {
        let mut returns = Vec::new();
        let mut exits = Vec::new();
        for _ in 0..bench.round_count(15) {
            let job = start_calls(bench, function, "return")?;
            returns.push(measure_round(bench, &job, function, "return")?);
            job.finish()?;
            let job = start_calls(bench, function, "exits")?;
            exits.push(measure_round(bench, &job, function, "exits")?);
            job.finish()?;
        }

        let results = &mut bench.results;
        results.section(&format!("One probed call of a function that starts with {start}"));
        add_results(results, "return", &returns);
        add_results(results, "exits", &exits);
    }
    Ok(())
}

fn add_results(results: &mut Results, end: &str, rounds: &[ProbeRound]) {
    let label = |metric| format!("end = {end:?}: {metric}");
    let floor = rounds.iter().map(|round| round.added(round.floor));
    results.add(&label("floor"), floor, MICROSECONDS, Target::None);
    let traced = rounds.iter().map(|round| round.added(round.traced));
    results.add(&label("npu-trace"), traced, MICROSECONDS, Target::None);
    let ratios = rounds
        .iter()
        .map(|round| round.added(round.traced) / round.added(round.floor));
    results.add(&label("npu-trace / floor"), ratios, RATIO, Target::AtMost(1.25));
    let cpu_ratios = rounds.iter().map(ProbeRound::ratio_of_cpu_time);
    results.add(&label("the same in CPU time"), cpu_ratios, RATIO, Target::None);
}

impl ProbeRound {
    /// The microseconds that each call takes longer than untraced.
    fn added(&self, cost: StepCost) -> f64 {
        1e3 * (cost.median_wall - self.untraced.median_wall) / f64::from(CALLS_A_STEP)
    }

    fn ratio_of_cpu_time(&self) -> f64 {
        (self.traced.threads_cpu - self.untraced.threads_cpu)
            / (self.floor.threads_cpu - self.untraced.threads_cpu)
    }
}

fn start_calls(bench: &Bench, function: &str, end: &str) -> Result<Job> {
    let mut calls = command(
        job::programs().join("calls"),
        &format!("{function} {end} {CALLS_A_STEP}"),
    );
    Job::start(&mut calls, 1, bench.cores.job)
}

fn measure_round(bench: &Bench, job: &Job, function: &str, end: &str) -> Result<ProbeRound> {
    let untraced = job.measure(PERIOD / 3)?;
    let floor = job.measure_baseline(PERIOD)?;

    let catalogue = format!(
        "[[probe]]\nlibrary = 'calls'\nsymbol = '{function}'\nend = '{end}'\nreturns_status = true\n\
         args = [{{ name = 'argument', at = 1, as = 'u64' }}]\n"
    );
    fs::write("calls.toml", catalogue)?;
    let options = format!("--no-agent --level 1 --symbols calls.toml {EVERY_PROBE}");
    let window = PERIOD + SETTLING_TIME;
    let tracer = Tracer::record(job.pid(), &options, window, bench.cores.tracer)?;
    let slices = tracer.finish()?.summary.slices()?;
    let steady = tracer.steady_part(window)?;
    let calls = job.step_times(steady.clone()).len() as f64 * f64::from(CALLS_A_STEP);
    ensure!(
        slices >= calls,
        "npu-trace recorded {slices} slices of at least {calls} calls"
    );
    Ok(ProbeRound {
        untraced,
        floor,
        traced: job.cost(steady)?,
    })
}
