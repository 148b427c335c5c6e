//! One rank's captures, as one unbroken series of units.
//!
//! To change what is recorded, a second capture is started beside the first, which ends only once the second has given
//! a whole unit. So no step is lost or counted twice, and MSPTI is not stopped in between.

use std::sync::mpsc::{Sender, SyncSender};

use anyhow::Result;
use tracer_analysis::model::{Rank, StepData, Time};

use super::Event;
use crate::capture::{CaptureCommand, CaptureEvent, CaptureOptions, Sink, thread};
use crate::target::Trainer;

/// A rank's number among those that the monitor has had, and a capture's among the rank's.
pub type Address = (u64, u32);

#[derive(Default)]
pub struct CaptureHandover {
    current: Option<ActiveCapture>,
    next: Option<ActiveCapture>,
    /// From the next, until the current has ended.
    held: Vec<StepData>,
    legs: u32,
    /// The end of the last unit that was passed on.
    reached: Time,
}

struct ActiveCapture {
    number: u32,
    orders: Sender<CaptureCommand>,
    is_stopping: bool,
}

struct Feed(Address, SyncSender<Event>);

impl Sink for Feed {
    fn introduce(&mut self, rank: &Rank) {
        let _ = self.1.send(Event::Rank(self.0.0, rank.clone()));
    }

    fn record(&mut self, unit: StepData) {
        let _ = self.1.send(Event::Unit(self.0, unit));
    }

    fn is_full(&self) -> bool {
        false
    }
}

impl ActiveCapture {
    fn stop(&mut self) {
        if !std::mem::replace(&mut self.is_stopping, true) {
            let _ = self.orders.send(CaptureCommand::Stop);
        }
    }
}

impl CaptureHandover {
    pub fn is_changing(&self) -> bool {
        self.next.is_some()
    }

    pub fn is_over(&self) -> bool {
        self.current.is_none()
    }

    /// Not while it is changing.
    pub fn start(
        &mut self,
        member: u64,
        trainer: &Trainer,
        options: &CaptureOptions,
        events: &SyncSender<Event>,
    ) -> Result<()> {
        self.legs += 1;
        let (address, reports) = ((member, self.legs), events.clone());
        let report = move |report: CaptureEvent| drop(reports.send(Event::Report(address, report)));
        let (orders, _) = thread::start(trainer, options, Feed(address, events.clone()), report)?;
        *if self.current.is_none() {
            &mut self.current
        } else {
            &mut self.next
        } = Some(ActiveCapture {
            number: self.legs,
            orders,
            is_stopping: false,
        });
        Ok(())
    }

    pub fn stop(&mut self) {
        self.current
            .iter_mut()
            .chain(&mut self.next)
            .for_each(ActiveCapture::stop);
    }

    /// Returns the units that are due.
    pub fn take(&mut self, leg: u32, unit: StepData) -> Vec<StepData> {
        let Some(current) = &mut self.current else {
            return Vec::new();
        };
        if current.number == leg {
            // A capture that is stopped does not wait long for its last kernels.
            let is_whole =
                !current.is_stopping || (unit.step.is_some() && unit.device.is_none_or(|it| it.missing == 0));
            let is_held_too = self
                .held
                .first()
                .is_some_and(|it| it.start <= unit.start.midpoint(unit.end));
            return self.pass((is_whole && !is_held_too).then_some(unit));
        }
        if !unit.partial || !self.held.is_empty() {
            self.held.push(unit);
            current.stop();
        }
        Vec::new()
    }

    pub fn end(&mut self, leg: u32) -> Vec<StepData> {
        let held = std::mem::take(&mut self.held);
        if self.next.take_if(|next| next.number == leg).is_some() {
            return Vec::new();
        }
        self.current = self.next.take();
        self.pass(held)
    }

    fn pass(&mut self, units: impl IntoIterator<Item = StepData>) -> Vec<StepData> {
        let is_new = |unit: &StepData| {
            let is_new = unit.start.midpoint(unit.end) >= self.reached;
            self.reached = if is_new { unit.end } else { self.reached };
            is_new
        };
        units.into_iter().filter(is_new).collect()
    }
}
