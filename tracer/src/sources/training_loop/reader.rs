//! Samples the training thread's stack, and follows the framework objects that are found on it.

use std::collections::BTreeSet;

use tracer_analysis::model::{Name, Slice, Time};

use super::evaluation_and_checkpoints::PhaseTracker;
use super::optimizers;
use crate::sources::stacks::PythonReader;
use crate::sources::stacks::python::PythonFrame;
use crate::target::{Maps, Process};

/// A count of skipped steps that grows by more than this has been loaded from a checkpoint.
const MAX_SKIPS_AT_ONCE: u64 = 64;
/// The methods of DeepSpeed's engine that show that it trains. One that only runs forward passes may be a frozen
/// model's.
const TRAINING_METHODS: [&str; 3] = ["backward", "step", "train_batch"];
const TRAINER_FILE: &str = "/transformers/trainer.py";

/// The reader of one process's training loop.
pub struct TrainingLoop {
    python: PythonReader,
    /// The time between two samples of the stack.
    interval: Time,
    sampled_at: Time,
    /// The thread that runs the backward passes.
    tid: Option<u32>,
    engine: Option<DeepSpeedEngine>,
    /// The address of Hugging Face's `Trainer`.
    trainer: Option<u64>,
    phases: PhaseTracker,
}

/// DeepSpeed's engine in the job.
struct DeepSpeedEngine {
    address: u64,
    /// The thread that trains with it.
    tid: u32,
    /// Its count of skipped steps at `read_at`.
    skipped: u64,
    read_at: Time,
}

/// The training thread's stack at one moment.
struct LoopStack {
    tid: u32,
    /// The innermost call first.
    calls: Vec<PythonFrame>,
}

impl TrainingLoop {
    /// Returns `None` if the process has no Python that can be read.
    pub fn open(process: &Process, maps: &Maps, interval: Time) -> Option<Self> {
        let python = PythonReader::open(process, maps).ok()?;
        Some(Self {
            python,
            interval,
            sampled_at: 0,
            tid: None,
            engine: None,
            trainer: None,
            phases: PhaseTracker::default(),
        })
    }

    /// Until a backward pass has shown which thread trains, that is taken to be the main thread, which Python lists
    /// last.
    fn stack(&mut self) -> Option<LoopStack> {
        let threads = self.python.threads();
        let (tid, state) = *threads
            .iter()
            .find(|(tid, _)| Some(*tid) == self.tid)
            .or(threads.last())?;
        Some(LoopStack {
            tid,
            calls: self.python.calls(state)?,
        })
    }

    /// How many optimizers the loop's variables lead to.
    pub fn optimizers(&mut self) -> usize {
        self.stack()
            .map_or(0, |stack| optimizers::count(&mut self.python, &stack.calls))
    }

    /// Whether the loop's variables lead to an optimizer of torch's.
    pub fn has_torch_optimizer(&mut self) -> bool {
        self.stack()
            .is_some_and(|stack| optimizers::has_one_of_torch(&mut self.python, &stack.calls))
    }

    /// Whether the loop holds an optimizer, or is in Hugging Face's `Trainer`.
    pub fn is_training(&mut self) -> bool {
        self.optimizers() > 0
            || self
                .files_on_stacks()
                .iter()
                .any(|file| file.ends_with(TRAINER_FILE))
    }

    /// The files of the calls that any thread is in.
    pub fn files_on_stacks(&mut self) -> BTreeSet<Name> {
        let threads = self.python.threads().into_iter();
        let frames = threads
            .filter_map(|(_, state)| self.python.stack(state))
            .flatten();
        frames.map(|frame| frame.file).collect()
    }

    pub fn backward_started(&mut self, tid: u32, time: Time) {
        if self.tid.is_none() && self.runs_loop(tid) {
            self.tid = Some(tid);
        }
        self.phases.backward_started(time);
    }

