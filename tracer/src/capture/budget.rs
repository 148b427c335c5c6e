//! Drops the probes that cost a thread more than the user allows.

use tracer_analysis::model::event::Role;
use tracer_analysis::model::{Notice, NoticeKind, SECOND, Time};

use super::Capture;
use super::following::Following;
use crate::plan::Probe;

/// Long enough for a step's bursts of launches to even out.
const INTERVAL: Time = SECOND;

/// A probe that follows operators through the task queue is of no use without the others that do.
fn goes_with(probe: &Probe, dear: &Probe) -> bool {
    std::ptr::eq(probe, dear) || (probe.follows_operators() && dear.follows_operators())
}

impl Capture {
    pub(super) fn enforce_budget(&mut self, now: Time) {
        let Some(probes) = self
            .probes
            .as_mut()
            .filter(|probes| probes.recent_costs().age(now) >= INTERVAL)
        else {
            return;
        };
        // Without these there would be no steps, or no telling whose a kernel is.
        let (plan, links_operators) = (&self.plan, self.python.follows_operators());
        let is_vital = |probe: &Probe| {
            plan.counts_steps(probe)
                || plan.calibrates(probe)
                || probe.role == Role::Task
                || (links_operators && probe.follows_operators())
        };
        let shares = || {
            probes
                .recent_costs()
                .shares(now)
                .map(|(probe, share)| (&plan.probes[probe], share))
        };
        if let Following::On(cost) = &mut self.following {
            *cost = shares()
                .filter(|(probe, _)| plan.calibrates(probe))
                .map(|it| it.1)
                .reduce(f64::max)
                .or(Some(0.0));
        }
        let mut dear: Vec<(&Probe, f64)> = shares()
            .filter(|(probe, share)| *share > self.budget && !is_vital(probe))
            .collect();
        probes.restart_recent_costs(now);
        if dear.is_empty() {
            return;
        }

        let is_dropped =
            |probe: &Probe| !is_vital(probe) && dear.iter().any(|(dear, _)| goes_with(probe, dear));
        let drops_operators = dear.iter().any(|(probe, _)| probe.follows_operators());
        let interrupted = probes.detach(plan, &self.clock, is_dropped);
        self.assembler.probes_went(drops_operators);
        dear.sort_by(|a, b| a.0.name.cmp(&b.0.name).then(b.1.total_cmp(&a.1)));
        dear.dedup_by(|a, b| a.0.name == b.0.name);
        let others = if interrupted {
            ", and other calls in its library are missing for a moment"
        } else {
            ""
        };
        for (probe, share) in dear {
            let text = format!(
                "the probe on {} cost {:.1}% of a thread, so it was dropped{others}",
                probe.name,
                100.0 * share
            );
            let notice = Notice::warning(NoticeKind::ProbeDropped, text)
                .with_advice("Raise --overhead-budget to keep it, or lower --level.");
            self.notices.push(Notice {
                span: Some((now, Time::MAX)),
                ..notice
            });
        }
    }
}
