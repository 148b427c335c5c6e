//! The messages between a capture and its group, which may be on different hosts.
//!
//! A capture sends events and never waits for an answer. Its last event is always `Failed` or `Ended`.

use std::sync::mpsc::Receiver;

use serde::{Deserialize, Serialize};
use tracer_analysis::align::SyncPoint;
use tracer_analysis::model::{CaptureOutcome, Diagnostic, Notice, Time};

use super::assemble::{StepHints, StepPosition, WindowSpec};
use crate::sources::rl::ActorStatus;

/// A capture's end of the connection to its group.
pub struct CaptureChannel {
    /// This function must never wait.
    pub send_event: Box<dyn Fn(CaptureEvent) + Send>,
    pub commands: Receiver<CaptureCommand>,
}

/// A message from a capture to its group.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum CaptureEvent {
    Status(CaptureStatus),
    SyncPoints(Vec<SyncPoint>),
    Notice(Notice),
    Failed(Diagnostic),
    /// The outcome's notices begin with those that have already been sent.
    Ended(CaptureOutcome, Option<StopReason>),
}

/// A message from a group to one of its captures.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum CaptureCommand {
    /// Lets a held window open, `shift` steps later than asked and no earlier than `not_before`.
    Open {
        shift: i64,
        not_before: Option<Time>,
        /// With the shift, this rank's step numbers are those of the other ranks.
        is_aligned: bool,
    },
    /// Gives up the window that was asked for, and records between these times. They may not be known yet.
    Follow { from: Option<Time>, until: Option<Time> },
    /// Ends the capture. After a second `Stop`, it no longer waits for the device.
    Stop,
    /// Ends the capture because the other ranks have finished.
    GiveUp,
    /// Ends the capture, as a complete one, because the whole server is idle.
    EndIdle,
    /// Ends the capture, as a complete one, because enough has been recorded.
    End,
}

/// How far a capture has got.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct CaptureStatus {
    pub phase: CapturePhase,
    pub now: Time,
    pub window: WindowSpec,
    pub position: StepPosition,
    pub hints: StepHints,
    /// The time from which steps count. It is set once every source that must run from the start is running.
    pub origin: Option<Time>,
    /// It is set if the rank is an actor of a reinforcement learning job.
    pub actor: Option<ActorStatus>,
    /// It is set if the rank's steps are those of an inference engine.
    pub engine: Option<EngineStatus>,
}

/// What a rank's inference engine is doing.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct EngineStatus {
    /// It has no request.
    pub is_waiting: bool,
    /// It has had none for a second, which is also long enough for a stuck scheduler to be found.
    pub is_idle: bool,
    /// When it last got work after a wait, on its own host's clock.
    pub woke_at: Option<Time>,
    /// The user has asked for no window, so an idle server need not be recorded to the end.
    pub has_default_window: bool,
}

/// What a capture is doing. The phases follow each other in this order.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub enum CapturePhase {
    /// The window has not opened.
    Waiting,
    Recording,
    /// The window has closed, and the device's last records are waited for.
    Draining,
    /// The sources have stopped, and the last steps are being sealed.
    Writing,
}

/// Why a capture ended before its window did.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum StopReason {
    Interrupted,
    JobEnded,
    TimedOut,
    /// The other ranks finished, and this one made no step.
    LeftBehind,
    /// The agent, which was the only source, closed its connection.
    AgentGone,
    /// A part of the Python bridge failed that the window depends on.
    PythonFailed,
    /// The file could not be written, or reached its size limit.
    OutputFull,
}

impl CaptureCommand {
    /// Moves the command's times to another clock.
    pub fn shift(&mut self, by: Time) {
        let times = match self {
            Self::Open { not_before, .. } => [not_before.as_mut(), None],
            Self::Follow { from, until } => [from.as_mut(), until.as_mut()],
            Self::Stop | Self::GiveUp | Self::EndIdle | Self::End => [None, None],
        };
        for time in times.into_iter().flatten() {
            *time = time.saturating_add(by);
        }
    }
}

impl CaptureEvent {
    pub fn is_last(&self) -> bool {
        matches!(self, Self::Failed(_) | Self::Ended(..))
    }

    /// Moves the times that are compared between hosts to another clock.
    pub fn shift(&mut self, by: Time) {
        match self {
            Self::SyncPoints(points) => {
                for point in points.iter_mut().filter(|point| point.basis.needs_clock()) {
                    point.value = point.value.saturating_add(by);
                }
            }
            Self::Status(status) => status.shift(by),
            Self::Notice(_) | Self::Failed(_) | Self::Ended(..) => {}
        }
    }
}

impl CaptureStatus {
    /// Whether the rank is a server's, has no request, and has made no step since the attach.
    pub fn is_idle(&self) -> bool {
        self.engine.is_some_and(|engine| engine.is_idle) && self.position.last_step_end.is_none()
    }

    fn shift(&mut self, by: Time) {
        self.now = self.now.saturating_add(by);
        if let Some(actor) = &mut self.actor {
            actor.shift(by);
        }
        let position = &mut self.position;
        let optional_times = [
            &mut self.origin,
            &mut position.last_step_end,
            &mut position.window_start,
            &mut position.window_end,
        ];
        for time in optional_times.into_iter().flatten() {
            *time = time.saturating_add(by);
        }
    }
}
