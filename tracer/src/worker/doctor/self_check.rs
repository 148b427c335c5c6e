//! Checks that a capture agrees with itself. On a user's machine there is nothing else to compare it with.
//!
//! "Work" here means a kernel or a collective on the device.

use tracer_analysis::model::{
    CaptureOutcome, Category, MICROSECOND, NoticeKind, Rank, Slice, StepData, Time,
};

use super::check::Check;
use crate::capture::StepSink;

/// How far the device's clock may differ from the host's. Real captures show kernels up to 24 us before their launch.
const CLOCK_TOLERANCE: Time = 200 * MICROSECOND;
/// The calls in which the host waits for the device. Their variants begin with these names too.
const SYNCHRONISING_CALLS: [&str; 2] = ["aclrtSynchronizeStream", "aclrtSynchronizeDevice"];
/// Each costs a pass over the step's work, so no more than this many are examined in one step.
const MAX_SYNCHRONISATIONS_PER_STEP: usize = 64;

/// The sink of a capture that `doctor --capture` makes. It keeps only what the checks need.
#[derive(Default)]
pub(super) struct SelfCheck {
    whole_steps: Vec<StepShape>,
    work: usize,
    work_with_launch: usize,
    launches_without_work: u64,
    collectives_with_launch: usize,
    /// The collectives that MSPTI's clock puts within the HCCL call that the probes saw.
    collectives_within_call: usize,
    /// The least time from a launch to the start of its work. Below zero, the device's clock is behind.
    min_launch_delay: Option<Time>,
    /// The least time by which work that was launched before a synchronisation ended after it. Above zero, the device's
    /// clock is ahead.
    min_overrun: Option<Time>,
}

/// What should be about the same in every step.
struct StepShape {
    duration: Time,
    kernels: usize,
}

impl StepSink for SelfCheck {
    fn introduce(&mut self, _: &Rank) {}

    fn record(&mut self, step: StepData) {
        let work: Vec<&Slice> = step
            .slices
            .iter()
            .filter(|slice| slice.category.is_work())
            .collect();
        if step.step.is_some() && !step.partial {
            self.whole_steps.push(StepShape {
                duration: step.end - step.start,
                kernels: work
                    .iter()
                    .filter(|slice| slice.category == Category::Kernel)
                    .count(),
            });
        }
        self.launches_without_work += step.device.map_or(0, |device| device.missing);
        for slice in &work {
            self.add_work(slice, launch_of(&step, slice));
        }
        let synchronisations = step
            .slices
            .iter()
            .filter(|slice| is_finished_synchronisation(slice));
        for synchronisation in synchronisations.take(MAX_SYNCHRONISATIONS_PER_STEP) {
            if let Some(end) = end_of_work_launched_before(synchronisation.start, &step, &work) {
                keep_minimum(&mut self.min_overrun, end - synchronisation.end);
            }
        }
    }

    fn is_full(&self) -> bool {
        false
    }
}

impl SelfCheck {
    fn add_work(&mut self, work: &Slice, launch: Option<&Slice>) {
        self.work += 1;
        let Some(launch) = launch else { return };
        self.work_with_launch += 1;
        keep_minimum(&mut self.min_launch_delay, work.start - launch.start);
        if work.category == Category::Collective {
            self.collectives_with_launch += 1;
            if launch.name.starts_with("Hccl") && !work.inferred.link {
                self.collectives_within_call += 1;
            }
        }
    }

    /// Judges the capture once it has ended.
    pub fn checks(&self, outcome: &CaptureOutcome) -> Vec<Check> {
        const NAME: &str = "capture";
        let warnings = outcome.notices.iter().filter(|notice| notice.incomplete);
        let mut checks: Vec<Check> = warnings
            .map(|notice| Check::failed(NAME, notice.diagnostic.clone()))
            .collect();
        if checks.is_empty() {
            checks.push(Check::ok(NAME, "complete, with nothing lost"));
        }
        let has_probes = outcome
            .notices
            .iter()
            .all(|notice| notice.kind != NoticeKind::NoProbes);
        checks.extend([self.kernels(), self.clocks(has_probes), self.steps()]);
        checks
    }

