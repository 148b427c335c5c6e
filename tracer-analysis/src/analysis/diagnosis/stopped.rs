//! The state of a job that makes no progress, or is gone.

use super::result::{Diagnosis, NextStep, State, json_name};
use crate::analysis::hang::{HangDiagnosis, HangReason, HangVerdict};
use crate::analysis::postmortem::{Party, Postmortem, Verdict};
use crate::model::snapshot::JobSnapshot;

impl Diagnosis {
    /// What a look from outside has shown. A job that progresses is undecided, as that look does not measure it.
    pub fn of_hang(snapshot: &JobSnapshot, hang: &HangDiagnosis) -> Self {
        let (state, next) = match (hang.verdict, hang.reason) {
            (_, HangReason::Dead) => (State::Dead, NextStep::ReadLogs),
            (_, HangReason::Ended) => (State::Undecided, NextStep::ReadLogs),
            (HangVerdict::Hung, _) => (State::Hung, NextStep::ReadStacks),
            (HangVerdict::Idle, _) => (State::Idle, NextStep::AwaitRequests),
            (HangVerdict::Progressing | HangVerdict::Undecided, _) => {
                (State::Undecided, NextStep::WaitLonger)
            }
        };
        let (culprits, suspects) = match state {
            State::Dead => ([&hang.culprits[..], &hang.suspects].concat(), Vec::new()),
            _ => (hang.culprits.clone(), hang.suspects.clone()),
        };
        let named = culprits.first().or(suspects.first());
        let rank = snapshot.ranks.iter().find(|rank| Some(&rank.rank.rank) == named);
        Self {
            cause: json_name(hang.reason).filter(|_| state.is_problem()),
            location: rank.and_then(|rank| Some(rank.main_thread().location()?.to_string())),
            culprits,
            suspects,
            ..Self::new(state, &hang.text, next)
        }
    }

    /// What a job's logs show. It is `None` if they show no failure.
    pub fn of_postmortem(postmortem: &Postmortem) -> Option<Self> {
        let ranks = |parties: &[Party]| parties.iter().filter_map(|party| party.rank).collect();
        (postmortem.verdict != Verdict::NoFailure).then(|| Self {
            culprits: ranks(&postmortem.culprits),
            suspects: ranks(&postmortem.suspects),
            cause: postmortem.cause.and_then(json_name),
            location: postmortem
                .evidence
                .first()
                .map(|line| format!("{}:{}", line.file, line.line)),
            advice: Some(postmortem.advice.clone()).filter(|advice| !advice.is_empty()),
            ..Self::new(State::Dead, &postmortem.text, NextStep::ReadLogs)
        })
    }
}
