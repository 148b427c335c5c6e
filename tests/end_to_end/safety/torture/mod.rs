//! Runs every command on jobs again and again, and kills, stops or interrupts it at random instants of every phase.
//!
//! A job must keep stepping and not be left profiling. The attach after its last disruption must be complete. Then the
//! job is told to end while one more command is at work, and is compared with an untraced run: its results, its status,
//! its exit handlers, its memory and what gdb makes of it. `NPU_TRACE_TEST_SEED` chooses another series.

mod command;
mod disruption;
mod hooks;
mod job_kind;
mod launches;
mod record;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;
use std::time::Instant;
use std::{env, thread};

use harness::prerequisites::Prerequisite;
use harness::{Random, Tracer, require, settings};

use self::command::TracerCommand;
use self::disruption::{Disruption, DisruptionResult, Phase, Signal};
use self::job_kind::{EMULATED, JobKind, NATIVE, TORCH};
use self::record::{Inspection, JobRecord};
use super::support::{AGENT, ANY_OVERHEAD, print_always, wait_until_agent_is_idle};

/// A job to torture, and how many disruptions it gets.
struct JobPlan {
    kind: JobKind,
    disruptions: usize,
}

/// What happened in a torture run.
#[derive(Default)]
struct TortureStats {
    attaches: usize,
    first_loads: usize,
    disruptions: BTreeMap<(Phase, Signal), usize>,
    commands: BTreeMap<TracerCommand, usize>,
    partial_files: usize,
    records: Vec<(JobKind, JobRecord)>,
    /// The most that a native job, and one with Python, holds more than an untraced one.
    extra_memory_kib: [usize; 2],
    harmed: Vec<String>,
    /// Attaches that went wrong for another reason than their disruption.
    failed: Vec<String>,
}

