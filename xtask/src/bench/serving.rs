//! What `monitor` and `attach` cost a server, whose steps are short and whose users wait for each of them.

use std::time::Duration;

use anyhow::Result;

use super::context::Bench;
use super::job::{Job, SETTLING_TIME};
use super::results::{FINE_RATIO, MILLISECONDS, Target};
use super::statistics::Estimate;
use super::torch::delay;
use super::tracer::{CALIBRATION_TIME, Tracer};

const PERIOD: Duration = Duration::from_millis(1500);
/// The monitor is started this often on each server, and measured for this long.
const ALTERNATIONS: usize = 3;
const SHORT_PERIOD: Duration = Duration::from_millis(400);
const MAX_DELAY_MS: f64 = 5.0;

/// The measurements on one new server, in milliseconds.
struct ServingRound {
    alternations: Vec<MedianSteps>,
    /// The delay that the machine causes by itself.
    noise: f64,
    /// From the start of the first command on this server, until it records.
    delay_of_attaching: f64,
    delay_of_leaving: f64,
}

/// The median step under the monitor, and the mean of those just before and after it, in milliseconds.
struct MedianSteps {
    untraced: f64,
    monitored: f64,
}

pub fn decode_steps(bench: &mut Bench) -> Result<()> {
    let rounds = bench.repeat(9, |_| measure_round(bench))?;

    let results = &mut bench.results;
    results.section("A server that replays graphs, real torch and torch_npu");
    let alternations = || rounds.iter().flat_map(|round| &round.alternations);
    let untraced = alternations().map(|steps| steps.untraced);
    results.add(
        "median decode step, untraced",
        untraced,
        MILLISECONDS,
        Target::None,
    );
    let ratios = alternations().map(|steps| steps.monitored / steps.untraced);
    results.add(
        "under monitor / untraced",
        ratios,
        FINE_RATIO,
        Target::AtMost(1.01),
    );

    let mut add = |label, metric: fn(&ServingRound) -> f64, unit, target| {
        results.add(label, rounds.iter().map(metric), unit, target);
    };
    let brief = Target::AtMost(MAX_DELAY_MS);
    add(
        "longest delay of a step, untraced",
        |round| round.noise,
        MILLISECONDS,
        Target::None,
    );
    add(
        "longest delay by the first attach",
        |round| round.delay_of_attaching,
        MILLISECONDS,
        brief,
    );
    add(
        "longest delay at its end",
        |round| round.delay_of_leaving,
        MILLISECONDS,
        brief,
    );
    Ok(())
}

fn measure_round(bench: &Bench) -> Result<ServingRound> {
    let job = Job::server(bench.cores.job)?;

    let quiet = job.observe(PERIOD);
    let window = PERIOD / 2 + SETTLING_TIME;
    let tracer = Tracer::record(job.pid(), "", window, bench.cores.tracer)?;
    let gone = job.await_step(tracer.finish()?.exit.at)?;
    let recording = tracer.steady_part(window)?;

    let round = ServingRound {
        alternations: bench.repeat(ALTERNATIONS, |_| alternate(bench, &job))?,
        noise: delay(&job, &quiet, quiet.clone()),
        delay_of_attaching: delay(&job, &quiet, tracer.process.started..recording.start),
        delay_of_leaving: delay(&job, &quiet, recording.end..gone),
    };
    job.finish()?;
    Ok(round)
}

fn alternate(bench: &Bench, job: &Job) -> Result<MedianSteps> {
    let median_step = || Estimate::of(job.step_times(job.observe(SHORT_PERIOD))).median;
    let before = median_step();
    let arguments = "monitor --json --report-interval-s 0.5";
    let monitor = Tracer::watch(arguments, &job.pids, r#""decode":"#, bench.cores.tracer)?;
    job.observe(CALIBRATION_TIME);
    let monitored = median_step();
    monitor.interrupt()?;
    Ok(MedianSteps {
        untraced: before.midpoint(median_step()),
        monitored,
    })
}
