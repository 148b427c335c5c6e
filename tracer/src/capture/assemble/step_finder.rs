//! Finds the ends of steps.
//!
//! A training step ends with the last optimizer range before the next backward pass. This one rule makes a
//! single step of nested optimizers, chained optimizers and accumulated gradients. Its price is that an end
//! is *tentative* until the next backward pass starts, or until the job has been quiet for long enough.
//!
//! The rule fails in three cases:
//!
//! - A step whose gradients overflow has no optimizer range. It ends where its loss scaler ran, where
//!   DeepSpeed says that it skipped the update, or where the job keeps throwing away a whole step's
//!   gradients.
//! - Optimizers that take turns cannot be told apart here. The job's own Python then reports where its steps
//!   end.
//! - A job may show no optimizer range at all. The best [`FallbackMarker`] that it has shown then ends its
//!   steps.

use std::collections::{BTreeSet, VecDeque};
use std::mem;

use serde::{Deserialize, Serialize};
use tracer_analysis::model::{MILLISECOND, SECOND, StepRule, Time};

/// How long an end stays tentative once as many optimizers have run as in the step before.
const QUIET_TIME_IF_USUAL: Time = 200 * MILLISECOND;
/// How long an end stays tentative while fewer have run.
const QUIET_TIME_OTHERWISE: Time = 5 * SECOND;
/// How long after the first `zero_grad` an optimizer is waited for, unless a second one comes.
const MAX_WAIT_FOR_OPTIMIZER: Time = 60 * SECOND;
/// Optimizers that go on with no backward pass between them must not make one endless step.
const MAX_OPTIMIZER_RANGES: u32 = 100_000;
/// Gradients must be thrown away this often in a row before each time counts as a skipped step.
const MIN_DISCARDS_IN_A_ROW: usize = 3;
/// An eager step may run this many compiled functions before its backward pass shows that it is eager.
const IGNORED_JIT_CALLS: u32 = 2;
/// How many names [`StepHints::range_names`] holds.
const MAX_RANGE_NAMES: usize = 16;

/// What ends the steps of a job that shows no optimizer range. A later variant is a better marker.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub enum FallbackMarker {
    Jit,
    Graph,
    Gradient,
    /// The first `zero_grad` after a backward pass. `torch.compile` keeps this range, but removes the
    /// optimizer step's.
    ZeroGrad,
}

impl FallbackMarker {
    /// How the name of a `zero_grad` range begins.
    pub const ZERO_GRAD_RANGE: &str = "Optimizer.zero_grad#";

    /// Completes the sentence "a step ends where ...".
    pub fn description(self) -> &'static str {
        match self {
            Self::Jit => "MindSpore starts a compiled function",
            Self::Graph => "MindSpore starts a graph",
            Self::Gradient => "MindSpore starts a backward pass",
            Self::ZeroGrad => "the first zero_grad after a backward pass ends",
        }
    }
}

/// The time and the thread at which a step ends, or may end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepEnd {
    pub time: Time,
    pub tid: u32,
}

/// A step's end that can no longer move.
#[derive(Clone)]
pub struct ConfirmedEnd {
    pub end: StepEnd,
    pub kind: EndKind,
}

/// What has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EndKind {
    Step,
    /// A step that did not update the weights.
    SkippedStep,
    /// An engine's wait for work, which is no step.
    Wait,
}

/// A step's end that a further optimizer may still move.
#[derive(Clone, Copy)]
struct TentativeEnd {
    end: StepEnd,
    /// How many optimizer ranges the step has had. With 0, a loss scaler has run, and the optimizer has not
    /// yet.
    optimizer_ranges: u32,
}

/// What a capture has seen of the training loop. It tells a user whose job shows no steps what to try.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct StepHints {
    pub backward_passes: u64,
    /// Optimizer ranges that ended no step, because no backward pass came before them.
    pub idle_optimizers: u64,
    /// The names of the first few ranges.
    pub range_names: BTreeSet<String>,
    /// What has ended a step in place of an optimizer.
    pub fallback_marker: Option<FallbackMarker>,
}

