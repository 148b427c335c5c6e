//! The norms of all gradients, before and after reduction, beside msprobe's Monitor in the same process.

use std::time::Duration;

use anyhow::Result;

use super::context::Bench;
use super::job::Job;
use super::results::{MILLISECONDS, RATIO, Target, Unit};
use super::statistics::Estimate;
use super::tracer::Tracer;

/// The median step time with no tool and with each, in milliseconds.
struct TensorRound {
    alone: f64,
    ours: f64,
    msprobe: f64,
}

pub fn gradients(bench: &mut Bench) -> Result<()> {
    // The statistics cost the same whatever the batch, and stand out from the noise only when it is small.
    let heavy = measure_rounds(bench, 512, Duration::from_millis(2600), 3)?;
    let light = measure_rounds(bench, 1, Duration::from_millis(500), 7)?;
    let heavy_step = Estimate::of(heavy.iter().map(|round| round.alone)).median;

    let results = &mut bench.results;
    results.section("tensors --grads, a transformer on the CPU");
    results.add(
        "a compute-bound step",
        heavy.iter().map(|round| round.alone),
        MILLISECONDS,
        Target::None,
    );
    results.add(
        "with the statistics / without",
        heavy.iter().map(|round| round.ours / round.alone),
        RATIO,
        Target::None,
    );
    results.add(
        "with msprobe / without",
        heavy.iter().map(|round| round.msprobe / round.alone),
        RATIO,
        Target::None,
    );
    let added = || light.iter().map(|round| round.ours - round.alone);
    results.add(
        "time added, with a batch of one",
        added(),
        MILLISECONDS,
        Target::None,
    );
    results.add(
        "that, of the compute-bound step",
        added().map(|time| 100.0 * time / heavy_step),
        Unit::new("%", 2),
        Target::AtMost(1.0),
    );
    let shares = light
        .iter()
        .map(|round| (round.ours - round.alone) / (round.msprobe - round.alone));
    results.add(
        "that / the time that msprobe adds",
        shares,
        RATIO,
        Target::AtMost(1.0),
    );
    Ok(())
}

fn measure_rounds(bench: &Bench, batch: u32, period: Duration, count: usize) -> Result<Vec<TensorRound>> {
    let job = Job::tensors(&format!("--width 256 --batch {batch}"), bench.cores.job)?;
    let median_step = || Estimate::of(job.step_times(job.observe(period))).median;
    let rounds = bench.repeat(count, |number| {
        let alone = median_step();
        let arguments = format!("tensors --duration 1h -o tensors-{batch}-{number}");
        let tracer = Tracer::watch(&arguments, &job.pids, "sampled step", bench.cores.tracer)?;
        let ours = median_step();
        tracer.interrupt()?;
        job.switch_baseline("on")?;
        let msprobe = median_step();
        job.switch_baseline("off")?;
        Ok(TensorRound { alone, ours, msprobe })
    })?;
    job.finish()?;
    Ok(rounds)
}
