//! The state that all sources of one capture share.

use tracer_analysis::model::{Notice, Samples, Track};

use super::deferral::PacedAssembler;
use super::process::TracedProcess;
use super::schedule::Schedule;
use crate::os::Clock;
use crate::sources::ThreadNames;
use crate::sources::rl::PhaseSampler;

/// What a capture's sources read from and write to. It is passed to each of them, so that none needs to know
/// the others.
pub struct CaptureContext {
    pub job: TracedProcess,
    pub clock: Clock,
    pub threads: ThreadNames,
    pub assembler: PacedAssembler,
    pub schedule: Schedule,
    /// Sampled stacks and counters that are not yet in a sealed step.
    pub samples: Samples,
    /// The phases of reinforcement learning, if the rank is an actor of such a job.
    pub phases: Option<PhaseSampler>,
    /// All notices so far, in the order in which they were found.
    pub notices: Vec<Notice>,
}

impl CaptureContext {
    /// Gives the assembler a thread's name, if the thread is new. That must come before the thread's first
    /// event.
    pub fn announce_thread(&mut self, tid: u32) {
        if let Some(name) = self.threads.announce(&self.job.process, tid) {
            self.assembler.push(name);
        }
    }

    /// The track of a thread, which may be new.
    pub fn track(&mut self, tid: u32) -> Track {
        self.announce_thread(tid);
        self.assembler.track(tid)
    }
}
