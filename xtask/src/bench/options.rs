//! What each option that looks inside the framework adds to a plain capture of real torch.

use std::time::Duration;

use anyhow::Result;

use super::context::Bench;
use super::job::Job;
use super::results::{MILLISECONDS, RATIO, Target};
use super::tracer::{CALIBRATION_TIME, EVERY_PROBE, Tracer};

const MEASURING_TIME: Duration = Duration::from_millis(250);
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
    let rounds = bench.repeat(3, |_| measure_round(bench, &job))?;
    job.finish()?;

    let results = &mut bench.results;
    results.section("Step time with an option / at level 0, real torch and torch_npu");
    let level_0 = rounds.iter().flatten().map(|times| times.level_0);
    results.add("step time at level 0", level_0, MILLISECONDS, Target::None);
    for (index, (option, target)) in OPTIONS.into_iter().enumerate() {
        let ratios = rounds
            .iter()
            .map(|round| round[index].with_option / round[index].level_0);
        results.add(option, ratios, RATIO, target);
    }
    Ok(())
}

/// Returns the times for each of [`OPTIONS`].
fn measure_round(bench: &Bench, job: &Job) -> Result<Vec<StepTimes>> {
    let mut round = Vec::new();
    let mut before = step_time(bench, job, "")?;
    for (option, _) in OPTIONS {
        let with_option = step_time(bench, job, option)?;
        let after = step_time(bench, job, "")?;
        round.push(StepTimes {
            level_0: before.midpoint(after),
            with_option,
        });
        before = after;
    }
    Ok(round)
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
