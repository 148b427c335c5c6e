//! Finds the ends of steps.
//!
//! A training step ends with the last optimizer range before the next backward pass. That one rule makes a
//! single step of nested optimizers, chained optimizers and accumulated gradients. Its price is that a step's end
//! is sure only once the next backward pass starts, or the job has been quiet for long enough.
//!
//! A step whose gradients overflow has no optimizer range. It ends where its loss scaler ran, where DeepSpeed says that
//! it skipped, or where the job keeps throwing away a whole step's gradients. Optimizers that take turns look alike from here, so
//! such a job's own Python tells where its steps end.
//!
//! A job that shows no optimizer range has its steps ended by the best [`Substitute`] that it has shown.

use std::collections::{BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};
use tracer_analysis::model::{MILLISECOND, SECOND, StepRule, Time};

/// How long a step's end stays open to a further optimizer: when as many have run as in the step before,
/// and when not.
const QUIET_IF_USUAL: Time = 200 * MILLISECOND;
const QUIET_OTHERWISE: Time = 5 * SECOND;
const DISCARDS_IN_A_ROW: usize = 3;

/// The best last.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub enum Substitute {
    Jit,
    Graph,
    Gradient,
    /// The first after a backward pass. `torch.compile` leaves this range, and takes away the step's.
    ZeroGrad,
}

impl Substitute {
    pub const ZERO_GRAD_RANGE: &str = "Optimizer.zero_grad#";
    /// An eager step may run so many compiled functions before its backward pass shows what it is.
    const JITS_PASSED_OVER: u32 = 2;

    pub fn moment(self) -> &'static str {
        match self {
            Self::Jit => "MindSpore starts a compiled function",
            Self::Graph => "MindSpore starts a graph",
            Self::Gradient => "MindSpore starts a backward pass",
            Self::ZeroGrad => "the first zero_grad after a backward pass ends",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Boundary {
    pub time: Time,
    pub tid: u32,
}

/// What has been seen, for telling a user whose job shows no steps what to try.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct StepHints {
    pub backward_passes: u64,
    /// Optimizer ranges that ended no step, because no backward pass came before them.
    pub idle_optimizers: u64,
    pub range_names: BTreeSet<String>,
    /// What has ended a step in place of an optimizer.
    pub substitute: Option<Substitute>,
}

#[derive(Default)]
pub struct Steps {
    rule: StepRule,
    /// A backward pass has run since the last optimizer range. At attach we assume so.
    no_backward_since_optimizer: bool,
    /// The end of a step that a further optimizer may still move, and how many ranges it has had. With none, a loss
    /// scaler has run, and the optimizer has yet to.
    tentative: Option<(Boundary, u32)>,
    usual_ranges: Option<u32>,
    has_seen_optimizer: bool,
    has_unanswered_backward: bool,
    jits: u32,
    /// Backward passes since the last end, and in the whole step before that.
    passes: u32,
    usual_passes: Option<u32>,
    has_ended_one: bool,
    /// Since the last optimizer: where the gradients of that many passes were thrown away, until those count as steps.
    discards: Vec<Boundary>,
    keeps_discarding: bool,
    /// How many optimizers the job has at hand, until a step has shown whether it runs them all together.
    pub optimizers: u32,
    /// Only [`StepRule::TOLD_RANGES`] end steps.
    pub is_told: bool,
    /// Each with whether its update was skipped.
    sure: VecDeque<(Boundary, bool)>,
    signs: StepHints,
}

impl Steps {
    pub fn new(rule: StepRule) -> Self {
        Self {
            rule,
            ..Self::default()
        }
    }

    pub fn marks_steps(&self, range: &str) -> bool {
        let wanted = match &self.rule {
            StepRule::Optimizer => StepRule::OPTIMIZER_RANGE,
            StepRule::Range(wanted) => wanted,
            StepRule::Function => return false,
        };
        match wanted.strip_suffix('*') {
            Some(prefix) => range.starts_with(prefix),
            None => range
                .strip_prefix(wanted)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('#')),
        }
    }

    pub fn range_opened(&mut self, name: &str) {
        if self.signs.range_names.len() < 16 && !self.signs.range_names.contains(name) {
            self.signs.range_names.insert(name.into());
        }
    }

    pub fn backward_started(&mut self) {
        self.signs.backward_passes += 1;
        (self.no_backward_since_optimizer, self.has_unanswered_backward) = (false, true);
        if let Some((end, _)) = self.tentative.take_if(|(_, ranges)| *ranges == 0) {
            self.end(end, true);
        }
        self.confirm();
        self.passes = self.passes.saturating_add(1);
    }

    fn end(&mut self, boundary: Boundary, is_skipped: bool) {
        let passes = std::mem::take(&mut self.passes);
        self.usual_passes = Some(passes).filter(|_| std::mem::replace(&mut self.has_ended_one, true));
        self.sure.push_back((boundary, is_skipped));
    }

    fn follows_optimizers(&self) -> bool {
        self.rule == StepRule::Optimizer && !self.is_told
    }

