//! Made-up RL jobs with known phases. Times are in milliseconds.

use super::builder::finding_kinds;
use crate::analysis::{
    FindingKind, PhaseShare, RankSummary, ReinforcementLearning, Report, Summary, VerdictKind,
};
use crate::model::rl::RlPhase::{self, *};
use crate::model::serving::{Batch, BatchKind};
use crate::model::{MILLISECOND, Rank, Span, StepData, Time};

fn nanoseconds((start, end): Span) -> Span {
    (start * MILLISECOND, end * MILLISECOND)
}

fn step(number: u64, span: Span) -> StepData {
    let (start, end) = nanoseconds(span);
    StepData {
        step: Some(number),
        start,
        end,
        ..StepData::default()
    }
}

fn rank_with(rank: Rank, steps: &[StepData]) -> RankSummary {
    let mut summary = Summary::default();
    for step in steps {
        summary.add(step);
    }
    RankSummary { rank, summary }
}

/// A rank with one step of a second.
fn actor(rank: u32, own: &[(RlPhase, Span)], of_driver: &[(RlPhase, Span)]) -> RankSummary {
    let mut step = step(1, (0, 1000));
    for (phases, controller) in [(own, None), (of_driver, Some("driver"))] {
        let slices = phases
            .iter()
            .map(|(phase, span)| phase.slice(nanoseconds(*span), controller));
        step.slices.extend(slices);
    }
    let rank = Rank {
        rank,
        has_rl_steps: true,
        ..Rank::default()
    };
    rank_with(rank, &[step])
}

/// A rollout worker with these steps, which is recorded up to the last one's end.
fn server(rank: u32, batches: &[(BatchKind, Span)]) -> RankSummary {
    let step_of = |(number, &(kind, span)): (u64, &(BatchKind, Span))| {
        let batch = Batch {
            kind,
            requests: None,
            tokens: None,
        };
        StepData {
            slices: vec![batch.slice(nanoseconds(span))],
            ..step(number, span)
        }
    };
    let rank = Rank {
        rank,
        serving_engine: Some("vllm".into()),
        has_own_steps: true,
        ..Rank::default()
    };
    rank_with(rank, &Vec::from_iter((1..).zip(batches).map(step_of)))
}

fn phases(rl: &ReinforcementLearning) -> Vec<(Option<RlPhase>, Time, Time)> {
    let row = |phase: &PhaseShare| {
        (
            phase.phase,
            phase.time / MILLISECOND,
            phase.overlapped / MILLISECOND,
        )
    };
    rl.phases.iter().map(row).collect()
}

fn idle_times(report: &Report) -> Vec<(u32, Time)> {
    let generation = report.rl.as_ref().unwrap().generation.iter();
    let ranks = generation.flat_map(|generation| &generation.ranks);
    ranks.map(|rank| (rank.rank, rank.idle / MILLISECOND)).collect()
}

/// Two ranks, of which one generates for `early` and the other for 500. Rewards then take `reward`.
pub(super) fn job_with(early: Time, reward: Time) -> Vec<RankSummary> {
    let rank = |rank, end| {
        let own = [(Generation, (0, end)), (Update, (700, 1000))];
        actor(rank, &own, &[(Reward, (500, 500 + reward))])
    };
    vec![rank(0, early), rank(1, 500)]
}

#[test]
fn a_rank_that_waits_inside_its_call_of_generation_is_idle_and_the_other_is_not_slow() {
    let rest = [(WeightTransfer, (0, 50)), (Update, (700, 1000))];
    let early = [&rest[..], &[(Generation, (50, 200)), (Waiting, (200, 600))]].concat();
    let late = [&rest[..], &[(Generation, (50, 600))]].concat();
    let driver = [(Reward, (600, 680)), (Controller, (690, 710))];

    let ranks = [actor(0, &early, &driver), actor(1, &late, &[])];
    let report = Report::of(&ranks);

    let rl = report.rl.as_ref().unwrap();
    let expected = [
        (WeightTransfer, 50),
        (Generation, 550),
        (Reward, 80),
        (Update, 300),
        (Controller, 10),
    ];
    let mut expected = expected.map(|(phase, time)| (Some(phase), time, 0)).to_vec();
    expected.push((None, 10, 0));
    assert_eq!(phases(rl), expected);
    assert_eq!(idle_times(&report), [(0, 400), (1, 0)]);
    assert_eq!(rl.steps[0].longest_generation_ranks, [1]);
    assert_eq!(finding_kinds(&ranks), [FindingKind::GenerationTail]);
    assert_eq!(report.findings[0].cost, Some(200 * MILLISECOND));
    assert_eq!(report.verdict.kind, VerdictKind::Imbalance);
    assert!(report.slow_ranks().is_empty());
}

#[test]
fn servers_generate_in_their_batches_and_one_that_was_lost_is_not_taken_for_idle() {
    use BatchKind::{Decode, Dummy};
    let report = Report::of(&[
        actor(0, &[(Update, (500, 1000))], &[]),
        server(1, &[(Decode, (0, 700)), (Dummy, (700, 1000))]),
        server(2, &[(Decode, (0, 100)), (Dummy, (100, 1000))]),
        server(3, &[(Decode, (0, 50))]),
    ]);

    assert_eq!(idle_times(&report), [(1, 0), (2, 600)]);
    assert_eq!(
        phases(report.rl.as_ref().unwrap()),
        [(Some(Generation), 500, 200), (Some(Update), 500, 0), (None, 0, 0)]
    );
}

#[test]
fn what_an_evaluation_generates_is_no_generation() {
    let rank = |rank, evaluation_end, of_driver: &[_]| {
        let own = [
            (Generation, (0, evaluation_end)),
            (Generation, (500, 800)),
            (Update, (800, 1000)),
        ];
        actor(rank, &own, of_driver)
    };

    let report = Report::of(&[rank(0, 100, &[(Evaluation, (0, 500))]), rank(1, 500, &[])]);

    assert_eq!(idle_times(&report), [(0, 0), (1, 0)]);
    assert_eq!(
        phases(report.rl.as_ref().unwrap())[..3],
        [
            (Some(Generation), 300, 0),
            (Some(Update), 200, 0),
            (Some(Evaluation), 500, 0)
        ]
    );
}
