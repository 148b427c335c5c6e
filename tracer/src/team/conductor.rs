//! Chooses where each rank's window opens, so that all record the same steps.
//!
//! Every rank counts from its own attach and holds its window back, keeping what it records. So the choice can be
//! made after the fact, however short the steps, and it only ever delays a window: to where the last rank's begins.

use crate::capture::{Order, Report, Status};
use crate::timeline::assemble::Length;
use crate::timeline::ranks::{Alignment, Basis, StepMatcher};
use crate::timeline::{MILLISECOND, SECOND, Time};

/// How long after a rank's first whole step its collectives are waited for.
const RECORDS_PATIENCE: Time = 1500 * MILLISECOND;
/// How long after the first rank is ready the others are waited for, and three steps.
const STRAGGLER_PATIENCE: Time = 10 * SECOND;
const MARKS_KEPT: usize = 512;
/// Solving takes time in proportion to the ranks.
const PAUSE_A_RANK: Time = MILLISECOND / 2;

#[derive(Default)]
pub struct Conductor {
    matcher: StepMatcher,
    seats: Vec<Seat>,
    solved_at: Time,
    has_decided: bool,
    /// Nothing surer than time lined the ranks up.
    pub went_by_time: bool,
}

#[derive(Default)]
struct Seat {
    status: Option<Status>,
    /// From then on, waiting for more of its marks is of no use.
    ripe_at: Option<Time>,
    has_left: bool,
}

impl Conductor {
    pub fn new(clock_error: Time) -> Self {
        let mut conductor = Self::default();
        conductor.matcher.clock_error = clock_error;
        conductor
    }

    pub fn add_member(&mut self) {
        self.matcher.add_member(0);
        self.seats.push(Seat::default());
    }

    pub fn hear(&mut self, member: usize, report: &Report, now: Time) {
        let seat = &mut self.seats[member];
        let ripe_at = match report {
            _ if self.has_decided => return,
            Report::Marks(marks) => {
                self.matcher.add_marks(member, marks.clone(), MARKS_KEPT);
                marks.iter().any(|mark| mark.basis == Basis::StepEnd).then_some(now + RECORDS_PATIENCE)
            }
            Report::Status(status) => match (seat.status.insert(status.clone()).origin, status.extent.length)
            {
                (Some(origin), Length::Time(length)) if status.extent.is_by_time() => {
                    Some(origin + length.clamp(SECOND, STRAGGLER_PATIENCE))
                }
                _ => None,
            },
            _ => {
                seat.has_left |= report.is_last();
                None
            }
        };
        seat.ripe_at = seat.ripe_at.into_iter().chain(ripe_at).min();
    }

    /// Gives every rank its order, once.
    pub fn decide(&mut self, now: Time, cannot_wait: bool) -> Vec<(usize, Order)> {
        if self.has_decided
            || (!cannot_wait && now - self.solved_at < PAUSE_A_RANK * self.seats.len() as Time)
        {
            return Vec::new();
        }
        self.solved_at = now;
        let present: Vec<usize> =
            (0..self.seats.len()).filter(|member| !self.seats[*member].has_left).collect();
        let mut alignment = self.matcher.solve(Basis::Sequence);
        if !alignment.split(&present).1.is_empty() {
            if !cannot_wait && !self.has_waited_enough(&present, now) {
                return Vec::new();
            }
            alignment = self.matcher.solve(Basis::StepEnd);
        }
        self.has_decided = true;
        self.orders(&present, alignment)
    }

    fn has_waited_enough(&self, present: &[usize], now: Time) -> bool {
        let seats = || present.iter().map(|member| &self.seats[*member]);
        let step_time =
            seats().filter_map(|seat| seat.status.as_ref()?.position.step_time).max().unwrap_or(0);
        let first = seats().filter_map(|seat| seat.ripe_at).min();
        seats().all(|seat| seat.ripe_at.is_some_and(|at| at <= now))
            || first.is_some_and(|at| now > at + STRAGGLER_PATIENCE + 3 * step_time)
    }