    /// This and the next two return whether a step may have ended.
    pub fn scaler_ran(&mut self, boundary: Boundary) -> bool {
        let is_first =
            self.follows_optimizers() && !self.no_backward_since_optimizer && self.signs.substitute.is_none();
        if is_first {
            self.tentative = Some((boundary, 0));
        }
        is_first
    }

    pub fn skipped(&mut self, boundary: Boundary) -> bool {
        if self.follows_optimizers() {
            self.confirm();
            self.end(boundary, true);
            (self.no_backward_since_optimizer, self.has_unanswered_backward) = (false, false);
        }
        self.follows_optimizers()
    }

    pub fn told(&mut self, range: &str, boundary: Boundary) -> bool {
        let kind = StepRule::TOLD_RANGES
            .iter()
            .position(|it| self.is_told && *it == range);
        kind.into_iter().for_each(|kind| self.end(boundary, kind == 1));
        kind.is_some()
    }

    /// `is_marker` says that an outermost marking range closed, or that the marking function was called.
    /// Returns whether a step may have ended.
    pub fn passed(&mut self, is_marker: bool, substitute: Option<Substitute>, boundary: Boundary) -> bool {
        if self.is_told {
            return false;
        } else if is_marker {
            self.marker_passed(boundary);
        }
        is_marker || substitute.is_some_and(|it| self.substitute_passed(it, boundary))
    }

    fn substitute_passed(&mut self, substitute: Substitute, boundary: Boundary) -> bool {
        if self.tentative.is_some() {
            return false;
        }
        if substitute == Substitute::ZeroGrad && self.has_seen_optimizer {
            return self.gradients_discarded(boundary);
        }
        self.jits = self.jits.saturating_add(u32::from(substitute == Substitute::Jit));
        let is_due = match substitute {
            Substitute::Jit => self.jits > Substitute::JITS_PASSED_OVER,
            Substitute::Graph | Substitute::Gradient => true,
            Substitute::ZeroGrad => std::mem::take(&mut self.has_unanswered_backward),
        };
        let is_best = self.rule == StepRule::Optimizer
            && !self.has_seen_optimizer
            && self.signs.substitute <= Some(substitute);
        if is_due && is_best {
            self.signs.substitute = Some(substitute);
            self.end(boundary, false);
        }
        is_due && is_best
    }

    /// Once or twice, they may only have served to compute others, as for a penalty on gradients.
    fn gradients_discarded(&mut self, boundary: Boundary) -> bool {
        if self.passes == 0 || self.usual_passes != Some(self.passes) || !self.follows_optimizers() {
            return false;
        }
        self.passes = 0;
        self.discards.push(boundary);
        self.keeps_discarding |= self.discards.len() >= DISCARDS_IN_A_ROW;
        if self.keeps_discarding {
            self.sure.extend(self.discards.drain(..).map(|it| (it, true)));
        }
        self.keeps_discarding
    }

    fn marker_passed(&mut self, boundary: Boundary) {
        let discarded_passes = self.discards.drain(..).len() as u32 * self.usual_passes.unwrap_or(0);
        (self.passes, self.keeps_discarding) = (self.passes.saturating_add(discarded_passes), false);
        if self.rule != StepRule::Optimizer {
            self.end(boundary, false);
        } else if let Some((end, ranges)) = &mut self.tentative {
            (*end, *ranges) = (boundary, *ranges + 1);
        } else if self.no_backward_since_optimizer {
            self.signs.idle_optimizers += 1;
        } else {
            self.tentative = Some((boundary, 1));
        }
        (self.no_backward_since_optimizer, self.has_seen_optimizer) = (true, true);
    }

    /// Confirms a step's end if no optimizer has run, or is running, for long enough.
    pub fn advance(&mut self, now: Time, in_marking_range: bool) {
        // After the scaler's check, the host may wait for the device for as long as a step takes.
        if let Some((end, ranges @ 1..)) = self.tentative {
            let usual = self.usual_ranges.is_some_and(|usual| ranges >= usual);
            let quiet = if usual { QUIET_IF_USUAL } else { QUIET_OTHERWISE };
            // Optimizers that go on with no backward pass between them are not one endless step.
            if (now - end.time > quiet && !in_marking_range) || ranges > 100_000 {
                self.confirm();
            }
        }
    }

    pub fn confirm(&mut self) {
        if let Some((end, ranges @ 1..)) = self.tentative.take() {
            self.usual_ranges = Some(ranges);
            self.is_told |= ranges < std::mem::take(&mut self.optimizers);
            if !self.is_told {
                self.end(end, false);
            }
        }
    }

    pub fn tentative(&self) -> Option<Time> {
        self.tentative.map(|(end, _)| end.time)
    }

    /// With whether its update was skipped.
    pub fn take(&mut self) -> Option<(Boundary, bool)> {
        self.sure.pop_front()
    }

    pub fn signs(&self) -> StepHints {
        let surplus = self
            .tentative
            .map_or(0, |(_, ranges)| u64::from(ranges).saturating_sub(1));
        StepHints {
            idle_optimizers: self.signs.idle_optimizers + surplus,
            ..self.signs.clone()
        }
    }
}
