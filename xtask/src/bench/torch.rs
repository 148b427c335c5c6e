//! Level 1 on real torch and torch_npu, beside torch_npu.profiler in the same process.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::context::Bench;
use super::job::{Job, SETTLING_TIME, StepCost};
use super::results::{MILLISECONDS, RATIO, Target};
use super::statistics::Estimate;
use super::tracer::{EVERY_PROBE, Tracer};

const PERIOD: Duration = Duration::from_millis(600);
/// A step that is later than this counts as a pause. It is the limit for holding a thread.
const MAX_DELAY_MS: f64 = 2.0;

/// The measurements of one round: with no tool, and with each.
struct TorchRound {
    untraced: StepCost,
    /// The delay that the machine causes by itself.
    noise: f64,
    profiler: ToolCost,
    tracer: ToolCost,
}

/// What one tool costs from its start to its end.
struct ToolCost {
    cost: StepCost,
    /// By how much the longest step exceeded a usual recorded one, in milliseconds.
    delay_at_start: f64,
    delay_at_end: f64,
}

pub fn level_1(bench: &mut Bench) -> Result<()> {
    let job = Job::torch("", 1, bench.cores.job)?;
    let rounds = bench.repeat(11, |number| measure_round(bench, &job, number))?;
    job.finish()?;

    bench.results.section("Level 1, real torch and torch_npu");
    let mut add = |label, metric: fn(&TorchRound) -> f64, unit, target| {
        bench.results.add(label, rounds.iter().map(metric), unit, target);
    };
    let less = Target::AtMost(1.0);
    let no_pause = Target::AtMost(MAX_DELAY_MS);
    add(
        "step time, untraced",
        |round| round.untraced.wall,
        MILLISECONDS,
        Target::None,
    );
    add(
        "step time / untraced",
        |round| round.tracer.cost.wall / round.untraced.wall,
        RATIO,
        Target::None,
    );
    add(
        "the profiler's / untraced",
        |round| round.profiler.cost.wall / round.untraced.wall,
        RATIO,
        Target::None,
    );
    add(
        "step time / the profiler's",
        |round| round.tracer.cost.wall / round.profiler.cost.wall,
        RATIO,
        less,
    );
    add(
        "CPU time of the job's threads / the profiler's",
        |round| round.tracer.cost.threads_cpu / round.profiler.cost.threads_cpu,
        RATIO,
        less,
    );
    add(
        "longest delay of a step, untraced",
        |round| round.noise,
        MILLISECONDS,
        Target::None,
    );
    add(
        "longest delay at the start",
        |round| round.tracer.delay_at_start,
        MILLISECONDS,
        no_pause,
    );
    add(
        "longest delay at the end",
        |round| round.tracer.delay_at_end,
        MILLISECONDS,
        no_pause,
    );
    add(
        "the profiler's at the start",
        |round| round.profiler.delay_at_start,
        MILLISECONDS,
        Target::None,
    );
    add(
        "the profiler's at the end",
        |round| round.profiler.delay_at_end,
        MILLISECONDS,
        Target::None,
    );
    let first = [rounds[0].tracer.delay_at_start];
    bench.results.add(
        "longest delay while the agent is first loaded",
        first,
        MILLISECONDS,
        no_pause,
    );
    Ok(())
}

fn measure_round(bench: &Bench, job: &Job, number: usize) -> Result<TorchRound> {
    let period = job.observe(PERIOD);
    let untraced = job.cost(period.clone())?;
    let noise = delay(job, &period, period.clone());
    // The two tools take turns at going first.
    let profiler;
    let tracer;
    if number.is_multiple_of(2) {
        tracer = trace(bench, job)?;
        profiler = profile(job)?;
    } else {
        profiler = profile(job)?;
        tracer = trace(bench, job)?;
    }
    Ok(TorchRound {
        untraced,
        noise,
        profiler,
        tracer,
    })
}

fn trace(bench: &Bench, job: &Job) -> Result<ToolCost> {
    let options = format!("--level 1 {EVERY_PROBE}");
    let window = PERIOD + SETTLING_TIME;
    let tracer = Tracer::record(job.pid(), &options, window, bench.cores.tracer)?;
    let gone = job.await_step(tracer.finish()?.exit.at)?;
    let steady = tracer.steady_part(window)?;
    tool_cost(
        job,
        tracer.process.started..steady.start,
        steady.clone(),
        steady.end..gone,
    )
}

fn profile(job: &Job) -> Result<ToolCost> {
    let start = job.switch_baseline("on")?;
    let steady = job.observe(PERIOD);
    tool_cost(job, start, steady, job.switch_baseline("off")?)
}

fn tool_cost(
    job: &Job,
    start: Range<Instant>,
    steady: Range<Instant>,
    end: Range<Instant>,
) -> Result<ToolCost> {
    let cost = job.cost(steady.clone())?;
    Ok(ToolCost {
        cost,
        delay_at_start: delay(job, &steady, start),
        delay_at_end: delay(job, &steady, end),
    })
}

/// By how much the longest step of `period` exceeds the median one of `usual`, which must have steps.
pub fn delay(job: &Job, usual: &Range<Instant>, period: Range<Instant>) -> f64 {
    let longest = job.step_times(period).into_iter().fold(f64::NAN, f64::max);
    longest - Estimate::of(job.step_times(usual.clone())).median
}
