//! Chooses the probes to drop because they cost a thread more than `--overhead-budget` allows.
//!
//! A probe that the capture cannot do without is never dropped, whatever it costs. Each probe that is dropped
//! for its cost gives a notice.

use tracer_analysis::model::event::ProbeRole;
use tracer_analysis::model::{Notice, NoticeKind, SECOND, Time};

use crate::plan::{Plan, Probe};

/// Costs are measured over this long, so that a step's bursts of launches even out.
pub const MEASURING_INTERVAL: Time = SECOND;

/// The share of one thread's time that a probe took.
#[derive(Clone, Copy)]
pub struct ProbeCost<'a> {
    pub probe: &'a Probe,
    pub thread_share: f64,
}

/// The probes that were found to cost too much in one interval.
pub struct OverBudget<'a> {
    plan: &'a Plan,
    needs_operators: bool,
    costs: Vec<ProbeCost<'a>>,
}

/// Without an essential probe there would be no steps, or no way to know what launched a kernel.
fn is_essential(probe: &Probe, plan: &Plan, needs_operators: bool) -> bool {
    plan.counts_steps(probe)
        || plan.calibrates(probe)
        || probe.role == ProbeRole::Task
        || (needs_operators && probe.follows_operators())
}

impl<'a> OverBudget<'a> {
    /// Returns `None` if no probe needs to go. `needs_operators` says that kernels must be linked to their
    /// operators.
    pub fn find(
        mut costs: Vec<ProbeCost<'a>>,
        budget: f64,
        plan: &'a Plan,
        needs_operators: bool,
    ) -> Option<Self> {
        costs.retain(|cost| cost.thread_share > budget && !is_essential(cost.probe, plan, needs_operators));
        (!costs.is_empty()).then_some(Self {
            plan,
            needs_operators,
            costs,
        })
    }

    /// Whether one of the costly probes follows operators through the task queue.
    pub fn drops_operators(&self) -> bool {
        self.costs.iter().any(|cost| cost.probe.follows_operators())
    }

    /// Whether a probe must go. The probes that follow operators go together, since none is of use without
    /// the others.
    pub fn drops(&self, probe: &Probe) -> bool {
        let is_costly = self.costs.iter().any(|cost| std::ptr::eq(cost.probe, probe));
        let has_lost_its_use = probe.follows_operators() && self.drops_operators();
        (is_costly || has_lost_its_use) && !is_essential(probe, self.plan, self.needs_operators)
    }

    /// One notice for each costly function. `others_were_interrupted` says that removing them disturbed other
    /// probes.
    pub fn into_notices(self, others_were_interrupted: bool, now: Time) -> Vec<Notice> {
        let mut costs = self.costs;
        // Keep the costliest thread of each function.
        costs.sort_by(|a, b| {
            a.probe
                .name
                .cmp(&b.probe.name)
                .then(b.thread_share.total_cmp(&a.thread_share))
        });
        costs.dedup_by(|a, b| a.probe.name == b.probe.name);
        let side_effect = if others_were_interrupted {
            ", and other calls in its library are missing for a moment"
        } else {
            ""
        };
        let notice_for = |cost: ProbeCost| {
            let name = &cost.probe.name;
            let percent = 100.0 * cost.thread_share;
            let text =
                format!("the probe on {name} cost {percent:.1}% of a thread, so it was dropped{side_effect}");
            let notice = Notice::warning(NoticeKind::ProbeDropped, text)
                .with_advice("Raise --overhead-budget to keep it, or lower --level.");
            Notice {
                span: Some((now, Time::MAX)),
                ..notice
            }
        };
        costs.into_iter().map(notice_for).collect()
    }
}
