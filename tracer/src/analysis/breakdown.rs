//! How one unit's time divides between computing, communication and idleness.

use serde::Serialize;

use super::phases::Phases;
use super::{lower_median, microseconds};
use crate::timeline::ranks::Kind;
use crate::timeline::{Category, MILLISECOND, Slice, Time, Unit, phase};

/// A step is far slower than the rest if it takes this many times as long as their median, and this much longer.
const OUTLIER: (Time, Time) = (2, 50 * MILLISECOND);
const FEWEST_TO_COMPARE: usize = 3;

/// A figure is `None` when the data to compute it is missing: missing data is never shown as an idle device.
/// All but `duration` and `idle` follow the vendor's `step_trace_time.csv`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Breakdown {
    pub step: Option<u64>,
    pub partial: bool,
    /// The optimizer did not run, as the gradients were not finite.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub skipped: bool,
    /// The host's start and end are not known, so `duration` is on the device.
    #[serde(rename = "inferred")]
    pub is_inferred: bool,
    /// The step on the host.
    #[serde(rename = "duration_us", serialize_with = "microseconds")]
    pub duration: Time,
    /// From the step's start on the host to its first work on the device.
    #[serde(rename = "preparing_us", serialize_with = "microseconds")]
    pub preparing: Option<Time>,
    #[serde(rename = "computing_us", serialize_with = "microseconds")]
    pub computing: Option<Time>,
    #[serde(rename = "communication_us", serialize_with = "microseconds")]
    pub communication: Option<Time>,
    #[serde(rename = "overlapped_us", serialize_with = "microseconds")]
    pub overlapped: Option<Time>,
    #[serde(rename = "communication_not_overlapped_us", serialize_with = "microseconds")]
    pub exposed_communication: Option<Time>,
    /// The gaps between the step's first and last work on the device.
    #[serde(rename = "free_us", serialize_with = "microseconds")]
    pub free: Option<Time>,
    /// All the time in which the device ran nothing: from the later of the step's start and the end of earlier
    /// steps' work, to the later of the step's end and the end of its own work.
    #[serde(rename = "idle_us", serialize_with = "microseconds")]
    pub idle: Option<Time>,
    /// From its first work on the device to its last, less the bubble.
    #[serde(rename = "stage_us", serialize_with = "microseconds")]
    pub stage: Option<Time>,
    /// The time in receives, in which a stage of a pipeline waits for another.
    #[serde(rename = "bubble_us", serialize_with = "microseconds")]
    pub bubble: Option<Time>,
    #[serde(flatten)]
    pub phases: Phases,
    /// Above 0, computing and communication are lower bounds.
    pub missing_device_records: u64,
}

impl Breakdown {
    pub fn of(unit: &Unit) -> Self {
        let mut work: Vec<&Slice> = unit.slices.iter().filter(|slice| slice.category.is_work()).collect();
        work.sort_by_key(|slice| slice.start);
        Self::of_sorted(unit, &work)
    }

    /// `work` is the unit's, in order of start.
    pub(super) fn of_sorted(unit: &Unit, work: &[&Slice]) -> Self {
        let host = Self {
            step: unit.step,
            partial: unit.partial,
            skipped: phase::is_skipped(unit),
            is_inferred: unit.is_inferred,
            duration: unit.end - unit.start,
            phases: Phases::of(unit),
            ..Self::default()
        };
        let Some(device) = unit.device else { return host };
        let host = Self { missing_device_records: device.missing, ..host };
        if work.is_empty() && device.missing > 0 {
            return host;
        }

        let computing = covered(work.iter().copied().filter(|slice| slice.is_computing()), Time::MIN);
        let communication = covered(work.iter().copied().filter(|slice| !slice.is_computing()), Time::MIN);
        let busy = covered(work.iter().copied(), Time::MIN);
        let (first, last) = (work.first().map(|slice| slice.start), work.iter().map(|slice| slice.end).max());
        let from = unit.start.max(device.busy_until.unwrap_or(Time::MIN));
        let to = unit.end.max(last.unwrap_or(Time::MIN)).max(from);
        let is_whole = device.missing == 0;
        let is_receive =
            |it: &&&Slice| it.category == Category::Collective && Kind::of(&it.name) == Kind::Receive;
        let bubble =
            work.iter().filter(is_receive).map(|slice| slice.duration()).fold(0, Time::saturating_add);
        Self {
            stage: is_whole.then(|| first.zip(last).map_or(0, |(first, last)| last - first - bubble)),
            bubble: Some(bubble),
            preparing: first.filter(|_| is_whole && !unit.is_inferred).map(|first| first - unit.start),
            computing: Some(computing),
            communication: Some(communication),
            overlapped: Some(computing + communication - busy),
            exposed_communication: Some(busy - computing),
            free: is_whole.then(|| first.zip(last).map_or(0, |(first, last)| last - first - busy)),
            idle: is_whole.then(|| to - from - covered(work.iter().copied(), from)),
            ..host
        }
    }

    pub fn whole_step(&self) -> Option<u64> {
        self.step.filter(|_| !self.partial)
    }

