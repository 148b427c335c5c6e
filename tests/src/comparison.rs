//! Compares a trace with the truth log, event by event, over the trace's whole steps.
//!
//! Steps are paired by their end, and all else by its order within them. So a tolerance never decides what is
//! compared with what, and one event too many or too few fails the test.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;

use crate::truth::{Collective, Kernel, Step};
use crate::{MICROSECOND, Slice, Time, Trace, Truth, settings};

/// Probes and the truth log read the same clock, but for one conversion.
const PROBE_TOLERANCE: Time = 10 * MICROSECOND;
/// libmspti converts its times by itself, from two other clocks.
const MSPTI_TOLERANCE: Time = 20 * MICROSECOND;
/// Without probes, a step ends in a callback, which the closing call makes some time after it has been entered.
const CALLBACK_TOLERANCE: Time = 200 * MICROSECOND;
const DURATION_TOLERANCE: Time = MICROSECOND;

/// A comparison of one rank's trace with the truth log. It prints its largest timing errors when dropped.
pub struct Comparison<'a> {
    trace: &'a Trace,
    truth: &'a Truth,
    rank: u32,
    steps: Vec<MatchedStep<'a>>,
    largest_errors: RefCell<BTreeMap<&'static str, Time>>,
}

/// A whole step of the trace, and the step of the job that it shows.
pub struct MatchedStep<'a> {
    pub slice: &'a Slice,
    pub truth: &'a Step,
}

/// A call that the job really made on the host.
struct TrueCall {
    start: Time,
    /// Whether the call's slice is left out of the comparison.
    is_left_out: bool,
}

impl<'a> Comparison<'a> {
    /// Asserts that the trace has whole steps, and that they are consecutive steps of the job.
    #[track_caller]
    pub fn new(trace: &'a Trace, truth: &'a Truth) -> Self {
        Self::of_rank(trace, truth, 0)
    }

    /// Like [`Self::new`], for a trace that holds only this rank.
    #[track_caller]
    pub fn of_rank(trace: &'a Trace, truth: &'a Truth, rank: u32) -> Self {
        let traced = trace.whole_steps();
        let first = traced.first().expect("the trace has a whole step");
        let expected: Vec<&Step> = truth.steps.iter().filter(|step| step.rank == rank).collect();
        let distance =
            |index: &usize| distance_outside(first.end, expected[*index].end_min, expected[*index].end);
        let index = (1..expected.len())
            .min_by_key(distance)
            .expect("the job has made steps");
        assert!(
            index + traced.len() <= expected.len(),
            "the trace has steps that the job never made"
        );

        let steps = traced
            .iter()
            .zip(&expected[index..])
            .map(|(&slice, &truth)| MatchedStep { slice, truth })
            .collect();
        let comparison = Self {
            trace,
            truth,
            rank,
            steps,
            largest_errors: RefCell::default(),
        };
        let tolerance = if trace.notice_kinds().contains(&"no_probes") {
            CALLBACK_TOLERANCE
        } else {
            PROBE_TOLERANCE
        };
        for ((slice, pair), number) in traced.iter().zip(expected[index - 1..].windows(2)).zip(0..) {
            assert_eq!(
                slice.name,
                format!("Step {}", first.number("step").unwrap() + number)
            );
            for (time, step) in [(slice.start, pair[0]), (slice.end, pair[1])] {
                comparison.check(
                    "step boundary",
                    distance_outside(time, step.end_min, step.end),
                    tolerance,
                    slice,
                );
            }
        }
        comparison
    }

    /// Each whole step of the trace, and the step of the job that it shows.
    pub fn steps(&self) -> &[MatchedStep<'a>] {
        &self.steps
    }

