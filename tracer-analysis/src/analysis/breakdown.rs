//! Divides the time of one step into computing, communication, copies and idle time.

use borsh::{BorshDeserialize, BorshSerialize};
use serde::Serialize;

use super::copies::Copies;
use super::host_phases::Phases;
use super::microseconds::microseconds;
use super::statistics::saturating_sum;
use crate::align::CollectiveKind;
use crate::model::serving::Batch;
use crate::model::{Category, DeviceCoverage, Slice, Span, Spans, StepData, Time, phase};

/// Where the time of one step went.
///
/// A time is `None` if the data to compute it is missing, so missing data is never shown as an idle device.
/// The times follow the vendor's `step_trace_time.csv`, except for `duration`, `fused`, `copying` and `idle`.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Default, PartialEq, Serialize)]
pub struct Breakdown {
    /// The step's number. It is `None` for a mean, and for a span of time that is not a step.
    pub step: Option<u64>,
    /// Only a part of the step was recorded.
    pub partial: bool,
    /// The job skipped the step's update, because the gradients were not finite.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub skipped: bool,
    /// What the step ran, if it is an inference engine's.
    #[serde(flatten)]
    pub batch: Option<Batch>,
    /// The step's start and end on the host are not known, so `duration` is measured on the device.
    #[serde(rename = "inferred")]
    pub is_inferred: bool,
    /// The length of the step on the host.
    #[serde(rename = "duration_us", serialize_with = "microseconds")]
    pub duration: Time,
    /// The time from the step's start on the host to its first work on the device.
    #[serde(rename = "preparing_us", serialize_with = "microseconds")]
    pub preparing: Option<Time>,
    /// The time in kernels that only compute.
    #[serde(rename = "computing_us", serialize_with = "microseconds")]
    pub computing: Option<Time>,
    /// The time in collectives, including the wait for other ranks.
    #[serde(rename = "communication_us", serialize_with = "microseconds")]
    pub communication: Option<Time>,
    /// The time in which the device both computed and communicated.
    #[serde(rename = "overlapped_us", serialize_with = "microseconds")]
    pub overlapped: Option<Time>,
    /// The time in which the device only communicated.
    #[serde(rename = "communication_not_overlapped_us", serialize_with = "microseconds")]
    pub exposed_communication: Option<Time>,
    /// The time in kernels that both compute and communicate, while no kernel ran that only computes.
    #[serde(rename = "fused_us", serialize_with = "microseconds")]
    pub fused: Option<Time>,
    /// The time in copies, while nothing else ran.
    #[serde(rename = "copying_us", serialize_with = "microseconds")]
    pub copying: Option<Time>,
    /// The gaps between the step's first and last work on the device.
    #[serde(rename = "free_us", serialize_with = "microseconds")]
    pub free: Option<Time>,
    /// All the time in which the device ran nothing and copied nothing.
    ///
    /// It is counted from the step's start, or from the end of earlier steps' work if that is later. It is counted up
    /// to the step's end, or to the end of its own work if that is later.
    #[serde(rename = "idle_us", serialize_with = "microseconds")]
    pub idle: Option<Time>,
    /// The time from the step's first work on the device to its last, minus `bubble`.
    #[serde(rename = "stage_us", serialize_with = "microseconds")]
    pub stage: Option<Time>,
    /// The time in receives, in which one stage of a pipeline waits for another.
    #[serde(rename = "bubble_us", serialize_with = "microseconds")]
    pub bubble: Option<Time>,
    /// The phases of the step on the host.
    #[serde(flatten)]
    pub phases: Phases,
    /// How many of the device's records are missing. If any are, computing and communication are lower bounds.
    pub missing_device_records: u64,
}

impl Breakdown {
    /// The breakdown of a step.
    pub fn of(step: &StepData) -> Self {
        let mut work: Vec<&Slice> = step
            .slices
            .iter()
            .filter(|slice| slice.category.is_work())
            .collect();
        work.sort_by_key(|slice| slice.start);
        Self::of_sorted_work(step, &work, &Copies::of(step, &work).spans)
    }

    /// `work` is the step's kernels and collectives, in order of start.
    pub(super) fn of_sorted_work(step: &StepData, work: &[&Slice], copies: &Spans) -> Self {
        let mut breakdown = Self {
            step: step.step,
            partial: step.partial,
            skipped: phase::is_skipped(step),
            batch: Batch::of(step),
            is_inferred: step.is_inferred,
            duration: step.end - step.start,
            phases: Phases::of(step),
            ..Self::default()
        };
        let Some(DeviceCoverage { missing, .. }) = step.device else {
            return breakdown;
        };
        breakdown.missing_device_records = missing;
        if work.is_empty() && missing > 0 {
            return breakdown;
        }
        let busy = union_length(work.iter().copied(), Time::MIN);
        breakdown.set_busy_times(work, busy);
        if missing == 0 {
            breakdown.set_idle_times(step, work, busy, copies);
        }
        breakdown
    }