    fn orders(&mut self, present: &[usize], alignment: Alignment) -> Vec<(usize, Order)> {
        let status = |member: &usize| self.seats[*member].status.as_ref();
        let origin = |member: &usize| status(member)?.origin;
        let mut ready: Vec<usize> =
            present.iter().copied().filter(|member| origin(member).is_some()).collect();
        // Of groups that are equally large, one that makes steps is the better one to follow.
        let has_stepped =
            |member: &usize| status(member).is_some_and(|it| it.position.last_step_end >= it.origin);
        ready.sort_by_key(|member| !has_stepped(member));
        let (mut group, apart) = alignment.split(&ready);
        let extent = group.first().and_then(status).map(|status| status.extent);
        let is_by_time = extent.is_some_and(|extent| extent.is_by_time());

        // Ranks that have all been in one step since they began are in the same one.
        let are_in_first_step = is_by_time && !apart.is_empty() && !ready.iter().any(has_stepped);
        if are_in_first_step {
            group.clone_from(&ready);
        }
        group.retain(|member| status(member).map(|status| status.extent) == extent);
        let offset = |member: &usize| if are_in_first_step { 0 } else { alignment.offsets[*member] };
        // A timed window opens at one instant, so there it is the numbers that move and not the window.
        let offsets = group.iter().map(offset);
        let common = if is_by_time { offsets.min() } else { offsets.max() }.unwrap_or(0);
        let not_before = ready.iter().filter_map(origin).max().filter(|_| is_by_time);

        let order = |member: &usize| {
            let is_aligned = present.len() == 1 || group.contains(member);
            let shift = if group.contains(member) { common.saturating_sub(offset(member)) } else { 0 };
            (*member, Order::Open { shift, not_before, is_aligned })
        };
        let orders = present.iter().map(order).collect();
        self.went_by_time = are_in_first_step || alignment.basis == Basis::StepEnd;
        orders
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capture::Phase;
    use crate::timeline::assemble::{Extent, Position};
    use crate::timeline::ranks::Mark;

    const STEPS: Extent = Extent { first_step: 1, length: Length::Steps(2) };

    /// Each rank begins at so many seconds, and perhaps sees collective number 7 in a step of its own count.
    fn conductor(extent: Extent, ranks: &[(Time, Option<u64>)]) -> Conductor {
        let mut conductor = Conductor::default();
        for (member, &(origin, step)) in ranks.iter().enumerate() {
            let (now, signs) = (origin * SECOND, Default::default());
            let position = Position { last_step_end: step.map(|_| now), ..Position::default() };
            let status = Status { phase: Phase::Waiting, now, extent, position, signs, origin: Some(now) };
            let mark = |(basis, value, step)| Mark { basis, label: "world".into(), value, slack: 0, step };
            let marks =
                step.iter().flat_map(|step| [(Basis::Sequence, 7, *step), (Basis::StepEnd, now, *step)]);
            conductor.add_member();
            conductor.hear(member, &Report::Status(status), now);
            conductor.hear(member, &Report::Marks(marks.map(mark).collect()), now);
        }
        conductor
    }

    fn shifts(conductor: &mut Conductor, seconds: Time) -> Vec<Option<i64>> {
        let shift = |(_, order)| match order {
            Order::Open { shift, is_aligned, .. } => is_aligned.then_some(shift),
            other => panic!("{other:?}"),
        };
        conductor.decide(seconds * SECOND, false).into_iter().map(shift).collect()
    }

    #[test]
    fn ranks_that_began_earlier_wait_for_the_last_one() {
        assert_eq!(
            shifts(&mut conductor(STEPS, &[(1, Some(9)), (2, Some(0)), (3, Some(4))]), 3),
            [9, 0, 4].map(Some)
        );
    }

    #[test]
    fn in_a_timed_window_the_first_ranks_numbers_hold() {
        let extent = Extent { first_step: 0, length: Length::Time(SECOND) };
        let orders = conductor(extent, &[(1, Some(9)), (2, Some(0))]).decide(2 * SECOND, false);
        let open = |shift| Order::Open { shift, not_before: Some(2 * SECOND), is_aligned: true };
        assert_eq!(orders, [(0, open(0)), (1, open(-9))]);
    }

    #[test]
    fn a_rank_that_shows_nothing_holds_the_others_up_only_for_a_while() {
        let mut conductor = conductor(STEPS, &[(1, None), (1, Some(2)), (2, Some(1))]);
        assert_eq!(shifts(&mut conductor, 12), []);
        assert_eq!(shifts(&mut conductor, 13), [None, Some(1), Some(0)]);
    }
}
