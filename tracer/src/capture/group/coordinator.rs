//! Chooses where each rank's window opens, so that all record the same steps.
//!
//! Every rank counts from its own attach and holds its window back, keeping what it records. So the choice can be
//! made after the fact, however short the steps, and it only ever delays a window: to where the last rank's begins.

use tracer_analysis::align::{StepAlignment, StepMatcher, SyncBasis};
use tracer_analysis::model::{MILLISECOND, SECOND, Time};

use crate::capture::assemble::WindowLength;
use crate::capture::{CaptureCommand, CaptureEvent, CaptureStatus};

/// How long after a rank's first whole step its collectives are waited for.
const RECORDS_PATIENCE: Time = 1500 * MILLISECOND;
/// How long after the first rank is ready the others are waited for, and three steps.
const STRAGGLER_PATIENCE: Time = 10 * SECOND;
const MARKS_KEPT: usize = 512;
/// Solving takes time in proportion to the ranks.
const PAUSE_A_RANK: Time = MILLISECOND / 2;

#[derive(Default)]
pub struct WindowCoordinator {
    matcher: StepMatcher,
    seats: Vec<RankState>,
    solved_at: Time,
    has_decided: bool,
    /// Nothing surer than time lined the ranks up.
    pub went_by_time: bool,
}

#[derive(Default)]
struct RankState {
    status: Option<CaptureStatus>,
    /// From then on, waiting for more of its marks is of no use.
    ripe_at: Option<Time>,
    has_left: bool,
}

impl WindowCoordinator {
    pub fn new(clock_error: Time) -> Self {
        let mut conductor = Self::default();
        conductor.matcher.clock_error = clock_error;
        conductor
    }

    pub fn add_rank(&mut self) {
        self.matcher.add_member(0);
        self.seats.push(RankState::default());
    }

    pub fn on_event(&mut self, member: usize, report: &CaptureEvent, now: Time) {
        let seat = &mut self.seats[member];
        let ripe_at = match report {
            _ if self.has_decided => return,
            CaptureEvent::SyncPoints(marks) => {
                self.matcher.add_sync_points(member, marks.clone(), MARKS_KEPT);
                marks
                    .iter()
                    .any(|mark| mark.basis == SyncBasis::StepEnd)
                    .then_some(now + RECORDS_PATIENCE)
            }
            CaptureEvent::Status(status) => {
                match (seat.status.insert(status.clone()).origin, status.window.length) {
                    (Some(origin), WindowLength::Time(length)) if status.window.is_by_time() => {
                        Some(origin + length.clamp(SECOND, STRAGGLER_PATIENCE))
                    }
                    _ => None,
                }
            }
            _ => {
                seat.has_left |= report.is_last();
                None
            }
        };
        seat.ripe_at = seat.ripe_at.into_iter().chain(ripe_at).min();
    }

    /// Gives every rank its order, once.
    pub fn decide(&mut self, now: Time, cannot_wait: bool) -> Vec<(usize, CaptureCommand)> {
        if self.has_decided
            || (!cannot_wait && now - self.solved_at < PAUSE_A_RANK * self.seats.len() as Time)
        {
            return Vec::new();
        }
        self.solved_at = now;
        let present: Vec<usize> = (0..self.seats.len())
            .filter(|member| !self.seats[*member].has_left)
            .collect();
        let mut alignment = self.matcher.solve(SyncBasis::Sequence);
        if !alignment.split(&present).1.is_empty() {
            if !cannot_wait && !self.has_waited_enough(&present, now) {
                return Vec::new();
            }
            alignment = self.matcher.solve(SyncBasis::StepEnd);
        }
        self.has_decided = true;
        self.orders(&present, alignment)
    }

    fn has_waited_enough(&self, present: &[usize], now: Time) -> bool {
        let seats = || present.iter().map(|member| &self.seats[*member]);
        let step_time = seats()
            .filter_map(|seat| seat.status.as_ref()?.position.step_time)
            .max()
            .unwrap_or(0);
        let first = seats().filter_map(|seat| seat.ripe_at).min();
        seats().all(|seat| seat.ripe_at.is_some_and(|at| at <= now))
            || first.is_some_and(|at| now > at + STRAGGLER_PATIENCE + 3 * step_time)
    }

