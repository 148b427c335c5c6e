//! Folds one rank's units into an interval's figures.

use std::collections::BTreeMap;

use tracer_analysis::analysis::{Breakdown, Summary};
use tracer_analysis::model::metrics::{ActivityRecord, ActivityTotal, RankLabel, RankMetrics};
use tracer_analysis::model::{ActivityKind, Category, Name, StepData, Time, Track, key, name};

use super::LiveSettings;

/// The straggler is judged on the first units of an interval, which bounds the time and the memory for that.
const MAX_JUDGED: usize = 64;
const MAX_DOMAINS: usize = 32;

#[derive(Default)]
pub struct Meter {
    step_times: Vec<Time>,
    skipped_steps: u64,
    evaluation: Time,
    checkpoint: Time,
    /// The parts of the time on the device, over the units in which all are known.
    parts: [Time; 5],
    missing: u64,
    kinds: BTreeMap<ActivityKind, ActivityTotal>,
    domains: BTreeMap<Name, ActivityTotal>,
    has_device: bool,
    pub summary: Summary,
}

impl Meter {
    /// `records` gets the activities that pass the filter. Returns how many are missing.
    pub fn add(
        &mut self,
        unit: &StepData,
        step_time: Option<Time>,
        tuning: &LiveSettings,
        mut records: Option<&mut Vec<ActivityRecord>>,
    ) -> u64 {
        self.step_times.extend(step_time);
        self.has_device |= unit.device.is_some();
        let figures = if unit.device.is_some() && self.summary.steps.len() < MAX_JUDGED {
            self.summary.add(unit);
            self.summary.steps.last().cloned().unwrap_or_default()
        } else {
            Breakdown::of(unit)
        };
        if figures.on_device().is_some() {
            let parts = [
                figures.computing,
                figures.exposed_communication,
                figures.fused,
                figures.copying,
                figures.idle,
            ];
            self.parts
                .iter_mut()
                .zip(parts.into_iter().flatten())
                .for_each(|(sum, part)| *sum += part);
        }
        self.skipped_steps += u64::from(figures.skipped && step_time.is_some());
        self.evaluation += figures.phases.evaluation.unwrap_or(0);
        self.checkpoint += figures.phases.checkpoint.unwrap_or(0);
        let mut missing = figures.missing_device_records;
        for slice in &unit.slices {
            if slice.category == Category::Health && &*slice.name == "probe events lost" {
                missing += slice.number(key::COUNT).unwrap_or(0) as u64;
            }
            let is_wanted =
                |kind: &ActivityKind| tuning.kinds.contains(kind) && tuning.filter.keeps(*kind, &slice.name);
            let Some(kind) = ActivityKind::of(slice.category, &slice.name).filter(is_wanted) else {
                continue;
            };
            records
                .iter_mut()
                .for_each(|records| records.extend(ActivityRecord::of(kind, slice)));
            let bytes = kind
                .has_bytes()
                .then(|| slice.number(key::BYTES))
                .flatten()
                .unwrap_or(0)
                .max(0) as u64;
            let total = ActivityTotal {
                count: 1,
                time_ns: slice.duration(),
                bytes,
            };
            if kind == ActivityKind::Marker {
                // One that names a stream is on the device too, and counts once.
                let Track::Thread { .. } = slice.track else {
                    continue;
                };
                let domain = slice
                    .text(key::DOMAIN)
                    .filter(|it| !it.is_empty())
                    .cloned()
                    .unwrap_or(name!("default"));
                let has_room = self.domains.len() < MAX_DOMAINS || self.domains.contains_key(&domain);
                self.domains
                    .entry(if has_room { domain } else { name!("(others)") })
                    .or_default()
                    .add(total);
            }
            self.kinds.entry(kind).or_default().add(total);
        }
        self.missing += missing;
        missing
    }

    /// A kind that could not be recorded is left out, so that it is never taken for nothing.
    pub fn figures(mut self, who: RankLabel, tuning: &LiveSettings) -> RankMetrics {
        self.step_times.sort_unstable();
        let count = self.step_times.len();
        let quantile = |percent: usize| {
            Some(
                *self
                    .step_times
                    .get((count * percent).div_ceil(100).checked_sub(1)?)? as f64
                    / 1e3,
            )
        };
        let all: Time = self.parts.iter().sum();
        let [computing, exposed_communication, fused, copying, idle] =
            self.parts.map(|part| (all > 0).then(|| part as f64 / all as f64));
        for kind in tuning
            .kinds
            .iter()
            .filter(|kind| self.has_device || (!kind.needs_mspti() && count > 0))
        {
            self.kinds.entry(*kind).or_default();
        }
        RankMetrics {
            label: who,
            step: None,
            last_step_end_ns: None,
            steps: count as u64,
            skipped_steps: self.skipped_steps,
            evaluation_us: self.evaluation as f64 / 1e3,
            checkpoint_us: self.checkpoint as f64 / 1e3,
            steps_total_us: self.step_times.iter().sum::<Time>() as f64 / 1e3,
            step_median_us: quantile(50),
            step_p99_us: quantile(99),
            computing,
            exposed_communication,
            fused,
            copying,
            idle,
            straggler: None,
            missing_records: self.missing,
            kinds: self.kinds,
            marker_domains: self.domains,
        }
    }
}
