//! A rank is written as its steps, split by `|`. A collective is `COMMUNICATOR:WHAT@END`, with the end in
//! milliseconds; `WHAT` is a sequence number, `?` for none, `>PEER` for a send, `<PEER` for a receive, or
//! `*NUMBER` for a batch of them.

use super::*;
use crate::model::{
    Category, CollectiveMatching, MICROSECOND, MILLISECOND, Name, Slice, StepData, Time, Track, key,
};

fn collective(text: &str, rank_in_group: usize) -> Slice {
    let (communicator, rest) = text.split_once(':').unwrap();
    let (what, end) = rest.split_once('@').unwrap_or((rest, "0"));
    let end = (end.parse::<f64>().unwrap() * 1e6).round() as Time;
    let (name, argument) = match what.split_at(1) {
        (">", peer) => ("hcom_send_", Some((key::PEER, peer))),
        ("<", peer) => ("hcom_receive_", Some((key::PEER, peer))),
        ("*", number) => ("hcom_batchSendRecv_", Some((key::SEQUENCE, number))),
        ("?", _) => ("hcom_allReduce_", None),
        _ => ("hcom_allReduce_", Some((key::SEQUENCE, what))),
    };
    let mut slice = Slice::new(
        Category::Collective,
        name.into(),
        Track::Communicator(Name::new(communicator)),
        end,
        end,
    );
    if let Some((key, number)) = argument {
        slice.set(key, number.parse::<i64>().unwrap());
    }
    slice.set(key::RANK_IN_GROUP, rank_in_group as u64);
    slice
}

/// Parses the steps of a rank. They last 10 ms each, and count from 1.
fn steps(rank: usize, text: &str) -> Vec<StepData> {
    let parse_step = |(text, step): (&str, i64)| StepData {
        step: Some(step as u64),
        start: (step - 1) * 10 * MILLISECOND,
        end: step * 10 * MILLISECOND,
        slices: text
            .split_whitespace()
            .map(|word| collective(word, rank))
            .collect(),
        ..StepData::default()
    };
    text.split('|').zip(1..).map(parse_step).collect()
}

fn align(ranks: &[&str], least_reliable: SyncBasis) -> StepAlignment {
    let mut matcher = StepMatcher::default();
    for (rank, text) in ranks.iter().enumerate() {
        let mut finder = SyncPointFinder::default();
        for step in steps(rank, text) {
            finder.add_step_data(&step);
        }
        matcher.add_participant(0);
        matcher.add_sync_points(rank, finder.take(), usize::MAX);
    }
    matcher.solve(least_reliable)
}

fn offsets_from_first(alignment: &StepAlignment) -> Vec<i64> {
    alignment
        .offsets
        .iter()
        .map(|offset| offset - alignment.offsets[0])
        .collect()
}

fn match_collectives(ranks: &[&str]) -> CollectiveMatching {
    let mut matcher = CollectiveMatcher::default();
    for _ in ranks {
        matcher.add_rank();
    }
    for (rank, text) in ranks.iter().enumerate() {
        for step in steps(rank, text) {
            matcher.add_step_data(rank, &step, true);
        }
    }
    matcher.finish()
}

/// The numbers of collectives that are `(matched, unmatched, alone)`.
fn counts(ranks: &[&str]) -> (u64, u64, u64) {
    let CollectiveMatching {
        matched,
        unmatched,
        alone,
        ..
    } = match_collectives(ranks);
    (matched, unmatched, alone)
}

#[test]
fn sequence_numbers_overrule_steps_that_end_at_the_same_time() {
    let alignment = align(&["w:5 w:6 | w:7 w:8 | w:9", "w:7 w:8 | w:9"], SyncBasis::StepEnd);
    assert_eq!(
        (offsets_from_first(&alignment), alignment.basis),
        (vec![0, 1], SyncBasis::Sequence)
    );
}

#[test]
fn ranks_with_no_group_in_common_are_joined_through_others() {
    let alignment = align(
        &["a:1 | a:2 | a:3", "a:2 b:70 | a:3 b:80", "b:80 | b:90", "c:2"],
        SyncBasis::Sequence,
    );
    assert_eq!(offsets_from_first(&alignment)[..3], [0, 1, 2]);
    assert_eq!(alignment.split(&[0, 1, 2, 3]), (vec![0, 1, 2], vec![3]));
}