    /// The kernels that the compared steps launched, lost ones included.
    pub fn true_kernels(&self) -> Vec<&'a Kernel> {
        self.truth
            .kernels
            .iter()
            .filter(|kernel| self.traced_step_number(kernel.rank, kernel.step).is_some())
            .collect()
    }

    /// The collectives that the compared steps issued, lost ones included.
    pub fn true_collectives(&self) -> Vec<&'a Collective> {
        self.truth
            .collectives
            .iter()
            .filter(|collective| {
                self.traced_step_number(collective.rank, collective.step)
                    .is_some()
            })
            .collect()
    }

    /// Asserts that the host's calls, the kernels and the collectives all match the truth.
    #[track_caller]
    pub fn assert_everything(&self) {
        self.assert_host_side();
        self.assert_kernels();
        self.assert_collectives();
    }

    /// Asserts that what probes alone can see matches the truth: copies and the calls of collectives.
    #[track_caller]
    pub fn assert_host_side(&self) {
        self.assert_copies();
        self.collective_calls();
    }

    /// Asserts that the trace has every kernel that the device logged, with the arrow from its launch. Returns
    /// the pairs.
    #[track_caller]
    pub fn assert_kernels(&self) -> Vec<(&'a Slice, &'a Kernel)> {
        let mut expected: Vec<&Kernel> = self
            .true_kernels()
            .into_iter()
            .filter(|kernel| !kernel.lost)
            .collect();
        expected.sort_by_key(|kernel| (kernel.device, kernel.stream, kernel.start));
        let mut traced = self.device_work("kernel");
        traced.sort_by_key(|slice| (slice.stream(), slice.measured_start()));
        let pairs = pair_up("kernels", traced, expected);
        assert!(!pairs.is_empty(), "the steps launched no kernel");

        let launches = self
            .truth
            .launches
            .iter()
            .filter(|launch| launch.rank == self.rank);
        let launches: HashMap<u64, _> = launches.map(|launch| (launch.launch, launch)).collect();
        let mut launch_of_call = HashMap::new();
        let mut last_ids = HashMap::new();
        for &(slice, kernel) in &pairs {
            assert_eq!(slice.name, kernel.name);
            assert_eq!(slice.text("kernel_type"), Some(&*kernel.kind));
            assert_eq!(slice.stream(), Some((kernel.device, kernel.stream)));
            assert_eq!(slice.flag("in_collective"), kernel.collective);
            let symbol = Some(&*kernel.symbol).filter(|symbol| !symbol.is_empty() && **symbol != kernel.name);
            assert_eq!(slice.text("symbol"), symbol, "{slice:?}");
            assert_eq!(slice.flag("fused"), kernel.fused, "{slice:?}");
            self.assert_device_work(slice, kernel.step, kernel.start, kernel.end);

            let launch = launches[&kernel.launch];
            let call = self
                .trace
                .cause_of(slice)
                .unwrap_or_else(|| panic!("no arrow ends at {slice:?}"));
            assert_eq!(&*call.category, "api", "{call:?}");
            assert_eq!(call.thread(), Some(launch.tid), "{call:?}");
            assert!(
                call.name.contains("Launch"),
                "the arrow to {slice:?} comes from {call:?}"
            );
            let id = slice
                .number("correlation_id")
                .expect("a kernel has a correlation id");
            last_ids.insert(call.id, (call.number("correlation_id"), id));
            self.check(
                "launch",
                overhang(call, launch.start, launch.end),
                MSPTI_TOLERANCE,
                call,
            );
            let known = *launch_of_call.entry(call.id).or_insert(launch.launch);
            assert_eq!(known, launch.launch, "{call:?} stands for two launches");
        }
        // A call that launches several kernels has the id of the last, which may be a lost one.
        let has_lost_some = self.true_kernels().len() > pairs.len();
        for (of_call, of_kernel) in last_ids.into_values() {
            assert!(
                of_call == Some(of_kernel) || (has_lost_some && of_call > Some(of_kernel)),
                "id {of_kernel}"
            );
        }
        pairs
    }

    /// Asserts that the trace has every collective that the device logged, with the arrow from its call. Returns
    /// the pairs.
    #[track_caller]
    pub fn assert_collectives(&self) -> Vec<(&'a Slice, &'a Collective)> {
        let mut calls = self.collective_calls();
        calls.retain(|(_, collective)| !collective.lost);
        calls.sort_by_key(|(_, collective)| (&collective.communicator, collective.start));
        let mut traced = self.device_work("collective");
        traced.sort_by_key(|slice| (slice.text("communicator"), slice.measured_start()));

        let pairs = pair_up("collectives", traced, calls);
        for &(slice, (call, collective)) in &pairs {
            assert_eq!(slice.name, collective.name);
            assert_eq!(slice.text("communicator"), Some(&*collective.communicator));
            assert_eq!(slice.number("stream"), Some(collective.stream.into()));
            assert_collective_arguments(slice, collective);
            self.assert_device_work(slice, collective.step, collective.start, collective.end);
            assert_eq!(
                self.trace.cause_of(slice).map(|cause| cause.id),
                Some(call.id),
                "{slice:?}"
            );
        }
        pairs
            .into_iter()
            .map(|(slice, (_, collective))| (slice, collective))
            .collect()
    }

    /// Asserts that each collective has its call on the host, and returns the pairs.
    #[track_caller]
    pub fn collective_calls(&self) -> Vec<(&'a Slice, &'a Collective)> {
        let has_partial_steps = self.has_partial_steps();
        let true_call = |collective: &Collective| TrueCall {
            start: collective.call_start,
            is_left_out: has_partial_steps
                && self
                    .traced_step_number(collective.rank, collective.step)
                    .is_none(),
        };
        let true_calls = self
            .truth
            .collectives
            .iter()
            .filter(|collective| collective.rank == self.rank)
            .map(true_call);
        let is_collective = |name: &str| {
            name.starts_with("Hccl") && !name.starts_with("HcclComm") && !name.starts_with("HcclGroup")
        };
        let traced = self.host_calls(is_collective, true_calls.collect());
        let pairs = pair_up("calls of collectives", traced, self.true_collectives());
        for &(call, collective) in &pairs {
            assert_eq!(call.name, collective.api);
            assert_eq!(call.thread(), Some(collective.tid));
            assert_collective_arguments(call, collective);
            self.check(
                "call",
                overhang(call, collective.call_start, collective.call_end),
                PROBE_TOLERANCE,
                call,
            );
        }
        pairs
    }

    /// The task queue may make a step's copy after that step has ended, and no probe sees its enqueue. At the
    /// window's edges such a copy may be there or not.
    #[track_caller]
    pub fn assert_copies(&self) {
        let window = self.steps[0].slice.start..self.steps[self.steps.len() - 1].slice.end;
        let has_partial_steps = self.has_partial_steps();
        let mut expected = Vec::new();
        let mut true_calls = Vec::new();
        for copy in self.truth.copies.iter().filter(|copy| copy.rank == self.rank) {
            let by_step = self.traced_step_number(copy.rank, copy.step).is_some();
            let by_time = window.contains(&copy.start);
            true_calls.push(TrueCall {
                start: copy.start,
                is_left_out: by_step != by_time || (has_partial_steps && !by_step),
            });
            if by_step && by_time {
                expected.push(copy);
            }
        }
        let traced = self.host_calls(|name| name.starts_with("aclrtMemcpy"), true_calls);
        for (call, copy) in pair_up("copies", traced, expected) {
            assert!(call.name.starts_with(&copy.api), "{call:?} is not {copy:?}");
            assert_eq!(call.number("bytes"), Some(copy.bytes));
            assert_eq!(call.text("direction"), Some(copy.direction()));
            assert_eq!(call.thread(), Some(copy.tid));
            self.check(
                "call",
                overhang(call, copy.start, copy.end),
                PROBE_TOLERANCE,
                call,
            );
        }
    }

    /// The number that the trace gives to a step of the job, if it shows that step whole.
    fn traced_step_number(&self, rank: u32, step: Option<u64>) -> Option<i64> {
        let found = self
            .steps
            .iter()
            .find(|matched| matched.truth.rank == rank && Some(matched.truth.step) == step);
        found?.slice.number("step")
    }

    fn has_partial_steps(&self) -> bool {
        self.trace
            .slices
            .iter()
            .any(|slice| slice.flag("partial") || slice.category == "window")
    }

    fn device_work(&self, category: &str) -> Vec<&'a Slice> {
        let whole = self.trace.step_numbers();
        let mut slices = self.trace.in_category(category);
        if self.has_partial_steps() {
            slices.retain(|slice| slice.number("step").is_some_and(|step| whole.contains(&step)));
        }
        slices
    }

    /// The wanted calls on the host. Their slices name no step, so the nearest of `true_calls` says whether each
    /// is left out.
    fn host_calls(&self, is_wanted: fn(&str) -> bool, true_calls: Vec<TrueCall>) -> Vec<&'a Slice> {
        let is_left_out = |call: &Slice| {
            let nearest = true_calls
                .iter()
                .min_by_key(|true_call| distance_outside(true_call.start, call.start, call.end));
            nearest.is_some_and(|true_call| true_call.is_left_out)
        };
        let mut calls = self.trace.in_category("api");
        calls.retain(|call| is_wanted(&call.name) && !is_left_out(call));
        calls
    }

    #[track_caller]
    fn assert_device_work(&self, slice: &Slice, step: Option<u64>, start: Time, end: Time) {
        assert_eq!(
            slice.number("step"),
            self.traced_step_number(self.rank, step),
            "the step of {slice:?}"
        );
        self.check(
            "device start",
            slice.measured_start() - start,
            MSPTI_TOLERANCE,
            slice,
        );
        self.check(
            "device duration",
            slice.duration() - (end - start),
            DURATION_TOLERANCE,
            slice,
        );
    }

    /// Asserts that a timing error is within the tolerance, and remembers the largest one of its kind.
    #[track_caller]
    fn check(&self, what: &'static str, error: Time, tolerance: Time, slice: &Slice) {
        let tolerance = tolerance * Time::from(settings::time_scale());
        assert!(error.abs() <= tolerance, "{what} is off by {error} ns: {slice:?}");
        let mut errors = self.largest_errors.borrow_mut();
        let largest = errors.entry(what).or_default();
        *largest = error.abs().max(*largest);
    }
}