/// The state machine that turns ranges, backward passes and loss scalers into the ends of steps.
#[derive(Clone, Default)]
pub struct StepFinder {
    rule: StepRule,
    /// The start and end ranges of [`StepRule::Engine`].
    engine_ranges: Option<[String; 2]>,
    /// Only the ranges with which the job's Python reports a step's end count.
    pub python_reports_steps: bool,
    /// How many optimizers the job holds. It is 0 once a step has shown whether they all run together.
    pub expected_optimizers: u32,

    tentative: Option<TentativeEnd>,
    confirmed: VecDeque<ConfirmedEnd>,
    has_ended_a_step: bool,

    has_seen_optimizer: bool,
    /// It starts as false: at the attach, we assume that a backward pass has run.
    no_backward_since_optimizer: bool,
    /// How many optimizer ranges the step before had.
    usual_optimizer_ranges: Option<u32>,

    /// Backward passes since the last end.
    backward_passes: u32,
    /// Backward passes in the whole step before that.
    usual_backward_passes: Option<u32>,
    /// Where a whole step's gradients were thrown away since the last optimizer, until these count as steps.
    discards: Vec<StepEnd>,
    keeps_discarding: bool,

    /// A backward pass has begun, and no `zero_grad` or skipped update has followed it.
    awaits_zero_grad: bool,
    /// The first `zero_grad` after a backward pass, while it is not known whether the job shows its optimizer. A
    /// job may throw some gradients away early in each step, so this ends a step only if no optimizer follows.
    first_zero_grad: Option<StepEnd>,
    jit_calls: u32,
    hints: StepHints,
}

impl StepFinder {
    pub fn new(rule: StepRule) -> Self {
        let engine_ranges = match &rule {
            StepRule::Engine(tag) => Some(StepRule::engine_ranges(tag)),
            _ => None,
        };
        Self {
            rule,
            engine_ranges,
            ..Self::default()
        }
    }

