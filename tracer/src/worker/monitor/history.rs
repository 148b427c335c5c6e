//! Numbers one rank's steps, and keeps the newest of them for a dump.

use std::collections::VecDeque;
use std::ops::Range;

use tracer_analysis::analysis::Breakdown;
use tracer_analysis::model::rl::{self, RlPhase};
use tracer_analysis::model::serving::{self, Batch};
use tracer_analysis::model::{SECOND, StepData, Time, phase};

use super::usual_times::UsualTimes;

/// The steps of different ranks arrive at different times. So short steps are kept for this long, however many they are.
const MIN_TIME_KEPT: Time = 2 * SECOND;
/// What a step costs besides its slices, counted in slices. It bounds the number of steps that have no slices.
const STEP_OVERHEAD: usize = 16;

/// The end of a step, with the monitor's number for that step.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct StepEnd {
    pub number: u64,
    pub time: Time,
}

/// What a history must keep, and how much it may keep.
#[derive(Clone, Copy)]
pub(super) struct Retention {
    /// This many of the newest steps are kept.
    pub steps: usize,
    /// All that ends from this time on is kept too.
    pub since: Time,
    /// This limit overrides the other two fields.
    pub max_slices: usize,
}

/// The recent steps of one rank, numbered from the start of the monitor.
#[derive(Default)]
pub(super) struct StepHistory {
    /// The oldest is first. An entry with no number is a part of the next step, or is from a job that makes no steps.
    kept: VecDeque<StepData>,
    /// The sum of [`cost_in_slices`] over `kept`.
    kept_slices: usize,
    newest: Option<StepEnd>,
    /// The batch of the newest step, if that is an engine's.
    pub newest_batch: Option<Batch>,
    has_whole_step: bool,
    usual_times: UsualTimes,
}

impl StepHistory {
    /// The newest end of a step. Its number is 0 if the start of that step was not recorded.
    pub fn newest_step(&self) -> Option<StepEnd> {
        self.newest
    }

    /// The newest step that was recorded from its start to its end.
    pub fn newest_whole_step(&self) -> Option<StepEnd> {
        self.newest.filter(|_| self.has_whole_step)
    }

    /// When the newest step, or part of one, began.
    pub fn newest_start(&self) -> Option<Time> {
        self.kept.back().map(|data| data.start)
    }

    /// The number of the newest kept step that began no later than `time`.
    pub fn newest_step_begun_by(&self, time: Time) -> Option<u64> {
        self.kept
            .iter()
            .rev()
            .filter(|data| data.start <= time)
            .find_map(|data| data.step)
    }

    /// Replaces the capture's number of a step with the monitor's. Returns the step's time, if `data` ends a whole
    /// step. A very long step comes in several parts, and its time spans them all.
    ///
    /// A rank's first step gets the number that another rank of its job gave to the step at the same time.
    /// `other_rank` is the newest whole step of such a rank.
    pub fn assign_number(&mut self, data: &mut StepData, other_rank: Option<StepEnd>) -> Option<Time> {
        data.step?;
        let batch = Batch::of(data);
        let start = match self.newest {
            // An engine may have waited for work since its last step.
            _ if batch.is_some() && !data.partial => data.start,
            Some(previous) => previous.time,
            None if !data.partial => data.start,
            None => {
                data.step = None;
                self.newest = Some(StepEnd {
                    number: 0,
                    time: data.end,
                });
                return None;
            }
        };
        let step_time = match batch {
            Some(_) if !data.partial => Breakdown::of(data).period().max(1),
            _ => (data.end - start).max(1),
        };
        let previous_number = match (self.newest_whole_step(), other_rank) {
            (Some(previous), _) => previous.number,
            // A server's steps differ in length, so their number cannot be told from a time.
            (None, Some(other)) if batch.is_none() => {
                let steps_since_other = ((start - other.time) as f64 / step_time as f64).round() as i64;
                other.number.saturating_add_signed(steps_since_other)
            }
            (None, _) => 0,
        };
        let number = previous_number + 1;
        data.step = Some(number);
        self.newest = Some(StepEnd {
            number,
            time: data.end,
        });
        self.has_whole_step = true;
        self.newest_batch = batch;
        self.usual_times.add(batch, step_time);
        Some(step_time)
    }

    /// The median time of the steps that are like the newest. Returns `None` until there are enough of them.
    pub fn median_step_time(&self) -> Option<Time> {
        self.usual_times.median_for(self.newest_batch)
    }

    /// How much of a span of time went to evaluation or to checkpoints, as far as the kept steps show.
    pub fn evaluation_and_checkpoint_time(&self, span: &Range<Time>) -> Time {
        let mut total = 0;
        for data in &self.kept {
            if data.end > span.start && data.start < span.end {
                let phases = phase::evaluation_and_checkpoints(data);
                total += phases
                    .within((span.start, span.end))
                    .map(|(start, end)| end - start)
                    .sum::<Time>();
            }
        }
        total
    }

