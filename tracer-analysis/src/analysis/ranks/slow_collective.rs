//! Finds single collectives that take far longer than their like, although no rank is late for them.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use super::advice;
use super::like_transfers::{LikeTransfers, Transfer};
use crate::analysis::finding::{Finding, FindingKind};
use crate::analysis::replay::Replay;
use crate::analysis::statistics::{median, share};
use crate::model::language::{phrase, tr};
use crate::model::quantity::{size, time};
use crate::model::text::counted;

/// A collective is slow if it takes this many times as long as its like.
const MIN_SLOWDOWN: f64 = 2.0;
/// If its size is not known, it may just be larger. It must then be this much slower, in the midst of this many like it.
const MIN_SLOWDOWN_WITHOUT_SIZE: f64 = 10.0;
const MIN_LIKE_COUNT_WITHOUT_SIZE: usize = 8;

/// A slow transfer, with its place among its link's like transfers in the step.
struct Outlier<'a> {
    transfer: &'a Transfer,
    nth: usize,
}

/// The finding for the slow collectives on the links that are not slow as a whole.
pub(super) fn find_slow_collectives(
    replay: &Replay,
    like: &LikeTransfers,
    is_slow_link: &[bool],
) -> Option<Finding> {
    let place = |transfer: &Transfer| (transfer.step, transfer.link, transfer.class);
    let mut counts: HashMap<(usize, usize, usize), usize> = HashMap::default();
    let mut outliers = Vec::new();
    for transfer in like
        .transfers
        .iter()
        .filter(|transfer| !is_slow_link[transfer.link])
    {
        let count = counts.entry(place(transfer)).or_default();
        if transfer.is_certain && share(transfer.time, transfer.usual) > MIN_SLOWDOWN {
            outliers.push(Outlier {
                transfer,
                nth: *count,
            });
        }
        *count += 1;
    }
    outliers.retain(|Outlier { transfer, nth }| {
        let count = counts[&place(transfer)];
        let is_in_midst = count >= MIN_LIKE_COUNT_WITHOUT_SIZE && (1..count - 1).contains(nth);
        transfer.has_size || (is_in_midst && share(transfer.time, transfer.usual) > MIN_SLOWDOWN_WITHOUT_SIZE)
    });
    let mut by_place: BTreeMap<(usize, usize, usize), Vec<&Transfer>> = BTreeMap::new();
    for Outlier { transfer, nth } in outliers {
        by_place
            .entry((transfer.link, transfer.class, nth))
            .or_default()
            .push(transfer);
    }
    // A rare one may be a wait for a rank that the capture lacks, or for one that started its profiler later.
    by_place.retain(|&(_, _, nth), transfers| {
        let is_first_collective = transfers.len() == 1 && transfers[0].step == 0 && nth == 0;
        let is_usual = 2 * transfers.len() >= replay.steps.len();
        !is_first_collective && (is_usual || replay.membership.knows_world_size)
    });
    let excess = |transfers: &[&Transfer]| {
        transfers
            .iter()
            .map(|transfer| transfer.time - transfer.usual)
            .sum::<i64>()
    };
    let (&(link, class, nth), worst) = by_place.iter().max_by_key(|(_, transfers)| excess(transfers))?;
    let slow = || {
        by_place
            .values()
            .filter(|transfers| 3 * excess(transfers) > excess(worst))
    };

    let mut durations = replay.durations.clone();
    for transfer in slow().flatten() {
        transfer.make_typical(replay, &mut durations);
    }
    let saving = replay.saving(&durations);
    if !replay.is_costly(saving) {
        return None;
    }

    let graph = &replay.steps[worst[0].step];
    let what = &graph.call(graph.meetings[worst[0].meeting].calls[0]).what;
    let lanes: BTreeSet<usize> = slow()
        .flat_map(|transfers| like.links[transfers[0].link].lanes.iter().copied())
        .collect();
    let lanes = Vec::from_iter(lanes);
    let steps: Vec<usize> = worst.iter().map(|transfer| transfer.step).collect();
    let when = if steps.len() == replay.steps.len() {
        phrase("each step").into()
    } else {
        replay.step_list(lanes[0], &steps)
    };
    let text = tr!(
        "the {ordinal} of {counts} like {operation} calls in {when} takes {time} instead of {other_time}",
        ordinal = ordinal(nth + 1),
        counts = counts[&(worst[0].step, link, class)],
        operation = what.operation,
        when,
        time = time(median(worst.iter().map(|transfer| transfer.time))?),
        other_time = time(worst[0].usual)
    );
    let mut evidence = tr!(
        "It takes that long after {rank_list} have all come, in communicator {communicator}. ",
        rank_list = replay.rank_list(&like.links[link].lanes),
        communicator = what.communicator
    );
    evidence += &match what.bytes.filter(|_| worst[0].has_size) {
        Some(bytes) => tr!(
            "Like the others, it moves {size}.",
            size = size(bytes.unsigned_abs())
        ),
        None => phrase("The capture has no sizes, so it may also be larger than the others.").into(),
    };
    if slow().count() > 1 {
        evidence += &tr!(
            " The cost includes {collectives}.",
            collectives = counted(slow().count() - 1, "other slow collective")
        );
    }
    let finding = replay.priced(Finding::new(FindingKind::SlowCollective, text), &lanes, saving);
    Some(
        finding
            .with_evidence(evidence)
            .with_advice(phrase(advice::SLOW_COLLECTIVE)),
    )
}

/// Such as `2nd` or `18th`.
fn ordinal(number: usize) -> String {
    let suffix = match (number % 100, number % 10) {
        (11..=13, _) | (_, 0 | 4..) => "th",
        (_, 1) => "st",
        (_, 2) => "nd",
        _ => "rd",
    };
    tr!("{number}{suffix}", number, suffix)
}
