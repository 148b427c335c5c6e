//! Attaches again and again, and kills or stops the tracer at random instants of every phase.
//!
//! A job counts as harmed unless it keeps stepping, is not left profiling, ends with status 0, and computes what an
//! untraced run does. The attach after its last blow must be complete. `NPU_TRACE_TEST_SEED` chooses another series.

mod blow;
mod hooks;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;
use std::time::Instant;
use std::{env, thread};

use harness::{Job, JobBuilder, Random, Stream, Tracer, require, settings};

use self::blow::{Blow, Landing, Phase, Signal};
use super::support::{AGENT, ANY_OVERHEAD, publish, wait_until_left_alone};

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
enum Kind {
    Native(&'static str),
    Torch(&'static str),
}

const NATIVE: [Kind; 6] = [
    Kind::Native("--signals --busy-threads 1"),
    Kind::Native("--signals --fork-every 1 --throw"),
    Kind::Native("--signals --poll --busy-threads 1"),
    Kind::Native("--fork-every 2 --setuid-every 1 --markers"),
    Kind::Native("--signals --no-idle-thread --all-collectives"),
    Kind::Native("--signals --fork-every 3 --setuid-every 2 --throw --seccomp allow"),
];
/// Under emulation, the storm of signals leaves a job hardly any time to make steps.
const EMULATED: [Kind; 2] = [NATIVE[3], Kind::Native("--no-idle-thread --throw")];
const TORCH: [Kind; 2] = [Kind::Torch("--all-reduce --throw"), Kind::Torch("--workers 1")];

/// One job's life: its kind, and how many blows it gets.
type Life = (Kind, usize);

#[derive(Default)]
struct Tally {
    attaches: usize,
    first_loads: usize,
    blows: BTreeMap<(Phase, Signal), usize>,
    partial_files: usize,
    /// Of the jobs that ended well, the result of each step.
    results: Vec<(Kind, Vec<String>)>,
    harmed: Vec<String>,
    /// Attaches that went wrong for another reason than their blow.
    failed: Vec<String>,
}

impl Tally {
    fn count(&mut self, blow: &Blow, landing: &Landing, is_first_load: bool) {
        self.attaches += 1;
        self.first_loads += usize::from(is_first_load);
        self.partial_files += usize::from(landing.opened_partial_file);
        *self.blows.entry((landing.phase, blow.signal)).or_default() += 1;
    }
}

impl Kind {
    fn job(self, further: &str) -> JobBuilder {
        match self {
            Self::Native(arguments) => {
                let step_ms = 10 * settings::time_scale().pow(2);
                Job::trainer(&format!("--step-ms {step_ms} --kernels 8 {arguments} {further}"))
            }
            Self::Torch(arguments) => Job::torch(&format!("{arguments} {further}")),
        }
    }
}

/// The job's lines so far, without their times.
fn results(job: &Job) -> Vec<String> {
    job.step_lines().iter().map(|line| line.rsplitn(3, ' ').last().unwrap().to_owned()).collect()
}

/// Panics if the job comes to harm. A tracer that fails is only noted, so that the job is still seen to its end.
fn live((kind, blows): Life, random: &mut Random, tally: &Mutex<Tally>) {
    let job = kind.job("").start();
    let note_failure = |what: &dyn Debug| tally.lock().unwrap().failed.push(format!("{kind:?}: {what:?}"));
    for _ in 0..blows {
        let is_first_load = !job.has_mapped(AGENT);
        let blow = Blow::choose(random, is_first_load, matches!(kind, Kind::Torch(_)));
        println!("{kind:?}, pid {}: {blow:?}", job.pid());
        let landing = attempt(|| blow.strike(&job));

        job.wait_for_steps(1);
        // Otherwise the next tracer meets what this one left half done.
        if random.below(4) > 0 {
            wait_until_left_alone(&job);
        }
        match landing {
            Some(landing) => tally.lock().unwrap().count(&blow, &landing, is_first_load),
            None => note_failure(&blow),
        }
    }

    let last =
        attempt(|| Tracer::attach(&job, &format!("--json {ANY_OVERHEAD}")).run().expect_status(0).json());
    match last.and_then(|summary| summary["ranks"][0]["kernels"].as_u64()) {
        Some(1..) => tally.lock().unwrap().attaches += 1,
        _ => note_failure(&"the attach after the last blow"),
    }
    wait_until_left_alone(&job);
    job.wait_for_steps(1);
    job.process().signal(libc::SIGUSR1);
    assert_eq!(job.process().wait().code(), Some(0), "the job's status");
    tally.lock().unwrap().results.push((kind, results(&job)));
}

/// `None` if an assertion fails, which prints its message as usual.
fn attempt<T>(work: impl FnOnce() -> T) -> Option<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).ok()
}

