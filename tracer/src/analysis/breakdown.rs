//! How one unit's time divides between computing, communication and idleness.

use serde::{Serialize, Serializer};

use crate::timeline::{Category, Slice, Time, Unit, key};

/// A figure is `None` when the data to compute it is missing: missing data is never shown as an idle device.
/// All but `duration` and `idle` follow the vendor's `step_trace_time.csv`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Breakdown {
    pub step: Option<u64>,
    pub partial: bool,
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
    /// Above 0, computing and communication are lower bounds.
    pub missing_device_records: u64,
}

pub(super) fn microseconds<S: Serializer>(
    time: &(impl Copy + Into<Option<Time>>),
    serializer: S,
) -> Result<S::Ok, S::Error> {
    (*time).into().map(|time| time as f64 / 1e3).serialize(serializer)
}

pub(super) fn is_computing(slice: &Slice) -> bool {
    slice.category == Category::Kernel && slice.arg(key::IN_COLLECTIVE).is_none()
}

impl Breakdown {
    pub fn of(unit: &Unit) -> Self {
        let host = Self {
            step: unit.step,
            partial: unit.partial,
            duration: unit.end - unit.start,
            ..Self::default()
        };
        let Some(device) = unit.device else { return host };
        let host = Self { missing_device_records: device.missing, ..host };
        let is_work = |slice: &&Slice| matches!(slice.category, Category::Kernel | Category::Collective);
        let mut work: Vec<&Slice> = unit.slices.iter().filter(is_work).collect();
        if work.is_empty() && device.missing > 0 {
            return host;
        }
        work.sort_by_key(|slice| slice.start);

        let computing = covered(work.iter().copied().filter(|slice| is_computing(slice)), Time::MIN);
        let communication = covered(work.iter().copied().filter(|slice| !is_computing(slice)), Time::MIN);
        let busy = covered(work.iter().copied(), Time::MIN);
        let (first, last) = (work.first().map(|slice| slice.start), work.iter().map(|slice| slice.end).max());
        let from = unit.start.max(device.busy_until.unwrap_or(Time::MIN));
        let to = unit.end.max(last.unwrap_or(Time::MIN)).max(from);
        let is_whole = device.missing == 0;
        Self {
            preparing: first.filter(|_| is_whole).map(|first| first - unit.start),
            computing: Some(computing),
            communication: Some(communication),
            overlapped: Some(computing + communication - busy),
            exposed_communication: Some(busy - computing),
            free: is_whole.then(|| first.zip(last).map_or(0, |(first, last)| last - first - busy)),
            idle: is_whole.then(|| to - from - covered(work.iter().copied(), from)),
            ..host
        }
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
        Unit { step: Some(1), start: 100, end: 200, partial: false, device: Some(device), slices }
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
