//! What the replay covers, and when it must not be believed.

use super::builder::{StepBuilder, job, milliseconds, rank, step};
use crate::analysis::{FindingKind, RankSummary, Report, VerdictKind};
use crate::model::key;

/// A step of 100 ms that computes for `computing`, and then is in an all-reduce until `end`.
fn computing_for(computing: f64, communicator: &str, end: f64) -> StepBuilder {
    step(100.0)
        .kernel("MatMul", 0.0, computing)
        .all_reduce(communicator, computing, end)
}

fn of_world_size(size: u32, mut ranks: Vec<RankSummary>) -> Vec<RankSummary> {
    for RankSummary { rank, .. } in &mut ranks {
        rank.world_size = Some(size);
    }
    ranks
}

#[test]
fn a_fault_that_begins_after_thousands_of_collectives_is_found() {
    let with_layers = |computing: f64, period: f64| {
        let mut data = step(100.0 * period);
        for layer in 0..100 {
            let start = f64::from(layer) * period;
            data = data.kernel("MatMul", start, start + computing).all_reduce(
                "tp",
                start + computing,
                start + period,
            );
        }
        data
    };
    let steps = |late_computing: f64| {
        let mut steps = vec![with_layers(0.9, 1.0); 50];
        steps.extend(vec![with_layers(late_computing, 1.5); 25]);
        steps
    };
    let report = Report::of(&[rank(0, steps(0.9)), rank(1, steps(1.4)), rank(2, steps(0.9))]);

    let first = &report.findings[0];
    assert_eq!(
        first.text,
        "rank 1 held the others up by 50.0 ms in steps 51-75: its device is slower"
    );
    assert!(
        (first.cost.unwrap() - milliseconds(50.0 / 3.0)).abs() < milliseconds(0.1),
        "{first:?}"
    );
}

#[test]
fn no_cost_is_claimed_if_the_collectives_do_not_fit_together() {
    let with_two = |first: (f64, f64), second: (f64, f64)| {
        step(100.0)
            .kernel("MatMul", 0.0, first.0)
            .all_reduce("world", first.0, first.1)
            .all_reduce("world", second.0, second.1)
    };
    // Whatever the clocks are, the members of one of the two collectives end 30 ms apart.
    let report = Report::of(&job([
        with_two((40.0, 62.0), (62.0, 100.0)),
        with_two((60.0, 62.0), (68.0, 70.0)),
    ]));

    let replay = report.replay.unwrap();
    assert!(!replay.trusted, "{replay:?}");
    assert_eq!(replay.slowdown, None);
    let compared = report
        .findings
        .iter()
        .filter(|finding| finding.kind.compares_ranks());
    assert!(compared.into_iter().all(|finding| finding.cost.is_none()));
    assert_ne!(report.verdict.kind, VerdictKind::Nobody);
}

#[test]
fn ranks_that_wait_for_one_that_was_not_captured_are_not_blamed() {
    let first_group = step(100.0)
        .kernel("MatMul", 0.0, 60.0)
        .all_reduce("tp0", 60.0, 62.0)
        .all_reduce("dp", 62.0, 100.0);
    let waiting = step(100.0)
        .kernel("MatMul", 0.0, 60.0)
        .all_reduce("tp1", 60.0, 98.0)
        .all_reduce("dp", 98.0, 100.0);
    let report = Report::of(&of_world_size(
        4,
        job([first_group.clone(), first_group, waiting]),
    ));

    assert_eq!(report.verdict.kind, VerdictKind::NotEnoughData);
    assert!(
        report.verdict.text.contains("by rank 2 in communicator tp1"),
        "{:?}",
        report.verdict
    );
}

#[test]
fn a_slow_rank_is_found_among_ranks_that_share_no_group() {
    let report = Report::of(&of_world_size(
        16,
        job([
            computing_for(70.0, "dp0", 100.0),
            computing_for(98.0, "dp1", 100.0),
            computing_for(70.0, "dp2", 100.0),
        ]),
    ));

    assert_eq!(report.findings[0].ranks, [1]);
    assert_eq!(report.findings[0].cost, Some(milliseconds(28.0)));
}

#[test]
fn steps_that_are_numbered_differently_are_aligned_by_their_collectives() {
    let from = |first: i64, computing: f64| {
        (first..first + 4)
            .map(move |number| computing_for(computing, "world", 100.0).with(key::SEQUENCE, number))
    };
    let mut ranks = [rank(0, from(10, 70.0)), rank(1, from(11, 98.0))];
    for RankSummary { rank, .. } in &mut ranks {
        rank.has_own_steps = true;
    }
    let report = Report::of(&ranks);

    assert_eq!(report.replay.unwrap().steps, 3);
    assert_eq!(report.findings[0].kind, FindingKind::SlowRank);
    assert_eq!(report.findings[0].ranks, [1]);
}
