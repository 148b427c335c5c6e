//! Finds where a step ends in the order of its launches, when a queue thread makes them.
//!
//! torch_npu's queue thread is often still launching a step's last kernels after the optimizer has returned, so time
//! alone would put those in the next step. Probes on the queue settle it, but are too dear to keep in every job.
//! Without them, the launches round an end that they saw show where the others lie. Most steps end with the same kernels,
//! the optimizer's, and a launch never comes before its enqueue: a later step ends where those kernels next close, at or
//! after its end by time. Where steps end with different kernels, it ends where the next one's first kernels begin.

use std::ops::RangeInclusive;

/// A launch, reduced to the type of its kernel.
pub type Fingerprint = u64;

/// The fingerprint of a launch whose kernel is missing, which may have been any.
pub const UNKNOWN: Fingerprint = 0;
/// How many launches must agree.
pub const TAIL: usize = 24;
/// So many are enough if no other place agrees as far.
const SHORT_TAIL: usize = 8;
/// An optimizer that goes through its parameters one by one repeats itself within this many launches.
const LONGEST_REPEAT: usize = 64;

/// How many launches before `end` agree with the last ones of `reference`, counting up to `most`.
fn agreement(launches: &[Fingerprint], end: usize, reference: &[Fingerprint], most: usize) -> usize {
    let pairs = launches[..end]
        .iter()
        .rev()
        .zip(reference.iter().rev())
        .take(most);
    pairs
        .take_while(|(ours, theirs)| ours == theirs || **ours == UNKNOWN || **theirs == UNKNOWN)
        .count()
}

/// A run of missing kernels agrees with anything, so it is looked past until enough named ones have agreed too.
fn closes_at(launches: &[Fingerprint], end: usize, reference: &[Fingerprint]) -> bool {
    let needed = TAIL.min(reference.len());
    if end > launches.len() || needed == 0 || agreement(launches, end, reference, needed) < needed {
        return false;
    }
    let pairs = launches[..end].iter().rev().zip(reference.iter().rev());
    let named = pairs.filter(|(ours, theirs)| **ours != UNKNOWN && **theirs != UNKNOWN);
    named.take(TAIL / 2).all(|(ours, theirs)| ours == theirs)
}

/// The first place from `from` on where the launches close like `reference`, which led up to a step's known end,
/// and whether no other place within `half_a_step` of it does so as well.
fn end_like(
    launches: &[Fingerprint],
    from: usize,
    reference: &[Fingerprint],
    half_a_step: usize,
) -> Option<(usize, bool)> {
    let mut places = (from..=launches.len()).filter(|end| closes_at(launches, *end, reference));
    let first = places.next()?;
    let (mut best, mut longest, mut is_clear) = (first, agreement(launches, first, reference, first), true);
    let mut last = first;
    // Within such an optimizer's repeats, the true end is the one that agrees furthest back, or else the last.
    for place in places.take_while(|place| place - std::mem::replace(&mut last, *place) <= LONGEST_REPEAT) {
        let is_near = place - first < half_a_step && !reference.contains(&UNKNOWN);
        if longest == reference.len().min(first) && !is_near {
            // Repeats that go on for this long are the whole step's, and then time is the better guide.
            let is_all_repeats = !is_clear && best - first >= half_a_step / 2;
            return Some((if is_all_repeats { first } else { best }, is_clear));
        }
        let length = agreement(launches, place, reference, first);
        if length > longest || (length == longest && is_near) {
            (best, longest, is_clear) = (place, length, length > longest);
        }
    }
    Some((best, is_clear))
}

/// The one place that agrees further than all the others, if that is far enough.
fn clearest(places: RangeInclusive<usize>, agreement: impl Fn(usize) -> usize) -> Option<usize> {
    let lengths: Vec<_> = places.map(|place| (agreement(place), place)).collect();
    let (longest, place) = *lengths.iter().max()?;
    (longest >= SHORT_TAIL && lengths.iter().filter(|it| it.0 == longest).count() == 1).then_some(place)
}

fn named_agreement<'a>(pairs: impl Iterator<Item = (&'a Fingerprint, &'a Fingerprint)>) -> usize {
    pairs
        .take(TAIL)
        .take_while(|(ours, theirs)| ours == theirs && **ours != UNKNOWN)
        .count()
}

/// As [`end_like`], also for a step of which only the last few launches are alike. A full match that lies half a step
/// beyond those is the next step's.
pub fn end_nearly_like(
    launches: &[Fingerprint],
    from: usize,
    reference: &[Fingerprint],
    half_a_step: usize,
) -> Option<(usize, bool)> {
    let full = end_like(launches, from, reference, half_a_step);
    let last = full.map_or(launches.len(), |(end, _)| {
        end.saturating_sub(half_a_step.max(SHORT_TAIL))
    });
    let closes = |end: usize| named_agreement(launches[..end].iter().rev().zip(reference.iter().rev()));
    clearest(from..=last, closes).map(|end| (end, true)).or(full)
}

