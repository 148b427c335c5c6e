//! Compares kernels with the truth where their launches are not MSPTI's own records: on CANN 8, in graphs, and
//! without probes. [`Comparison`] asks more of an arrow's origin than those can give.

use std::collections::HashMap;

use harness::truth::{Kernel, Launch};
use harness::{Comparison, MICROSECOND, Slice, Time, Trace, Truth, settings};

/// A kernel of the trace, the origin of its arrow, and the launch that really started it.
pub struct Arrow<'a> {
    pub kernel: &'a Slice,
    pub origin: &'a Slice,
    pub launch: &'a Launch,
}

impl Arrow<'_> {
    pub fn is_inferred(&self) -> bool {
        self.kernel
            .text("inferred")
            .is_some_and(|parts| parts.contains("link"))
    }
}

/// Asserts that the steps are the job's, that each has its own kernels and no others, and that each kernel's arrow
/// comes from its own launch.
///
/// If the trace says that it is unsure of its steps' ends, a kernel that the task queue launched after its step had
/// ended may be in the next one.
#[track_caller]
pub fn assert_steps_and_kernels<'a>(trace: &'a Trace, truth: &'a Truth) -> Vec<Arrow<'a>> {
    let comparison = Comparison::new(trace, truth);
    let steps = comparison.steps();
    let first = steps[0].truth.step;
    let last = steps[steps.len() - 1].truth.step;
    let launches: HashMap<u64, &Launch> = truth
        .launches
        .iter()
        .map(|launch| (launch.launch, launch))
        .collect();
    let may_be_in_next_step = |kernel: &Kernel| {
        let step = truth.steps.iter().find(|step| Some(step.step) == kernel.step);
        trace.notice_kinds().contains(&"step_ends_unsure")
            && step.is_some_and(|step| launches[&kernel.launch].end > step.end_min)
    };

    let mut traced = trace.in_category("kernel");
    traced.sort_by_key(|slice| (slice.stream(), slice.measured_start()));
    let is_expected = |kernel: &&Kernel| match kernel.step {
        Some(step) if (step + 1 == first || step == last) && may_be_in_next_step(kernel) => {
            // Kernels of one name can follow each other within the tolerance.
            let distance = |slice: &Slice, kernel: &Kernel| (slice.measured_start() - kernel.start).abs();
            let is_nearest = |slice| {
                truth
                    .kernels
                    .iter()
                    .all(|other| !shows(slice, other) || distance(slice, kernel) <= distance(slice, other))
            };
            traced
                .iter()
                .any(|slice| shows(slice, kernel) && is_nearest(slice))
        }
        step => !kernel.lost && step.is_some_and(|step| (first..=last).contains(&step)),
    };
    let mut real: Vec<&Kernel> = truth.kernels.iter().filter(is_expected).collect();
    real.sort_by_key(|kernel| (kernel.stream, kernel.start));
    assert!(!real.is_empty());
    assert_eq!(
        traced.len(),
        real.len(),
        "kernels in the trace (left) and in the truth (right)"
    );

    let mut launch_of_origin = HashMap::new();
    let check = |(slice, kernel): (&'a Slice, &Kernel)| {
        assert!(shows(slice, kernel), "{slice:?} is not {kernel:?}");
        let step = steps
            .iter()
            .find(|step| step.slice.number("step") == slice.number("step"))
            .unwrap()
            .truth;
        let is_in_next_step = may_be_in_next_step(kernel) && kernel.step == Some(step.step - 1);
        assert!(
            kernel.step == Some(step.step) || is_in_next_step,
            "the step of {slice:?}"
        );

        let launch = launches[&kernel.launch];
        let origin = trace
            .cause_of(slice)
            .unwrap_or_else(|| panic!("no arrow ends at {slice:?}"));
        assert!(
            stands_for(origin, launch, truth),
            "the arrow to {slice:?} is from {origin:?}, not {launch:?}"
        );
        let known = *launch_of_origin.entry(origin.id).or_insert(launch.launch);
        assert_eq!(known, launch.launch, "{origin:?} stands for two launches");
        Arrow {
            kernel: slice,
            origin,
            launch,
        }
    };
    traced.into_iter().zip(real).map(check).collect()
}

/// Asserts that the trace is the truth. An emulated machine can keep level 0 from recognising a step's end, and if the
/// trace says so, it is held to [`assert_steps_and_kernels`].
#[track_caller]
pub fn assert_correct_capture(trace: &Trace, truth: &Truth) {
    let comparison = Comparison::new(trace, truth);
    if settings::time_scale() > 1 && trace.notice_kinds().contains(&"step_ends_unsure") {
        comparison.assert_host_side();
        comparison.assert_collectives();
        assert_steps_and_kernels(trace, truth);
    } else {
        comparison.assert_everything();
    }
}

fn tolerance() -> Time {
    100 * MICROSECOND * Time::from(settings::time_scale())
}

/// Whether the slice is this kernel: the same name and stream, and nearly the same start.
fn shows(slice: &Slice, kernel: &Kernel) -> bool {
    (&slice.name, slice.stream()) == (&kernel.name, Some((kernel.device, kernel.stream)))
        && (slice.measured_start() - kernel.start).abs() <= tolerance()
}

/// Whether `call` is on the launch's thread and at its time, and nearer to no other launch.
fn stands_for(call: &Slice, launch: &Launch, truth: &Truth) -> bool {
    let gap = |launch: &Launch| (launch.start - call.end).max(call.start - launch.end).max(0);
    let nearest = truth
        .launches
        .iter()
        .filter(|other| other.tid == launch.tid)
        .map(gap)
        .min();
    call.thread() == Some(launch.tid) && Some(gap(launch)) == nearest && gap(launch) <= tolerance()
}
