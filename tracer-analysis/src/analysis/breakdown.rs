//! How one unit's time divides between computing, communication, copies and idleness.

use serde::Serialize;

use super::copies::Copies;
use super::phases::Phases;
use super::{lower_median, microseconds};
use crate::align::CollectiveKind;
use crate::model::{Category, MILLISECOND, Slice, Spans, StepData, Time, phase};

/// A step is far slower than the rest if it takes this many times as long as their median, and this much longer.
const OUTLIER: (Time, Time) = (2, 50 * MILLISECOND);
const FEWEST_TO_COMPARE: usize = 3;

/// A figure is `None` when the data to compute it is missing: missing data is never shown as an idle device.
/// All but `duration`, `fused`, `copying` and `idle` follow the vendor's `step_trace_time.csv`.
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
    /// In kernels that both compute and communicate, with none running that only computes.
    #[serde(rename = "fused_us", serialize_with = "microseconds")]
    pub fused: Option<Time>,
    /// In copies, with nothing else running.
    #[serde(rename = "copying_us", serialize_with = "microseconds")]
    pub copying: Option<Time>,
    /// The gaps between the step's first and last work on the device.
    #[serde(rename = "free_us", serialize_with = "microseconds")]
    pub free: Option<Time>,
    /// All the time in which the device ran and copied nothing: from the later of the step's start and the end of earlier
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
    pub fn of(unit: &StepData) -> Self {
        let mut work: Vec<&Slice> = unit
            .slices
            .iter()
            .filter(|slice| slice.category.is_work())
            .collect();
        work.sort_by_key(|slice| slice.start);
        Self::of_sorted(unit, &work, &Copies::of(unit, &work).spans)
    }

    /// `work` is the unit's, in order of start.
    pub(super) fn of_sorted(unit: &StepData, work: &[&Slice], copies: &Spans) -> Self {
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
        let host = Self {
            missing_device_records: device.missing,
            ..host
        };
        if work.is_empty() && device.missing > 0 {
            return host;
        }

        let union = |is_wanted: fn(&Slice) -> bool| {
            covered(work.iter().copied().filter(|it| is_wanted(it)), Time::MIN)
        };
        let (computing, busy) = (union(Slice::is_computing), union(|_| true));
        let communication = union(|it| !it.is_computing() && !it.is_fused());
        let (with_fused, without_fused) = match work.iter().any(|it| it.is_fused()) {
            true => (
                union(|it| it.is_computing() || it.is_fused()),
                union(|it| !it.is_fused()),
            ),
            false => (computing, busy),
        };
        let (first, last) = (
            work.first().map(|slice| slice.start),
            work.iter().map(|slice| slice.end).max(),
        );
        let from = unit.start.max(device.busy_until.unwrap_or(Time::MIN));
        let to = unit.end.max(last.unwrap_or(Time::MIN)).max(from);
        let copying = match copies.within((from, to)).next() {
            Some(_) => copies
                .without(&work.iter().map(|it| (it.start, it.end)).collect())
                .overlap(&Spans::from_iter([(from, to)])),
            None => 0,
        };
        let is_whole = device.missing == 0;
        let is_receive = |it: &&&Slice| {
            it.category == Category::Collective && CollectiveKind::of(&it.name) == CollectiveKind::Receive
        };
        let bubble = work
            .iter()
            .filter(is_receive)
            .map(|slice| slice.duration())
            .fold(0, Time::saturating_add);
        Self {
            stage: is_whole.then(|| first.zip(last).map_or(0, |(first, last)| last - first - bubble)),
            bubble: Some(bubble),
            preparing: first
                .filter(|_| is_whole && !unit.is_inferred)
                .map(|first| first - unit.start),
            computing: Some(computing),
            communication: Some(communication),
            overlapped: Some(computing + communication - without_fused),
            exposed_communication: Some(busy - with_fused),
            fused: Some(with_fused - computing),
            copying: is_whole.then_some(copying),
            free: is_whole.then(|| first.zip(last).map_or(0, |(first, last)| last - first - busy)),
            idle: is_whole.then(|| to - from - covered(work.iter().copied(), from) - copying),
            ..host
        }
    }

    pub fn whole_step(&self) -> Option<u64> {
        self.step.filter(|_| !self.partial)
    }

    /// Its time on the device, which these parts add up to.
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

    /// The same; or if that is not known, its time on the host.
    pub fn period(&self) -> Time {
        self.on_device().unwrap_or(self.duration)
    }

    /// The time in which other ranks may have held it up.
    pub fn in_exchanges(&self) -> Option<Time> {
        Some(self.exposed_communication? + self.fused?)
    }

    /// The places of the whole steps that only train.
    fn training(units: &[Self]) -> Vec<usize> {
        (0..units.len())
            .filter(|it| units[*it].whole_step().is_some() && !units[*it].phases.has_interlude())
            .collect()
    }

    /// The places of those among them that are far slower than the rest.
    pub fn outliers(units: &[Self]) -> Vec<usize> {
        let places = Some(Self::training(units))
            .filter(|it| it.len() >= FEWEST_TO_COMPARE)
            .unwrap_or_default();
        let usual = lower_median(places.iter().map(|it| units[*it].duration)).unwrap_or(0);
        let limit = usual
            .saturating_mul(OUTLIER.0)
            .max(usual.saturating_add(OUTLIER.1));
        places
            .into_iter()
            .filter(|it| units[*it].duration > limit)
            .collect()
    }

    /// The places of the others. If there are none, those of all whole steps, or else of all units.
    pub fn typical_places(units: &[Self]) -> Vec<usize> {
        let (mut typical, outliers) = (Self::training(units), Self::outliers(units));
        typical.retain(|it| outliers.binary_search(it).is_err());
        let whole = (0..units.len())
            .filter(|it| units[*it].whole_step().is_some())
            .collect();
        [typical, whole]
            .into_iter()
            .find(|it| !it.is_empty())
            .unwrap_or_else(|| (0..units.len()).collect())
    }

    /// The mean of the whole steps, or with none, the total. A figure is unknown if any part of it is.
    pub fn mean(units: &[Self]) -> Option<Self> {
        let has_steps = units.iter().any(|unit| unit.whole_step().is_some());
        let counted = || {
            units
                .iter()
                .filter(|unit| !has_steps || unit.whole_step().is_some())
        };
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
            fused: over(|unit| unit.fused),
            copying: over(|unit| unit.copying),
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
    use crate::model::{DeviceCoverage, Track, key};

    fn unit(device: DeviceCoverage, work: &[(Category, Time, Time)]) -> StepData {
        let slice = |&(category, start, end)| Slice::new(category, "work".into(), Track::Health, start, end);
        let slices = work.iter().map(slice).collect();
        StepData {
            step: Some(1),
            start: 100,
            end: 200,
            device: Some(device),
            slices,
            ..StepData::default()
        }
    }

    #[test]
    fn overlap_is_counted_once_and_the_wait_for_the_first_kernel_is_idle_but_not_free() {
        let work = [
            (Category::Kernel, 130, 150),
            (Category::Collective, 140, 180),
            (Category::Kernel, 210, 220),
        ];
        let figures = Breakdown::of(&unit(
            DeviceCoverage {
                missing: 0,
                busy_until: Some(120),
            },
            &work,
        ));

        assert_eq!(
            (figures.computing, figures.communication, figures.overlapped),
            (Some(30), Some(40), Some(10))
        );
        assert_eq!(
            (figures.exposed_communication, figures.preparing),
            (Some(30), Some(30))
        );
        assert_eq!((figures.free, figures.idle), (Some(30), Some(40)));
    }

    #[test]
    fn fused_kernels_and_copies_have_shares_of_their_own() {
        let work = [
            (Category::Kernel, 100, 120),
            (Category::Kernel, 110, 150),
            (Category::Collective, 140, 160),
        ];
        let mut unit = unit(DeviceCoverage::default(), &work);
        unit.slices[1].set(key::FUSED, true);
        let copy = unit.slices.push_mut(Slice::new(
            Category::Api,
            "aclrtMemcpy".into(),
            Track::Health,
            155,
            185,
        ));
        copy.set(key::BYTES, 1_u32 << 20);
        let it = Breakdown::of(&unit);

        assert_eq!(
            [
                it.computing,
                it.fused,
                it.exposed_communication,
                it.copying,
                it.idle
            ],
            [20, 30, 10, 25, 15].map(Some)
        );
        assert_eq!((it.overlapped, it.period()), (Some(0), 100));
    }

    #[test]
    fn a_copy_that_does_not_block_counts_only_while_something_waits_for_it() {
        let copying = |launched: Time| {
            let slice = |category, name: &str, start, end| {
                Slice::new(
                    category,
                    name.into(),
                    Track::Health,
                    start * MILLISECOND,
                    end * MILLISECOND,
                )
            };
            let mut slices = vec![
                slice(Category::Api, "aclrtMemcpyAsync", 1, 1),
                slice(Category::Api, "Launch", launched, launched),
                Slice {
                    cause: Some(1),
                    ..slice(Category::Kernel, "Add", 9, 10)
                },
            ];
            slices[0].set(key::BYTES, 64_u32 << 20);
            let device = Some(DeviceCoverage::default());
            Breakdown::of(&StepData {
                end: 10 * MILLISECOND,
                device,
                slices,
                ..StepData::default()
            })
            .copying
        };
        assert_eq!([copying(2), copying(9)], [Some(8 * MILLISECOND), Some(0)]);
    }

    #[test]
    fn missing_records_are_never_idle_time() {
        let lossy = DeviceCoverage {
            missing: 2,
            busy_until: None,
        };
        let some = Breakdown::of(&unit(lossy, &[(Category::Kernel, 130, 150)]));
        let none = Breakdown::of(&unit(lossy, &[]));

        assert_eq!((some.computing, some.idle, some.free), (Some(20), None, None));
        assert_eq!((none.computing, none.idle), (None, None));
    }
}