impl Drop for Comparison<'_> {
    fn drop(&mut self) {
        println!("largest errors in ns: {:?}", self.largest_errors.get_mut());
    }
}

/// Pairs the slices with the true events in order, and asserts that there are equally many.
#[track_caller]
fn pair_up<'a, T: Debug>(what: &str, traced: Vec<&'a Slice>, expected: Vec<T>) -> Vec<(&'a Slice, T)> {
    assert_eq!(
        traced.len(),
        expected.len(),
        "{what} in the trace (left) and in the truth (right)"
    );
    traced.into_iter().zip(expected).collect()
}

#[track_caller]
fn assert_collective_arguments(slice: &Slice, collective: &Collective) {
    assert_eq!(slice.number("count"), Some(collective.count), "{slice:?}");
    assert_eq!(slice.text("data_type"), Some(&*collective.data_type), "{slice:?}");
    assert_eq!(slice.number("bytes"), Some(collective.bytes), "{slice:?}");
    if collective.sequence.is_some() {
        assert_eq!(slice.number("sequence"), collective.sequence, "{slice:?}");
    }
}

/// How far `time` lies outside an interval.
fn distance_outside(time: Time, start: Time, end: Time) -> Time {
    (start - time).max(time - end).max(0)
}

/// How far an interval that was measured inside a call sticks out of the call's slice.
fn overhang(call: &Slice, start: Time, end: Time) -> Time {
    distance_outside(start, call.start, call.end).max(distance_outside(end, call.start, call.end))
}
