//! A capture's dealings with its leader and with its sink.

use tracer_analysis::model::{Category, MILLISECOND, StepData, Time, Track, counter, key};

use super::{Capture, CaptureChannel, CaptureCommand, CaptureEvent, CapturePhase, CaptureStatus, Sink};

/// A status is reported this often, and whenever the phase changes or counting starts.
const STATUS_INTERVAL: Time = 100 * MILLISECOND;

#[derive(Default)]
pub struct Reporting {
    pub stops: usize,
    pub is_left_behind: bool,
    /// The leader has said that this rank's steps are the others'.
    pub is_aligned: bool,
    /// A unit with a step has gone to the sink.
    pub has_steps: bool,
    is_introduced: bool,
    notices_told: usize,
    last_status: Option<(CapturePhase, bool, Time)>,
}

impl Capture {
    pub(super) fn take_orders(&mut self, link: &CaptureChannel) {
        for order in link.commands.try_iter() {
            match order {
                CaptureCommand::GiveUp => self.reporting.is_left_behind = true,
                CaptureCommand::Stop => self.reporting.stops += 1,
                CaptureCommand::Open {
                    shift,
                    not_before,
                    is_aligned,
                } if self.assembler.is_held() => {
                    self.reporting.is_aligned = is_aligned;
                    self.assembler.release(shift, not_before);
                }
                CaptureCommand::Open { .. } => {}
            }
        }
    }

    pub(super) fn phase(&self) -> CapturePhase {
        let position = self.assembler.position();
        let has_begun =
            position.steps_ended >= self.schedule.extent.first_step.max(1) && !self.assembler.is_held();
        if position.window_end.is_some() {
            CapturePhase::Draining
        } else if position.window_start.is_some() || has_begun {
            CapturePhase::Recording
        } else {
            CapturePhase::Waiting
        }
    }

    pub(super) fn report(&mut self, link: &CaptureChannel, phase: CapturePhase) {
        let untold = &self.notices[self.reporting.notices_told..];
        untold
            .iter()
            .for_each(|notice| (link.send_event)(CaptureEvent::Notice(notice.clone())));
        self.reporting.notices_told = self.notices.len();

        let (now, origin) = (self.clock.now(), self.schedule.origin);
        let is_known = |(last_phase, had_origin, at): (CapturePhase, bool, Time)| {
            (last_phase, had_origin) == (phase, origin.is_some()) && now - at < STATUS_INTERVAL
        };
        if self.reporting.last_status.is_some_and(is_known) {
            return;
        }
        self.reporting.last_status = Some((phase, origin.is_some(), now));
        let marks = self.assembler.take_marks();
        if !marks.is_empty() {
            (link.send_event)(CaptureEvent::SyncPoints(marks));
        }
        let (extent, position, signs) = (
            self.schedule.extent,
            self.assembler.position(),
            self.assembler.signs(),
        );
        (link.send_event)(CaptureEvent::Status(CaptureStatus {
            phase,
            now,
            window: extent,
            position,
            hints: signs,
            origin,
        }));
    }

    pub(super) fn record(&mut self, sink: &mut dyn Sink, units: Vec<StepData>) {
        for mut unit in units {
            if !std::mem::replace(&mut self.reporting.is_introduced, true) {
                self.learn_from(&unit);
                self.introduce(sink);
            }
            self.reporting.has_steps |= unit.step.is_some();
            let is_last = self.assembler.position().window_end == Some(unit.end);
            self.python.give_to(&mut unit);
            self.training.give_to(&mut unit);
            self.samples.give_to(&mut unit, is_last);
            // The vendor says that it reads 0 while the device is profiled.
            let has_worked = unit.slices.iter().any(|slice| slice.category.is_work());
            unit.counter_values
                .retain(|it| !(has_worked && it.value == 0.0 && it.counter == counter::UTILISATION));
            sink.record(self.filter.apply(unit));
        }
    }

    pub(super) fn introduce(&mut self, sink: &mut dyn Sink) {
        self.job.rank.has_own_steps = !self.reporting.is_aligned;
        sink.introduce(&self.job.rank);
    }

    pub(super) fn is_introduced(&self) -> bool {
        self.reporting.is_introduced
    }

    /// Kernels say for sure which device is used. No group gives a process a higher rank than that of all processes.
    fn learn_from(&mut self, unit: &StepData) {
        let rank = &mut self.job.rank;
        let device = unit.slices.iter().find_map(|slice| match slice.track {
            Track::Stream { device, .. } => Some(device),
            _ => None,
        });
        rank.device = device.or(rank.device);
        if rank.is_rank_inferred {
            let calls = unit.slices.iter().filter(|slice| slice.category == Category::Api);
            let highest = calls
                .filter_map(|slice| slice.number(key::RANK_IN_GROUP)?.try_into().ok())
                .max();
            rank.rank = highest.unwrap_or(rank.rank);
        }
    }
}
