//! Level 1 on real torch and torch_npu, beside torch_npu.profiler in the same process.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Bench;
use super::job::{Cost, Job, SETTLING_TIME};
use super::report::{MILLISECONDS, RATIO, Target};
use super::statistics::Estimate;
use super::tracer::{EVERY_PROBE, Tracer};

const STRETCH: Duration = Duration::from_millis(600);
/// A step that is later than this counts as a pause. It is the limit for holding a thread.
const LONGEST_DELAY_MS: f64 = 2.0;

struct Round {
    untraced: Cost,
    /// The delay that the machine causes by itself.
    noise: f64,
    profiler: Session,
    tracer: Session,
}

struct Session {
    cost: Cost,
    /// By how much the longest step exceeded a usual recorded one, in milliseconds.
    delay_at_start: f64,
    delay_at_end: f64,
}

pub fn level_1(bench: &mut Bench) -> Result<()> {
    let job = Job::torch("", 1, bench.cores.job)?;
    let round = |number: usize| {
        let stretch = job.observe(STRETCH);
        let (untraced, noise) = (job.cost(stretch.clone())?, delay(&job, &stretch, stretch.clone()));
        let traced_first = number.is_multiple_of(2).then(|| trace(bench, &job)).transpose()?;
        let profiler = profile(&job)?;
        let tracer = traced_first.map_or_else(|| trace(bench, &job), Ok)?;
        Ok(Round {
            untraced,
            noise,
            profiler,
            tracer,
        })
    };
    let rounds: Vec<Round> = (0..bench.rounds(11)).map(round).collect::<Result<_>>()?;
    job.finish()?;

    bench.report.section("Level 1, real torch and torch_npu");
    let mut add = |what, figure: fn(&Round) -> f64, unit, target| {
        bench.report.add(what, rounds.iter().map(figure), unit, target);
    };
    let (less, no_pause) = (Target::AtMost(1.0), Target::AtMost(LONGEST_DELAY_MS));
    add(
        "step time, untraced",
        |it| it.untraced.wall,
        MILLISECONDS,
        Target::None,
    );
    add(
        "step time / untraced",
        |it| it.tracer.cost.wall / it.untraced.wall,
        RATIO,
        Target::None,
    );
    add(
        "the profiler's / untraced",
        |it| it.profiler.cost.wall / it.untraced.wall,
        RATIO,
        Target::None,
    );
    add(
        "step time / the profiler's",
        |it| it.tracer.cost.wall / it.profiler.cost.wall,
        RATIO,
        less,
    );
    add(
        "CPU time of the job's threads / the profiler's",
        |it| it.tracer.cost.threads / it.profiler.cost.threads,
        RATIO,
        less,
    );
    add(
        "longest delay of a step, untraced",
        |it| it.noise,
        MILLISECONDS,
        Target::None,
    );
    add(
        "longest delay at the start",
        |it| it.tracer.delay_at_start,
        MILLISECONDS,
        no_pause,
    );
    add(
        "longest delay at the end",
        |it| it.tracer.delay_at_end,
        MILLISECONDS,
        no_pause,
    );
    add(
        "the profiler's at the start",
        |it| it.profiler.delay_at_start,
        MILLISECONDS,
        Target::None,
    );
    add(
        "the profiler's at the end",
        |it| it.profiler.delay_at_end,
        MILLISECONDS,
        Target::None,
    );
    let first = [rounds[0].tracer.delay_at_start];
    bench.report.add(
        "longest delay while the agent is first loaded",
        first,
        MILLISECONDS,
        no_pause,
    );
    Ok(())
}

fn trace(bench: &Bench, job: &Job) -> Result<Session> {
    let (options, window) = (format!("--level 1 {EVERY_PROBE}"), STRETCH + SETTLING_TIME);
    let tracer = Tracer::record(job.pid(), &options, window, bench.cores.tracer)?;
    let gone = job.await_step(tracer.finish()?.exit.at)?;
    let steady = tracer.steady_part(window)?;
    session(
        job,
        tracer.process.started..steady.start,
        steady.clone(),
        steady.end..gone,
    )
}

fn profile(job: &Job) -> Result<Session> {
    let start = job.switch_baseline("on")?;
    let steady = job.observe(STRETCH);
    session(job, start, steady, job.switch_baseline("off")?)
}

fn session(job: &Job, start: Range<Instant>, steady: Range<Instant>, end: Range<Instant>) -> Result<Session> {
    let cost = job.cost(steady.clone())?;
    Ok(Session {
        cost,
        delay_at_start: delay(job, &steady, start),
        delay_at_end: delay(job, &steady, end),
    })
}

/// By how much the longest step of `stretch` exceeds the median one of `usual`, which must have steps.
fn delay(job: &Job, usual: &Range<Instant>, stretch: Range<Instant>) -> f64 {
    let longest = job.step_times(stretch).into_iter().fold(f64::NAN, f64::max);
    longest - Estimate::of(job.step_times(usual.clone())).median
}
