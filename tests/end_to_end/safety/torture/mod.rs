//! Runs every command on jobs again and again, and kills, stops or interrupts it at random instants of every phase.
//!
//! A job must keep stepping and not be left profiling. The attach after its last blow must be complete. Then it is told
//! to end while one more command is at work, and is compared with an untraced run: its results, its status, its exit
//! handlers, its memory and what gdb makes of it. `NPU_TRACE_TEST_SEED` chooses another series.

mod births;
mod blow;
mod command;
mod hooks;
mod kind;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;
use std::time::Instant;
use std::{env, thread};

use harness::prerequisites::Prerequisite;
use harness::{Random, Tracer, require, settings};

use self::blow::{Blow, Landing, Phase, Signal};
use self::command::Command;
use self::kind::{Checkup, EMULATED, Kind, NATIVE, Record, TORCH};
use super::support::{AGENT, ANY_OVERHEAD, publish, wait_until_left_alone};

/// One job's life: its kind, and how many blows it gets.
type Life = (Kind, usize);

#[derive(Default)]
struct Tally {
    attaches: usize,
    first_loads: usize,
    blows: BTreeMap<(Phase, Signal), usize>,
    commands: BTreeMap<Command, usize>,
    partial_files: usize,
    records: Vec<(Kind, Record)>,
    /// The most that a native job, and one with Python, holds more than an untraced one.
    extra_memory_kib: [usize; 2],
    harmed: Vec<String>,
    /// Attaches that went wrong for another reason than their blow.
    failed: Vec<String>,
}

impl Tally {
    fn describe(&self) -> String {
        let row = |phase: &Phase| {
            let count = |signal| self.blows.get(&(*phase, signal)).copied().unwrap_or(0);
            let [kills, stops, interrupts] = [Signal::Kill, Signal::Stop, Signal::Interrupt].map(count);
            format!(
                "  {:<10}{kills:>6}{stops:>6}{interrupts:>11}\n",
                format!("{phase:?}")
            )
        };
        let mut by_name: BTreeMap<&str, usize> = BTreeMap::new();
        self.commands
            .iter()
            .for_each(|(command, count)| *by_name.entry(command.name()).or_default() += count);
        format!(
            "{} harmed; {} attaches ({} with no agent resident), {} failed, {} partial files opened\n  \
             blows by command: {by_name:?}\n  most extra KiB, native and with Python: {:?}\n  \
             phase      kills stops interrupts\n{}",
            self.harmed.len(),
            self.attaches,
            self.first_loads,
            self.failed.len(),
            self.partial_files,
            self.extra_memory_kib,
            Phase::ALL.iter().map(row).collect::<String>(),
        )
    }

    fn count(&mut self, blow: &Blow, landing: &Landing, is_first_load: bool) {
        self.attaches += 1;
        *self.commands.entry(blow.command).or_default() += 1;
        self.first_loads += usize::from(is_first_load);
        self.partial_files += usize::from(landing.opened_partial_file);
        *self.blows.entry((landing.phase, blow.signal)).or_default() += 1;
    }
}

/// Panics if the job comes to harm. A tracer that fails is only noted, so that the job is still seen to its end.
fn live((kind, blows): Life, random: &mut Random, has_gdb: bool, tally: &Mutex<Tally>) {
    let job = kind.job().start();
    let note_failure = |what: &dyn Debug| tally.lock().unwrap().failed.push(format!("{kind:?}: {what:?}"));
    for _ in 0..blows {
        let is_first_load = !job.has_mapped(AGENT);
        let blow = Blow::choose(random, is_first_load, kind);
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

    let status = if kind.has_good_device() { 0 } else { 3 };
    let last = attempt(|| {
        Tracer::attach(&job, &format!("--json {ANY_OVERHEAD}"))
            .run()
            .expect_status(status)
            .json()
    });
    match last.map(|summary| summary["ranks"][0]["kernels"].as_u64() > Some(0) || !kind.has_good_device()) {
        Some(true) => tally.lock().unwrap().attaches += 1,
        _ => note_failure(&"the attach after the last blow"),
    }
    wait_until_left_alone(&job);
    job.wait_for_steps(1);
    let checkup = Checkup::of(&job, has_gdb);

    let witness = Blow::choose(random, false, kind);
    println!("{kind:?}, pid {}, ends under {witness:?}", job.pid());
    let tracer = witness.start(&job);
    let record = Record::at_end_of(&job, checkup);
    // It may find the job gone, but must neither crash nor go on waiting.
    if attempt(|| assert!(matches!(tracer.wait().status.code(), Some(0 | 1 | 3)))).is_none() {
        note_failure(&witness);
    }
    let mut tally = tally.lock().unwrap();
    tally.attaches += 1;
    tally.records.push((kind, record));
}

/// `None` if an assertion fails, which prints its message as usual.
fn attempt<T>(work: impl FnOnce() -> T) -> Option<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).ok()
}

