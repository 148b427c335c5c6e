//! What level 0 adds to a step of the native trainer: while it waits, while it records, and after it has left.
//!
//! Two processes differ by more than the targets allow, so each ratio is between periods of one process.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::context::Bench;
use super::cores::CoreSet;
use super::job::{HOST_BOUND, Job, NEARLY_EMPTY, REAL_SHAPED, SETTLING_TIME, StepCost, Workload};
use super::results::{FINE_RATIO, MICROSECONDS, MILLISECONDS, PER_SECOND, RATIO, Results, Target, Unit};
use super::tracer::{CALIBRATION_TIME, EVERY_PROBE, Tracer};

const ROUNDS: usize = 9;
/// A host-bound job is as fast as the machine, whose speed drifts.
const HOST_BOUND_ROUNDS: usize = 25;
/// These rounds are short, and the target is only a few microseconds.
const EMPTY_STEP_ROUNDS: usize = 31;
/// This is 0.1% of the CPU time of the real-shaped job's step.
const MAX_IDLE_MICROSECONDS: f64 = 13.0;
/// This holds several whole steps of the real-shaped job.
const LONG_PERIOD: Duration = Duration::from_millis(1100);
const SHORT_PERIOD: Duration = Duration::from_millis(300);

/// The cost of a step outside the window, in one process.
struct IdleRound {
    untraced: StepCost,
    waiting: StepCost,
    detached: StepCost,
}

/// The cost of a step inside the window, in one process.
struct RecordingRound {
    untraced: StepCost,
    /// With an MSPTI client that throws the records away, which is the least that any tracer costs.
    floor: StepCost,
    /// In the first second, in which every operator is followed through the task queue.
    calibrating: StepCost,
    traced: StepCost,
}

/// The cores on which the job and the tracer run.
#[derive(Clone, Copy)]
struct Placement {
    job: CoreSet,
    tracer: CoreSet,
}

impl Placement {
    fn separate(bench: &Bench) -> Self {
        Self {
            job: bench.cores.job,
            tracer: bench.cores.tracer,
        }
    }

    fn shared(bench: &Bench) -> Self {
        Self {
            job: bench.cores.all,
            tracer: bench.cores.all,
        }
    }
}

pub fn waiting(bench: &mut Bench) -> Result<()> {
    let real = bench.repeat(ROUNDS, |_| idle_round(bench, REAL_SHAPED, LONG_PERIOD))?;
    let empty = bench.repeat(EMPTY_STEP_ROUNDS, |_| {
        idle_round(bench, NEARLY_EMPTY, SHORT_PERIOD / 2)
    })?;

    let results = &mut bench.results;
    results.section("The job's CPU time a step, outside the window");
    let untraced = real.iter().map(|round| round.untraced.process_cpu);
    results.add("untraced, real-shaped job", untraced, MILLISECONDS, Target::None);

    let mut add_state = |state: &str, cost: fn(&IdleRound) -> StepCost| {
        let label = format!("{state} / untraced");
        let ratios = real
            .iter()
            .map(|round| cost(round).process_cpu / round.untraced.process_cpu);
        results.add(&label, ratios, FINE_RATIO, Target::None);

        let label = format!("{state} - untraced, on a nearly empty step");
        let added = empty
            .iter()
            .map(|round| 1e3 * (cost(round).process_cpu - round.untraced.process_cpu));
        results.add(&label, added, MICROSECONDS, Target::AtMost(MAX_IDLE_MICROSECONDS));
    };
    add_state("waiting", |round| round.waiting);
    add_state("detached", |round| round.detached);
    Ok(())
}

/// Only a fresh process is untraced, as the agent and libmspti stay loaded.
fn idle_round(bench: &Bench, workload: Workload, period: Duration) -> Result<IdleRound> {
    let job = Job::trainer(workload, bench.cores.job)?;
    let untraced = job.measure(period)?;

    let options = format!("--start-step 1000000 {EVERY_PROBE}");
    let tracer = Tracer::attach(job.pid(), &options, bench.cores.tracer)?;
    tracer.logged("borrowed")?;
    let waiting = job.measure(period)?;
    ensure!(
        tracer.process.exit().is_none(),
        tracer.process.error_message("did not wait")
    );
    tracer.process.signal(libc::SIGINT);
    tracer.process.wait()?;

    Tracer::record(job.pid(), EVERY_PROBE, SETTLING_TIME, bench.cores.tracer)?.finish()?;
    let detached = job.measure(period)?;
    job.finish()?;
    Ok(IdleRound {
        untraced,
        waiting,
        detached,
    })
}

