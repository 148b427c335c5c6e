//! The diagnosis of a job whose ranks all wait for work. Its controllers show whether that is as it should be.

use super::diagnosis::HangVerdict::{Hung, Idle, Undecided};
use super::diagnosis::{HangDiagnosis, HangReason};
use super::severity::{NO_PROGRESS_TIMEOUT, StallSeverity};
use crate::model::language::{phrase, tr};
use crate::model::snapshot::{EngineState, JobSnapshot, RankSnapshot, WaitKind};

const MAX_DESCRIBED_CONTROLLERS: usize = 3;
const OPENING: &str = "Every rank waits for work.";

/// Diagnoses a job in which every rank is idle.
pub(super) fn diagnose(job: &JobSnapshot) -> HangDiagnosis {
    let is_server = job.ranks.iter().all(RankSnapshot::is_server);
    let among = |is_meant: &dyn Fn(&RankSnapshot) -> bool| -> Vec<&RankSnapshot> {
        job.controllers
            .iter()
            .filter(|controller| is_meant(controller))
            .collect()
    };
    let diagnosis = |verdict, controllers: &[&RankSnapshot], ending: &str| {
        let reason = if verdict == Idle {
            HangReason::Idle
        } else {
            HangReason::Controller
        };
        let described = describe(controllers);
        let sentences = [phrase(OPENING), &described, ending]
            .into_iter()
            .filter(|sentence| !sentence.is_empty());
        HangDiagnosis::new(verdict, reason, sentences.collect::<Vec<_>>().join(" "))
    };

    let stopped = among(&|controller| controller.main_thread().is_stopped());
    if !stopped.is_empty() {
        return diagnosis(Hung, &stopped, "");
    }
    let stalled = among(&is_stalled);
    if !stalled.is_empty() {
        // A server's controller has nothing to wait for but its workers. That of another job may call a service.
        let is_certain = is_server && stalled.iter().any(|controller| has_work(controller));
        return if is_certain || (job.length > NO_PROGRESS_TIMEOUT && !job.has_any_rank_advanced()) {
            diagnosis(Hung, &stalled, "")
        } else {
            diagnosis(Undecided, &stalled, phrase("It may only be slow."))
        };
    }
    let waiting = among(&|controller| controller.main_thread().is_waiting());
    let active = among(&|controller| !controller.is_idle() && !controller.main_thread().is_waiting());
    let working = among(&|controller| has_work(controller) && !controller.main_thread().is_waiting());
    if is_server && !working.is_empty() {
        diagnosis(
            Undecided,
            &working,
            phrase("It has requests, and gives the ranks no work."),
        )
    } else if !waiting.is_empty() && working.is_empty() {
        let ending = phrase("No process that was checked works for it, so the cause may be on another host.");
        diagnosis(Undecided, &waiting, ending)
    } else if is_server && !job.controllers.is_empty() {
        diagnosis(Idle, &[], phrase("The server has no requests."))
    } else {
        diagnosis(Idle, &active, "")
    }
}

fn has_work(controller: &RankSnapshot) -> bool {
    controller.main_thread().engine_state == Some(EngineState::Working)
}

/// A script that only keeps a job alive sleeps or waits for a child. Nothing is known of a program without Python.
fn is_stalled(controller: &RankSnapshot) -> bool {
    let thread = controller.main_thread();
    let wait = thread.blocked.as_ref().map(|call| call.kind);
    let only_keeps_alive = !has_work(controller) && matches!(wait, Some(WaitKind::Sleep | WaitKind::Child));
    !(controller.is_idle() || thread.is_waiting() || thread.python.is_empty() || only_keeps_alive)
        && StallSeverity::of_rank(controller, has_work(controller)) >= StallSeverity::Stuck
}

/// A sentence for each of the first controllers, such as `The driver (pid 7) is running, at main (a.py:3).`
fn describe(controllers: &[&RankSnapshot]) -> String {
    let sentence = |controller: &&RankSnapshot| {
        let role = controller
            .rank
            .role
            .as_ref()
            .map(|role| role.name.replace('_', " "));
        let name = role.unwrap_or_default().replace("api ", "API ");
        tr!(
            "The {name} (pid {pid}) {description}.",
            name,
            pid = controller.rank.pid,
            description = controller.description()
        )
    };
    let sentences: Vec<String> = controllers
        .iter()
        .take(MAX_DESCRIBED_CONTROLLERS)
        .map(sentence)
        .collect();
    sentences.join(" ")
}
