//! Plays the events of a capture at the pace of the recorded steps, and obeys the coordinator's commands.

use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::Result;
use npu_trace::capture::assemble::{StepHints, StepPosition, WindowLength, WindowSpec};
use npu_trace::capture::{CaptureCommand, CaptureEvent, CapturePhase, CaptureStatus};
use npu_trace::os::Clock;
use npu_trace::worker::ForRank;
use npu_trace::worker::capture::{Capture, CaptureReply};
use tracer_analysis::align::SyncPoint;
use tracer_analysis::model::{CaptureOutcome, Time};

use crate::recording::ReplayedHost;

pub fn play(
    host: &ReplayedHost,
    request: &Capture,
    commands: &Receiver<String>,
    send: impl Fn(CaptureReply),
) -> Result<()> {
    let steps: Vec<(Time, Vec<SyncPoint>)> = host.load("steps.json")?;
    let step_time = steps[0].0;
    let send_for_each_rank = |event: CaptureEvent| {
        for index in 0..request.trainers.len() {
            let value = event.clone();
            send(CaptureReply::Event(ForRank { index, value }));
        }
    };
    let clock = Clock::start();
    let origin = clock.now();
    let mut window_start = None;
    let mut steps_sent = 0;
    let mut status_due = origin;
    loop {
        let wait = Duration::from_nanos((status_due - clock.now()).max(0) as u64);
        if let Ok(command) = commands.recv_timeout(wait) {
            match serde_json::from_str::<ForRank<CaptureCommand>>(&command)?.value {
                CaptureCommand::Open { not_before, .. } => window_start = not_before,
                _ => break,
            }
            continue;
        }
        let now = clock.now();
        status_due = now + request.options.status_interval();
        let steps_ended = ((now - origin) / step_time) as usize;
        let new_steps = steps.iter().take(steps_ended).skip(steps_sent);
        let points: Vec<SyncPoint> = new_steps.flat_map(|(_, points)| points.clone()).collect();
        steps_sent = steps_ended;
        if window_start.is_none() && !points.is_empty() {
            send_for_each_rank(CaptureEvent::SyncPoints(points));
        }
        send_for_each_rank(CaptureEvent::Status(CaptureStatus {
            phase: window_start.map_or(CapturePhase::Waiting, |_| CapturePhase::Recording),
            now,
            window: WindowSpec {
                first_step: 0,
                length: WindowLength::Time(request.options.duration.unwrap_or(0)),
            },
            position: StepPosition {
                steps_ended: steps_ended as u64,
                last_step_end: Some(origin + steps_ended as Time * step_time),
                step_time: Some(step_time),
                is_held_back: window_start.is_none(),
                window_start,
                window_end: None,
            },
            hints: StepHints::default(),
            origin: Some(origin),
            actor: None,
            engine: None,
        }));
    }
    send_for_each_rank(CaptureEvent::Ended(CaptureOutcome::default(), None));
    send(CaptureReply::Finished);
    Ok(())
}
