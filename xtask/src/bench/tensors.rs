//! The norms of all gradients, before and after reduction, beside msprobe's Monitor in the same process.

use std::time::Duration;

use anyhow::Result;

use super::Bench;
use super::job::Job;
use super::report::{MILLISECONDS, RATIO, Target, Unit};
use super::statistics::Estimate;
use super::tracer::Tracer;

/// The median step, in milliseconds.
struct Round {
    alone: f64,
    ours: f64,
    msprobe: f64,
}

pub fn gradients(bench: &mut Bench) -> Result<()> {
    // The statistics cost the same whatever the batch, and stand out from the noise only when it is small.
    let (heavy, light) = (rounds(bench, 512, 2600, 3)?, rounds(bench, 1, 500, 7)?);
    let step = Estimate::of(heavy.iter().map(|it| it.alone)).median;

    let report = &mut bench.report;
    report.section("tensors --grads, a transformer on the CPU");
    report.add(
        "a compute-bound step",
        heavy.iter().map(|it| it.alone),
        MILLISECONDS,
        Target::None,
    );
    report.add(
        "with the statistics / without",
        heavy.iter().map(|it| it.ours / it.alone),
        RATIO,
        Target::None,
    );
    report.add(
        "with msprobe / without",
        heavy.iter().map(|it| it.msprobe / it.alone),
        RATIO,
        Target::None,
    );
    let added = || light.iter().map(|it| it.ours - it.alone);
    report.add(
        "time added, with a batch of one",
        added(),
        MILLISECONDS,
        Target::None,
    );
    report.add(
        "that, of the compute-bound step",
        added().map(|it| 100.0 * it / step),
        Unit("%", 2),
        Target::AtMost(1.0),
    );
    let shares = light
        .iter()
        .map(|it| (it.ours - it.alone) / (it.msprobe - it.alone));
    report.add(
        "that / the time that msprobe adds",
        shares,
        RATIO,
        Target::AtMost(1.0),
    );
    Ok(())
}

fn rounds(bench: &Bench, batch: u32, milliseconds: u64, count: usize) -> Result<Vec<Round>> {
    let job = Job::tensors(&format!("--width 256 --batch {batch}"), bench.cores.job)?;
    let step = || Estimate::of(job.step_times(job.observe(Duration::from_millis(milliseconds)))).median;
    let round = |round| {
        let alone = step();
        let arguments = format!("tensors --duration 1h -o tensors-{batch}-{round}");
        let tracer = Tracer::watch(&arguments, &job.pids, "sampled step", bench.cores.tracer)?;
        let ours = step();
        tracer.interrupt()?;
        job.switch_baseline("on")?;
        let msprobe = step();
        job.switch_baseline("off").map(|_| Round { alone, ours, msprobe })
    };
    let rounds = (0..bench.rounds(count)).map(round).collect();
    job.finish().and(rounds)
}
