//! What a capture tells whoever leads it, and is told. The two may be on different hosts.

use std::sync::mpsc::Receiver;

use serde::{Deserialize, Serialize};
use tracer_analysis::align::SyncPoint;
use tracer_analysis::model::{CaptureOutcome, Diagnostic, Notice, Time};

use super::assemble::{StepHints, StepPosition, WindowSpec};

pub struct CaptureChannel {
    /// Never waits.
    pub send_event: Box<dyn Fn(CaptureEvent) + Send>,
    pub commands: Receiver<CaptureCommand>,
}

/// The last is `Failed` or `Ended`.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum CaptureEvent {
    Status(CaptureStatus),
    SyncPoints(Vec<SyncPoint>),
    Notice(Notice),
    Failed(Diagnostic),
    /// Its notices begin with those that have been reported.
    Ended(CaptureOutcome, Option<StopReason>),
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum CaptureCommand {
    /// Lets a held window open, `shift` steps later than asked and no earlier than `not_before`.
    Open {
        shift: i64,
        not_before: Option<Time>,
        is_aligned: bool,
    },
    /// Ends the capture. The second no longer waits for the device.
    Stop,
    /// Ends it because the others have finished.
    GiveUp,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct CaptureStatus {
    pub phase: CapturePhase,
    pub now: Time,
    pub window: WindowSpec,
    pub position: StepPosition,
    pub hints: StepHints,
    /// The time from which steps count, once every source that will run from the start is running.
    pub origin: Option<Time>,
}

/// What a capture is doing, in order.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub enum CapturePhase {
    Waiting,
    Recording,
    Draining,
    Writing,
}

/// Why a capture ended before its window did.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum StopReason {
    Interrupted,
    JobEnded,
    TimedOut,
    LeftBehind,
    /// The agent, which was the only source, hung up.
    AgentGone,
    /// A part of the bridge to Python that the window depends on.
    PythonFailed,
    /// The file could not be written, or reached its size limit.
    OutputFull,
}

impl CaptureCommand {
    /// Moves its times to another clock.
    pub fn shift(&mut self, by: Time) {
        if let Self::Open {
            not_before: Some(time),
            ..
        } = self
        {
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
        let times: Vec<&mut Time> = match self {
            Self::SyncPoints(marks) => marks
                .iter_mut()
                .filter(|it| it.basis.needs_clock())
                .map(|it| &mut it.value)
                .collect(),
            Self::Status(CaptureStatus {
                now,
                origin,
                position,
                ..
            }) => {
                let StepPosition {
                    last_step_end,
                    window_start,
                    window_end,
                    ..
                } = position;
                [origin, last_step_end, window_start, window_end]
                    .into_iter()
                    .flatten()
                    .chain([now])
                    .collect()
            }
            _ => Vec::new(),
        };
        times.into_iter().for_each(|time| *time = time.saturating_add(by));
    }
}