    /// Its time on the device, which its three parts add up to; or if they are not known, on the host.
    pub fn period(&self) -> Time {
        [self.computing, self.exposed_communication, self.idle]
            .into_iter()
            .sum::<Option<Time>>()
            .unwrap_or(self.duration)
    }

    /// The places of the whole steps that only train.
    fn training(units: &[Self]) -> Vec<usize> {
        (0..units.len())
            .filter(|it| units[*it].whole_step().is_some() && !units[*it].phases.has_interlude())
            .collect()
    }

    /// The places of those among them that are far slower than the rest.
    pub fn outliers(units: &[Self]) -> Vec<usize> {
        let places =
            Some(Self::training(units)).filter(|it| it.len() >= FEWEST_TO_COMPARE).unwrap_or_default();
        let usual = lower_median(places.iter().map(|it| units[*it].duration)).unwrap_or(0);
        let limit = usual.saturating_mul(OUTLIER.0).max(usual.saturating_add(OUTLIER.1));
        places.into_iter().filter(|it| units[*it].duration > limit).collect()
    }

    /// The places of the others. If there are none, those of all whole steps, or else of all units.
    pub fn typical_places(units: &[Self]) -> Vec<usize> {
        let (mut typical, outliers) = (Self::training(units), Self::outliers(units));
        typical.retain(|it| outliers.binary_search(it).is_err());
        let whole = (0..units.len()).filter(|it| units[*it].whole_step().is_some()).collect();
        [typical, whole].into_iter().find(|it| !it.is_empty()).unwrap_or_else(|| (0..units.len()).collect())
    }

    /// The mean of the whole steps, or with none, the total. A figure is unknown if any part of it is.
    pub fn mean(units: &[Self]) -> Option<Self> {
        let has_steps = units.iter().any(|unit| unit.whole_step().is_some());
        let counted = || units.iter().filter(|unit| !has_steps || unit.whole_step().is_some());
        let divisor = if has_steps { counted().count() as i128 } else { 1 };
        let over = |figure: fn(&Self) -> Option<Time>| {
            counted()
                .map(|unit| figure(unit).map(i128::from))
                .sum::<Option<i128>>()
                .map(|sum| (sum / divisor) as Time)
        };
        units.first().map(|_| Self {
            step: None,
            partial: false,
            skipped: false,
            is_inferred: counted().any(|unit| unit.is_inferred),
            duration: over(|unit| Some(unit.duration)).unwrap_or(0),
            preparing: over(|unit| unit.preparing),
            computing: over(|unit| unit.computing),
            communication: over(|unit| unit.communication),
            overlapped: over(|unit| unit.overlapped),
            exposed_communication: over(|unit| unit.exposed_communication),
            free: over(|unit| unit.free),
            idle: over(|unit| unit.idle),
            stage: over(|unit| unit.stage),
            bubble: over(|unit| unit.bubble),
            phases: Phases {
                data_loading: over(|unit| unit.phases.data_loading),
                backward: over(|unit| unit.phases.backward),
                optimizer: over(|unit| unit.phases.optimizer),
                ..Phases::default()
            },
            missing_device_records: counted()
                .map(|unit| unit.missing_device_records)
                .fold(0, u64::saturating_add),
        })
    }
}

/// The length, from `from` on, of the union of slices that are sorted by start.
fn covered<'a>(slices: impl Iterator<Item = &'a Slice>, from: Time) -> Time {
    let (mut length, mut reached) = (0, from);
    for slice in slices {
        length += (slice.end - slice.start.max(reached)).max(0);
        reached = reached.max(slice.end);
    }
    length
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::timeline::{DeviceCoverage, Track};

    fn unit(device: DeviceCoverage, work: &[(Category, Time, Time)]) -> Unit {
        let slice = |&(category, start, end)| Slice::new(category, "work".into(), Track::Health, start, end);
        let slices = work.iter().map(slice).collect();
        Unit { step: Some(1), start: 100, end: 200, device: Some(device), slices, ..Unit::default() }
    }

    #[test]
    fn overlap_is_counted_once_and_the_wait_for_the_first_kernel_is_idle_but_not_free() {
        let work =
            [(Category::Kernel, 130, 150), (Category::Collective, 140, 180), (Category::Kernel, 210, 220)];
        let figures = Breakdown::of(&unit(DeviceCoverage { missing: 0, busy_until: Some(120) }, &work));

        assert_eq!(
            (figures.computing, figures.communication, figures.overlapped),
            (Some(30), Some(40), Some(10))
        );
        assert_eq!((figures.exposed_communication, figures.preparing), (Some(30), Some(30)));
        assert_eq!((figures.free, figures.idle), (Some(30), Some(40)));
    }

    #[test]
    fn missing_records_are_never_idle_time() {
        let lossy = DeviceCoverage { missing: 2, busy_until: None };
        let some = Breakdown::of(&unit(lossy, &[(Category::Kernel, 130, 150)]));
        let none = Breakdown::of(&unit(lossy, &[]));

        assert_eq!((some.computing, some.idle, some.free), (Some(20), None, None));
        assert_eq!((none.computing, none.idle), (None, None));
    }
}