    /// All work should have a launch, and every launch its work.
    fn kernels(&self) -> Check {
        const NAME: &str = "kernels";
        let work = self.work;
        let without_launch = work - self.work_with_launch;
        let without_work = self.launches_without_work;
        if work > 0 && without_launch == 0 && without_work == 0 {
            return Check::ok(
                NAME,
                format!("all {work} kernels and collectives have their launches"),
            );
        }
        let text = format!(
            "{work} kernels and collectives, {without_launch} with no launch; {without_work} launches with no kernel"
        );
        Check::failed(NAME, text)
            .with_advice("See the capture's own check. If no other profiler was running, please report this.")
    }

    /// Work should start after its launch, and end before the synchronisation that waits for it.
    fn clocks(&self, has_probes: bool) -> Check {
        const NAME: &str = "clocks";
        let Some(delay) = self.min_launch_delay else {
            return Check::skipped(NAME, "no kernel with a launch");
        };
        let microseconds = |time: Time| time as f64 / 1e3;
        let collectives = self.collectives_with_launch;
        let outside_call = collectives - self.collectives_within_call;
        let fault = if delay < -CLOCK_TOLERANCE {
            format!("a kernel starts {:.0} us before its launch", microseconds(-delay))
        } else if let Some(overrun) = self.min_overrun.filter(|overrun| *overrun > CLOCK_TOLERANCE) {
            format!(
                "kernels outlast every synchronisation by {:.0} us or more",
                microseconds(overrun)
            )
        } else if has_probes && outside_call > 0 {
            format!("MSPTI puts {outside_call} of {collectives} collectives outside their probed calls")
        } else {
            let text = format!(
                "agree: the earliest kernel starts {:+.1} us from its launch",
                microseconds(delay)
            );
            return Check::ok(NAME, text);
        };
        Check::failed(NAME, fault)
            .with_advice("Durations still hold, but not the order of host and device. Please report this.")
    }

    /// Steps should have the same number of kernels, and differ in time by a factor of two at most.
    fn steps(&self) -> Check {
        const NAME: &str = "steps";
        let [first, _, ..] = &self.whole_steps[..] else {
            return Check::skipped(NAME, "fewer than two whole steps");
        };
        let durations = self.whole_steps.iter().map(|step| step.duration);
        let shortest = durations.clone().fold(first.duration, Time::min);
        let longest = durations.fold(first.duration, Time::max);
        let counts: Vec<String> = self
            .whole_steps
            .iter()
            .map(|step| step.kernels.to_string())
            .collect();
        let text = format!(
            "{:.1} to {:.1} ms, with {} kernels",
            shortest as f64 / 1e6,
            longest as f64 / 1e6,
            counts.join(", ")
        );
        if longest <= 2 * shortest && self.whole_steps.iter().all(|step| step.kernels == first.kernels) {
            return Check::ok(NAME, text);
        }
        let advice =
            "They differ. That is right for a job that varies; if yours does not, compare them with its log.";
        Check::warning(NAME, text).with_advice(advice)
    }
}

fn keep_minimum(minimum: &mut Option<Time>, time: Time) {
    *minimum = Some(minimum.map_or(time, |minimum| minimum.min(time)));
}

fn launch_of<'a>(step: &'a StepData, work: &Slice) -> Option<&'a Slice> {
    work.cause.map(|index| &step.slices[index as usize])
}

fn is_finished_synchronisation(slice: &Slice) -> bool {
    !slice.inferred.end
        && SYNCHRONISING_CALLS
            .iter()
            .any(|name| slice.name.starts_with(name))
}