    /// Sets the times that are still useful as lower bounds when records are missing.
    fn set_busy_times(&mut self, work: &[&Slice], busy: Time) {
        let time_in = |is_wanted: fn(&Slice) -> bool| {
            union_length(work.iter().copied().filter(|slice| is_wanted(slice)), Time::MIN)
        };
        let computing = time_in(Slice::is_computing);
        let communication = time_in(|slice| !slice.is_computing() && !slice.is_fused());
        let mut computing_or_fused = computing;
        let mut computing_or_communication = busy;
        if work.iter().any(|slice| slice.is_fused()) {
            computing_or_fused = time_in(|slice| slice.is_computing() || slice.is_fused());
            computing_or_communication = time_in(|slice| !slice.is_fused());
        }
        let receives = work.iter().filter(|slice| is_receive(slice));

        self.computing = Some(computing);
        self.communication = Some(communication);
        self.overlapped = Some(computing + communication - computing_or_communication);
        self.exposed_communication = Some(busy - computing_or_fused);
        self.fused = Some(computing_or_fused - computing);
        self.bubble = Some(saturating_sum(receives.map(|receive| receive.duration())));
    }

    /// Sets the times that depend on the gaps in the work, and so need every record.
    fn set_idle_times(&mut self, step: &StepData, work: &[&Slice], busy: Time, copies: &Spans) {
        let work_start = work.first().map(|slice| slice.start);
        let work_end = work.iter().map(|slice| slice.end).max();
        let work_length = work_start.zip(work_end).map_or(0, |(start, end)| end - start);
        let from = step.start.max(step.earlier_work_end());
        let to = step.end.max(work_end.unwrap_or(Time::MIN)).max(from);
        let copying = time_only_copying(copies, work, (from, to));

        self.preparing = work_start
            .filter(|_| !step.is_inferred)
            .map(|start| start - step.start);
        self.stage = self.bubble.map(|bubble| work_length - bubble);
        self.free = Some(work_length - busy);
        self.copying = Some(copying);
        self.idle = Some(to - from - union_length(work.iter().copied(), from) - copying);
    }

    /// The step's number, if it was recorded from its start to its end.
    pub fn whole_step(&self) -> Option<u64> {
        self.step.filter(|_| !self.partial)
    }

    /// The length of the step on the device: the sum of the parts that do not overlap.
    pub fn on_device(&self) -> Option<Time> {
        [
            self.computing,
            self.exposed_communication,
            self.fused,
            self.copying,
            self.idle,
        ]
        .into_iter()
        .sum()
    }

    /// The length of the step on the device, or on the host if that is not known.
    pub fn period(&self) -> Time {
        self.on_device().unwrap_or(self.duration)
    }

    /// The time in which the rank may have waited for others: exposed communication and fused kernels.
    pub fn exposed_or_fused(&self) -> Option<Time> {
        Some(self.exposed_communication? + self.fused?)
    }

    /// The mean of the whole steps, or the total if there are none. A time is unknown if it is unknown in any of them.
    pub fn mean(steps: &[Self]) -> Option<Self> {
        if steps.is_empty() {
            return None;
        }
        let has_whole_steps = steps.iter().any(|step| step.whole_step().is_some());
        let counted = || {
            steps
                .iter()
                .filter(|step| !has_whole_steps || step.whole_step().is_some())
        };
        let divisor = if has_whole_steps {
            counted().count() as i128
        } else {
            1
        };
        let mean_of = |time_of: fn(&Self) -> Option<Time>| {
            let sum: Option<i128> = counted().map(|step| time_of(step).map(i128::from)).sum();
            sum.map(|sum| (sum / divisor) as Time)
        };
        Some(Self {
            step: None,
            partial: false,
            skipped: false,
            batch: None,
            is_inferred: counted().any(|step| step.is_inferred),
            duration: mean_of(|step| Some(step.duration)).unwrap_or(0),
            preparing: mean_of(|step| step.preparing),
            computing: mean_of(|step| step.computing),
            communication: mean_of(|step| step.communication),
            overlapped: mean_of(|step| step.overlapped),
            exposed_communication: mean_of(|step| step.exposed_communication),
            fused: mean_of(|step| step.fused),
            copying: mean_of(|step| step.copying),
            free: mean_of(|step| step.free),
            idle: mean_of(|step| step.idle),
            stage: mean_of(|step| step.stage),
            bubble: mean_of(|step| step.bubble),
            phases: Phases {
                data_loading: mean_of(|step| step.phases.data_loading),
                backward: mean_of(|step| step.phases.backward),
                optimizer: mean_of(|step| step.phases.optimizer),
                ..Phases::default()
            },
            missing_device_records: counted()
                .map(|step| step.missing_device_records)
                .fold(0, u64::saturating_add),
        })
    }
}

