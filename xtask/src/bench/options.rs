//! What each option that looks inside the framework adds to a plain capture of real torch.

use std::time::Duration;

use anyhow::Result;

use super::Bench;
use super::job::{Cost, Job, SETTLING_TIME};
use super::report::{MILLISECONDS, RATIO, Target};
use super::tracer::{EVERY_PROBE, Tracer};

const STRETCH: Duration = Duration::from_millis(400);
/// For the job's Python to compile and run our code.
const BRIDGE_TIME: Duration = Duration::from_millis(400);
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

pub fn each(bench: &mut Bench) -> Result<()> {
    let job = Job::torch("", 1, bench.cores.job)?;
    let round = |_| {
        OPTIONS
            .iter()
            .map(|(option, _)| Ok((cost(bench, &job, "")?, cost(bench, &job, option)?)))
            .collect()
    };
    let rounds: Vec<Vec<(Cost, Cost)>> = (0..bench.rounds(5)).map(round).collect::<Result<_>>()?;
    job.finish()?;

    bench
        .report
        .section("Step time with an option / at level 0, real torch and torch_npu");
    bench.report.add(
        "step time at level 0",
        rounds.iter().flatten().map(|it| it.0.wall),
        MILLISECONDS,
        Target::None,
    );
    for (nth, (option, target)) in OPTIONS.into_iter().enumerate() {
        bench.report.add(
            option,
            rounds.iter().map(|it| it[nth].1.wall / it[nth].0.wall),
            RATIO,
            target,
        );
    }
    Ok(())
}

fn cost(bench: &Bench, job: &Job, option: &str) -> Result<Cost> {
    let window = STRETCH
        + SETTLING_TIME
        + if option.is_empty() {
            Duration::ZERO
        } else {
            BRIDGE_TIME
        };
    let tracer = Tracer::record(
        job.pid(),
        &format!("{option} {EVERY_PROBE}"),
        window,
        bench.cores.tracer,
    )?;
    tracer.finish()?;
    let end = tracer.steady_part(window)?.end;
    job.cost(end - STRETCH..end)
}
