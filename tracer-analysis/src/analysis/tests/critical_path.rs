//! The critical path of jobs that are small enough to work it out by hand.

use super::builder::{StepBuilder, job, rank, step};
use crate::analysis::{PathWork, RankSummary, Report};
use crate::model::{MILLISECOND, key};

fn path_of(ranks: &[RankSummary]) -> Vec<String> {
    let segments = Report::of(ranks).critical_path.into_iter();
    let described = segments.map(|segment| {
        let work = match &segment.work {
            PathWork::Own { computing } => format!("computes {}", computing / MILLISECOND),
            PathWork::Transfer { operation } => operation.to_string(),
        };
        let start = segment.start / MILLISECOND;
        let end = segment.end / MILLISECOND;
        format!("{start}-{end} rank {} {work}", segment.rank_index)
    });
    described.collect()
}

/// A step of 100 ms that computes for `computing`, is in an all-reduce until 90, and then updates until `end`.
fn computing_for(computing: f64, end: f64) -> StepBuilder {
    step(end)
        .kernel("MatMul", 0.0, computing)
        .all_reduce("world", computing, 90.0)
        .kernel("Adam", 90.0, end)
}

#[test]
fn the_path_runs_through_the_rank_that_arrives_last_in_each_step() {
    let ranks = [
        rank(0, [computing_for(80.0, 100.0), computing_for(50.0, 100.0)]),
        rank(1, [computing_for(50.0, 100.0), computing_for(50.0, 100.0)]),
        rank(2, [computing_for(50.0, 100.0), computing_for(70.0, 100.0)]),
    ];
    assert_eq!(
        path_of(&ranks),
        [
            "0-80 rank 0 computes 80",
            "80-90 rank 2 allReduce",
            "90-170 rank 2 computes 80",
            "170-190 rank 2 allReduce",
            "190-200 rank 2 computes 10",
        ]
    );
}

#[test]
fn a_collective_that_is_hidden_behind_computing_is_not_on_the_path() {
    let with_overlap = |computing| {
        step(100.0)
            .kernel("MatMul", 0.0, 10.0)
            .all_reduce("gradients", 10.0, 30.0)
            .kernel("MatMul", 10.0, computing)
            .all_reduce("world", computing, 100.0)
    };
    assert_eq!(
        path_of(&job([with_overlap(60.0), with_overlap(90.0)])),
        ["0-90 rank 1 computes 90", "90-100 rank 1 allReduce"]
    );
}

#[test]
fn the_path_follows_a_pipeline_down_and_up_again() {
    let first = step(100.0)
        .kernel("Forward", 0.0, 20.0)
        .collective("hcom_send_", "pp", 20.0, 22.0)
        .with(key::PEER, 1_u32)
        .collective("hcom_receive_", "pp", 22.0, 72.0)
        .with(key::PEER, 1_u32)
        .kernel("Backward", 72.0, 100.0);
    let last = step(72.0)
        .collective("hcom_receive_", "pp", 0.0, 22.0)
        .with(key::PEER, 0_u32)
        .kernel("Loss", 22.0, 70.0)
        .collective("hcom_send_", "pp", 70.0, 72.0)
        .with(key::PEER, 0_u32);
    assert_eq!(
        path_of(&job([first, last])),
        [
            "0-20 rank 0 computes 20",
            "20-22 rank 1 receive",
            "22-70 rank 1 computes 48",
            "70-72 rank 0 receive",
            "72-100 rank 0 computes 28",
        ]
    );
}

#[test]
fn ranks_that_never_wait_for_each_other_have_no_path() {
    let alone = step(100.0).kernel("MatMul", 0.0, 100.0);
    assert_eq!(path_of(&job([alone.clone(), alone])), [""; 0]);
}