    /// How much of a span of time the rank spent in phases of reinforcement learning that no evaluation has.
    pub fn rl_training_time(&self, span: &Range<Time>) -> Time {
        let steps = self
            .kept
            .iter()
            .filter(|data| data.end > span.start && data.start < span.end);
        steps
            .flat_map(rl::phases)
            .filter(|found| found.is_own && (RlPhase::Update..=RlPhase::Values).contains(&found.phase))
            .map(|found| found.span.1 - found.span.0)
            .sum()
    }

    /// Adds a step, and forgets the old ones that are no longer needed. The newest is kept whatever its size.
    pub fn push(&mut self, data: StepData, retention: Retention) {
        if serving::only_waits(&data) {
            return;
        }
        let since = retention.since.min(data.end - MIN_TIME_KEPT);
        self.kept_slices += cost_in_slices(&data);
        self.kept.push_back(data);
        while self.kept.len() > 1 {
            let is_needed = self.kept[0].end >= since || self.is_oldest_among_newest(retention.steps);
            if is_needed && self.kept_slices <= retention.max_slices {
                break;
            }
            if let Some(oldest) = self.kept.pop_front() {
                self.kept_slices -= cost_in_slices(&oldest);
            }
        }
    }

    /// Whether the oldest entry belongs to the newest step or to one of the `count` steps before it.
    fn is_oldest_among_newest(&self, count: usize) -> bool {
        match self.kept.iter().find_map(|data| data.step) {
            Some(oldest) => oldest + count as u64 >= self.newest_number(),
            None => self.kept.len() <= count,
        }
    }

    fn newest_number(&self) -> u64 {
        self.newest.map_or(0, |newest| newest.number)
    }

    /// Copies `count` steps, up to the one numbered `last`. With no `last`, these are the newest steps and all that has
    /// come since.
    pub fn last_steps(&self, count: usize, last: Option<u64>) -> Vec<StepData> {
        let last_number = last.unwrap_or(self.newest_number());
        let end = last.map_or(self.kept.len(), |last| self.index_after_step(last));
        let start = self.index_after_step(last_number.saturating_sub(count as u64));
        // The first data of a capture lacks the start of its step.
        let steps = self.kept.range(start.min(end)..end);
        steps
            .skip_while(|data| data.step.is_none() && data.partial)
            .cloned()
            .collect()
    }

    /// The index after the newest kept step whose number is at most `number`, or 0 if there is none.
    fn index_after_step(&self, number: u64) -> usize {
        let index = self
            .kept
            .iter()
            .rposition(|data| data.step.is_some_and(|step| step <= number));
        index.map_or(0, |index| index + 1)
    }
}

fn cost_in_slices(data: &StepData) -> usize {
    data.slices.len() + STEP_OVERHEAD
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::worker::monitor::testing::{partial_step, step};

    /// A history that has had the steps 1 to 10, of 10 s each.
    fn ten_steps(retention: Retention) -> StepHistory {
        let mut history = StepHistory::default();
        for index in 0..10 {
            let mut data = step(10 * index, 10 * (index + 1));
            history.assign_number(&mut data, None);
            history.push(data, retention);
        }
        history
    }

    fn numbers(steps: Vec<StepData>) -> Vec<u64> {
        steps.iter().filter_map(|data| data.step).collect()
    }

    #[test]
    fn a_step_that_began_before_the_capture_is_not_counted() {
        let mut history = StepHistory::default();
        let mut first = partial_step(1, 2);
        assert_eq!(history.assign_number(&mut first, None), None);
        assert_eq!(first.step, None);

        let mut second = step(2, 5);
        assert_eq!(history.assign_number(&mut second, None), Some(3 * SECOND));
        assert_eq!(second.step, Some(1));
    }

    #[test]
    fn a_rank_that_joins_late_takes_its_numbers_from_another_rank() {
        let other_rank = StepEnd {
            number: 40,
            time: 100 * SECOND,
        };
        let mut data = step(104, 106);
        StepHistory::default().assign_number(&mut data, Some(other_rank));
        assert_eq!(data.step, Some(43));
    }

    #[test]
    fn old_steps_are_kept_for_a_pending_dump_but_never_beyond_the_size_limit() {
        let usual = Retention {
            steps: 2,
            since: Time::MAX,
            max_slices: usize::MAX,
        };
        assert_eq!(numbers(ten_steps(usual).last_steps(99, None)), [8, 9, 10]);

        let for_a_dump = Retention {
            since: 35 * SECOND,
            ..usual
        };
        assert_eq!(numbers(ten_steps(for_a_dump).last_steps(2, Some(5))), [4, 5]);

        let no_room = Retention {
            max_slices: 0,
            ..for_a_dump
        };
        assert_eq!(numbers(ten_steps(no_room).last_steps(99, None)), [10]);
    }
}
