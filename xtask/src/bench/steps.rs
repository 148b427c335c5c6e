//! What level 0 adds to a step of the native trainer: while it waits, while it records, and after it has left.
//!
//! Two processes differ by more than the targets allow, so each ratio is between stretches of one process.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::Bench;
use super::cores::CoreSet;
use super::job::{Cost, HOST_BOUND, Job, NEARLY_EMPTY, REAL_SHAPED, SETTLING_TIME, Workload};
use super::report::{FINE_RATIO, MICROSECONDS, MILLISECONDS, PER_SECOND, RATIO, Target, Unit};
use super::tracer::{EVERY_PROBE, Tracer};

/// Whole steps of the real-shaped job are cut out of it.
const LONG_STRETCH: Duration = Duration::from_millis(1100);
const SHORT_STRETCH: Duration = Duration::from_millis(400);

struct Idle {
    untraced: Cost,
    waiting: Cost,
    detached: Cost,
}

struct Recording {
    untraced: Cost,
    floor: Cost,
    traced: Cost,
}

pub fn waiting(bench: &mut Bench) -> Result<()> {
    let rounds = |workload, stretch| -> Result<Vec<Idle>> {
        (0..bench.rounds(9))
            .map(|_| idle_round(bench, workload, stretch))
            .collect()
    };
    let (real, empty) = (
        rounds(REAL_SHAPED, LONG_STRETCH)?,
        rounds(NEARLY_EMPTY, SHORT_STRETCH / 2)?,
    );
    let report = &mut bench.report;
    report.section("The job's CPU time a step, outside the window");
    report.add(
        "untraced, real-shaped job",
        real.iter().map(|it| it.untraced.process),
        MILLISECONDS,
        Target::None,
    );
    let mut add = |state: &str, cost: fn(&Idle) -> Cost| {
        let ratios = real.iter().map(|it| cost(it).process / it.untraced.process);
        report.add(
            &format!("{state} / untraced"),
            ratios,
            FINE_RATIO,
            Target::AtMost(1.001),
        );
        let added = empty
            .iter()
            .map(|it| 1e3 * (cost(it).process - it.untraced.process));
        report.add(
            &format!("{state} - untraced, on a nearly empty step"),
            added,
            MICROSECONDS,
            Target::None,
        );
    };
    add("waiting", |it| it.waiting);
    add("detached", |it| it.detached);
    Ok(())
}

/// Only a fresh process is untraced, as the agent and libmspti stay loaded.
fn idle_round(bench: &Bench, workload: Workload, stretch: Duration) -> Result<Idle> {
    let job = Job::trainer(workload, bench.cores.job)?;
    let untraced = job.measure(stretch)?;

    let tracer = Tracer::attach(
        job.pid(),
        &format!("--start-step 1000000 {EVERY_PROBE}"),
        bench.cores.tracer,
    )?;
    tracer.logged("borrowed")?;
    let waiting = job.measure(stretch)?;
    ensure!(
        tracer.process.exit().is_none(),
        tracer.process.complaint("did not wait")
    );
    tracer.process.signal(libc::SIGINT);
    tracer.process.wait()?;

    Tracer::record(job.pid(), EVERY_PROBE, SETTLING_TIME, bench.cores.tracer)?.finish()?;
    let detached = job.measure(stretch)?;
    job.finish()?;
    Ok(Idle {
        untraced,
        waiting,
        detached,
    })
}

pub fn real_shaped(bench: &mut Bench) -> Result<()> {
    let rounds = recording_rounds(
        bench,
        REAL_SHAPED,
        LONG_STRETCH,
        9,
        (bench.cores.job, bench.cores.tracer),
    )?;
    bench.report.section("Level 0, real-shaped job");
    compare(bench, &rounds, REAL_SHAPED, Target::None, (FINE_RATIO, 1.005));
    Ok(())
}

pub fn host_bound(bench: &mut Bench) -> Result<()> {
    let placements = [
        (
            "the tracer on a core of its own",
            (bench.cores.job, bench.cores.tracer),
        ),
        (
            "job and tracer sharing all cores",
            (bench.cores.all, bench.cores.all),
        ),
    ];
    for (placement, cores) in placements {
        let rounds = recording_rounds(bench, HOST_BOUND, SHORT_STRETCH, 9, cores)?;
        bench
            .report
            .section(&format!("Level 0, host-bound job, {placement}"));
        compare(
            bench,
            &rounds,
            HOST_BOUND,
            Target::AtLeast(50_000.0),
            (RATIO, 1.03),
        );
    }
    Ok(())
}

/// The floor and npu-trace take turns at going first.
fn recording_rounds(
    bench: &Bench,
    workload: Workload,
    stretch: Duration,
    rounds: usize,
    (job_cores, tracer_cores): (CoreSet, CoreSet),
) -> Result<Vec<Recording>> {
    let round = |number: usize| {
        let job = Job::trainer_with_floor(workload, job_cores)?;
        let untraced = job.measure(stretch)?;
        // Calibration lasts until a step has ended.
        let window = stretch + SETTLING_TIME + Duration::from_secs_f64(untraced.wall / 1e3);
        let trace = || {
            let tracer = Tracer::record(job.pid(), EVERY_PROBE, window, tracer_cores)?;
            tracer.finish()?;
            job.cost(tracer.steady_part(window)?)
        };
        let traced_first = number.is_multiple_of(2).then(trace).transpose()?;
        let floor = job.measure_baseline(stretch)?;
        let traced = traced_first.map_or_else(trace, Ok)?;
        job.finish()?;
        Ok(Recording {
            untraced,
            floor,
            traced,
        })
    };
    (0..bench.rounds(rounds)).map(round).collect()
}

fn compare(
    bench: &mut Bench,
    rounds: &[Recording],
    workload: Workload,
    rate: Target,
    (unit, limit): (Unit, f64),
) {
    let report = &mut bench.report;
    let rates = rounds
        .iter()
        .map(|it| 1e3 * f64::from(workload.kernels) / it.untraced.wall);
    report.add("kernels launched, untraced", rates, PER_SECOND, rate);
    let mut ratio = |what, figure: fn(&Recording) -> f64, target| {
        report.add(what, rounds.iter().map(figure), unit, target);
    };
    ratio(
        "step time / floor",
        |it| it.traced.wall / it.floor.wall,
        Target::AtMost(limit),
    );
    ratio(
        "step time / untraced",
        |it| it.traced.wall / it.untraced.wall,
        Target::None,
    );
    ratio(
        "the floor's step time / untraced",
        |it| it.floor.wall / it.untraced.wall,
        Target::None,
    );
    ratio(
        "CPU time of the job's threads / floor",
        |it| it.traced.threads / it.floor.threads,
        Target::None,
    );
    ratio(
        "the same with MSPTI's and the agent's / floor",
        |it| it.traced.process / it.floor.process,
        Target::None,
    );
}
