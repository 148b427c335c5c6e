//! What each option that looks inside the framework adds to a plain capture of real torch.

use std::time::Duration;

use anyhow::Result;

use super::context::Bench;
use super::job::Job;
use super::results::{MILLISECONDS, RATIO, Target};
use super::tracer::{CALIBRATION_TIME, EVERY_PROBE, Tracer};

const MEASURING_TIME: Duration = Duration::from_millis(250);
/// An option with a target needs more rounds, to show on which side of the target it is.
const ROUNDS_WITH_TARGET: usize = 21;
const ROUNDS: usize = 3;
const OPTIONS: [(&str, Target); 8] = [
    ("--with-stack", Target::AtMost(1.01)),
    ("--step-marker py:Job.train", Target::None),
    ("--level 1", Target::None),
    ("--record-shapes", Target::None),
    ("--with-flops", Target::None),
    ("--with-modules", Target::None),
    ("--profile-memory", Target::None),
    ("--aic-metrics PipeUtilization", Target::None),
];

/// The median step time with an option, and that of the captures just before and after it, in milliseconds.
struct StepTimes {
    level_0: f64,
    with_option: f64,
}

pub fn each_option(bench: &mut Bench) -> Result<()> {
    let job = Job::torch("", 1, bench.cores.job)?;
    let mut rounds_by_option = Vec::new();
    for (option, target) in OPTIONS {
        let round_count = match target {
            Target::None => ROUNDS,
            _ => ROUNDS_WITH_TARGET,
        };
        rounds_by_option.push(alternate(bench, &job, option, round_count)?);
    }
    job.finish()?;

    let results = &mut bench.results;
    results.section("Step time with an option / at level 0, real torch and torch_npu");
    let level_0 = rounds_by_option.iter().flatten().map(|times| times.level_0);
    results.add("step time at level 0", level_0, MILLISECONDS, Target::None);
    for ((option, target), rounds) in OPTIONS.into_iter().zip(rounds_by_option) {
        let ratios = rounds.iter().map(|times| times.with_option / times.level_0);
        results.add(option, ratios, RATIO, target);
    }
    Ok(())
}

/// Captures with the option and without it, in turns.
fn alternate(bench: &Bench, job: &Job, option: &str, round_count: usize) -> Result<Vec<StepTimes>> {
    let mut before = step_time(bench, job, "")?;
    bench.repeat(round_count, |_| {
        let with_option = step_time(bench, job, option)?;
        let after = step_time(bench, job, "")?;
        let level_0 = before.midpoint(after);
        before = after;
        Ok(StepTimes { level_0, with_option })
    })
}

fn step_time(bench: &Bench, job: &Job, option: &str) -> Result<f64> {
    // The job's Python has also compiled and run our code by the time that calibration ends.
    let window = CALIBRATION_TIME + MEASURING_TIME;
    let options = format!("{option} {EVERY_PROBE}");
    let tracer = Tracer::record(job.pid(), &options, window, bench.cores.tracer)?;
    tracer.finish()?;
    let end = tracer.steady_part(window)?.end;
    Ok(job.cost(end - MEASURING_TIME..end)?.median_wall)
}
