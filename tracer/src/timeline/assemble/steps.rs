//! Finds the ends of steps.
//!
//! A training step ends with the last optimizer range before the next backward pass. That one rule makes a
//! single step of nested optimizers, chained optimizers and accumulated gradients. Its price is that a step's end
//! is sure only once the next backward pass starts, or the job has been quiet for long enough.
//!
//! A job that shows no optimizer range has its steps ended by the best [`Substitute`] that it has shown.

use std::collections::{BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use crate::timeline::{MILLISECOND, SECOND, Time};

/// How long a step's end stays open to a further optimizer: when as many have run as in the step before,
/// and when not.
const QUIET_IF_USUAL: Time = 200 * MILLISECOND;
const QUIET_OTHERWISE: Time = 5 * SECOND;

#[derive(Clone, Debug, Default, PartialEq)]
pub enum StepRule {
    #[default]
    Optimizer,
    /// Each outermost range of this name ends a step. `A` also matches `A#...`, and `A*` whatever starts with `A`.
    Range(String),
    /// Each call of a chosen function ends a step.
    Function,
}

impl StepRule {
    pub const OPTIMIZER_RANGE: &str = "Optimizer.step";
    /// As a range's name, it means the start of each backward pass.
    pub const BACKWARD: &str = "backward";
}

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
pub struct Signs {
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
    /// The end of a step that a further optimizer may still move, and how many ranges it has had.
    tentative: Option<(Boundary, u32)>,
    usual_ranges: Option<u32>,
    has_seen_optimizer: bool,
    has_unanswered_backward: bool,
    jits: u32,
    sure: VecDeque<Boundary>,
    signs: Signs,
}

impl Steps {
    pub fn new(rule: StepRule) -> Self {
        Self { rule, ..Self::default() }
    }

    pub fn marks_steps(&self, range: &str) -> bool {
        let wanted = match &self.rule {
            StepRule::Optimizer => StepRule::OPTIMIZER_RANGE,
            StepRule::Range(wanted) => wanted,
            StepRule::Function => return false,
        };
        match wanted.strip_suffix('*') {
            Some(prefix) => range.starts_with(prefix),
            None => range.strip_prefix(wanted).is_some_and(|rest| rest.is_empty() || rest.starts_with('#')),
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
        self.confirm();
    }

    /// `is_marker` says that an outermost marking range closed, or that the marking function was called.
    /// Returns whether a step may have ended.
    pub fn passed(&mut self, is_marker: bool, substitute: Option<Substitute>, boundary: Boundary) -> bool {
        if is_marker {
            self.marker_passed(boundary);
        }
        is_marker || substitute.is_some_and(|it| self.substitute_passed(it, boundary))
    }

    fn substitute_passed(&mut self, substitute: Substitute, boundary: Boundary) -> bool {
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
            self.sure.push_back(boundary);
        }
        is_due && is_best
    }

    fn marker_passed(&mut self, boundary: Boundary) {
        if self.rule != StepRule::Optimizer {
            self.sure.push_back(boundary);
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
        if let Some((end, ranges)) = self.tentative {
            let usual = self.usual_ranges.is_some_and(|usual| ranges >= usual);
            let quiet = if usual { QUIET_IF_USUAL } else { QUIET_OTHERWISE };
            // Optimizers that go on with no backward pass between them are not one endless step.
            if (now - end.time > quiet && !in_marking_range) || ranges > 100_000 {
                self.confirm();
            }
        }
    }

    pub fn confirm(&mut self) {
        if let Some((end, ranges)) = self.tentative.take() {
            self.usual_ranges = Some(ranges);
            self.sure.push_back(end);
        }
    }

    pub fn tentative(&self) -> Option<Time> {
        self.tentative.map(|(end, _)| end.time)
    }

    pub fn take(&mut self) -> Option<Boundary> {
        self.sure.pop_front()
    }

    pub fn signs(&self) -> Signs {
        let surplus = self.tentative.map_or(0, |(_, ranges)| u64::from(ranges) - 1);
        Signs { idle_optimizers: self.signs.idle_optimizers + surplus, ..self.signs.clone() }
    }
}
