//! Chooses where each rank's window opens, so that all ranks record the same steps.
//!
//! Every rank counts from its own attach. It holds its window back, but keeps what it records. So the choice
//! can be made afterwards, however short the steps are, and it only ever delays a window: to where the last
//! rank's window begins.
//!
//! The ranks are matched by the sequence numbers of their collectives. If that fails for long enough, less
//! certain sync points are used. A rank that still cannot be matched opens its window by its own count, and
//! is told so.

use tracer_analysis::align::{StepAlignment, StepMatcher, SyncBasis};
use tracer_analysis::model::{MILLISECOND, SECOND, Time};

use crate::capture::assemble::WindowLength;
use crate::capture::channel::{CaptureCommand, CaptureEvent, CaptureStatus};

/// How long after a rank's first whole step its collectives are waited for.
const COLLECTIVES_TIMEOUT: Time = 1500 * MILLISECOND;
/// Before the window opens: after the first rank is ready, the others are waited for this long, and for [`RANK_READY_STEPS`] more.
const RANK_READY_TIMEOUT: Time = 10 * SECOND;
const RANK_READY_STEPS: Time = 3;
/// How many sync points of each rank are kept.
const MAX_SYNC_POINTS: usize = 512;
/// Matching takes time in proportion to the number of ranks, so the pause between attempts grows with it.
const PAUSE_PER_RANK: Time = MILLISECOND / 2;

/// Collects the ranks' sync points, and decides once where their windows open.
#[derive(Default)]
pub struct WindowCoordinator {
    matcher: StepMatcher,
    ranks: Vec<RankState>,
    last_attempt_at: Time,
    has_decided: bool,
    /// The ranks were aligned by nothing more certain than time.
    pub is_aligned_by_time: bool,
}

#[derive(Default)]
struct RankState {
    status: Option<CaptureStatus>,
    /// From this time on, it is of no use to wait for more of the rank's sync points.
    ready_at: Option<Time>,
    has_ended: bool,
}

impl RankState {
    fn origin(&self) -> Option<Time> {
        self.status.as_ref()?.origin
    }

    /// Whether a step has ended since the rank began to count.
    fn has_stepped(&self) -> bool {
        self.status
            .as_ref()
            .is_some_and(|status| status.position.last_step_end >= status.origin)
    }

    fn set_ready_by(&mut self, time: Time) {
        self.ready_at = Some(self.ready_at.map_or(time, |earlier| earlier.min(time)));
    }
}

impl WindowCoordinator {
    pub fn new(clock_error: Time) -> Self {
        let mut coordinator = Self::default();
        coordinator.matcher.clock_error = clock_error;
        coordinator
    }

    pub fn add_rank(&mut self) {
        self.matcher.add_participant(0);
        self.ranks.push(RankState::default());
    }

    /// The rank at this index gets its window in another way.
    pub fn leave_out(&mut self, index: usize) {
        self.ranks[index].has_ended = true;
    }

    pub fn clock_error(&self) -> Time {
        self.matcher.clock_error
    }

    pub fn on_event(&mut self, index: usize, event: &CaptureEvent, now: Time) {
        if self.has_decided {
            return;
        }
        let rank = &mut self.ranks[index];
        match event {
            CaptureEvent::SyncPoints(points) => {
                self.matcher
                    .add_sync_points(index, points.clone(), MAX_SYNC_POINTS);
                if points.iter().any(|point| point.basis == SyncBasis::StepEnd) {
                    rank.set_ready_by(now + COLLECTIVES_TIMEOUT);
                }
            }
            CaptureEvent::Status(status) => {
                rank.status = Some(status.clone());
                // A timed window may have no steps to wait for.
                if let (Some(origin), WindowLength::Time(length)) = (status.origin, status.window.length)
                    && status.window.is_by_time()
                {
                    rank.set_ready_by(origin + length.clamp(SECOND, RANK_READY_TIMEOUT));
                }
            }
            CaptureEvent::Failed(_) | CaptureEvent::Ended(..) => rank.has_ended = true,
            CaptureEvent::Notice(_) => {}
        }
    }

    /// Returns each rank's index and command, once the decision can be made. Before and after that, it
    /// returns none.
    pub fn decide(&mut self, now: Time, cannot_wait: bool) -> Vec<(usize, CaptureCommand)> {
        let is_pausing = now - self.last_attempt_at < PAUSE_PER_RANK * self.ranks.len() as Time;
        if self.has_decided || (is_pausing && !cannot_wait) {
            return Vec::new();
        }
        self.last_attempt_at = now;
        let running: Vec<usize> = (0..self.ranks.len())
            .filter(|index| !self.ranks[*index].has_ended)
            .collect();
        let mut alignment = self.matcher.solve(SyncBasis::Sequence);
        let (_, unmatched) = alignment.split(&running);
        if !unmatched.is_empty() {
            if !cannot_wait && !self.has_waited_enough(now) {
                return Vec::new();
            }
            alignment = self.matcher.solve(SyncBasis::StepEnd);
        }
        self.has_decided = true;
        self.open_commands(&running, &alignment)
    }

    fn has_waited_enough(&self, now: Time) -> bool {
        let running = || self.ranks.iter().filter(|rank| !rank.has_ended);
        let step_times = running().filter_map(|rank| rank.status.as_ref()?.position.step_time);
        let timeout = RANK_READY_TIMEOUT + RANK_READY_STEPS * step_times.max().unwrap_or(0);
        let first_ready_at = running().filter_map(|rank| rank.ready_at).min();
        let are_all_ready = running().all(|rank| rank.ready_at.is_some_and(|time| time <= now));
        are_all_ready || first_ready_at.is_some_and(|time| now > time + timeout)
    }

