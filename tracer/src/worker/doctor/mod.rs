//! The request behind `doctor`: what works on this host and for this job, what does not, and what to do about it.
//!
//! [`host`] and [`trainer`] only read. [`self_check`] judges a short capture by how well it agrees with itself.

mod check;
mod host;
mod self_check;
mod trainer;

use std::sync::mpsc::Receiver;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracer_analysis::model::{Diagnostic, Time};

pub use self::check::{Check, CheckState};
use self::self_check::SelfCheck;
use super::rank_captures::{self, EndedCapture};
use super::{ForRank, Replies, Request};
use crate::capture::{CaptureCommand, CaptureEvent, CaptureOptions, TracedProcess};
use crate::target::Trainer;

/// The request to check a host, and these trainers on it.
#[derive(Deserialize, Serialize)]
pub struct Examine {
    pub trainers: Vec<Trainer>,
    pub options: CaptureOptions,
    /// Whether to capture each trainer too. Without this, no trainer is touched.
    pub with_capture: bool,
}

/// What a host sends while it is examined.
#[derive(Deserialize, Serialize)]
#[allow(clippy::large_enum_variant, reason = "a reply is sent as soon as it is made")]
pub enum ExamineReply {
    /// The progress of a trainer's capture.
    Event(ForRank<CaptureEvent>),
    /// The last reply: the checks of the host, and then those of each trainer.
    Checks(Vec<Check>),
}

impl Request for Examine {
    const NAME: &str = "examine";
    type Command = ForRank<CaptureCommand>;
    type Reply = ExamineReply;

    fn run(self, commands: Receiver<Self::Command>, replies: Replies<ExamineReply>) -> Result<()> {
        let mut checks_by_trainer: Vec<Vec<Check>> = self
            .trainers
            .iter()
            .map(|trainer| check_trainer(trainer, &self.options))
            .collect();
        let mut checks = host::checks(!self.trainers.is_empty());
        if self.with_capture {
            let sinks = self.trainers.iter().map(|_| SelfCheck::default()).collect();
            let events = replies.clone();
            let send_event = move |event| events.send(ExamineReply::Event(event));
            let captures = rank_captures::run(&self.trainers, sinks, &self.options, commands, send_event)?;
            for (trainer_checks, capture) in checks_by_trainer.iter_mut().zip(captures) {
                trainer_checks.extend(check_capture(capture));
            }
        }
        for (trainer, trainer_checks) in self.trainers.iter().zip(checks_by_trainer) {
            let rank = Some(trainer.rank.rank);
            checks.extend(trainer_checks.into_iter().map(|check| Check { rank, ..check }));
        }
        replies.send(ExamineReply::Checks(checks));
        Ok(())
    }

    fn shift_reply(reply: &mut ExamineReply, offset: Time) {
        if let ExamineReply::Event(event) = reply {
            event.value.shift(offset);
        }
    }
}

fn check_trainer(trainer: &Trainer, options: &CaptureOptions) -> Vec<Check> {
    match TracedProcess::of(trainer) {
        Ok(process) => trainer::checks(&process, options),
        Err(error) => vec![Check::failed("job", Diagnostic::of(&error))],
    }
}

fn check_capture(capture: EndedCapture<SelfCheck>) -> Vec<Check> {
    match (capture.thread.join(), capture.last_event) {
        (Ok(self_check), Some(CaptureEvent::Ended(outcome, _))) => self_check.checks(&outcome),
        (_, Some(CaptureEvent::Failed(error))) => vec![Check::failed("capture", error)],
        _ => vec![Check::failed("capture", "it broke off")],
    }
}