fn untraced_results(kind: Kind, steps: usize) -> Vec<String> {
    let job = kind.job(&format!("--steps {steps}")).spawn();
    // In stages, as patience is for seconds.
    for step in (0..steps).step_by(100).chain([steps - 1]) {
        let line = format!("step {step} ");
        let is_printed = |lines: &[String]| lines.iter().rev().any(|it| it.starts_with(&line)).then_some(());
        job.process().wait_for(Stream::Stdout, &line, is_printed);
    }
    results(&job)
}

fn compare_with_untraced_runs(tally: &mut Tally) {
    let mut longest = BTreeMap::new();
    for (kind, results) in &tally.results {
        longest.insert(*kind, results.len().max(longest.get(kind).copied().unwrap_or(0)));
    }
    let expected: BTreeMap<Kind, Vec<String>> = thread::scope(|scope| {
        let start = |(kind, steps)| (kind, scope.spawn(move || untraced_results(kind, steps)));
        let runs: Vec<_> = longest.into_iter().map(start).collect();
        runs.into_iter().map(|(kind, run)| (kind, run.join().unwrap())).collect()
    });
    let differing = tally.results.iter().filter(|(kind, results)| !expected[kind].starts_with(results));
    tally.harmed.extend(differing.map(|(kind, _)| format!("{kind:?} computed other results")));
}

/// Lives the lives, `width` at a time, prints the figures, and asserts that no job was harmed.
fn torture(lives: Vec<Life>, width: usize) -> Tally {
    let seed = env::var("NPU_TRACE_TEST_SEED").map_or(1, |seed| seed.parse().expect("a seed is a number"));
    let (started, jobs) = (Instant::now(), lives.len());
    let (queue, tally) = (Mutex::new(lives.into_iter().zip(0..)), Mutex::new(Tally::default()));
    let next = || queue.lock().unwrap().next();
    let work = || {
        while let Some((life, number)) = next() {
            let mut random = Random::new(seed, number);
            if attempt(|| live(life, &mut random, &tally)).is_none() {
                tally.lock().unwrap().harmed.push(format!("job {number}, {:?}", life.0));
            }
        }
    };
    thread::scope(|scope| (0..width).for_each(|_| drop(scope.spawn(work))));
    let mut tally = tally.into_inner().unwrap();
    compare_with_untraced_runs(&mut tally);

    let row = |phase: &Phase| {
        let count = |signal| tally.blows.get(&(*phase, signal)).copied().unwrap_or(0);
        format!("  {:<10}{:>6}{:>6}\n", format!("{phase:?}"), count(Signal::Kill), count(Signal::Stop))
    };
    publish(&format!(
        "torture with seed {seed}, in {:.0?}: {} attaches ({} with no agent resident), {jobs} jobs, {} harmed; \
         {} attaches failed, {} partial files opened\n  phase      kills stops\n{}",
        started.elapsed(),
        tally.attaches,
        tally.first_loads,
        tally.harmed.len(),
        tally.failed.len(),
        tally.partial_files,
        Phase::ALL.iter().map(row).collect::<String>(),
    ));
    assert!(tally.harmed.is_empty(), "harmed with seed {seed}: {:#?}", tally.harmed);
    assert!(tally.failed.is_empty(), "failed with seed {seed}: {:#?}", tally.failed);
    tally
}

fn native_lives(count: usize, blows: usize) -> impl Iterator<Item = Life> {
    NATIVE.into_iter().cycle().take(count).map(move |kind| (kind, blows))
}

#[test]
fn a_short_series_of_blows_harms_no_native_job() {
    require!(Root);
    let tally = match settings::time_scale() {
        1 => torture(native_lives(NATIVE.len(), 12).collect(), 3),
        _ => torture(EMULATED.map(|kind| (kind, 5)).into(), 1),
    };
    assert!(tally.blows.keys().any(|(phase, _)| *phase == Phase::Holding), "no blow found a thread held");
}

#[test]
fn a_short_series_of_blows_does_not_harm_real_torch() {
    require!(Root, Torch);
    let tally = torture(vec![(TORCH[0], 12)], 1);
    assert!(tally.blows.keys().any(|(phase, _)| *phase != Phase::Ended), "every blow came too late");
}

#[test]
#[ignore = "slow tier"]
fn two_thousand_attaches_harm_no_job() {
    require!(Root, Torch);
    // A tracer mostly waits for the kernel to remove its probes, so several jobs share a core well.
    let torch_lives = TORCH.into_iter().cycle().take(4).map(|kind| (kind, 40));
    let tally = torture(torch_lives.chain(native_lives(144, 12)).collect(), 4);
    assert!(tally.attaches >= 2000);
    for phase in Phase::ALL.into_iter().filter(|phase| *phase != Phase::Ended) {
        for signal in [Signal::Kill, Signal::Stop] {
            assert!(tally.blows.contains_key(&(phase, signal)), "no {signal:?} landed in {phase:?}");
        }
    }
}