    fn orders(&mut self, present: &[usize], alignment: StepAlignment) -> Vec<(usize, CaptureCommand)> {
        let status = |member: &usize| self.seats[*member].status.as_ref();
        let origin = |member: &usize| status(member)?.origin;
        let mut ready: Vec<usize> = present
            .iter()
            .copied()
            .filter(|member| origin(member).is_some())
            .collect();
        // Of groups that are equally large, one that makes steps is the better one to follow.
        let has_stepped =
            |member: &usize| status(member).is_some_and(|it| it.position.last_step_end >= it.origin);
        ready.sort_by_key(|member| !has_stepped(member));
        let (mut group, apart) = alignment.split(&ready);
        let extent = group.first().and_then(status).map(|status| status.window);
        let is_by_time = extent.is_some_and(|extent| extent.is_by_time());

        // Ranks that have all been in one step since they began are in the same one.
        let are_in_first_step = is_by_time && !apart.is_empty() && !ready.iter().any(has_stepped);
        if are_in_first_step {
            group.clone_from(&ready);
        }
        group.retain(|member| status(member).map(|status| status.window) == extent);
        let offset = |member: &usize| {
            if are_in_first_step {
                0
            } else {
                alignment.offsets[*member]
            }
        };
        // A timed window opens at one instant, so there it is the numbers that move and not the window.
        let offsets = group.iter().map(offset);
        let common = if is_by_time { offsets.min() } else { offsets.max() }.unwrap_or(0);
        let not_before = ready.iter().filter_map(origin).max().filter(|_| is_by_time);

        let order = |member: &usize| {
            let is_aligned = present.len() == 1 || group.contains(member);
            let shift = if group.contains(member) {
                common.saturating_sub(offset(member))
            } else {
                0
            };
            (
                *member,
                CaptureCommand::Open {
                    shift,
                    not_before,
                    is_aligned,
                },
            )
        };
        let orders = present.iter().map(order).collect();
        self.went_by_time = are_in_first_step || alignment.basis == SyncBasis::StepEnd;
        orders
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capture::CapturePhase;
    use crate::capture::assemble::{StepPosition, WindowSpec};
    use tracer_analysis::align::SyncPoint;

    const STEPS: WindowSpec = WindowSpec {
        first_step: 1,
        length: WindowLength::Steps(2),
    };

    /// Each rank begins at so many seconds, and perhaps sees collective number 7 in a step of its own count.
    fn conductor(extent: WindowSpec, ranks: &[(Time, Option<u64>)]) -> WindowCoordinator {
        let mut conductor = WindowCoordinator::default();
        for (member, &(origin, step)) in ranks.iter().enumerate() {
            let (now, signs) = (origin * SECOND, Default::default());
            let position = StepPosition {
                last_step_end: step.map(|_| now),
                ..StepPosition::default()
            };
            let status = CaptureStatus {
                phase: CapturePhase::Waiting,
                now,
                window: extent,
                position,
                hints: signs,
                origin: Some(now),
            };
            let mark = |(basis, value, step)| SyncPoint {
                basis,
                label: "world".into(),
                value,
                slack: 0,
                step,
            };
            let marks = step
                .iter()
                .flat_map(|step| [(SyncBasis::Sequence, 7, *step), (SyncBasis::StepEnd, now, *step)]);
            conductor.add_rank();
            conductor.on_event(member, &CaptureEvent::Status(status), now);
            conductor.on_event(member, &CaptureEvent::SyncPoints(marks.map(mark).collect()), now);
        }
        conductor
    }

    fn shifts(conductor: &mut WindowCoordinator, seconds: Time) -> Vec<Option<i64>> {
        let shift = |(_, order)| match order {
            CaptureCommand::Open {
                shift, is_aligned, ..
            } => is_aligned.then_some(shift),
            other => panic!("{other:?}"),
        };
        conductor
            .decide(seconds * SECOND, false)
            .into_iter()
            .map(shift)
            .collect()
    }

    #[test]
    fn ranks_that_began_earlier_wait_for_the_last_one() {
        assert_eq!(
            shifts(
                &mut conductor(STEPS, &[(1, Some(9)), (2, Some(0)), (3, Some(4))]),
                3
            ),
            [9, 0, 4].map(Some)
        );
    }

    #[test]
    fn in_a_timed_window_the_first_ranks_numbers_hold() {
        let extent = WindowSpec {
            first_step: 0,
            length: WindowLength::Time(SECOND),
        };
        let orders = conductor(extent, &[(1, Some(9)), (2, Some(0))]).decide(2 * SECOND, false);
        let open = |shift| CaptureCommand::Open {
            shift,
            not_before: Some(2 * SECOND),
            is_aligned: true,
        };
        assert_eq!(orders, [(0, open(0)), (1, open(-9))]);
    }

    #[test]
    fn a_rank_that_shows_nothing_holds_the_others_up_only_for_a_while() {
        let mut conductor = conductor(STEPS, &[(1, None), (1, Some(2)), (2, Some(1))]);
        assert_eq!(shifts(&mut conductor, 12), []);
        assert_eq!(shifts(&mut conductor, 13), [None, Some(1), Some(0)]);
    }
}
