//! Sums up one rank's steps into the metrics of an interval.

use std::collections::BTreeMap;

use tracer_analysis::analysis::{Breakdown, Summary, percentile};
use tracer_analysis::model::metrics::{ActivityRecord, ActivityTotal, RankLabel, RankMemory, RankMetrics};
use tracer_analysis::model::{
    ActivityKind, Category, Name, Slice, StepData, Time, Track, key, name, serving,
};

use super::serving_meter::{ServingMeter, microseconds};
use super::settings::LiveSettings;

/// Only the first steps of an interval are searched for a straggler, which bounds the time and the memory for that.
const MAX_SUMMARISED_STEPS: usize = 64;
/// Markers of further domains are counted together.
const MAX_MARKER_DOMAINS: usize = 32;

/// The totals of one rank in the current interval.
#[derive(Default)]
pub(super) struct Meter {
    step_times: Vec<Time>,
    skipped_steps: u64,
    evaluation: Time,
    checkpoint: Time,
    device_time: DeviceTime,
    missing_records: u64,
    kinds: BTreeMap<ActivityKind, ActivityTotal>,
    marker_domains: BTreeMap<Name, ActivityTotal>,
    has_device_data: bool,
    /// The input of the search for a straggler.
    pub summary: Summary,
    pub serving: ServingMeter,
}

/// The parts of the time on the device, summed over the steps in which they are all known.
#[derive(Default)]
struct DeviceTime {
    computing: Time,
    exposed_communication: Time,
    fused: Time,
    copying: Time,
    idle: Time,
}

impl DeviceTime {
    fn add(&mut self, breakdown: &Breakdown) {
        if breakdown.on_device().is_some() {
            self.computing += breakdown.computing.unwrap_or(0);
            self.exposed_communication += breakdown.exposed_communication.unwrap_or(0);
            self.fused += breakdown.fused.unwrap_or(0);
            self.copying += breakdown.copying.unwrap_or(0);
            self.idle += breakdown.idle.unwrap_or(0);
        }
    }

    fn share(&self, part: Time) -> Option<f64> {
        let total = self.computing + self.exposed_communication + self.fused + self.copying + self.idle;
        (total > 0).then(|| part as f64 / total as f64)
    }
}

impl Meter {
    /// Adds a step, or a part of one. Returns how many of its records are missing.
    ///
    /// `step_time` is set if `data` ends a whole step. `records` gets the activities that the settings select.
    pub fn add(
        &mut self,
        data: &StepData,
        step_time: Option<Time>,
        settings: &LiveSettings,
        mut records: Option<&mut Vec<ActivityRecord>>,
    ) -> u64 {
        let breakdown = self.breakdown_of(data);
        self.step_times.extend(step_time);
        self.has_device_data |= data.device.is_some();
        self.serving.add(data, &breakdown);
        if !serving::only_waits(data) {
            self.device_time.add(&breakdown);
        }
        self.skipped_steps += u64::from(breakdown.skipped && step_time.is_some());
        self.evaluation += breakdown.phases.evaluation.unwrap_or(0);
        self.checkpoint += breakdown.phases.checkpoint.unwrap_or(0);

        let mut missing = breakdown.missing_device_records;
        for slice in &data.slices {
            if slice.category == Category::Health && &*slice.name == "probe events lost" {
                missing += slice.number(key::COUNT).unwrap_or(0) as u64;
            }
            if let Some(kind) = ActivityKind::of(slice.category, &slice.name)
                && settings.kinds.contains(&kind)
                && settings.filter.keeps(kind, &slice.name)
            {
                if let Some(records) = &mut records {
                    records.extend(ActivityRecord::of(kind, slice));
                }
                self.count_activity(kind, slice);
            }
        }
        self.missing_records += missing;
        missing
    }

