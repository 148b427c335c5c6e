//! Collects the sync points by which the ranks agree to open their windows at the same step.
//!
//! A sync point is a collective or a step's end, with the step in which this rank saw it. It is given out
//! only when that step is sure. Whatever exceeds the limits here is dropped, since later steps give further
//! sync points.

use tracer_analysis::align::{SyncPoint, SyncPointFinder};
use tracer_analysis::model::event::{Work, WorkKind};
use tracer_analysis::model::{Name, Time, key};

use super::held_calls::HeldCalls;
use super::launch_table::LaunchTable;
use super::markers::IssuedSlice;
use super::thread_calls::HostCall;

/// How many calls, and how many collectives, may wait for their step to be sure.
const MAX_WAITING: usize = 1 << 16;
/// How many ends of steps are remembered.
const MAX_STEP_ENDS: usize = 1 << 12;

/// A collective that has ended on the device.
struct EndedCollective {
    id: u64,
    name: Name,
    communicator: Name,
    end: Time,
}

/// Turns calls, collectives and the ends of steps into sync points, while the window is held.
#[derive(Default)]
pub struct SyncPointCollector {
    finder: SyncPointFinder,
    /// The newest ends of steps since the origin. Until the origin is chosen, it has all ends.
    step_ends: Vec<Time>,
    /// How many ends since the origin have been removed from the front of `step_ends`.
    forgotten_ends: u64,
    /// How many of `step_ends` have been dealt with.
    handled_ends: usize,
    /// Host calls of collectives that have a sequence number.
    calls: Vec<IssuedSlice>,
    collectives: Vec<EndedCollective>,
}

/// How far a capture has got in counting its steps.
#[derive(Clone, Copy)]
pub struct CountingState {
    pub origin: Time,
    /// Whatever was issued before this time is sure of its step.
    pub steps_known_until: Time,
    pub is_armed: bool,
}

impl SyncPointCollector {
    pub fn on_step_ended(&mut self, time: Time) {
        self.step_ends.push(time);
    }

    pub fn on_call_ended(&mut self, call: &HostCall) {
        if self.calls.len() < MAX_WAITING && SyncPointFinder::is_numbered_call(&call.slice) {
            self.calls.push(IssuedSlice {
                issued: call.issued,
                slice: call.slice.clone(),
            });
        }
    }

    pub fn on_work_ended(&mut self, work: &Work) {
        if let WorkKind::Collective(details) = &work.kind
            && self.collectives.len() < MAX_WAITING
        {
            self.collectives.push(EndedCollective {
                id: work.id,
                name: work.name.clone(),
                communicator: details.communicator.clone(),
                end: work.end,
            });
        }
    }

    /// Returns the sync points of all that has become sure of its step since the last call.
    pub fn take(
        &mut self,
        counting: CountingState,
        launches: &LaunchTable,
        held_calls: &HeldCalls,
    ) -> Vec<SyncPoint> {
        self.step_ends.retain(|end| *end >= counting.origin);
        self.add_calls(counting);
        self.add_collectives(counting, launches, held_calls);
        // Ranks come to a distant window from different counts, so only the steps near the window are of use.
        if counting.is_armed {
            self.add_steps();
        }

        let surplus = self.step_ends.len().saturating_sub(MAX_STEP_ENDS);
        self.step_ends.drain(..surplus);
        self.forgotten_ends += surplus as u64;
        self.handled_ends = self.step_ends.len();
        self.finder.take()
    }

    fn add_calls(&mut self, counting: CountingState) {
        let is_sure = |call: &mut IssuedSlice| call.issued < counting.steps_known_until;
        let sure_calls: Vec<IssuedSlice> = self.calls.extract_if(.., is_sure).collect();
        for call in sure_calls {
            if let Some(step) = self.step_at(call.issued, counting.origin) {
                self.finder.add_call(step, &call.slice);
            }
        }
    }

    fn add_collectives(&mut self, counting: CountingState, launches: &LaunchTable, held_calls: &HeldCalls) {
        let is_sure = |collective: &mut EndedCollective| {
            launches
                .get(collective.id)
                .is_none_or(|launch| launch.issued < counting.steps_known_until)
        };
        let sure_collectives: Vec<EndedCollective> = self.collectives.extract_if(.., is_sure).collect();
        for EndedCollective {
            id,
            name,
            communicator,
            end,
        } in sure_collectives
        {
            let Some(launch) = launches.get(id) else { continue };
            let Some(step) = self.step_at(launch.issued, counting.origin) else {
                continue;
            };
            let call = launch
                .enclosing_call
                .as_ref()
                .and_then(|call| held_calls.get(launch.issued, call.serial));
            let sequence = call.and_then(|call| call.slice.number(key::SEQUENCE));
            self.finder
                .add_collective(step, &name, &communicator, sequence, end);
        }
    }

    fn add_steps(&mut self) {
        // The first end is left out, because the start of its step is not known.
        for index in self.handled_ends.max(1)..self.step_ends.len() {
            let step = self.forgotten_ends + index as u64;
            self.finder
                .add_step(step, self.step_ends[index - 1], self.step_ends[index]);
        }
    }

    /// The step that was under way at `time`, if that is still known.
    fn step_at(&self, time: Time, origin: Time) -> Option<u64> {
        let ended = self.step_ends.partition_point(|end| *end <= time);
        let is_known = time >= origin && (ended > 0 || self.forgotten_ends == 0);
        is_known.then(|| self.forgotten_ends + ended as u64)
    }
}
