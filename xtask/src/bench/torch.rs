//! Captures of real torch and torch_npu, beside torch_npu.profiler in the same process.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::context::Bench;
use super::job::{Job, SETTLING_TIME, StepCost};
use super::results::{MILLISECONDS, RATIO, Target};
use super::statistics::Estimate;
use super::tracer::{CALIBRATION_TIME, EVERY_PROBE, Tracer};

/// The machine's speed drifts, so many short rounds say more than a few long ones.
const ROUNDS: usize = 15;
/// A step that is later than this counts as a pause. It is the limit for holding a thread.
const MAX_DELAY_MS: f64 = 2.0;

/// What npu-trace is compared with the profiler on.
#[derive(Clone, Copy)]
struct Comparison {
    title: &'static str,
    options: &'static str,
    /// How long each variant is measured in a round.
    period: Duration,
    /// How long a capture needs before its cost is steady.
    warm_up: Duration,
    /// For the time that npu-trace adds to a step, over what the profiler adds.
    target: Target,
    /// For the longest delay of a step at the start and at the end.
    delay_target: Target,
}

const LEVEL_1: Comparison = Comparison {
    title: "Level 1, real torch and torch_npu",
    options: "--level 1",
    period: Duration::from_millis(200),
    warm_up: SETTLING_TIME,
    target: Target::AtMost(0.5),
    delay_target: Target::AtMost(MAX_DELAY_MS),
};
/// This is the floor for level 1. Most of it is the stand-in's MSPTI, which the profiler does not start.
const LEVEL_0: Comparison = Comparison {
    title: "Level 0, real torch and torch_npu",
    options: "",
    warm_up: CALIBRATION_TIME,
    target: Target::None,
    delay_target: Target::None,
    ..LEVEL_1
};
const SHAPES: Comparison = Comparison {
    title: "--record-shapes, beside the profiler with shapes",
    options: "--record-shapes",
    target: Target::AtMost(0.7),
    delay_target: Target::None,
    ..LEVEL_1
};
const TRAINER_AT_LEVEL_0: Comparison = Comparison {
    title: "Level 0, a transformer under Hugging Face's Trainer",
    period: Duration::from_millis(400),
    ..LEVEL_0
};
const TRAINER_AT_LEVEL_1: Comparison = Comparison {
    title: "Level 1, a transformer under Hugging Face's Trainer",
    period: Duration::from_millis(400),
    delay_target: Target::None,
    ..LEVEL_1
};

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

pub fn small_model(bench: &mut Bench) -> Result<()> {
    for (job_options, comparison) in [("", LEVEL_0), ("", LEVEL_1), ("--record-shapes", SHAPES)] {
        let job = Job::torch(job_options, 1, bench.cores.job)?;
        compare(bench, &job, comparison)?;
        job.finish()?;
    }
    Ok(())
}

pub fn trainer(bench: &mut Bench) -> Result<()> {
    let job = Job::transformer(bench.cores.job)?;
    compare(bench, &job, TRAINER_AT_LEVEL_0)?;
    compare(bench, &job, TRAINER_AT_LEVEL_1)?;
    job.finish()
}

impl TorchRound {
    fn added(&self, tool: &ToolCost) -> f64 {
        tool.cost.median_wall - self.untraced.median_wall
    }
}

fn compare(bench: &mut Bench, job: &Job, comparison: Comparison) -> Result<()> {
    let rounds = bench.repeat(ROUNDS, |number| measure_round(bench, job, comparison, number))?;

    bench.results.section(comparison.title);
    let mut add = |label, metric: fn(&TorchRound) -> f64, unit, target| {
        bench.results.add(label, rounds.iter().map(metric), unit, target);
    };
    add(
        "median step time, untraced",
        |round| round.untraced.median_wall,
        MILLISECONDS,
        Target::None,
    );
    add(
        "median step time / untraced",
        |round| round.tracer.cost.median_wall / round.untraced.median_wall,
        RATIO,
        Target::None,
    );
    add(
        "the profiler's / untraced",
        |round| round.profiler.cost.median_wall / round.untraced.median_wall,
        RATIO,
        Target::None,
    );
    add(
        "time added / what the profiler adds",
        |round| round.added(&round.tracer) / round.added(&round.profiler),
        RATIO,
        comparison.target,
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
        comparison.delay_target,
    );
    add(
        "longest delay at the end",
        |round| round.tracer.delay_at_end,
        MILLISECONDS,
        comparison.delay_target,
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
    Ok(())
}

fn measure_round(bench: &Bench, job: &Job, comparison: Comparison, number: usize) -> Result<TorchRound> {
    // The two tools take turns at going first. The untraced period is between them, and so next to both.
    let is_tracer_first = number.is_multiple_of(2);
    let measure_tool = |is_tracer| match is_tracer {
        true => trace(bench, job, comparison),
        false => profile(job, comparison),
    };
    let first = measure_tool(is_tracer_first)?;
    let period = job.observe(comparison.period);
    let second = measure_tool(!is_tracer_first)?;
    let (tracer, profiler) = if is_tracer_first {
        (first, second)
    } else {
        (second, first)
    };
    Ok(TorchRound {
        untraced: job.cost(period.clone())?,
        noise: delay(job, &period, period.clone()),
        profiler,
        tracer,
    })
}

fn trace(bench: &Bench, job: &Job, comparison: Comparison) -> Result<ToolCost> {
    let options = format!("{} {EVERY_PROBE}", comparison.options);
    let window = comparison.warm_up + comparison.period;
    let tracer = Tracer::record(job.pid(), &options, window, bench.cores.tracer)?;
    let gone = job.await_step(tracer.finish()?.exit.at)?;
    let end = tracer.steady_part(window)?.end;
    let steady = end - comparison.period..end;
    let start = tracer.process.started..tracer.time_of("armed")? + SETTLING_TIME;
    tool_cost(job, start, steady, end..gone)
}

fn profile(job: &Job, comparison: Comparison) -> Result<ToolCost> {
    let start = job.switch_baseline("on")?;
    let steady = job.observe(comparison.period);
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
