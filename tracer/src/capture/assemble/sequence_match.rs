//! Finds where a step ends in a sequence of launches, by comparing it with the launches of other steps.
//!
//! torch_npu's queue thread is often still launching a step's last kernels after the optimizer has returned.
//! Time alone would put those in the next step. Probes on the queue settle the question, but cost too much to
//! keep in every job. Without them, the launches around one end that the probes saw show where the other ends
//! lie.
//!
//! Most steps end with the same kernels, the optimizer's, and a launch never comes before its enqueue. So a
//! later step ends at the first index, at or after its end by time, that has the same *tail* of kernels
//! before it. Where steps end with different kernels, a step ends where the first kernels of a step begin. A
//! match that could as well be elsewhere is reported as not clear, and the user is told.

use std::ops::RangeInclusive;

/// A launch, reduced to a hash of the type of its kernel.
pub type Fingerprint = u64;

/// The fingerprint of a launch whose kernel is missing. That kernel may have been of any type.
pub const UNKNOWN: Fingerprint = 0;
/// How many launches in a row must match.
pub const MATCH_LENGTH: usize = 24;
/// This many are enough, if no other index matches as many.
const MIN_SHORT_MATCH: usize = 8;
/// An optimizer that goes through its parameters one by one repeats itself within this many launches.
const MAX_REPEAT_PERIOD: usize = 64;

/// Where a step was found to end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EndMatch {
    /// The index of the next step's first launch.
    pub index: usize,
    /// No other index within half a step matches as well.
    pub is_clear: bool,
}

/// Pairs the launches before `end` with those of `reference`, going backwards from the last.
fn pairs_before(
    launches: &[Fingerprint],
    end: usize,
    reference: &[Fingerprint],
) -> impl Iterator<Item = (Fingerprint, Fingerprint)> {
    launches[..end]
        .iter()
        .rev()
        .copied()
        .zip(reference.iter().rev().copied())
}

/// How many launches before `end` match the last ones of `reference`, up to `limit`. A missing kernel matches
/// any.
fn tail_length(launches: &[Fingerprint], end: usize, reference: &[Fingerprint], limit: usize) -> usize {
    pairs_before(launches, end, reference)
        .take(limit)
        .take_while(|&(launch, expected)| launch == expected || launch == UNKNOWN || expected == UNKNOWN)
        .count()
}

/// How many of the first pairs are equal, up to [`MATCH_LENGTH`]. A missing kernel matches none.
fn strict_match_length(pairs: impl Iterator<Item = (Fingerprint, Fingerprint)>) -> usize {
    pairs
        .take(MATCH_LENGTH)
        .take_while(|&(launch, expected)| launch == expected && launch != UNKNOWN)
        .count()
}

/// Whether the launches before `end` have the same tail as `reference`.
fn has_tail_at(launches: &[Fingerprint], end: usize, reference: &[Fingerprint]) -> bool {
    let needed = MATCH_LENGTH.min(reference.len());
    if end > launches.len() || needed == 0 || tail_length(launches, end, reference, needed) < needed {
        return false;
    }
    // A run of missing kernels matches anything, so enough known kernels must match too, however far back
    // they are.
    pairs_before(launches, end, reference)
        .filter(|&(launch, expected)| launch != UNKNOWN && expected != UNKNOWN)
        .take(MATCH_LENGTH / 2)
        .all(|(launch, expected)| launch == expected)
}

/// The first end from `from` on that has the whole tail of `reference`, which is the launches before a known
/// end.
fn find_full_tail(
    launches: &[Fingerprint],
    from: usize,
    reference: &[Fingerprint],
    half_a_step: usize,
) -> Option<EndMatch> {
    let mut candidates = (from..=launches.len()).filter(|end| has_tail_at(launches, *end, reference));
    let first = candidates.next()?;
    let max_length = reference.len().min(first);
    let mut best = EndMatch {
        index: first,
        is_clear: true,
    };
    let mut best_length = tail_length(launches, first, reference, first);
    let mut previous = first;

    // An optimizer that repeats itself gives many candidates. The true end matches furthest back, or else is
    // the last.
    for candidate in candidates {
        if candidate - previous > MAX_REPEAT_PERIOD {
            break;
        }
        previous = candidate;
        let is_near = candidate - first < half_a_step && !reference.contains(&UNKNOWN);
        if best_length == max_length && !is_near {
            // Repeats that go on for this long fill the whole step, and then time is the better guide.
            let is_all_repeats = !best.is_clear && best.index - first >= half_a_step / 2;
            if is_all_repeats {
                best.index = first;
            }
            break;
        }
        let length = tail_length(launches, candidate, reference, first);
        if length > best_length || (length == best_length && is_near) {
            best = EndMatch {
                index: candidate,
                is_clear: length > best_length,
            };
            best_length = length;
        }
    }
    Some(best)
}

/// The one index whose match is longer than all others, if it is long enough.
fn single_best(indices: RangeInclusive<usize>, match_length: impl Fn(usize) -> usize) -> Option<usize> {
    let first = *indices.start();
    let lengths: Vec<usize> = indices.map(match_length).collect();
    let longest = *lengths.iter().max()?;
    let is_single = lengths.iter().filter(|length| **length == longest).count() == 1;
    let offset = lengths.iter().position(|length| *length == longest)?;
    (longest >= MIN_SHORT_MATCH && is_single).then_some(first + offset)
}