/// Where the launches go on as a step that is known began.
pub fn start_like(
    launches: &[Fingerprint],
    places: RangeInclusive<usize>,
    opening: &[Fingerprint],
) -> Option<usize> {
    clearest(places, |start| {
        named_agreement(launches[start..].iter().zip(opening))
    })
}

/// Where no end is known: how many launches from `cut` on belong to the step that ends there, at most `limit`.
/// Each of `tails` is the launches before another step's end by time, which are surely that step's, if not its last.
pub fn overhang(launches: &[Fingerprint], cut: usize, limit: usize, tails: &[Vec<Fingerprint>]) -> usize {
    let distance = |tail: &Vec<Fingerprint>| {
        let ends_at = |end: usize| closes_at(launches, end, tail);
        // A match that lies nearer behind us means that the other step lagged more than this one.
        let nearest =
            (0..=limit).find(|&by| ends_at(cut + by) || cut.checked_sub(by).is_some_and(ends_at))?;
        ends_at(cut + nearest).then_some(nearest)
    };
    tails.iter().filter_map(distance).max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Three steps of 100 launches, of which the last 60 repeat in threes.
    fn steps() -> Vec<Fingerprint> {
        (0..300)
            .map(|launch| launch % 100)
            .map(|place| if place < 40 { 10 + place } else { 1 + place % 3 })
            .collect()
    }

    fn distinct_steps() -> Vec<Fingerprint> {
        (0..300).map(|launch| 1 + launch % 100).collect()
    }

    fn tail_before(end: usize) -> Vec<Fingerprint> {
        distinct_steps()[end - TAIL..end].to_vec()
    }

    #[test]
    fn a_known_end_is_found_again_however_far_the_queue_lags() {
        for by_time in [101, 150, 171, 199, 200] {
            assert_eq!(
                end_like(&steps(), by_time, &steps()[..100], 50),
                Some((200, true)),
                "from {by_time}"
            );
        }
    }

    #[test]
    fn an_end_that_is_known_only_by_its_repeats_is_the_last_of_them_and_not_clear() {
        assert_eq!(end_like(&steps(), 190, &steps()[70..100], 50), Some((200, false)));
    }

    #[test]
    fn a_step_of_nothing_but_repeats_ends_by_time_and_not_clearly() {
        let launches: Vec<Fingerprint> = (0..300).map(|launch| 1 + launch % 2).collect();
        assert_eq!(end_like(&launches, 199, &launches[..100], 50), Some((200, false)));
    }

    #[test]
    fn a_missing_kernel_does_not_hide_the_end() {
        let mut launches = steps();
        launches[198] = UNKNOWN;
        assert_eq!(end_like(&launches, 190, &steps()[..100], 50), Some((200, true)));
    }

    #[test]
    fn a_long_run_of_missing_kernels_is_not_taken_for_the_end() {
        let mut launches = distinct_steps();
        launches[140..180].fill(UNKNOWN);
        assert_eq!(
            end_like(&launches, 170, &distinct_steps()[..100], 50),
            Some((200, true))
        );

        let mut reference = distinct_steps()[..100].to_vec();
        reference[70..].fill(UNKNOWN);
        assert_eq!(
            end_like(&distinct_steps(), 170, &reference, 50),
            Some((200, true))
        );
    }

    #[test]
    fn a_step_that_ends_differently_has_no_such_end() {
        assert_eq!(end_like(&distinct_steps(), 190, &steps()[..100], 50), None);
    }

    #[test]
    fn a_short_closing_or_the_next_steps_opening_finds_an_end_that_the_whole_tail_does_not() {
        let (known, mut launches) = (&distinct_steps()[..100], distinct_steps());
        launches[185] = 999;
        assert_eq!(end_nearly_like(&launches, 190, known, 50), Some((200, true)));

        launches.splice(200..200, [999, 998]);
        assert_eq!(start_like(&launches, 190..=230, &known[..TAIL]), Some(202));
        assert_eq!(start_like(&[1; 300], 190..=230, &[1; TAIL]), None);
    }

    #[test]
    fn with_no_known_end_the_step_that_lagged_least_decides() {
        assert_eq!(
            overhang(&distinct_steps(), 190, 33, &[tail_before(95), tail_before(299)]),
            9
        );
    }

    #[test]
    fn a_step_that_lagged_more_moves_nothing() {
        assert_eq!(overhang(&distinct_steps(), 200, 99, &[tail_before(90)]), 0);
    }
}
