//! Joins one rank's captures into one unbroken series of steps.
//!
//! To change what is recorded, a second capture is started beside the first. The first is stopped only once the second
//! has given a whole step. So no step is lost or counted twice, and MSPTI is not stopped in between.

use std::sync::mpsc::{Sender, SyncSender};

use anyhow::Result;
use tracer_analysis::model::{Rank, StepData, Time};

use super::event::{CaptureId, MonitorEvent, RankId};
use crate::capture::{CaptureCommand, CaptureOptions, StepSink, thread};
use crate::target::Trainer;

/// The captures of one rank: the current one, and during a handover the next one too.
#[derive(Default)]
pub(super) struct CaptureHandover {
    current: Option<ActiveCapture>,
    next: Option<ActiveCapture>,
    /// The steps of the next capture, which wait until the current one has ended.
    held_steps: Vec<StepData>,
    captures_started: u32,
    /// The end of the last step that was passed on.
    passed_until: Time,
}

struct ActiveCapture {
    number: u32,
    commands: Sender<CaptureCommand>,
    is_stopping: bool,
}

/// The sink that sends a capture's steps to the monitor's thread.
struct MonitorSink {
    capture: CaptureId,
    events: SyncSender<MonitorEvent>,
}

impl StepSink for MonitorSink {
    fn introduce(&mut self, rank: &Rank) {
        let _ = self.events.send(MonitorEvent::RankIdentified(
            self.capture.rank,
            Box::new(rank.clone()),
        ));
    }

    fn record(&mut self, step: StepData) {
        let _ = self.events.send(MonitorEvent::Step(self.capture, step));
    }

    fn is_full(&self) -> bool {
        false
    }
}

impl ActiveCapture {
    /// The command is sent only once, because a second would make the capture stop waiting for the device.
    fn stop(&mut self) {
        if !self.is_stopping {
            self.is_stopping = true;
            let _ = self.commands.send(CaptureCommand::Stop);
        }
    }
}

impl CaptureHandover {
    /// Whether two captures are running.
    pub fn is_in_progress(&self) -> bool {
        self.next.is_some()
    }

    /// Whether any capture is running.
    pub fn is_capturing(&self) -> bool {
        self.current.is_some()
    }

    /// Starts a capture, which takes over from the current one if there is one. No handover may be in progress.
    pub fn start(
        &mut self,
        rank: RankId,
        trainer: &Trainer,
        options: &CaptureOptions,
        events: &SyncSender<MonitorEvent>,
    ) -> Result<()> {
        self.captures_started += 1;
        let capture = CaptureId {
            rank,
            number: self.captures_started,
        };
        let sink = MonitorSink {
            capture,
            events: events.clone(),
        };
        let events = events.clone();
        let on_event = move |event| {
            let _ = events.send(MonitorEvent::Capture(capture, event));
        };
        let (commands, _) = thread::start(trainer, options, sink, on_event)?;
        self.add(capture.number, commands);
        Ok(())
    }

    fn add(&mut self, number: u32, commands: Sender<CaptureCommand>) {
        let capture = Some(ActiveCapture {
            number,
            commands,
            is_stopping: false,
        });
        if self.is_capturing() {
            self.next = capture;
        } else {
            self.current = capture;
        }
    }

    pub fn stop(&mut self) {
        for capture in self.current.iter_mut().chain(&mut self.next) {
            capture.stop();
        }
    }

    /// Takes a step from one of the captures. Returns it if it is the next in the series.
    pub fn on_step(&mut self, capture_number: u32, step: StepData) -> Option<StepData> {
        let current = self.current.as_mut()?;
        if current.number != capture_number {
            if !step.partial || !self.held_steps.is_empty() {
                self.held_steps.push(step);
                current.stop();
            }
            return None;
        }
        // A capture that is stopping does not wait long for its last kernels.
        let has_all_records = step.device.is_none_or(|device| device.missing == 0);
        let is_complete = !current.is_stopping || (step.step.is_some() && has_all_records);
        let is_also_held = self
            .held_steps
            .first()
            .is_some_and(|held| held.start <= midpoint(&step));
        if is_complete && !is_also_held {
            self.pass_on(step)
        } else {
            None
        }
    }

