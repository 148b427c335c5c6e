//! Checks a capture against itself, which is all that can be done where no other truth is at hand.

use tracer_analysis::model::{
    CaptureOutcome, Category, Diagnostic, MICROSECOND, Notice, NoticeKind, Rank, Slice, StepData, Time,
};

use super::{Check, CheckState};
use crate::capture::Sink;

/// Real captures show kernels up to 24 us before their launch.
const CLOCK_TOLERANCE: Time = 200 * MICROSECOND;

#[derive(Default)]
pub struct SelfCheck {
    /// Of each whole step: its duration, and its number of kernels.
    steps: Vec<(Time, usize)>,
    works: usize,
    linked: usize,
    unanswered: u64,
    /// The least time from a launch to its work. Below zero, the device's clock is behind.
    least_delay: Option<Time>,
    /// The least time by which work launched before a synchronisation outlasted it. Above zero, that clock is ahead.
    least_overrun: Option<Time>,
    /// Collectives, and those of them that MSPTI's clock and the probes' place in the same call.
    collectives: (usize, usize),
}

fn least(known: &mut Option<Time>, time: Time) {
    *known = Some(known.map_or(time, |known| known.min(time)));
}

impl Sink for SelfCheck {
    fn introduce(&mut self, _: &Rank) {}

    fn record(&mut self, unit: StepData) {
        let is_work = |slice: &&Slice| matches!(slice.category, Category::Kernel | Category::Collective);
        let launch_of = |work: &Slice| work.cause.map(|cause| &unit.slices[cause as usize]);
        let works: Vec<&Slice> = unit.slices.iter().filter(is_work).collect();
        if unit.step.is_some() && !unit.partial {
            self.steps.push((
                unit.end - unit.start,
                works
                    .iter()
                    .filter(|work| work.category == Category::Kernel)
                    .count(),
            ));
        }
        self.works += works.len();
        self.unanswered += unit.device.map_or(0, |device| device.missing);
        for (work, launch) in works.iter().filter_map(|work| Some((work, launch_of(work)?))) {
            self.linked += 1;
            least(&mut self.least_delay, work.start - launch.start);
            if work.category == Category::Collective {
                self.collectives.0 += 1;
                self.collectives.1 += usize::from(launch.name.starts_with("Hccl") && !work.inferred.link);
            }
        }

        let is_wait = |slice: &&Slice| {
            ["aclrtSynchronizeStream", "aclrtSynchronizeDevice"]
                .iter()
                .any(|it| slice.name.starts_with(it))
        };
        for wait in unit
            .slices
            .iter()
            .filter(is_wait)
            .filter(|wait| !wait.inferred.end)
            .take(64)
        {
            let before = works
                .iter()
                .filter(|work| launch_of(work).is_some_and(|launch| launch.end < wait.start));
            let last_kernel_end = before
                .filter(|work| work.category == Category::Kernel)
                .map(|work| work.end)
                .max();
            if let Some(end) = last_kernel_end.max(unit.device.and_then(|device| device.busy_until)) {
                least(&mut self.least_overrun, end - wait.end);
            }
        }
    }

    fn is_full(&self) -> bool {
        false
    }
}

impl SelfCheck {
    pub fn checks(&self, ending: &CaptureOutcome) -> Vec<Check> {
        let problem = |notice: &Notice| Check::new("capture", CheckState::Failed, notice.diagnostic.clone());
        let mut checks: Vec<Check> = ending
            .notices
            .iter()
            .filter(|notice| notice.incomplete)
            .map(problem)
            .collect();
        if checks.is_empty() {
            checks.push(Check::new(
                "capture",
                CheckState::Ok,
                "complete, with nothing lost",
            ));
        }
        let has_probes = ending
            .notices
            .iter()
            .all(|notice| notice.kind != NoticeKind::NoProbes);
        checks.extend([self.kernels(), self.clocks(has_probes), self.regularity()]);
        checks
    }

    fn kernels(&self) -> Check {
        let Self {
            works,
            linked,
            unanswered,
            ..
        } = *self;
        if works > 0 && linked == works && unanswered == 0 {
            return Check::new(
                "kernels",
                CheckState::Ok,
                format!("all {works} kernels and collectives have their launches"),
            );
        }
        let text = format!(
            "{works} kernels and collectives, {} with no launch; {unanswered} launches with no kernel",
            works - linked
        );
        let advice = "See the capture's own check. If no other profiler was running, please report this.";
        Check::new(
            "kernels",
            CheckState::Failed,
            Diagnostic::new(text).with_advice(advice),
        )
    }

    fn clocks(&self, has_probes: bool) -> Check {
        const ADVICE: &str =
            "Durations still hold, but not the order of host and device. Please report this.";
        let us = |time: Time| time as f64 / 1e3;
        let (collectives, placed) = self.collectives;
        let (state, text) = match (self.least_delay, self.least_overrun) {
            (None, _) => (CheckState::Skipped, "no kernel with a launch".into()),
            (Some(delay), _) if delay < -CLOCK_TOLERANCE => (
                CheckState::Failed,
                format!("a kernel starts {:.0} us before its launch\n{ADVICE}", us(-delay)),
            ),
            (_, Some(overrun)) if overrun > CLOCK_TOLERANCE => (
                CheckState::Failed,
                format!(
                    "kernels outlast every synchronisation by {:.0} us or more\n{ADVICE}",
                    us(overrun)
                ),
            ),
            _ if has_probes && placed < collectives => {
                let text = format!(
                    "MSPTI puts {} of {collectives} collectives outside their probed calls",
                    collectives - placed
                );
                (CheckState::Failed, format!("{text}\n{ADVICE}"))
            }
            (Some(delay), _) => (
                CheckState::Ok,
                format!(
                    "agree: the earliest kernel starts {:+.1} us from its launch",
                    us(delay)
                ),
            ),
        };
        Check::new("clocks", state, text)
    }

    fn regularity(&self) -> Check {
        let (durations, kernels): (Vec<Time>, Vec<usize>) = self.steps.iter().copied().unzip();
        let (Some(shortest), Some(longest), 2..) =
            (durations.iter().min(), durations.iter().max(), durations.len())
        else {
            return Check::new("steps", CheckState::Skipped, "fewer than two whole steps");
        };
        let counts: Vec<String> = kernels.iter().map(usize::to_string).collect();
        let text = format!(
            "{:.1} to {:.1} ms, with {} kernels",
            *shortest as f64 / 1e6,
            *longest as f64 / 1e6,
            counts.join(", ")
        );
        if *longest <= 2 * shortest && kernels.iter().all(|count| *count == kernels[0]) {
            return Check::new("steps", CheckState::Ok, text);
        }
        let advice =
            "They differ. That is right for a job that varies; if yours does not, compare them with its log.";
        Check::new(
            "steps",
            CheckState::Warning,
            Diagnostic::new(text).with_advice(advice),
        )
    }
}