fn is_receive(slice: &Slice) -> bool {
    slice.category == Category::Collective && CollectiveKind::of(slice.operation()) == CollectiveKind::Receive
}

/// The time within `span` in which a copy runs and no work does.
fn time_only_copying(copies: &Spans, work: &[&Slice], span: Span) -> Time {
    if !copies.intersects(span) {
        return 0;
    }
    let busy: Spans = work.iter().map(|slice| slice.span()).collect();
    copies.without(&busy).length_within(span)
}

/// The length of the union of slices, counted from the time `from` on. The slices must be in order of start.
fn union_length<'a>(slices: impl Iterator<Item = &'a Slice>, from: Time) -> Time {
    let mut length = 0;
    let mut counted_until = from;
    for slice in slices {
        length += (slice.end - slice.start.max(counted_until)).max(0);
        counted_until = counted_until.max(slice.end);
    }
    length
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{MILLISECOND, Track, key};

    fn slice(category: Category, name: &str, start: Time, end: Time) -> Slice {
        Slice::new(category, name.into(), Track::Health, start, end)
    }

    fn kernel(start: Time, end: Time) -> Slice {
        slice(Category::Kernel, "Add", start, end)
    }

    fn collective(start: Time, end: Time) -> Slice {
        slice(Category::Collective, "hcom_allReduce_", start, end)
    }

    /// The breakdown of a step that lasts from 100 to 200.
    fn breakdown(device: DeviceCoverage, slices: Vec<Slice>) -> Breakdown {
        Breakdown::of(&StepData {
            step: Some(1),
            start: 100,
            end: 200,
            device: Some(device),
            slices,
            ..StepData::default()
        })
    }

    #[test]
    fn overlap_is_counted_once_and_the_wait_for_the_first_kernel_is_idle_but_not_free() {
        let device = DeviceCoverage {
            missing: 0,
            busy_until: Some(120),
        };
        let step = breakdown(
            device,
            vec![kernel(130, 150), collective(140, 180), kernel(210, 220)],
        );

        assert_eq!(step.computing, Some(30));
        assert_eq!(step.communication, Some(40));
        assert_eq!(step.overlapped, Some(10));
        assert_eq!(step.exposed_communication, Some(30));
        assert_eq!(step.preparing, Some(30));
        assert_eq!(step.free, Some(30));
        assert_eq!(step.idle, Some(40));
    }

    #[test]
    fn fused_kernels_and_copies_have_shares_of_their_own() {
        let mut fused = kernel(110, 150);
        fused.set(key::FUSED, true);
        let mut copy = slice(Category::Api, "aclrtMemcpy", 155, 185);
        copy.set(key::BYTES, 1_u32 << 20);
        let step = breakdown(
            DeviceCoverage::default(),
            vec![kernel(100, 120), fused, collective(140, 160), copy],
        );

        assert_eq!(step.computing, Some(20));
        assert_eq!(step.fused, Some(30));
        assert_eq!(step.exposed_communication, Some(10));
        assert_eq!(step.copying, Some(25));
        assert_eq!(step.idle, Some(15));
        assert_eq!(step.overlapped, Some(0));
        assert_eq!(step.period(), 100);
    }

    #[test]
    fn an_asynchronous_copy_counts_only_while_something_waits_for_it() {
        let copying_with_launch_at = |time: Time| {
            let mut copy = slice(Category::Api, "aclrtMemcpyAsync", MILLISECOND, MILLISECOND);
            copy.set(key::BYTES, 64_u32 << 20);
            let launch = slice(Category::Api, "Launch", time, time);
            let launched = Slice {
                cause: Some(1),
                ..kernel(9 * MILLISECOND, 10 * MILLISECOND)
            };
            let step = StepData {
                end: 10 * MILLISECOND,
                device: Some(DeviceCoverage::default()),
                slices: vec![copy, launch, launched],
                ..StepData::default()
            };
            Breakdown::of(&step).copying
        };
        assert_eq!(copying_with_launch_at(2 * MILLISECOND), Some(8 * MILLISECOND));
        assert_eq!(copying_with_launch_at(9 * MILLISECOND), Some(0));
    }

    #[test]
    fn missing_records_are_never_idle_time() {
        let lossy = DeviceCoverage {
            missing: 2,
            busy_until: None,
        };

        let with_work = breakdown(lossy, vec![kernel(130, 150)]);
        assert_eq!(with_work.computing, Some(20));
        assert_eq!(with_work.idle, None);
        assert_eq!(with_work.free, None);

        let without_work = breakdown(lossy, Vec::new());
        assert_eq!(without_work.computing, None);
        assert_eq!(without_work.idle, None);
    }
}