#[test]
fn without_sequence_numbers_collectives_that_end_together_join_steps() {
    let alignment = align(&["w:?@9 | w:?@19", "w:?@19.01 | w:?@29"], SyncBasis::StepEnd);
    assert_eq!(
        (offsets_from_first(&alignment), alignment.basis),
        (vec![0, 1], SyncBasis::CollectiveEnd)
    );
}

#[test]
fn collectives_are_matched_within_their_own_groups() {
    assert_eq!(
        counts(&["w:1 a:1", "w:1 a:1", "w:1 b:1", "w:1 b:1 c:1"]),
        (3, 0, 1)
    );
    assert_eq!(counts(&["w:? w:? | w:?", "w:? w:? | w:?"]), (3, 0, 0));
}

#[test]
fn a_collective_that_a_member_lacks_or_has_in_another_step_is_not_matched() {
    let lacking = match_collectives(&["w:1 w:2", "w:1 w:2", "w:1"]);
    assert_eq!(
        lacking.example.unwrap(),
        "in communicator w, allReduce number 2 is on 2 of 3 ranks"
    );
    assert_eq!(counts(&["w:1 | w:2", "w:2 | w:3"]), (0, 3, 0));
}

#[test]
fn sends_go_with_receives_in_a_pairs_own_communicator_and_in_a_groups() {
    assert_eq!(
        counts(&["p:>1 p:>1 p:<1", "p:<0 p:<0 p:>0 q:>1", "q:<0"]),
        (4, 0, 0)
    );
    assert_eq!(counts(&["g:>1", "g:<0 g:>2", "g:<1 g:>3"]), (2, 0, 1));
    assert_eq!(counts(&["p:>1 p:>1", "p:<0"]), (1, 1, 0));
}

#[test]
fn coalesced_collectives_are_told_apart_by_their_order() {
    assert_eq!(counts(&["w:1 w:1 w:1 w:2", "w:1 w:1 w:1 w:2"]), (4, 0, 0));
    assert_eq!(counts(&["w:1 w:1 w:1", "w:1 w:1"]), (2, 1, 0));
}

#[test]
fn batches_that_take_numbers_mislead_neither_the_matching_nor_the_alignment() {
    let stages = [
        "w:*1 w:2 | w:*3 w:4 | w:*5 w:6",
        "w:*1 w:*2 w:3 | w:*4 w:*5 w:6 | w:*7 w:*8 w:9",
    ];
    assert_eq!(counts(&stages), (3 + 9, 0, 0));
    assert_eq!(counts(&[stages[0], stages[1], "w:1 | w:2 | w:3"]), (3 + 9, 0, 0));
    assert_eq!(
        align(&stages, SyncBasis::Sequence).split(&[0, 1]),
        (vec![0], vec![1])
    );
}

#[test]
fn a_long_capture_is_checked_in_batches_with_the_same_result() {
    let mut matcher = CollectiveMatcher::default();
    matcher.add_rank();
    matcher.add_rank();
    for step in 1..=5000 {
        for rank in 0..2 {
            let text = format!("w:{step} {}", ["p:>1", "p:<0"][rank]);
            matcher.add_step_data(
                rank,
                &StepData {
                    step: Some(step),
                    ..steps(rank, &text).remove(0)
                },
                true,
            );
        }
    }
    assert_eq!(
        matcher.finish(),
        CollectiveMatching {
            matched: 10_000,
            ..CollectiveMatching::default()
        }
    );
}

#[test]
fn clocks_are_set_along_a_chain_of_groups_and_errors_add_up() {
    let hosts = [
        "a:1@1 a:2@2 a:3@3",
        "b:1@9005",
        "a:1@3001 a:2@3002 a:3@3003.05 b:1@3005",
        "c:1@7",
    ];
    let anchors = hosts.map(|text| {
        let mut anchors = ClockAnchors::default();
        anchors.add_step_data(&steps(0, text)[0]);
        anchors
    });
    let solved = solve_clocks(&anchors);
    let rounded = solved.iter().map(|clock| {
        (
            clock.offset / MILLISECOND,
            clock.error / MICROSECOND,
            clock.reference,
        )
    });
    assert_eq!(
        rounded.collect::<Vec<_>>(),
        [(0, 0, 0), (-9000, 70, 0), (-3000, 50, 0), (0, 0, 3)]
    );
}
