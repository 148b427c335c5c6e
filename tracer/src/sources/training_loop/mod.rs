//! What the job's training loop is doing, read from its Python's memory. The job runs no code of ours for it.
//!
//! Probes see torch's optimizers and backward passes. They cannot see that DeepSpeed has skipped a step, or that the
//! job is evaluating or saving, nor tell one optimizer from another.

mod optimizers;
mod phases;

use tracer_analysis::model::{Slice, Time};

use self::phases::Phases;
use super::stacks::Python;
use super::stacks::python::Activation;
use crate::target::{Maps, Process};

pub struct TrainingLoop {
    python: Python,
    /// Between two looks at the stack.
    interval: Time,
    looked_at: Time,
    /// The thread that runs the backward passes.
    tid: Option<u32>,
    engine: Option<Engine>,
    /// Hugging Face's.
    trainer: Option<u64>,
    phases: Phases,
}

/// DeepSpeed's.
struct Engine {
    address: u64,
    tid: u32,
    skipped: u64,
    read_at: Time,
}

impl TrainingLoop {
    pub fn open(process: &Process, maps: &Maps, interval: Time) -> Option<Self> {
        let python = Python::open(process, maps).ok()?;
        Some(Self {
            python,
            interval,
            looked_at: 0,
            tid: None,
            engine: None,
            trainer: None,
            phases: Phases::default(),
        })
    }

    /// With its thread. Python lists its main thread last.
    fn stack(&mut self) -> Option<(u32, Vec<Activation>)> {
        let threads = self.python.threads();
        let (tid, state) = *threads
            .iter()
            .find(|it| Some(it.0) == self.tid)
            .or(threads.last())?;
        Some((tid, self.python.calls(state)?))
    }

    /// How many the loop has at hand.
    pub fn optimizers(&mut self) -> usize {
        self.stack()
            .map_or(0, |(_, calls)| optimizers::count(&mut self.python, &calls))
    }

    pub fn backward_started(&mut self, tid: u32, time: Time) {
        if self.tid.is_none() && self.has_loop(tid) {
            self.tid = Some(tid);
        }
        self.phases.backward_started(time);
    }

    /// Autograd's own threads run the passes within a pass, and have none.
    fn has_loop(&mut self, tid: u32) -> bool {
        let state = self.python.threads().into_iter().find(|it| it.0 == tid);
        let frames = state.and_then(|it| self.python.stack(it.1)).unwrap_or_default();
        frames
            .last()
            .is_some_and(|it| !it.file.contains("/torch/autograd/"))
    }

    pub fn look(&mut self, now: Time) {
        if now - self.looked_at < self.interval {
            return;
        }
        let since = std::mem::replace(&mut self.looked_at, now).max(now - 2 * self.interval);
        let Some((tid, calls)) = self.stack() else { return };
        self.phases.add(
            &mut self.python,
            &calls,
            (since.midpoint(now), now + self.interval / 2),
        );
        self.trainer = self
            .trainer
            .or_else(|| self.owner(calls.iter(), "/transformers/trainer.py", "Trainer"));
        if self.engine.is_none() {
            // One that only runs forward passes may be a frozen model's.
            let is_training =
                |it: &&Activation| ["backward", "step", "train_batch"].contains(&it.frame.bare_function());
            let address = self.owner(
                calls.iter().filter(is_training),
                "/deepspeed/runtime/",
                "DeepSpeedEngine",
            );
            self.engine = address.and_then(|address| self.follow_engine(address, tid, now));
        }
    }

    /// The object of this class whose method, in a file with this in its path, is among the calls.
    fn owner<'a>(&self, calls: impl Iterator<Item = &'a Activation>, path: &str, class: &str) -> Option<u64> {
        let mut objects = calls
            .filter(|it| it.frame.file.contains(path))
            .filter_map(|it| self.python.first_argument(it));
        objects.find(|it| self.python.is_a(*it, class))
    }

    /// Looks among the loop's variables, so that it is known before the first step ends.
    pub fn find_engine(&mut self, now: Time) {
        let Some((tid, calls)) = self.stack() else { return };
        let address = optimizers::engine(&mut self.python, &calls);
        self.engine = address.and_then(|address| self.follow_engine(address, tid, now));
    }

    fn follow_engine(&mut self, address: u64, tid: u32, now: Time) -> Option<Engine> {
        Some(Engine {
            address,
            tid,
            skipped: self.number(address, "skipped_steps")?,
            read_at: now,
        })
    }

    fn number(&mut self, object: u64, name: &'static str) -> Option<u64> {
        self.python
            .attribute(object, name)
            .and_then(|it| self.python.number(it))
    }

    pub fn follows_engine(&self) -> bool {
        self.engine.is_some()
    }

    /// The thread and the time of each step that DeepSpeed has skipped since the last call.
    pub fn skipped_steps(&mut self, now: Time) -> Vec<(u32, Time)> {
        const MAX_AT_ONCE: u64 = 64;
        let address = self.engine.as_ref().map(|it| it.address);
        let skipped = address.and_then(|it| self.number(it, "skipped_steps"));
        let Some((engine, skipped)) = self.engine.as_mut().zip(skipped) else {
            return Vec::new();
        };
        let since = std::mem::replace(&mut engine.read_at, now);
        // It jumps when a checkpoint is loaded.
        let count = skipped.checked_sub(std::mem::replace(&mut engine.skipped, skipped));
        let count = count.filter(|it| *it <= MAX_AT_ONCE).unwrap_or(0) as Time;
        (0..count)
            .map(|nth| (engine.tid, since + (now - since) * (2 * nth + 1) / (2 * count)))
            .collect()
    }

    /// How many steps have finished by the job's own count, and whose that is.
    pub fn jobs_count(&mut self) -> Option<(u64, &'static str)> {
        if let Some(address) = self.engine.as_ref().map(|it| it.address) {
            return Some((self.number(address, "global_steps")?, "DeepSpeed's"));
        }
        let state = self.python.attribute(self.trainer?, "state")?;
        Some((self.number(state, "global_step")?, "the Trainer's"))
    }

    /// The phases from `start` to `end`. Earlier ones are forgotten.
    pub fn phases(&mut self, start: Time, end: Time) -> Vec<Slice> {
        self.phases.take(start, end)
    }
}