    /// Whether a thread that starts a backward pass runs the loop. Autograd's own threads only run passes within a
    /// pass.
    fn runs_loop(&mut self, tid: u32) -> bool {
        let thread = self.python.threads().into_iter().find(|(other, _)| *other == tid);
        let frames = thread
            .and_then(|(_, state)| self.python.stack(state))
            .unwrap_or_default();
        frames
            .last()
            .is_some_and(|outermost| !outermost.file.contains("/torch/autograd/"))
    }

    /// Samples the stack, if the interval has passed since the last sample.
    pub fn sample_stack(&mut self, now: Time) {
        if now - self.sampled_at < self.interval {
            return;
        }
        let since = self.sampled_at.max(now - 2 * self.interval);
        self.sampled_at = now;
        let Some(LoopStack { tid, calls }) = self.stack() else {
            return;
        };
        self.phases.add(
            &mut self.python,
            &calls,
            since.midpoint(now)..now + self.interval / 2,
        );
        self.trainer = self
            .trainer
            .or_else(|| self.owner(calls.iter(), TRAINER_FILE, "Trainer"));
        if self.engine.is_none() {
            let training_calls = calls
                .iter()
                .filter(|call| TRAINING_METHODS.contains(&call.frame.bare_function()));
            let address = self.owner(training_calls, "/deepspeed/runtime/", "DeepSpeedEngine");
            self.engine = address.and_then(|address| self.follow_engine(address, tid, now));
        }
    }

    /// The `self` of the first call that is in a file with `path` in its path, and that is a method of `class`.
    fn owner<'a>(
        &self,
        calls: impl Iterator<Item = &'a PythonFrame>,
        path: &str,
        class: &str,
    ) -> Option<u64> {
        let mut objects = calls
            .filter(|call| call.frame.file.contains(path))
            .filter_map(|call| self.python.first_argument(call));
        objects.find(|object| self.python.is_a(*object, class))
    }

    /// Looks for DeepSpeed's engine among the loop's variables, so that it is known before the first step ends.
    pub fn find_engine(&mut self, now: Time) {
        let Some(LoopStack { tid, calls }) = self.stack() else {
            return;
        };
        let address = optimizers::engine(&mut self.python, &calls);
        self.engine = address.and_then(|address| self.follow_engine(address, tid, now));
    }

    fn follow_engine(&mut self, address: u64, tid: u32, now: Time) -> Option<DeepSpeedEngine> {
        Some(DeepSpeedEngine {
            address,
            tid,
            skipped: self.python.number_attribute(address, "skipped_steps")?,
            read_at: now,
        })
    }

    /// Whether DeepSpeed's engine has been found.
    pub fn follows_engine(&self) -> bool {
        self.engine.is_some()
    }

    /// The thread and the time of each step that DeepSpeed has skipped since the last call.
    pub fn skipped_steps(&mut self, now: Time) -> Vec<(u32, Time)> {
        let Some(engine) = &mut self.engine else {
            return Vec::new();
        };
        let Some(skipped) = self.python.number_attribute(engine.address, "skipped_steps") else {
            return Vec::new();
        };
        let since = std::mem::replace(&mut engine.read_at, now);
        let skipped_before = std::mem::replace(&mut engine.skipped, skipped);
        let count = skipped
            .checked_sub(skipped_before)
            .filter(|count| *count <= MAX_SKIPS_AT_ONCE)
            .unwrap_or(0) as Time;
        // Their exact times are not known, so they are spread evenly.
        (0..count)
            .map(|nth| (engine.tid, since + (now - since) * (2 * nth + 1) / (2 * count)))
            .collect()
    }

    /// How many steps have finished by the job's own count, and the words for whose count that is.
    pub fn job_step_count(&mut self) -> Option<(u64, &'static str)> {
        if let Some(engine) = &self.engine {
            return Some((
                self.python.number_attribute(engine.address, "global_steps")?,
                "DeepSpeed's",
            ));
        }
        let state = self.python.attribute(self.trainer?, "state")?;
        Some((
            self.python.number_attribute(state, "global_step")?,
            "the Trainer's",
        ))
    }

    /// The phases from `start` to `end`. Earlier ones are forgotten.
    pub fn phases(&mut self, start: Time, end: Time) -> Vec<Slice> {
        self.phases.take(start, end)
    }
}