    /// Takes the end of one of the captures. Returns the steps that were waiting for it.
    pub fn on_capture_ended(&mut self, capture_number: u32) -> Vec<StepData> {
        let held_steps = std::mem::take(&mut self.held_steps);
        if self
            .next
            .as_ref()
            .is_some_and(|next| next.number == capture_number)
        {
            self.next = None;
            return Vec::new();
        }
        self.current = self.next.take();
        held_steps
            .into_iter()
            .filter_map(|step| self.pass_on(step))
            .collect()
    }

    /// Drops a step that the other capture has already given.
    fn pass_on(&mut self, step: StepData) -> Option<StepData> {
        if midpoint(&step) < self.passed_until {
            return None;
        }
        self.passed_until = step.end;
        Some(step)
    }
}

/// Two captures give slightly different times for the same step, so its middle is compared and not its ends.
fn midpoint(step: &StepData) -> Time {
    step.start.midpoint(step.end)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{self, Receiver};

    use tracer_analysis::model::DeviceCoverage;

    use super::*;
    use crate::worker::monitor::testing::{partial_step, step};

    const OLD: u32 = 1;
    const NEW: u32 = 2;

    /// Returns a handover that is in progress, and the commands that its old capture gets.
    fn in_progress() -> (CaptureHandover, Receiver<CaptureCommand>) {
        let mut handover = CaptureHandover::default();
        let (sender, old_commands) = mpsc::channel();
        handover.add(OLD, sender);
        handover.add(NEW, mpsc::channel().0);
        (handover, old_commands)
    }

    #[test]
    fn the_old_capture_is_stopped_once_and_only_after_a_whole_step_of_the_new() {
        let (mut handover, old_commands) = in_progress();
        handover.on_step(NEW, partial_step(1, 2));
        assert_eq!(old_commands.try_iter().count(), 0);

        handover.on_step(NEW, step(2, 4));
        handover.on_step(NEW, step(4, 6));
        handover.stop();
        assert_eq!(
            old_commands.try_iter().collect::<Vec<_>>(),
            [CaptureCommand::Stop]
        );
    }

    #[test]
    fn every_step_is_passed_on_once_whichever_capture_gives_it_first() {
        let (mut handover, _) = in_progress();
        let mut passed = Vec::new();
        for (capture, start) in [(OLD, 0), (OLD, 2), (NEW, 2), (NEW, 4), (OLD, 4)] {
            passed.extend(handover.on_step(capture, step(start, start + 2)));
        }
        passed.extend(handover.on_capture_ended(OLD));
        passed.extend(handover.on_step(NEW, step(6, 8)));

        assert_eq!(passed, [step(0, 2), step(2, 4), step(4, 6), step(6, 8)]);
        assert!(handover.is_capturing() && !handover.is_in_progress());
    }

    #[test]
    fn a_step_whose_kernels_the_stopping_capture_did_not_wait_for_is_dropped() {
        let (mut handover, _) = in_progress();
        handover.stop();
        let mut incomplete = step(0, 2);
        incomplete.device = Some(DeviceCoverage {
            missing: 3,
            ..DeviceCoverage::default()
        });
        assert_eq!(handover.on_step(OLD, incomplete), None);
    }

    #[test]
    fn the_old_capture_goes_on_if_the_new_one_fails() {
        let (mut handover, old_commands) = in_progress();
        assert!(handover.on_capture_ended(NEW).is_empty());

        assert_eq!(handover.on_step(OLD, step(0, 2)), Some(step(0, 2)));
        assert_eq!(old_commands.try_iter().count(), 0);
        assert!(!handover.is_in_progress());
    }
}
