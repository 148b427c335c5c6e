//! What the report says of inference servers.

use super::builder::{finding_kinds, milliseconds};
use super::server_builder::{DECODE, ServerStep, after_usual_steps, worker};
use crate::analysis::{FindingKind, RankSummary, Report, StepCause, Summary, VerdictKind};
use crate::model::serving::{self, BatchKind};
use crate::model::{DeviceCoverage, SECOND, StepData};

const PREFILL: ServerStep = ServerStep {
    kind: BatchKind::Prefill,
    computing: 400.0,
    replays_graph: false,
    ..DECODE
};

fn slowest_cause(ranks: &[RankSummary]) -> (StepCause, Option<u32>) {
    let slowest = Report::of(ranks).serving.unwrap().slow_decode_steps.remove(0);
    (slowest.cause, slowest.cause_rank)
}

/// A rank that was recorded for a second, in which it made no step.
fn without_steps(is_waiting: bool) -> RankSummary {
    let mut summary = Summary::default();
    summary.add(&StepData {
        end: SECOND,
        device: Some(DeviceCoverage::default()),
        slices: Vec::from_iter(is_waiting.then(|| serving::waiting_slice((0, SECOND)))),
        ..StepData::default()
    });
    RankSummary {
        summary,
        ..worker(0, 0, [])
    }
}

#[test]
fn long_prefills_without_a_graph_are_no_fault_and_each_step_counts_once() {
    let steps = after_usual_steps(&[PREFILL, DECODE, PREFILL]);
    let report = Report::of(&[worker(0, 0, steps.clone()), worker(1, 0, steps)]);

    assert_eq!(report.findings, []);
    let kinds = report.serving.unwrap().kinds;
    let rows: Vec<_> = kinds
        .iter()
        .map(|group| (group.kind, group.steps, group.median))
        .collect();
    let expected = [
        (BatchKind::Prefill, 2, milliseconds(400.0)),
        (BatchKind::Decode, 21, milliseconds(10.0)),
    ];
    assert_eq!(rows, expected);
}

#[test]
fn a_server_without_steps_is_idle_only_if_every_rank_waits_for_work() {
    let idle = Report::of(&[without_steps(true), without_steps(true)]);
    assert_eq!((idle.verdict.kind, idle.findings), (VerdictKind::Idle, vec![]));

    let stuck = Report::of(&[without_steps(true), without_steps(false)]);
    assert_eq!(
        (stuck.verdict.kind, stuck.findings),
        (VerdictKind::NotEnoughData, vec![])
    );
    assert!(stuck.verdict.text.contains("npu-trace hang"));
}

#[test]
fn each_part_that_makes_a_decode_step_slow_is_named() {
    let cases = [
        (
            ServerStep {
                scheduling: 30.0,
                ..DECODE
            },
            StepCause::Scheduling,
        ),
        (
            ServerStep {
                preparing: 30.0,
                ..DECODE
            },
            StepCause::Preparing,
        ),
        (
            ServerStep {
                launching: 30.0,
                ..DECODE
            },
            StepCause::Forward,
        ),
        (
            ServerStep {
                sampling: 30.0,
                ..DECODE
            },
            StepCause::Sampling,
        ),
        (
            ServerStep {
                computing: 40.0,
                ..DECODE
            },
            StepCause::Computing,
        ),
        (
            ServerStep {
                communication: 30.0,
                ..DECODE
            },
            StepCause::Communication,
        ),
        (
            ServerStep {
                launching: 30.0,
                replays_graph: false,
                ..DECODE
            },
            StepCause::NoGraph,
        ),
        (
            ServerStep {
                scheduling: 10.0,
                preparing: 10.0,
                sampling: 10.0,
                ..DECODE
            },
            StepCause::Unknown,
        ),
    ];
    for (slow, cause) in cases {
        assert_eq!(
            slowest_cause(&[worker(0, 0, after_usual_steps(&[slow]))]),
            (cause, None)
        );
    }
}

