use std::sync::mpsc::{self, Receiver};

use super::*;
use crate::capture::assemble::{StepPosition, WindowLength, WindowSpec};

struct Silent;

impl CaptureObserver for Silent {
    fn progress(&mut self, _: &CaptureGroup) {}

    fn notice(&mut self, _: &Notice) {}

    fn interruptions(&self) -> usize {
        0
    }
}

/// Two ranks with steps of a second. Rank 0 has finished at time 0. Returns the commands for rank 1, which
/// stands.
fn with_stalled_rank(rule: WindowRule) -> (CaptureGroup, Receiver<CaptureCommand>) {
    let mut group = CaptureGroup::new(rule);
    let (sender, commands) = mpsc::channel();
    group.add(Rank::default(), |_| {});
    group.add(
        Rank {
            rank: 1,
            ..Rank::default()
        },
        move |command| sender.send(command).unwrap(),
    );
    let status = CaptureStatus {
        actor: None,
        phase: CapturePhase::Recording,
        now: 0,
        window: WindowSpec {
            first_step: 5000,
            length: WindowLength::Steps(2),
        },
        position: StepPosition {
            step_time: Some(SECOND),
            ..StepPosition::default()
        },
        hints: Default::default(),
        origin: Some(0),
        engine: None,
    };
    for index in [0, 1] {
        group.on_event(index, CaptureEvent::Status(status.clone()), 0, &mut Silent);
    }
    group.on_event(
        0,
        CaptureEvent::Ended(CaptureOutcome::default(), None),
        0,
        &mut Silent,
    );
    group.tick(0, &mut Silent);
    (group, commands)
}

#[test]
fn at_a_step_of_the_job_a_stalled_rank_is_given_up_after_ten_seconds_and_five_steps() {
    let (mut group, commands) = with_stalled_rank(WindowRule::ByJobStep);

    group.tick(15 * SECOND, &mut Silent);
    assert_eq!(commands.try_recv().ok(), None);
    group.tick(16 * SECOND, &mut Silent);
    assert_eq!(commands.try_recv().ok(), Some(CaptureCommand::GiveUp));
}

#[test]
fn an_independent_rank_is_waited_for() {
    let (mut group, commands) = with_stalled_rank(WindowRule::Independent);

    group.tick(600 * SECOND, &mut Silent);
    assert_eq!(commands.try_recv().ok(), None);
}

#[test]
fn one_failed_rank_is_a_notice_and_all_are_an_error() {
    let failure = || CaptureEvent::Failed(Diagnostic::new("no BPF").with_advice("Run doctor."));
    let (mut group, _) = with_stalled_rank(WindowRule::Independent);
    group.on_event(1, failure(), 0, &mut Silent);
    assert!(group.check_any_traced().is_ok());
    assert_eq!(group.outcome_of(0..2).notices[0].kind, NoticeKind::RankFailed);

    let mut group = CaptureGroup::new(WindowRule::Independent);
    for index in [0, 1] {
        group.add(Rank::default(), |_| {});
        group.on_event(index, failure(), 0, &mut Silent);
    }
    let error = Diagnostic::of(&group.check_any_traced().unwrap_err());
    assert_eq!(
        error,
        Diagnostic::new("no rank could be traced; rank 0: no BPF").with_advice("Run doctor.")
    );
}