pub fn real_shaped(bench: &mut Bench) -> Result<()> {
    let rounds = recording_rounds(
        bench,
        ROUNDS,
        REAL_SHAPED,
        LONG_PERIOD,
        Placement::separate(bench),
    )?;
    let results = &mut bench.results;
    results.section("Level 0, real-shaped job");
    add_launch_rate(results, &rounds, REAL_SHAPED, Target::None);
    add_ratios(results, &rounds, FINE_RATIO, Target::AtMost(1.005));
    Ok(())
}

pub fn host_bound(bench: &mut Bench) -> Result<()> {
    let placements = [
        ("the tracer on a core of its own", Placement::separate(bench)),
        ("job and tracer sharing all cores", Placement::shared(bench)),
    ];
    for (description, placement) in placements {
        let rounds = recording_rounds(bench, HOST_BOUND_ROUNDS, HOST_BOUND, SHORT_PERIOD, placement)?;
        let results = &mut bench.results;
        results.section(&format!("Level 0, host-bound job, {description}"));
        add_launch_rate(results, &rounds, HOST_BOUND, Target::AtLeast(50_000.0));
        add_ratios(results, &rounds, RATIO, Target::AtMost(1.03));
    }
    Ok(())
}

fn recording_rounds(
    bench: &Bench,
    round_count: usize,
    workload: Workload,
    period: Duration,
    placement: Placement,
) -> Result<Vec<RecordingRound>> {
    bench.repeat(round_count, |_| {
        let job = Job::trainer_with_floor(workload, placement.job)?;
        let untraced = job.measure(period)?;
        // The floor is measured on both sides of the capture, which cancels a steady drift.
        let floor_before = job.measure_baseline(period)?;
        let window = CALIBRATION_TIME + period;
        let tracer = Tracer::record(job.pid(), EVERY_PROBE, window, placement.tracer)?;
        tracer.finish()?;
        let floor_after = job.measure_baseline(period)?;
        let settled = tracer.time_of("armed")? + SETTLING_TIME;
        let round = RecordingRound {
            untraced,
            floor: floor_before.midpoint(floor_after),
            calibrating: job.cost(settled..settled + CALIBRATION_TIME / 2)?,
            traced: job.cost(tracer.steady_part(window)?)?,
        };
        job.finish()?;
        Ok(round)
    })
}

fn add_launch_rate(results: &mut Results, rounds: &[RecordingRound], workload: Workload, target: Target) {
    let rates = rounds
        .iter()
        .map(|round| 1e3 * f64::from(workload.kernels) / round.untraced.wall);
    results.add("kernels launched, untraced", rates, PER_SECOND, target);
}

/// `target` is for the step time over the floor's.
fn add_ratios(results: &mut Results, rounds: &[RecordingRound], unit: Unit, target: Target) {
    let mut add = |label, ratio: fn(&RecordingRound) -> f64, target| {
        results.add(label, rounds.iter().map(ratio), unit, target);
    };
    add(
        "step time / floor",
        |round| round.traced.wall / round.floor.wall,
        target,
    );
    add(
        "the same while calibrating",
        |round| round.calibrating.wall / round.floor.wall,
        Target::None,
    );
    add(
        "step time / untraced",
        |round| round.traced.wall / round.untraced.wall,
        Target::None,
    );
    add(
        "the floor's step time / untraced",
        |round| round.floor.wall / round.untraced.wall,
        Target::None,
    );
    add(
        "CPU time of the job's threads / floor",
        |round| round.traced.threads_cpu / round.floor.threads_cpu,
        Target::None,
    );
    add(
        "the same with MSPTI's and the agent's / floor",
        |round| round.traced.process_cpu / round.floor.process_cpu,
        Target::None,
    );
}