    fn open_commands(
        &mut self,
        running: &[usize],
        alignment: &StepAlignment,
    ) -> Vec<(usize, CaptureCommand)> {
        let ranks = &self.ranks;
        let window_of = |index: usize| ranks[index].status.as_ref().map(|status| status.window);
        let mut counting: Vec<usize> = running
            .iter()
            .copied()
            .filter(|index| ranks[*index].origin().is_some())
            .collect();
        // Of sets of matched ranks that are equally large, one that makes steps is the better one to follow.
        counting.sort_by_key(|index| !ranks[*index].has_stepped());
        let (mut aligned, unmatched) = alignment.split(&counting);
        let window = aligned.first().and_then(|index| window_of(*index));
        let is_by_time = window.is_some_and(|window| window.is_by_time());

        // If no rank has ended a step since it began to count, all are in the same step.
        let has_any_stepped = counting.iter().any(|index| ranks[*index].has_stepped());
        let are_in_first_step = is_by_time && !unmatched.is_empty() && !has_any_stepped;
        if are_in_first_step {
            aligned.clone_from(&counting);
        }
        aligned.retain(|index| window_of(*index) == window);
        self.is_aligned_by_time = are_in_first_step || alignment.basis == SyncBasis::StepEnd;

        let offset_of = |index: usize| {
            if are_in_first_step {
                0
            } else {
                alignment.offsets[index]
            }
        };
        let offsets = aligned.iter().map(|index| offset_of(*index));
        // A timed window opens at one instant on all ranks, so there the step numbers move and not the
        // window.
        let common_offset = if is_by_time { offsets.min() } else { offsets.max() }.unwrap_or(0);
        let last_origin = counting.iter().filter_map(|index| ranks[*index].origin()).max();
        let not_before = last_origin.filter(|_| is_by_time);

        aligned.sort_unstable();
        let command_for = |index: usize| {
            let is_matched = aligned.binary_search(&index).is_ok();
            CaptureCommand::Open {
                shift: if is_matched {
                    common_offset.saturating_sub(offset_of(index))
                } else {
                    0
                },
                not_before,
                is_aligned: is_matched || running.len() == 1,
            }
        };
        running.iter().map(|&index| (index, command_for(index))).collect()
    }
}

#[cfg(test)]
mod tests {
    use tracer_analysis::align::SyncPoint;

    use super::*;
    use crate::capture::assemble::{StepHints, StepPosition, WindowSpec};
    use crate::capture::channel::CapturePhase;

    const TWO_STEPS: WindowSpec = WindowSpec {
        first_step: 1,
        length: WindowLength::Steps(2),
    };

    /// Each rank begins at so many seconds, and perhaps sees collective number 7 in a step of its own count.
    fn coordinator_with(window: WindowSpec, ranks: &[(Time, Option<u64>)]) -> WindowCoordinator {
        let mut coordinator = WindowCoordinator::default();
        for (index, &(seconds, step)) in ranks.iter().enumerate() {
            let now = seconds * SECOND;
            let status = CaptureStatus {
                phase: CapturePhase::Waiting,
                now,
                window,
                position: StepPosition {
                    last_step_end: step.map(|_| now),
                    ..StepPosition::default()
                },
                hints: StepHints::default(),
                origin: Some(now),
                actor: None,
                engine: None,
            };
            coordinator.add_rank();
            coordinator.on_event(index, &CaptureEvent::Status(status), now);
            if let Some(step) = step {
                let point = |basis, value| SyncPoint {
                    basis,
                    label: "world".into(),
                    value,
                    slack: 0,
                    step,
                };
                let points = vec![point(SyncBasis::Sequence, 7), point(SyncBasis::StepEnd, now)];
                coordinator.on_event(index, &CaptureEvent::SyncPoints(points), now);
            }
        }
        coordinator
    }

    /// The shift of each rank that is aligned, if the decision is made at this time.
    fn shifts_at(coordinator: &mut WindowCoordinator, seconds: Time) -> Vec<Option<i64>> {
        let shift_in = |(_, command)| match command {
            CaptureCommand::Open {
                shift, is_aligned, ..
            } => is_aligned.then_some(shift),
            other => panic!("{other:?}"),
        };
        coordinator
            .decide(seconds * SECOND, false)
            .into_iter()
            .map(shift_in)
            .collect()
    }

    #[test]
    fn ranks_that_began_earlier_wait_for_the_last_one() {
        let mut coordinator = coordinator_with(TWO_STEPS, &[(1, Some(9)), (2, Some(0)), (3, Some(4))]);
        assert_eq!(shifts_at(&mut coordinator, 3), [9, 0, 4].map(Some));
    }

    #[test]
    fn in_a_timed_window_the_first_rank_keeps_its_step_numbers() {
        let window = WindowSpec {
            first_step: 0,
            length: WindowLength::Time(SECOND),
        };
        let commands = coordinator_with(window, &[(1, Some(9)), (2, Some(0))]).decide(2 * SECOND, false);
        let open = |shift| CaptureCommand::Open {
            shift,
            not_before: Some(2 * SECOND),
            is_aligned: true,
        };
        assert_eq!(commands, [(0, open(0)), (1, open(-9))]);
    }

    #[test]
    fn a_rank_that_shows_nothing_delays_the_others_only_until_a_time_out() {
        let mut coordinator = coordinator_with(TWO_STEPS, &[(1, None), (1, Some(2)), (2, Some(1))]);
        assert_eq!(shifts_at(&mut coordinator, 12), []);
        assert_eq!(shifts_at(&mut coordinator, 13), [None, Some(1), Some(0)]);
    }
}