    /// Whether a range of this name is the marker of steps.
    pub fn marks_steps(&self, range: &str) -> bool {
        let wanted = match &self.rule {
            StepRule::Optimizer => StepRule::OPTIMIZER_RANGE,
            StepRule::Range(wanted) => wanted,
            StepRule::Function | StepRule::Engine(_) => return false,
        };
        match wanted.strip_suffix('*') {
            Some(prefix) => range.starts_with(prefix),
            None => range
                .strip_prefix(wanted)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('#')),
        }
    }

    pub fn on_range_opened(&mut self, name: &str) {
        let names = &mut self.hints.range_names;
        if names.len() < MAX_RANGE_NAMES && !names.contains(name) {
            names.insert(name.into());
        }
    }

    pub fn on_backward_started(&mut self) {
        self.hints.backward_passes += 1;
        self.no_backward_since_optimizer = false;
        self.awaits_zero_grad = true;
        // The loss scaler ran, but did not let the optimizer run.
        if let Some(skipped) = self
            .tentative
            .take_if(|tentative| tentative.optimizer_ranges == 0)
        {
            self.end_step(skipped.end, true);
        }
        self.confirm_optimizer_end();
        self.backward_passes = self.backward_passes.saturating_add(1);
    }

    /// A loss scaler has run. Returns whether a step may have ended.
    pub fn on_loss_scaler(&mut self, end: StepEnd) -> bool {
        let may_end_step = self.follows_optimizers()
            && !self.no_backward_since_optimizer
            && self.hints.fallback_marker.is_none();
        if may_end_step {
            self.first_zero_grad = None;
            self.tentative = Some(TentativeEnd {
                end,
                optimizer_ranges: 0,
            });
        }
        may_end_step
    }

    /// The training loop says that it has skipped an update. Returns whether a step has ended.
    pub fn on_skipped_update(&mut self, end: StepEnd) -> bool {
        if self.follows_optimizers() {
            self.confirm_optimizer_end();
            self.end_step(end, true);
            self.no_backward_since_optimizer = false;
            self.awaits_zero_grad = false;
        }
        // Confirming may have shown that the optimizers take turns.
        self.follows_optimizers()
    }

    /// Ends a step if the job's Python reports one with the range that has closed. Returns whether it does.
    pub fn on_range_closed(&mut self, range: &str, end: StepEnd) -> bool {
        let [ordinary_end, skipped_end] = StepRule::STEP_END_RANGES;
        let is_reported_end = self.python_reports_steps && (range == ordinary_end || range == skipped_end);
        if is_reported_end {
            self.end_step(end, range == skipped_end);
        }
        is_reported_end
    }

    /// Takes a range with which some capture's code in an engine marks an edge. Returns whether a step has ended.
    pub fn on_engine_range(&mut self, range: &str, end: StepEnd) -> bool {
        let kind = match &self.engine_ranges {
            Some([start_range, _]) if range == start_range => EndKind::Wait,
            Some([_, end_range]) if range == end_range => EndKind::Step,
            _ => return false,
        };
        self.confirmed.push_back(ConfirmedEnd { end, kind });
        kind == EndKind::Step
    }

    /// Takes a call or a closed range that may mark steps. Returns whether a step may have ended.
    ///
    /// `is_marker` says that an outermost marking range closed, or that the marking function was called.
    pub fn on_candidate(&mut self, is_marker: bool, fallback: Option<FallbackMarker>, end: StepEnd) -> bool {
        if self.python_reports_steps {
            return false;
        }
        if is_marker {
            self.on_marker(end);
            return true;
        }
        match fallback {
            Some(fallback) => self.on_fallback_marker(fallback, end),
            None => false,
        }
    }

    fn on_marker(&mut self, end: StepEnd) {
        // Discards that never came to count as steps were part of this step.
        let discarded_passes = self.discards.len() as u32 * self.usual_backward_passes.unwrap_or(0);
        self.backward_passes = self.backward_passes.saturating_add(discarded_passes);
        self.discards.clear();
        self.first_zero_grad = None;
        self.keeps_discarding = false;

        if self.rule != StepRule::Optimizer {
            self.end_step(end, false);
        } else if let Some(tentative) = &mut self.tentative {
            tentative.end = end;
            tentative.optimizer_ranges += 1;
        } else if self.no_backward_since_optimizer {
            self.hints.idle_optimizers += 1;
        } else {
            self.tentative = Some(TentativeEnd {
                end,
                optimizer_ranges: 1,
            });
        }
        self.no_backward_since_optimizer = true;
        self.has_seen_optimizer = true;
    }

    fn on_fallback_marker(&mut self, marker: FallbackMarker, end: StepEnd) -> bool {
        if self.tentative.is_some() {
            return false;
        }
        if marker == FallbackMarker::ZeroGrad && self.has_seen_optimizer {
            return self.on_gradients_discarded(end);
        }
        let is_due = match marker {
            FallbackMarker::Jit => {
                self.jit_calls = self.jit_calls.saturating_add(1);
                self.jit_calls > IGNORED_JIT_CALLS
            }
            FallbackMarker::Graph | FallbackMarker::Gradient => true,
            FallbackMarker::ZeroGrad => mem::take(&mut self.awaits_zero_grad),
        };
        let is_best = self.rule == StepRule::Optimizer
            && !self.has_seen_optimizer
            && self.hints.fallback_marker <= Some(marker);
        let ends_step = is_due && is_best;
        if ends_step && marker == FallbackMarker::ZeroGrad && self.hints.fallback_marker.is_none() {
            if self.first_zero_grad.is_none() {
                self.first_zero_grad = Some(end);
                return true;
            }
            self.confirm_first_zero_grad();
        }
        if ends_step {
            self.hints.fallback_marker = Some(marker);
            self.end_step(end, false);
        }
        ends_step
    }

    /// Gradients that are thrown away once or twice may only have served to compute others, as for a gradient
    /// penalty.
    fn on_gradients_discarded(&mut self, end: StepEnd) -> bool {
        let is_whole_step =
            self.backward_passes > 0 && self.usual_backward_passes == Some(self.backward_passes);
        if !is_whole_step || !self.follows_optimizers() {
            return false;
        }
        self.backward_passes = 0;
        self.discards.push(end);
        self.keeps_discarding |= self.discards.len() >= MIN_DISCARDS_IN_A_ROW;
        if self.keeps_discarding {
            let skipped_steps = self.discards.drain(..).map(|end| ConfirmedEnd {
                end,
                kind: EndKind::SkippedStep,
            });
            self.confirmed.extend(skipped_steps);
        }
        self.keeps_discarding
    }

    fn end_step(&mut self, end: StepEnd, is_skipped: bool) {
        self.first_zero_grad = None;
        // The first step was under way at the attach, so some of its backward passes may not have been seen.
        self.usual_backward_passes = self.has_ended_a_step.then_some(self.backward_passes);
        self.backward_passes = 0;
        self.has_ended_a_step = true;
        let kind = if is_skipped {
            EndKind::SkippedStep
        } else {
            EndKind::Step
        };
        self.confirmed.push_back(ConfirmedEnd { end, kind });
    }

    fn follows_optimizers(&self) -> bool {
        self.rule == StepRule::Optimizer && !self.python_reports_steps
    }

    /// Confirms the tentative end if no optimizer is running, and none has run for long enough.
    pub fn advance(&mut self, now: Time, in_marking_range: bool) {
        if self
            .first_zero_grad
            .is_some_and(|end| now - end.time > MAX_WAIT_FOR_OPTIMIZER)
        {
            self.confirm_first_zero_grad();
        }
        let Some(TentativeEnd {
            end,
            optimizer_ranges,
        }) = self.tentative
        else {
            return;
        };
        // After the loss scaler's check, the host may wait for the device for as long as a step takes.
        if optimizer_ranges == 0 {
            return;
        }
        let is_usual = self
            .usual_optimizer_ranges
            .is_some_and(|usual| optimizer_ranges >= usual);
        let quiet_time = if is_usual {
            QUIET_TIME_IF_USUAL
        } else {
            QUIET_TIME_OTHERWISE
        };
        let is_quiet = now - end.time > quiet_time && !in_marking_range;
        if is_quiet || optimizer_ranges > MAX_OPTIMIZER_RANGES {
            self.confirm_optimizer_end();
        }
    }

    /// Makes any end final that is not yet.
    pub fn confirm(&mut self) {
        self.confirm_first_zero_grad();
        self.confirm_optimizer_end();
    }

    fn confirm_first_zero_grad(&mut self) {
        if let Some(end) = self.first_zero_grad.take() {
            self.hints.fallback_marker = Some(FallbackMarker::ZeroGrad);
            self.end_step(end, false);
        }
    }

    /// If only a loss scaler has run at the tentative end, that end is dropped.
    fn confirm_optimizer_end(&mut self) {
        let Some(TentativeEnd {
            end,
            optimizer_ranges,
        }) = self.tentative.take()
        else {
            return;
        };
        if optimizer_ranges == 0 {
            return;
        }
        // The probes may have come between two optimizers of one step. Only the next step can tell.
        let may_have_missed_optimizer = self.backward_passes == 0 && !self.has_ended_a_step;
        if may_have_missed_optimizer && optimizer_ranges < self.expected_optimizers {
            return;
        }
        self.usual_optimizer_ranges = Some(optimizer_ranges);
        let optimizers_take_turns = optimizer_ranges < mem::take(&mut self.expected_optimizers);
        self.python_reports_steps |= optimizers_take_turns;
        if !self.python_reports_steps {
            self.end_step(end, false);
        }
    }

    pub fn tentative_end(&self) -> Option<Time> {
        let end = self
            .tentative
            .map(|tentative| tentative.end)
            .or(self.first_zero_grad);
        end.map(|end| end.time)
    }

    /// Removes the oldest of the confirmed ends.
    pub fn take_confirmed(&mut self) -> Option<ConfirmedEnd> {
        self.confirmed.pop_front()
    }

    pub fn hints(&self) -> StepHints {
        let tentative_ranges = self.tentative.map_or(0, |tentative| tentative.optimizer_ranges);
        StepHints {
            idle_optimizers: self.hints.idle_optimizers + u64::from(tentative_ranges.saturating_sub(1)),
            ..self.hints.clone()
        }
    }
}