    /// Also adds the step to the summary, while that has room. The summary computes the breakdown in any case.
    fn breakdown_of(&mut self, data: &StepData) -> Breakdown {
        let has_room = self.summary.steps.len() < MAX_SUMMARISED_STEPS;
        if data.device.is_some() && has_room && !serving::only_waits(data) {
            self.summary.add(data);
            self.summary.steps.last().cloned().unwrap_or_default()
        } else {
            Breakdown::of(data)
        }
    }

    fn count_activity(&mut self, kind: ActivityKind, slice: &Slice) {
        let bytes = if kind.has_bytes() {
            slice.number(key::BYTES)
        } else {
            None
        };
        let activity = ActivityTotal {
            count: 1,
            time_ns: slice.duration(),
            bytes: bytes.unwrap_or(0).max(0) as u64,
        };
        if kind == ActivityKind::Marker {
            // A marker that names a stream is on the device too. Only its host side is counted.
            if !matches!(slice.track, Track::Thread { .. }) {
                return;
            }
            let domain = self.domain_of(slice);
            self.marker_domains.entry(domain).or_default().add(activity);
        }
        self.kinds.entry(kind).or_default().add(activity);
    }

    fn domain_of(&self, marker: &Slice) -> Name {
        let named = marker.text(key::DOMAIN).filter(|domain| !domain.is_empty());
        let domain = named.cloned().unwrap_or(name!("default"));
        if self.marker_domains.len() < MAX_MARKER_DOMAINS || self.marker_domains.contains_key(&domain) {
            domain
        } else {
            name!("(others)")
        }
    }

    /// The metrics of the interval, without the newest step, the straggler, the memory and those of an engine.
    pub fn into_metrics(mut self, label: RankLabel, settings: &LiveSettings) -> RankMetrics {
        self.step_times.sort_unstable();
        // A kind that could have been recorded is shown even with a total of zero. A kind that could not is left out,
        // so that unknown is never mistaken for zero.
        for kind in &settings.kinds {
            if self.has_device_data || (!kind.needs_mspti() && !self.step_times.is_empty()) {
                self.kinds.entry(*kind).or_default();
            }
        }
        let device = &self.device_time;
        RankMetrics {
            label,
            step: None,
            last_step_end_ns: None,
            steps: self.step_times.len() as u64,
            skipped_steps: self.skipped_steps,
            evaluation_us: microseconds(self.evaluation),
            checkpoint_us: microseconds(self.checkpoint),
            steps_total_us: microseconds(self.step_times.iter().sum()),
            step_median_us: percentile(&self.step_times, 50).map(microseconds),
            step_p99_us: percentile(&self.step_times, 99).map(microseconds),
            computing: device.share(device.computing),
            exposed_communication: device.share(device.exposed_communication),
            fused: device.share(device.fused),
            copying: device.share(device.copying),
            idle: device.share(device.idle),
            straggler: None,
            missing_records: self.missing_records,
            memory: RankMemory::default(),
            kinds: self.kinds,
            marker_domains: self.marker_domains,
            serving: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use tracer_analysis::model::{NameFilter, Rank, SECOND};

    use super::*;
    use crate::target::Trainer;
    use crate::worker::monitor::testing::step;

    #[test]
    fn what_needs_the_device_is_unknown_and_not_zero_without_its_data() {
        let settings = LiveSettings {
            interval: SECOND,
            kinds: [ActivityKind::Kernel, ActivityKind::MemCpy].into(),
            filter: NameFilter::default(),
        };
        let mut meter = Meter::default();
        for seconds in [3, 1, 2, 9] {
            meter.add(&step(0, seconds), Some(seconds * SECOND), &settings, None);
        }

        let metrics = meter.into_metrics(Trainer::for_tests(Rank::default()).label(), &settings);

        assert_eq!(metrics.steps, 4);
        assert_eq!(metrics.step_median_us, Some(2e6));
        assert_eq!(metrics.step_p99_us, Some(9e6));
        assert_eq!(metrics.computing, None);
        assert_eq!(
            metrics.kinds.into_keys().collect::<Vec<_>>(),
            [ActivityKind::MemCpy]
        );
    }
}
