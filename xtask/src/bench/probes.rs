//! What one call costs its thread when entry and return are recorded: by an empty BPF program, by npu-trace,
//! and by bpftrace. Each records, or would, the thread, both times, one argument and the result.

use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::context::Bench;
use super::job::{self, Job, SETTLING_TIME, StepCost};
use super::process::Process;
use super::results::{MICROSECONDS, RATIO, Results, Target, Unit};
use super::tracer::{EVERY_PROBE, Tracer};
use crate::shell::command;

const CALLS_A_STEP: u32 = 500;
const PERIOD: Duration = Duration::from_millis(250);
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
        let mut bpftrace_costs = Vec::new();
        for _ in 0..bench.round_count(6) {
            let job = start_calls(bench, function, "return")?;
            let round = measure_round(bench, &job, function, "return")?;
            bpftrace_costs.push(round.added(under_bpftrace(bench, &job, function)?));
            returns.push(round);
            job.finish()?;
            let job = start_calls(bench, function, "exits")?;
            exits.push(measure_round(bench, &job, function, "exits")?);
            job.finish()?;
        }

        let results = &mut bench.results;
        results.section(&format!("One probed call of a function that starts with {start}"));
        results.add("bpftrace", bpftrace_costs.clone(), MICROSECONDS, Target::None);
        add_results(results, "return", &returns, &bpftrace_costs);
        add_results(results, "exits", &exits, &bpftrace_costs);
    }
    Ok(())
}

fn add_results(results: &mut Results, end: &str, rounds: &[ProbeRound], bpftrace_costs: &[f64]) {
    let label = |metric| format!("end = {end:?}: {metric}");
    let floor = rounds.iter().map(|round| round.added(round.floor));
    results.add(&label("floor"), floor, MICROSECONDS, Target::None);
    let traced = rounds.iter().map(|round| round.added(round.traced));
    results.add(&label("npu-trace"), traced.clone(), MICROSECONDS, Target::None);
    let ratios = rounds
        .iter()
        .map(|round| round.added(round.traced) / round.added(round.floor));
    results.add(&label("npu-trace / floor"), ratios, RATIO, Target::AtMost(1.25));
    let cpu_ratios = rounds.iter().map(ProbeRound::ratio_of_cpu_time);
    results.add(&label("the same in CPU time"), cpu_ratios, RATIO, Target::None);
    let gains = bpftrace_costs
        .iter()
        .zip(traced)
        .map(|(theirs, ours)| theirs / ours);
    results.add(
        &label("bpftrace / npu-trace"),
        gains,
        Unit::new("x", 1),
        Target::AtLeast(5.0),
    );
}

impl ProbeRound {
    /// The microseconds that each call takes longer than untraced.
    fn added(&self, cost: StepCost) -> f64 {
        1e3 * (cost.wall - self.untraced.wall) / f64::from(CALLS_A_STEP)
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
    let untraced = job.measure(PERIOD / 5)?;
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

/// bpftrace prints one line for each call, which is cheaper than one for each probe.
fn under_bpftrace(bench: &Bench, job: &Job, function: &str) -> Result<StepCost> {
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
    let cost = job.measure(PERIOD);
    bpftrace.signal(libc::SIGINT);
    bpftrace.wait_for_success()?;
    cost
}
