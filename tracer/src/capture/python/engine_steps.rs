//! Holds what an engine's Python reports about its steps, until they are sealed.
//!
//! The probes see where steps begin and end. The reports come later, and join their steps by time.

use std::collections::VecDeque;

use serde_json::{Value, json};
use tracer_analysis::model::serving::{self, Batch, EnginePhase};
use tracer_analysis::model::{SECOND, Span, StepData, StepRule, Time};

use super::work_check::WorkCheck;
use crate::capture::assemble::WindowSpec;
use crate::capture::channel::EngineStatus;
use crate::capture::options::CaptureOptions;
use crate::capture::process::TracedProcess;
use crate::target::engines::Engine;

/// Work that is found from outside may have begun this long before.
const UNSURE_TIME: Time = SECOND;

/// The engine whose steps a capture follows, with the steps and waits that are not yet in sealed data.
pub struct FollowedEngine {
    pub engine: &'static Engine,
    /// The window is counted in steps, so the capture cannot go on without them.
    pub is_essential: bool,
    has_default_window: bool,
    /// The ranges that mark the start and the end of a step.
    ranges: [String; 2],
    /// In order of time.
    steps: VecDeque<ReportedStep>,
    /// The waits for work that have ended, in order of time.
    waits: VecDeque<Span>,
    /// The engine's Python says that it gets no batch.
    lacks_batches: bool,
    work_check: WorkCheck,
    /// Since when the engine has had no request, if it has none now.
    waiting_since: Option<Time>,
    /// When it last got work after a wait.
    woke_at: Option<Time>,
}

/// A step's batch, and the end of each of its phases.
pub struct ReportedStep {
    pub batch: Batch,
    pub phase_ends: [Time; EnginePhase::COUNT],
}

impl ReportedStep {
    /// The reports' clock and the probes' differ a little. That can put a step's edges outside it, but not its middle.
    fn middle(&self) -> Time {
        let [batch_arrived, .., end] = self.phase_ends;
        batch_arrived.midpoint(end)
    }
}

impl FollowedEngine {
    /// `tag` is that of the capture's [`StepRule::Engine`].
    pub fn new(
        engine: &'static Engine,
        tag: &str,
        job: &TracedProcess,
        window: WindowSpec,
        options: &CaptureOptions,
    ) -> Self {
        Self {
            engine,
            is_essential: !window.is_by_time(),
            has_default_window: !options.has_window(),
            ranges: StepRule::engine_ranges(tag),
            steps: VecDeque::new(),
            waits: VecDeque::new(),
            lacks_batches: false,
            work_check: WorkCheck::open(job),
            waiting_since: None,
            woke_at: None,
        }
    }

    /// The settings of the bridge's part that follows the engine.
    pub fn settings(&self) -> Value {
        json!({ "step": self.engine.step, "ranges": self.ranges })
    }

    pub fn status(&self, now: Time) -> EngineStatus {
        EngineStatus {
            is_waiting: self.waiting_since.is_some(),
            is_idle: self.waiting_since.is_some_and(|since| now - since > UNSURE_TIME),
            woke_at: self.woke_at,
            has_default_window: self.has_default_window,
        }
    }

    pub fn on_waiting(&mut self, since: Time) {
        self.lacks_batches = true;
        self.waiting_since = Some(since);
    }

    /// An engine that gets no batch does not count as waiting while it has other work, or is stuck in its scheduler.
    pub fn check_wait(&mut self, now: Time) {
        if !self.lacks_batches {
            return;
        }
        if !self.work_check.finds_work(now) {
            self.waiting_since.get_or_insert(now);
        } else if let Some(since) = self.waiting_since.take() {
            self.waits
                .extend(Some((since, now - UNSURE_TIME)).filter(|(start, end)| start < end));
            self.woke_at = Some(now);
        }
    }

    pub fn on_step(&mut self, step: ReportedStep) {
        self.lacks_batches = false;
        self.waiting_since = None;
        self.steps.push_back(step);
    }

    /// A batch has come. Without `has_waited`, it continues earlier requests, so the engine was late and not idle.
    pub fn on_work(&mut self, time: Time, has_waited: bool) {
        let since = self.waiting_since.take().filter(|_| has_waited);
        self.waits.extend(since.map(|since| (since, time)));
        self.lacks_batches = false;
        self.woke_at = Some(time);
        self.work_check.reset(time);
    }

    pub fn forget_before(&mut self, time: Time) {
        while self.steps.pop_front_if(|step| step.middle() < time).is_some() {}
        while self.waits.pop_front_if(|(_, end)| *end < time).is_some() {}
    }

    /// Adds the batch and the phases to a whole step, and the waits to a stretch of time that is in no step.
    pub fn add_to(&mut self, data: &mut StepData) {
        self.forget_before(data.start);
        if data.step.is_none() {
            let current = self.waiting_since.map(|since| (since, Time::MAX));
            let waits = self.waits.iter().copied().chain(current);
            let clipped = waits.map(|(start, end)| (start.max(data.start), end.min(data.end)));
            let within: Vec<Span> = clipped.filter(|(start, end)| start < end).collect();
            data.slices.extend(within.into_iter().map(serving::waiting_slice));
        } else if let Some(step) = self.steps.pop_front_if(|step| step.middle() <= data.end) {
            let [batch_arrived, prepared, sampling, _] =
                step.phase_ends.map(|end| end.clamp(data.start, data.end));
            data.slices.push(step.batch.slice((data.start, data.end)));
            data.slices.extend(EnginePhase::slices([
                data.start,
                batch_arrived,
                prepared,
                sampling,
                data.end,
            ]));
        }
    }
}