fn untraced_record(kind: Kind, steps: usize, has_gdb: bool) -> Record {
    let job = kind.job().start();
    // In stages, as patience is for seconds.
    (100..steps)
        .step_by(100)
        .chain([steps])
        .for_each(|count| job.wait_until_steps(count));
    Record::at_end_of(&job, Checkup::of(&job, has_gdb))
}

fn compare_with_untraced_runs(tally: &mut Tally, has_gdb: bool) {
    let mut longest = BTreeMap::new();
    for (kind, record) in &tally.records {
        longest.insert(
            *kind,
            record.results.len().max(longest.get(kind).copied().unwrap_or(0)),
        );
    }
    let untraced: BTreeMap<Kind, Record> = thread::scope(|scope| {
        let start = |(kind, steps)| (kind, scope.spawn(move || untraced_record(kind, steps, has_gdb)));
        let runs: Vec<_> = longest.into_iter().map(start).collect();
        runs.into_iter()
            .map(|(kind, run)| (kind, run.join().unwrap()))
            .collect()
    });
    for (kind, record) in &tally.records {
        tally.harmed.extend(record.differences(&untraced[kind], *kind));
        let most = &mut tally.extra_memory_kib[usize::from(kind.has_python())];
        *most = record.extra_memory_kib(&untraced[kind]).max(*most);
    }
}

/// Lives the lives, `width` at a time, prints the figures, and asserts that no job was harmed.
fn torture(lives: Vec<Life>, width: usize) -> Tally {
    let seed = env::var("NPU_TRACE_TEST_SEED").map_or(1, |seed| seed.parse().expect("a seed is a number"));
    let has_gdb = Prerequisite::Program("gdb").is_met();
    let (started, jobs) = (Instant::now(), lives.len());
    let (queue, tally) = (
        Mutex::new(lives.into_iter().zip(0..)),
        Mutex::new(Tally::default()),
    );
    let next = || queue.lock().unwrap().next();
    let work = || {
        while let Some((life, number)) = next() {
            let mut random = Random::new(seed, number);
            if attempt(|| live(life, &mut random, has_gdb, &tally)).is_none() {
                tally
                    .lock()
                    .unwrap()
                    .harmed
                    .push(format!("job {number}, {:?}", life.0));
            }
        }
    };
    thread::scope(|scope| (0..width).for_each(|_| drop(scope.spawn(work))));
    let mut tally = tally.into_inner().unwrap();
    compare_with_untraced_runs(&mut tally, has_gdb);

    publish(&format!(
        "torture with seed {seed}, in {:.0?}: {jobs} jobs, {}",
        started.elapsed(),
        tally.describe()
    ));
    assert!(
        tally.harmed.is_empty(),
        "harmed with seed {seed}: {:#?}",
        tally.harmed
    );
    assert!(
        tally.failed.is_empty(),
        "failed with seed {seed}: {:#?}",
        tally.failed
    );
    tally
}

fn native_lives(count: usize, blows: usize) -> impl Iterator<Item = Life> {
    NATIVE
        .into_iter()
        .cycle()
        .take(count)
        .map(move |kind| (kind, blows))
}

#[test]
fn a_short_series_of_blows_harms_no_native_job() {
    require!(Root);
    let tally = match settings::time_scale() {
        1 => torture(native_lives(NATIVE.len(), 7).collect(), 3),
        _ => torture(EMULATED.map(|kind| (kind, 5)).into(), 1),
    };
    assert!(
        tally.blows.keys().any(|(phase, _)| *phase == Phase::Holding),
        "no blow found a thread held"
    );
}

#[test]
fn a_short_series_of_blows_does_not_harm_real_torch() {
    require!(Root, Torch);
    let tally = torture(vec![(TORCH[0], 12)], 1);
    assert!(
        tally.blows.keys().any(|(phase, _)| *phase != Phase::Ended),
        "every blow came too late"
    );
}

#[test]
#[ignore = "slow tier"]
fn five_thousand_attaches_harm_no_job() {
    require!(Root, Torch, Program("gdb"));
    // A tracer mostly waits for the kernel to remove its probes, so several jobs share a core well.
    let torch_lives = TORCH.into_iter().cycle().take(20).map(|kind| (kind, 30));
    let tally = torture(torch_lives.chain(native_lives(220, 18)).collect(), 4);
    assert!(tally.attaches >= 5000);
    assert!(
        Command::all().all(|it| tally.commands.contains_key(&it)),
        "a command was left out"
    );
    for phase in Phase::ALL.into_iter().filter(|phase| *phase != Phase::Ended) {
        for signal in [Signal::Kill, Signal::Stop] {
            assert!(
                tally.blows.contains_key(&(phase, signal)),
                "no {signal:?} landed in {phase:?}"
            );
        }
    }
}