/// The first end from `from` on that looks like the end of `reference`, which is the launches before a known
/// end.
///
/// It also finds the end of a step of which only the last few launches match. A full match that lies half a
/// step beyond those is the end of the next step.
pub fn find_end(
    launches: &[Fingerprint],
    from: usize,
    reference: &[Fingerprint],
    half_a_step: usize,
) -> Option<EndMatch> {
    let full_match = find_full_tail(launches, from, reference, half_a_step);
    let last = match full_match {
        Some(full_match) => full_match.index.saturating_sub(half_a_step.max(MIN_SHORT_MATCH)),
        None => launches.len(),
    };
    let short_match = single_best(from..=last, |end| {
        strict_match_length(pairs_before(launches, end, reference))
    });
    match short_match {
        Some(index) => Some(EndMatch {
            index,
            is_clear: true,
        }),
        None => full_match,
    }
}

/// The one of `indices` at which the launches go on like `head`, which is the first launches of a known step.
pub fn find_start(
    launches: &[Fingerprint],
    indices: RangeInclusive<usize>,
    head: &[Fingerprint],
) -> Option<usize> {
    single_best(indices, |start| {
        strict_match_length(launches[start..].iter().copied().zip(head.iter().copied()))
    })
}

/// Guesses how many launches from `end_by_time` on belong to the step that ends there, when no end is known.
/// The answer is at most `limit`.
///
/// Each of `tails` is the launches before another step's end by time. They are surely that step's, though
/// perhaps not its last. The step whose queue lagged least shows the most.
pub fn late_launch_count(
    launches: &[Fingerprint],
    end_by_time: usize,
    limit: usize,
    tails: &[Vec<Fingerprint>],
) -> usize {
    let distance_ahead = |tail: &Vec<Fingerprint>| {
        let matches_ahead = |distance: usize| has_tail_at(launches, end_by_time + distance, tail);
        let matches_behind = |distance: usize| {
            end_by_time
                .checked_sub(distance)
                .is_some_and(|end| has_tail_at(launches, end, tail))
        };
        let nearest = (0..=limit).find(|&distance| matches_ahead(distance) || matches_behind(distance))?;
        // If the nearest match lies behind, the other step lagged more than this one, and shows nothing.
        matches_ahead(nearest).then_some(nearest)
    };
    tails.iter().filter_map(distance_ahead).max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn clear(index: usize) -> Option<EndMatch> {
        Some(EndMatch {
            index,
            is_clear: true,
        })
    }

    fn unclear(index: usize) -> Option<EndMatch> {
        Some(EndMatch {
            index,
            is_clear: false,
        })
    }

    /// Three steps of 100 launches, of which the last 60 repeat in threes.
    fn steps() -> Vec<Fingerprint> {
        (0..300)
            .map(|launch| launch % 100)
            .map(|index| if index < 40 { 10 + index } else { 1 + index % 3 })
            .collect()
    }

    fn distinct_steps() -> Vec<Fingerprint> {
        (0..300).map(|launch| 1 + launch % 100).collect()
    }

    fn tail_before(end: usize) -> Vec<Fingerprint> {
        distinct_steps()[end - MATCH_LENGTH..end].to_vec()
    }

    #[test]
    fn a_known_end_is_found_again_however_far_the_queue_lags() {
        for by_time in [101, 150, 171, 199, 200] {
            assert_eq!(
                find_full_tail(&steps(), by_time, &steps()[..100], 50),
                clear(200),
                "from {by_time}"
            );
        }
    }

    #[test]
    fn an_end_that_is_known_only_by_its_repeats_is_the_last_of_them_and_not_clear() {
        assert_eq!(find_full_tail(&steps(), 190, &steps()[70..100], 50), unclear(200));
    }

    #[test]
    fn a_step_of_nothing_but_repeats_ends_by_time_and_not_clearly() {
        let launches: Vec<Fingerprint> = (0..300).map(|launch| 1 + launch % 2).collect();
        assert_eq!(find_full_tail(&launches, 199, &launches[..100], 50), unclear(200));
    }

    #[test]
    fn a_missing_kernel_does_not_hide_the_end() {
        let mut launches = steps();
        launches[198] = UNKNOWN;
        assert_eq!(find_full_tail(&launches, 190, &steps()[..100], 50), clear(200));
    }

    #[test]
    fn a_long_run_of_missing_kernels_is_not_taken_for_the_end() {
        let mut launches = distinct_steps();
        launches[140..180].fill(UNKNOWN);
        assert_eq!(
            find_full_tail(&launches, 170, &distinct_steps()[..100], 50),
            clear(200)
        );

        let mut reference = distinct_steps()[..100].to_vec();
        reference[70..].fill(UNKNOWN);
        assert_eq!(find_full_tail(&distinct_steps(), 170, &reference, 50), clear(200));
    }

    #[test]
    fn a_step_that_ends_differently_has_no_such_end() {
        assert_eq!(find_full_tail(&distinct_steps(), 190, &steps()[..100], 50), None);
    }

    #[test]
    fn a_short_closing_or_the_next_steps_opening_finds_an_end_that_the_whole_tail_does_not() {
        let known = &distinct_steps()[..100];
        let mut launches = distinct_steps();
        launches[185] = 999;
        assert_eq!(find_end(&launches, 190, known, 50), clear(200));

        launches.splice(200..200, [999, 998]);
        assert_eq!(
            find_start(&launches, 190..=230, &known[..MATCH_LENGTH]),
            Some(202)
        );
        assert_eq!(find_start(&[1; 300], 190..=230, &[1; MATCH_LENGTH]), None);
    }

    #[test]
    fn with_no_known_end_the_step_that_lagged_least_decides() {
        assert_eq!(
            late_launch_count(&distinct_steps(), 190, 33, &[tail_before(95), tail_before(299)]),
            9
        );
    }

    #[test]
    fn a_step_that_lagged_more_moves_nothing() {
        assert_eq!(
            late_launch_count(&distinct_steps(), 200, 99, &[tail_before(90)]),
            0
        );
    }
}
