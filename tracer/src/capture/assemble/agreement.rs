//! The assembler's part in opening the window at the same step as other ranks: it gives marks until it is told where.

use tracer_analysis::align::{SyncPoint, SyncPointFinder};
use tracer_analysis::model::event::{Work, WorkKind};
use tracer_analysis::model::{Name, Slice, Time, key};

use super::Assembler;
use super::calls::Call;
use super::steps::Boundary;

/// What waits to be given its step cannot grow beyond this.
const CAPACITY: usize = 1 << 16;

#[derive(Default)]
pub struct SyncPointCollector {
    marks: SyncPointFinder,
    /// The ends of steps since the origin, or all of them until that is chosen, less the first `forgotten`.
    ends: Vec<Time>,
    forgotten: u64,
    /// How many of `ends` have been made marks of.
    marked_ends: usize,
    calls: Vec<(Time, Slice)>,
    /// Correlation id, name, communicator and end.
    collectives: Vec<(u64, Name, Name, Time)>,
}

impl SyncPointCollector {
    pub fn step_ended(&mut self, boundary: Boundary) {
        self.ends.push(boundary.time);
    }

    pub fn call_ended(&mut self, call: &Call) {
        if self.calls.len() < CAPACITY && SyncPointFinder::is_numbered_call(&call.slice) {
            self.calls.push((call.issued, call.slice.clone()));
        }
    }

    pub fn work_ended(&mut self, work: &Work) {
        if let WorkKind::Collective { communicator, .. } = &work.kind
            && self.collectives.len() < CAPACITY
        {
            self.collectives
                .push((work.id, work.name.clone(), communicator.clone(), work.end));
        }
    }

    /// The step in which something was issued, if that is still known.
    fn step_at(&self, time: Time, origin: Time) -> Option<u64> {
        let ended = self.ends.partition_point(|end| *end <= time);
        (time >= origin && (ended > 0 || self.forgotten == 0)).then(|| self.forgotten + ended as u64)
    }
}

impl Assembler {
    /// The window will not open until [`Self::release`].
    pub fn hold(&mut self) {
        self.window.hold();
        self.clues = Some(SyncPointCollector::default());
    }

    pub fn is_held(&self) -> bool {
        self.clues.is_some()
    }

    /// See [`super::window::Window::release`].
    pub fn release(&mut self, shift: i64, not_before: Option<Time>) {
        if self.clues.take().is_some() {
            self.window.release(shift, not_before);
        }
    }

    /// The marks of whatever is by now sure of its step.
    pub fn take_marks(&mut self) -> Vec<SyncPoint> {
        let sure_until = self.calls.steps.tentative().unwrap_or(Time::MAX).min(self.now);
        let (Some(clues), Some(origin)) = (&mut self.clues, self.window.origin()) else {
            return Vec::new();
        };
        clues.ends.retain(|end| *end >= origin);

        for (issued, slice) in clues
            .calls
            .extract_if(.., |(issued, _)| *issued < sure_until)
            .collect::<Vec<_>>()
        {
            clues
                .step_at(issued, origin)
                .into_iter()
                .for_each(|step| clues.marks.add_call(step, &slice));
        }
        let is_sure = |id: u64| {
            self.launches
                .get(id)
                .is_none_or(|launch| launch.issued < sure_until)
        };
        for (id, name, communicator, end) in clues
            .collectives
            .extract_if(.., |it| is_sure(it.0))
            .collect::<Vec<_>>()
        {
            let Some(launch) = self.launches.get(id) else {
                continue;
            };
            let call = launch
                .host
                .as_ref()
                .and_then(|host| self.waiting.get(&(launch.issued, host.serial)));
            let sequence = call.and_then(|call| call.slice.number(key::SEQUENCE));
            if let Some(step) = clues.step_at(launch.issued, origin) {
                clues
                    .marks
                    .add_collective(step, &name, &communicator, sequence, end);
            }
        }
        // Ranks come to a far window from different counts, so only what is near it tells anything.
        let first_unmarked = if self.armed_at.is_some() {
            clues.marked_ends.max(1)
        } else {
            usize::MAX
        };
        for index in first_unmarked..clues.ends.len() {
            clues.marks.add_step(
                clues.forgotten + index as u64,
                clues.ends[index - 1],
                clues.ends[index],
            );
        }

        let surplus = clues.ends.len().saturating_sub(CAPACITY / 16);
        clues.ends.drain(..surplus);
        (clues.forgotten, clues.marked_ends) = (clues.forgotten + surplus as u64, clues.ends.len());
        clues.marks.take()
    }
}
