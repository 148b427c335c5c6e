//! A capture's side of the exchange with its group: it takes commands, and sends notices, sync points and its
//! status.
//!
//! Each notice is sent once. A status is sent at once when the phase changes or counting starts, and
//! otherwise only at intervals, so that a thousand ranks do not flood the group.

use tracer_analysis::model::Time;

use super::assemble::Assembler;
use super::channel::{
    CaptureChannel, CaptureCommand, CaptureEvent, CapturePhase, CaptureStatus, EngineStatus,
};
use super::context::CaptureContext;
use crate::sources::rl::PhaseSampler;

/// The effect of the commands that a capture has received.
pub struct ReceivedCommands {
    /// How many times the capture was asked to stop.
    pub stop_count: usize,
    pub is_left_behind: bool,
    /// No rank of the server has had a request, so there is nothing to record.
    pub is_server_idle: bool,
    pub has_recorded_enough: bool,
    /// This rank's step numbers are those of the other ranks.
    pub is_aligned: bool,
}

impl ReceivedCommands {
    pub fn new(is_aligned: bool) -> Self {
        Self {
            stop_count: 0,
            is_left_behind: false,
            is_server_idle: false,
            has_recorded_enough: false,
            is_aligned,
        }
    }

    /// Handles the commands that have come since the last call.
    pub fn receive(&mut self, channel: &CaptureChannel, context: &mut CaptureContext) {
        let CaptureContext {
            assembler, schedule, ..
        } = context;
        for command in channel.commands.try_iter() {
            match command {
                CaptureCommand::GiveUp => self.is_left_behind = true,
                CaptureCommand::EndIdle => self.is_server_idle = true,
                CaptureCommand::End => self.has_recorded_enough = true,
                CaptureCommand::Stop => self.stop_count += 1,
                CaptureCommand::Follow { from, until } => {
                    self.is_aligned = false;
                    schedule.follow();
                    assembler.change(move |assembler| assembler.follow(from, until));
                }
                CaptureCommand::Open {
                    shift,
                    not_before,
                    is_aligned,
                } => {
                    if assembler.is_held() {
                        self.is_aligned = is_aligned;
                        assembler.change(move |assembler| assembler.release(shift, not_before));
                    }
                }
            }
        }
    }
}

/// Sends a capture's group what it does not know yet.
pub struct Reporter {
    status_interval: Time,
    notices_sent: usize,
    last_status: Option<SentStatus>,
}

#[derive(Clone, Copy)]
struct SentStatus {
    phase: CapturePhase,
    had_origin: bool,
    at: Time,
}

impl Reporter {
    pub fn new(status_interval: Time) -> Self {
        Self {
            status_interval,
            notices_sent: 0,
            last_status: None,
        }
    }

    pub fn report(
        &mut self,
        channel: &CaptureChannel,
        phase: CapturePhase,
        engine: Option<EngineStatus>,
        context: &mut CaptureContext,
    ) {
        for notice in &context.notices[self.notices_sent..] {
            (channel.send_event)(CaptureEvent::Notice(notice.clone()));
        }
        self.notices_sent = context.notices.len();

        let now = context.clock.now();
        let origin = context.schedule.origin;
        let is_current = |sent: SentStatus| {
            sent.phase == phase && sent.had_origin == origin.is_some() && now - sent.at < self.status_interval
        };
        if self.last_status.is_some_and(is_current) {
            return;
        }
        self.last_status = Some(SentStatus {
            phase,
            had_origin: origin.is_some(),
            at: now,
        });

        let sync_points = context.assembler.change(Assembler::take_sync_points);
        if !sync_points.is_empty() {
            (channel.send_event)(CaptureEvent::SyncPoints(sync_points));
        }
        (channel.send_event)(CaptureEvent::Status(CaptureStatus {
            phase,
            now,
            window: context.schedule.window,
            position: context.assembler.position(),
            hints: context.assembler.hints(),
            origin,
            actor: context.phases.as_ref().map(PhaseSampler::status),
            engine,
        }));
    }
}