/// When the device finished the kernels that were launched before `time`, and the work of earlier steps.
fn end_of_work_launched_before(time: Time, step: &StepData, work: &[&Slice]) -> Option<Time> {
    let last_kernel_end = work
        .iter()
        .filter(|slice| slice.category == Category::Kernel)
        .filter(|kernel| launch_of(step, kernel).is_some_and(|launch| launch.end < time))
        .map(|kernel| kernel.end)
        .max();
    last_kernel_end.max(step.device.and_then(|device| device.busy_until))
}

#[cfg(test)]
mod tests {
    use tracer_analysis::model::{MILLISECOND, Notice, Track};

    use super::*;
    use crate::worker::doctor::check::CheckState;

    const LAUNCH: usize = 0;
    const KERNEL: usize = 1;

    /// A step of 10 ms that launches one kernel and waits for it. The kernel starts 100 us after its launch and ends
    /// with the wait, on a device whose clock is ahead by `skew_us`.
    fn step(skew_us: Time) -> StepData {
        let slice = |category, name: &str, start_us: Time, end_us: Time| {
            Slice::new(
                category,
                name.into(),
                Track::Health,
                start_us * MICROSECOND,
                end_us * MICROSECOND,
            )
        };
        let mut slices = vec![
            slice(Category::Api, "launch", 1000, 1010),
            slice(Category::Kernel, "MatMul", 1100 + skew_us, 5000 + skew_us),
            slice(Category::Api, "aclrtSynchronizeStream", 2000, 5000),
        ];
        slices[KERNEL].cause = Some(LAUNCH as u32);
        StepData {
            step: Some(1),
            end: 10 * MILLISECOND,
            slices,
            ..StepData::default()
        }
    }

    /// The texts of the checks that are not OK.
    fn problems(steps: [StepData; 2], notices: Vec<Notice>) -> Vec<String> {
        let mut self_check = SelfCheck::default();
        for step in steps {
            self_check.record(step);
        }
        let mut checks = self_check.checks(&CaptureOutcome {
            notices,
            ..CaptureOutcome::default()
        });
        checks.retain(|check| check.state != CheckState::Ok);
        assert!(checks.iter().all(|check| check.diagnostic.advice.is_some()));
        checks.into_iter().map(|check| check.diagnostic.text).collect()
    }

    #[test]
    fn clocks_may_differ_by_the_tolerance_and_no_more() {
        let with_skew = |skew_us| problems([step(skew_us), step(skew_us)], Vec::new());
        assert!(with_skew(-300).is_empty());
        assert!(with_skew(200).is_empty());
        assert_eq!(with_skew(-301), ["a kernel starts 201 us before its launch"]);
        assert_eq!(
            with_skew(201),
            ["kernels outlast every synchronisation by 201 us or more"]
        );
    }

    #[test]
    fn a_kernel_with_no_launch_fails() {
        let mut unlinked = step(0);
        unlinked.slices[KERNEL].cause = None;
        assert_eq!(
            problems([step(0), unlinked], Vec::new()),
            ["2 kernels and collectives, 1 with no launch; 0 launches with no kernel"]
        );
    }

    #[test]
    fn a_collective_outside_its_call_fails_only_if_there_were_probes() {
        let mut collective = step(0);
        collective.slices[KERNEL].category = Category::Collective;
        let steps = [collective.clone(), collective];
        assert_eq!(
            problems(steps.clone(), Vec::new()),
            ["MSPTI puts 2 of 2 collectives outside their probed calls"]
        );
        assert!(problems(steps, vec![Notice::note(NoticeKind::NoProbes, "no BPF")]).is_empty());
    }

    #[test]
    fn steps_of_very_different_lengths_give_a_warning() {
        let long = StepData {
            end: 21 * MILLISECOND,
            ..step(0)
        };
        assert_eq!(
            problems([step(0), long], Vec::new()),
            ["10.0 to 21.0 ms, with 1, 1 kernels"]
        );
    }
}