#[test]
fn steps_that_are_slow_only_because_they_are_large_give_no_finding() {
    let large = ServerStep {
        requests: 200,
        computing: 35.0,
        ..DECODE
    };
    let ranks = [worker(0, 0, after_usual_steps(&[large; 4]))];
    assert_eq!(slowest_cause(&ranks), (StepCause::LargeBatch, None));
    assert_eq!(finding_kinds(&ranks), []);
}

#[test]
fn the_late_rank_is_named_and_not_the_one_that_waits_for_it() {
    let waiting = worker(
        0,
        0,
        after_usual_steps(&[ServerStep {
            communication: 30.0,
            ..DECODE
        }]),
    );
    let late = worker(
        1,
        0,
        after_usual_steps(&[ServerStep {
            preparing: 30.0,
            ..DECODE
        }]),
    );
    assert_eq!(slowest_cause(&[waiting, late]), (StepCause::Preparing, Some(1)));
}

#[test]
fn another_replicas_prefill_is_the_cause_only_if_the_steps_run_together() {
    let held_up = || {
        worker(
            0,
            0,
            after_usual_steps(&[ServerStep {
                communication: 390.0,
                ..DECODE
            }]),
        )
    };
    let together = worker(1, 1, after_usual_steps(&[PREFILL]));
    assert_eq!(
        slowest_cause(&[held_up(), together]),
        (StepCause::PrefillElsewhere, Some(1))
    );

    let apart = worker(
        1,
        1,
        after_usual_steps(&[ServerStep {
            computing: 900.0,
            ..PREFILL
        }]),
    );
    assert_eq!(
        slowest_cause(&[held_up(), apart]),
        (StepCause::Communication, None)
    );
}

#[test]
fn a_replica_with_more_requests_is_not_a_slow_rank() {
    let busy = ServerStep {
        communication: 0.1,
        ..DECODE
    };
    let dummy = ServerStep {
        kind: BatchKind::Dummy,
        requests: 0,
        computing: 2.0,
        communication: 8.1,
        ..DECODE
    };
    let report = Report::of(&[worker(0, 0, [dummy; 20]), worker(1, 1, [busy; 20])]);

    let found: Vec<_> = report
        .findings
        .iter()
        .map(|finding| (finding.kind, finding.rank))
        .collect();
    assert_eq!(found, [(FindingKind::UnevenReplicas, Some(1))]);
    assert_eq!(report.verdict.kind, VerdictKind::Imbalance);
    assert_eq!(report.serving.unwrap().replicas[0].dummy_steps, 20);
}

#[test]
fn a_device_that_is_slow_for_all_kernels_is_a_slow_rank_and_its_experts_are_not_blamed() {
    let fast = ServerStep {
        computing: 5.0,
        experts: 5.0,
        communication: 10.1,
        ..DECODE
    };
    let slow = ServerStep {
        computing: 10.0,
        experts: 10.0,
        communication: 0.1,
        ..DECODE
    };
    let kinds = finding_kinds(&[worker(0, 0, [fast; 20]), worker(1, 0, [slow; 20])]);
    assert_eq!(kinds, [FindingKind::SlowRank]);
}

#[test]
fn busy_experts_are_not_a_slow_device() {
    let light = ServerStep {
        experts: 2.0,
        communication: 8.1,
        ..DECODE
    };
    let heavy = ServerStep {
        experts: 10.0,
        communication: 0.1,
        ..DECODE
    };
    let kinds = finding_kinds(&[worker(0, 0, [light; 20]), worker(1, 0, [heavy; 20])]);
    assert_eq!(kinds, [FindingKind::UnevenExperts]);
}

#[test]
fn a_host_bound_server_gets_the_advice_for_the_phase_in_which_its_device_waits() {
    let advice = |step| Report::of(&[worker(0, 0, [step; 20])]).findings.remove(0).advice;
    assert!(
        advice(ServerStep {
            launching: 5.0,
            replays_graph: false,
            ..DECODE
        })
        .contains("--enforce-eager")
    );
    assert!(
        advice(ServerStep {
            scheduling: 5.0,
            ..DECODE
        })
        .contains("--async-scheduling")
    );
}
