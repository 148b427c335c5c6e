//! One rank under a monitor: its steps, its meter, and its last units.

use std::collections::VecDeque;

use tracer_analysis::model::metrics::RankLabel;
use tracer_analysis::model::{SECOND, StepData, Time, phase};

use super::handover::CaptureHandover;
use super::meter::Meter;
use crate::target::Trainer;

/// The usual step is the median of this many, once there are at least that many.
const MAX_RECENT: usize = 64;
const LEAST_RECENT: usize = 3;
/// The ranks' units come at different times, so those of short steps are kept for longer than their number says.
const LEAST_KEPT: Time = 2 * SECOND;
/// In slices, so that units with none are bounded too.
const UNIT_WEIGHT: usize = 16;

pub struct MonitoredRank {
    pub trainer: Trainer,
    pub who: RankLabel,
    pub relay: CaptureHandover,
    pub meter: Meter,
    /// The oldest first, under the monitor's numbers.
    pub units: VecDeque<StepData>,
    /// In those.
    slices: usize,
    /// The newest among the units: its number and its end.
    pub step: Option<(u64, Time)>,
    step_times: VecDeque<Time>,
    /// The newest end that a capture has seen, which may be ahead of the units.
    pub last_step_end: Option<Time>,
    /// Once its first capture is under way.
    pub joined_at: Option<Time>,
    /// When a new capture is to be started, and how long the one after a loss of the device's data is put off.
    pub renewal: (Option<Time>, Time),
    /// The agent will not start MSPTI again, so a new capture would not bring the device's data back.
    pub is_mspti_barred: bool,
}

impl MonitoredRank {
    pub fn new(trainer: Trainer) -> Self {
        let who = trainer.label();
        let (relay, meter, units, slices, step, step_times, last_step_end, joined_at) = Default::default();
        let renewal = (Some(0), 10 * SECOND);
        Self {
            trainer,
            who,
            relay,
            meter,
            units,
            slices,
            step,
            step_times,
            last_step_end,
            joined_at,
            renewal,
            is_mspti_barred: false,
        }
    }

    /// Gives a step its number, which for the first is that of a sibling's step at the same time.
    /// Returns its time, which for a very long one spans several units.
    pub fn count(&mut self, unit: &mut StepData, sibling: Option<(u64, Time)>) -> Option<Time> {
        unit.step?;
        let Some(start) = self
            .step
            .map(|(_, end)| end)
            .or((!unit.partial).then_some(unit.start))
        else {
            (unit.step, self.step) = (None, Some((0, unit.end)));
            return None;
        };
        let time = (unit.end - start).max(1);
        let beside = |(number, end): (u64, Time)| {
            number.saturating_add_signed(((start - end) as f64 / time as f64).round() as i64)
        };
        let number = 1 + self
            .landmark()
            .map(|it| it.0)
            .or(sibling.map(beside))
            .unwrap_or(0);
        (unit.step, self.step) = (Some(number), Some((number, unit.end)));
        self.step_times.push_back(time);
        self.step_times
            .drain(..self.step_times.len().saturating_sub(MAX_RECENT));
        Some(time)
    }

    /// Its newest whole step, for siblings to go by.
    pub fn landmark(&self) -> Option<(u64, Time)> {
        self.step.filter(|_| !self.step_times.is_empty())
    }

    /// How much of this time it spent evaluating or saving, as far as its units go back.
    pub fn interludes(&self, during: (Time, Time)) -> Time {
        let units = self
            .units
            .iter()
            .filter(|it| it.end > during.0 && it.start < during.1);
        units
            .map(|it| {
                phase::interludes(it)
                    .within(during)
                    .map(|(start, end)| end - start)
                    .sum::<Time>()
            })
            .sum()
    }

    pub fn usual_step(&self) -> Option<Time> {
        let mut times = Vec::from(self.step_times.clone());
        let middle = times.len().saturating_sub(1) / 2;
        (times.len() > LEAST_RECENT).then(|| *times.select_nth_unstable(middle).1)
    }

    /// Keeps the newest unit in any case, and as far as `most_slices` allows, `steps` of them and those from `since` on.
    pub fn keep(&mut self, unit: StepData, steps: usize, since: Time, most_slices: usize) {
        let since = since.min(unit.end - LEAST_KEPT);
        self.slices += unit.slices.len() + UNIT_WEIGHT;
        self.units.push_back(unit);
        let newest = self.step.map_or(0, |(number, _)| number);
        while self.units.len() > 1 {
            // What has no step is a part of the next one, or of a job that makes none.
            let step = self.units.iter().find_map(|unit| unit.step);
            let is_old = step.map_or(self.units.len() > steps, |step| step + (steps as u64) < newest);
            if self.slices <= most_slices && !(is_old && self.units[0].end < since) {
                break;
            }
            self.slices -= self
                .units
                .pop_front()
                .map_or(0, |unit| unit.slices.len() + UNIT_WEIGHT);
        }
    }

    /// The units of `count` steps up to `last`, or of the newest steps and what has come since.
    pub fn last_steps(&self, count: usize, last: Option<u64>) -> Vec<StepData> {
        let first = (last.or(self.step.map(|it| it.0)).unwrap_or(0) + 1)
            .saturating_sub(count as u64)
            .max(1);
        let end = last.map_or(Some(self.units.len()), |last| {
            self.units
                .iter()
                .rposition(|it| it.step.is_some_and(|step| step <= last))
                .map(|at| at + 1)
        });
        let before = self
            .units
            .iter()
            .rposition(|it| it.step.is_some_and(|step| step < first))
            .map_or(0, |at| at + 1);
        let units = self.units.range(before.min(end.unwrap_or(0))..end.unwrap_or(0));
        // The first unit of a capture lacks the start of its step.
        units
            .skip_while(|it| it.step.is_none() && it.partial)
            .cloned()
            .collect()
    }
}
