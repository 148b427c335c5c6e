//! Gives the ranks of a reinforcement learning (RL) job one window, although their steps differ.
//!
//! The ranks that update the policy *lead*: their window is counted in RL steps, and opens after the same update on all
//! of them. All other ranks *follow*, and record for as long as the leaders do. So do the servers of a job that trains.

use tracer_analysis::model::{Span, Time};

use crate::capture::channel::{CaptureCommand, CaptureStatus};

/// What is known of one rank.
pub(super) struct Member<'a> {
    /// It is `None` while the capture attaches.
    pub status: Option<&'a CaptureStatus>,
    pub has_ended: bool,
    pub follows: bool,
}

/// How the leaders' windows open.
#[derive(Debug, PartialEq)]
pub(super) struct Opening {
    /// The indices of the ranks that lead. The others follow.
    pub leaders: Vec<usize>,
    pub command: CaptureCommand,
}

/// Whether some rank may update a policy, so that [`opening`] decides where the windows open.
pub(super) fn has_policy(members: &[Member]) -> bool {
    members.iter().any(|member| member.may_update().is_some())
}

impl Member<'_> {
    /// The status of a running capture whose rank has the method that updates the policy.
    fn may_update(&self) -> Option<&CaptureStatus> {
        self.status
            .filter(|status| !self.has_ended && status.actor.is_some_and(|actor| actor.may_update))
    }
}

/// Returns `None` until the window can open. Two readings of different hosts' clocks differ by up to `clock_error`.
pub(super) fn opening(members: &[Member], clock_error: Time) -> Option<Opening> {
    if (members.iter()).any(|member| member.status.is_none() && !member.has_ended) {
        return None;
    }
    let candidates: Vec<(usize, &CaptureStatus)> = (members.iter().enumerate())
        .filter_map(|(index, member)| Some((index, member.may_update()?)))
        .collect();
    let origins: Option<Vec<Time>> = candidates.iter().map(|(_, status)| status.origin).collect();
    let last_origin = origins?.into_iter().max()?;
    let open = |leaders: &[(usize, &CaptureStatus)], not_before| Opening {
        leaders: leaders.iter().map(|(index, _)| *index).collect(),
        command: CaptureCommand::Open {
            shift: 0,
            not_before: Some(not_before),
            is_aligned: true,
        },
    };
    if candidates.iter().all(|(_, status)| status.window.first_step == 0) {
        return Some(open(&candidates, last_origin));
    }

    // One class may serve several roles, so a rank can have the method and never run it.
    let mut leaders = candidates.clone();
    leaders.retain(|(_, status)| status.actor.is_some_and(|actor| actor.has_updated));
    let finished_update = |(_, status): &(usize, &CaptureStatus)| {
        status.actor?.last_update.filter(|_| status.position.is_held_back)
    };
    let updates: Vec<Span> = leaders.iter().map(finished_update).collect::<Option<_>>()?;
    let last_start = updates.iter().map(|(start, _)| *start).max()?;
    let first_start = updates.iter().map(|(start, _)| *start).min()?;
    let first_end = updates.iter().map(|(_, end)| *end).min()?;
    let is_same_update = last_start < first_end + clock_error && last_origin < first_end;
    // A rank may have left an update just before the attach that the others were still in.
    let are_all_known = leaders.len() == candidates.len() || last_origin < first_start;
    (is_same_update && are_all_known).then(|| open(&leaders, last_start.min(first_end)))
}

/// What the followers must be told, by the leaders' windows.
pub(super) fn command_for_followers(members: &[Member]) -> CaptureCommand {
    let leaders = || members.iter().filter(|member| !member.follows);
    let positions = || leaders().filter_map(|leader| Some(leader.status?.position));
    let have_all_closed = leaders().all(|leader| {
        leader.has_ended
            || leader
                .status
                .is_some_and(|status| status.position.window_end.is_some())
    });
    let from = positions().filter_map(|position| position.window_start).min();
    let until = positions().filter_map(|position| position.window_end).max();
    match (from.zip(until), have_all_closed) {
        (None, true) => CaptureCommand::GiveUp,
        _ => CaptureCommand::Follow {
            from,
            until: until.filter(|_| have_all_closed),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capture::assemble::{StepHints, StepPosition, WindowLength, WindowSpec};
    use crate::capture::channel::CapturePhase;
    use crate::sources::rl::ActorStatus;

    /// A rank that has counted from time 10 on, and has the method that updates.
    fn actor(last_update: Option<Span>) -> CaptureStatus {
        CaptureStatus {
            phase: CapturePhase::Waiting,
            now: 100,
            window: WindowSpec {
                first_step: 1,
                length: WindowLength::Steps(1),
            },
            position: StepPosition {
                is_held_back: last_update.is_some(),
                ..StepPosition::default()
            },
            hints: StepHints::default(),
            origin: Some(10),
            actor: Some(ActorStatus {
                may_update: true,
                has_updated: last_update.is_some(),
                last_update,
                ..ActorStatus::default()
            }),
            engine: None,
        }
    }

    fn members(statuses: &[CaptureStatus]) -> Vec<Member<'_>> {
        let member = |status| Member {
            status: Some(status),
            has_ended: false,
            follows: false,
        };
        statuses.iter().map(member).collect()
    }

    fn leaders(updates: &[Option<Span>]) -> Option<Vec<usize>> {
        let statuses: Vec<CaptureStatus> = updates.iter().copied().map(actor).collect();
        Some(opening(&members(&statuses), 0)?.leaders)
    }

    #[test]
    fn the_window_opens_only_after_the_same_update_on_all_leaders() {
        assert_eq!(leaders(&[Some((20, 30)), Some((21, 35))]), Some(vec![0, 1]));
        assert_eq!(leaders(&[Some((60, 70)), Some((21, 35))]), None);
        assert_eq!(leaders(&[Some((5, 9)), Some((5, 12))]), None);
        assert_eq!(leaders(&[None, None]), None);
    }

    #[test]
    fn a_rank_that_sat_out_a_whole_update_follows() {
        assert_eq!(leaders(&[None, Some((20, 30))]), Some(vec![1]));
        assert_eq!(leaders(&[None, Some((5, 12))]), None);
    }

    #[test]
    fn followers_record_from_the_first_opening_to_the_last_closing() {
        let command = |windows: [(Option<Time>, Option<Time>); 2]| {
            let statuses = windows.map(|(start, end)| {
                let mut status = actor(None);
                status.position.window_start = start;
                status.position.window_end = end;
                status
            });
            command_for_followers(&members(&statuses))
        };
        let follow = |from, until| CaptureCommand::Follow { from, until };
        assert_eq!(command([(None, None); 2]), follow(None, None));
        assert_eq!(
            command([(Some(3), Some(8)), (Some(2), None)]),
            follow(Some(2), None)
        );
        assert_eq!(
            command([(Some(3), Some(8)), (Some(2), Some(9))]),
            follow(Some(2), Some(9))
        );
    }
}