impl TortureStats {
    fn describe(&self) -> String {
        let row = |phase: &Phase| {
            let count = |signal| self.disruptions.get(&(*phase, signal)).copied().unwrap_or(0);
            let [kills, stops, interrupts] = [Signal::Kill, Signal::Stop, Signal::Interrupt].map(count);
            format!(
                "  {:<10}{kills:>6}{stops:>6}{interrupts:>11}\n",
                format!("{phase:?}")
            )
        };
        let mut by_name: BTreeMap<&str, usize> = BTreeMap::new();
        for (command, count) in &self.commands {
            *by_name.entry(command.name()).or_default() += count;
        }
        format!(
            "{} harmed; {} attaches ({} with no agent resident), {} failed, {} partial files opened\n  \
             disruptions by command: {by_name:?}\n  most extra KiB, native and with Python: {:?}\n  \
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

    fn count(&mut self, disruption: &Disruption, result: &DisruptionResult, is_first_load: bool) {
        self.attaches += 1;
        *self.commands.entry(disruption.command).or_default() += 1;
        self.first_loads += usize::from(is_first_load);
        self.partial_files += usize::from(result.opened_partial_file);
        *self
            .disruptions
            .entry((result.phase, disruption.signal))
            .or_default() += 1;
    }
}

/// Runs one job through all its disruptions. Panics if the job comes to harm. A tracer that fails is only noted,
/// so that the job still runs to its end.
fn torture_job(plan: &JobPlan, random: &mut Random, has_gdb: bool, stats: &Mutex<TortureStats>) {
    let JobPlan { kind, disruptions } = *plan;
    let job = kind.job().start();
    let note_failure = |what: &dyn Debug| stats.lock().unwrap().failed.push(format!("{kind:?}: {what:?}"));
    for _ in 0..disruptions {
        let is_first_load = !job.has_mapped(AGENT);
        let disruption = Disruption::choose(random, is_first_load, kind);
        println!("{kind:?}, pid {}: {disruption:?}", job.pid());
        let result = attempt(|| disruption.run(&job));

        job.wait_for_steps(1);
        // Otherwise the next tracer meets what this one left half done.
        if random.below(4) > 0 {
            wait_until_agent_is_idle(&job);
        }
        match result {
            Some(result) => stats.lock().unwrap().count(&disruption, &result, is_first_load),
            None => note_failure(&disruption),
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
        Some(true) => stats.lock().unwrap().attaches += 1,
        _ => note_failure(&"the attach after the last disruption"),
    }
    wait_until_agent_is_idle(&job);
    job.wait_for_steps(1);
    let inspection = Inspection::of(&job, has_gdb);

    let last_command = Disruption::choose(random, false, kind);
    println!("{kind:?}, pid {}, ends under {last_command:?}", job.pid());
    let tracer = last_command.start(&job);
    let record = JobRecord::at_end_of(&job, inspection);
    // It may find the job gone, but must neither crash nor go on waiting.
    if attempt(|| assert!(matches!(tracer.wait().status.code(), Some(0 | 1 | 3)))).is_none() {
        note_failure(&last_command);
    }
    let mut stats = stats.lock().unwrap();
    stats.attaches += 1;
    stats.records.push((kind, record));
}

/// Runs `work`, and returns `None` if an assertion in it fails. The assertion prints its message as usual.
fn attempt<T>(work: impl FnOnce() -> T) -> Option<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).ok()
}

fn untraced_record(kind: JobKind, steps: usize, has_gdb: bool) -> JobRecord {
    let job = kind.job().start();
    // Wait in stages, because one wait for all the steps could time out.
    for count in (100..steps).step_by(100).chain([steps]) {
        job.wait_until_steps(count);
    }
    JobRecord::at_end_of(&job, Inspection::of(&job, has_gdb))
}

fn compare_with_untraced_runs(stats: &mut TortureStats, has_gdb: bool) {
    let mut longest = BTreeMap::new();
    for (kind, record) in &stats.records {
        let steps = longest.entry(*kind).or_insert(0);
        *steps = record.results.len().max(*steps);
    }
    let untraced: BTreeMap<JobKind, JobRecord> = thread::scope(|scope| {
        let start = |(kind, steps)| (kind, scope.spawn(move || untraced_record(kind, steps, has_gdb)));
        let runs: Vec<_> = longest.into_iter().map(start).collect();
        runs.into_iter()
            .map(|(kind, run)| (kind, run.join().unwrap()))
            .collect()
    });
    for (kind, record) in &stats.records {
        stats.harmed.extend(record.differences(&untraced[kind], *kind));
        let max_kib = &mut stats.extra_memory_kib[usize::from(kind.has_python())];
        *max_kib = record.extra_memory_kib(&untraced[kind]).max(*max_kib);
    }
}

/// Tortures the jobs, `parallel_jobs` at a time, prints the statistics, and asserts that no job was harmed.
fn torture(plans: Vec<JobPlan>, parallel_jobs: usize) -> TortureStats {
    let seed = env::var("NPU_TRACE_TEST_SEED").map_or(1, |seed| seed.parse().expect("a seed is a number"));
    let has_gdb = Prerequisite::Program("gdb").is_met();
    let started = Instant::now();
    let jobs = plans.len();
    let queue = Mutex::new(plans.into_iter().zip(0..));
    let stats = Mutex::new(TortureStats::default());
    let next = || queue.lock().unwrap().next();
    let work = || {
        while let Some((plan, number)) = next() {
            let mut random = Random::new(seed, number);
            if attempt(|| torture_job(&plan, &mut random, has_gdb, &stats)).is_none() {
                stats
                    .lock()
                    .unwrap()
                    .harmed
                    .push(format!("job {number}, {:?}", plan.kind));
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..parallel_jobs {
            scope.spawn(work);
        }
    });
    let mut stats = stats.into_inner().unwrap();
    compare_with_untraced_runs(&mut stats, has_gdb);

    print_always(&format!(
        "torture with seed {seed}, in {:.0?}: {jobs} jobs, {}",
        started.elapsed(),
        stats.describe()
    ));
    assert!(
        stats.harmed.is_empty(),
        "harmed with seed {seed}: {:#?}",
        stats.harmed
    );
    assert!(
        stats.failed.is_empty(),
        "failed with seed {seed}: {:#?}",
        stats.failed
    );
    stats
}

fn native_plans(count: usize, disruptions: usize) -> impl Iterator<Item = JobPlan> {
    NATIVE
        .into_iter()
        .cycle()
        .take(count)
        .map(move |kind| JobPlan { kind, disruptions })
}

#[test]
fn a_short_series_of_disruptions_harms_no_native_job() {
    require!(Root);
    let stats = match settings::time_scale() {
        1 => torture(native_plans(NATIVE.len(), 7).collect(), 3),
        _ => torture(EMULATED.map(|kind| JobPlan { kind, disruptions: 5 }).into(), 1),
    };
    assert!(
        stats
            .disruptions
            .keys()
            .any(|(phase, _)| *phase == Phase::Holding),
        "no signal found a thread held"
    );
}

#[test]
fn a_short_series_of_disruptions_does_not_harm_real_torch() {
    require!(Root, Torch);
    let stats = torture(
        vec![JobPlan {
            kind: TORCH[0],
            disruptions: 12,
        }],
        1,
    );
    assert!(
        stats.disruptions.keys().any(|(phase, _)| *phase != Phase::Ended),
        "every signal came too late"
    );
}

#[test]
#[ignore = "slow tier"]
fn two_hundred_disruptions_harm_no_server() {
    require!(Root, Torch, Setproctitle);
    let plan = |_| JobPlan {
        kind: JobKind::Server,
        disruptions: 25,
    };
    let stats = torture((0..8).map(plan).collect(), 2);
    assert!(
        TracerCommand::for_server().all(|command| stats.commands.contains_key(&command)),
        "a command was left out"
    );
}

#[test]
#[ignore = "slow tier"]
fn five_thousand_attaches_harm_no_job() {
    require!(Root, Torch, Program("gdb"));
    // A tracer mostly waits for the kernel to remove its probes, so several jobs share a core well.
    let torch_plans = TORCH.into_iter().cycle().take(20).map(|kind| JobPlan {
        kind,
        disruptions: 30,
    });
    let stats = torture(torch_plans.chain(native_plans(220, 18)).collect(), 4);
    assert!(stats.attaches >= 5000);
    assert!(
        TracerCommand::all().all(|command| stats.commands.contains_key(&command)),
        "a command was left out"
    );
    for phase in Phase::ALL.into_iter().filter(|phase| *phase != Phase::Ended) {
        for signal in [Signal::Kill, Signal::Stop] {
            assert!(
                stats.disruptions.contains_key(&(phase, signal)),
                "no {signal:?} landed in {phase:?}"
            );
        }
    }
}
