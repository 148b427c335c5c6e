//! Takes each event to the part that holds its kind, until its segment is sealed.
//!
//! The store has a fixed limit, whatever the job sends. Beyond it, finished calls and MSPTI's records are
//! dropped and counted as lost. Entries and exits are still followed, so that steps are still counted.

use std::ops::Range;

use tracer_analysis::model::event::{Api, Event, Loss, LossSource, ProbeRole, Task, Work};
use tracer_analysis::model::{Category, SECOND, Slice, StepRule, Time};

use super::call_tracker::CallTracker;
use super::held_calls::HeldCalls;
use super::launch_table::LaunchTable;
use super::losses::LossLog;
use super::markers::{IssuedSlice, MarkerJoiner};
use super::order_pairing::OrderPairing;
use super::sync_points::SyncPointCollector;
use super::thread_calls::HostCall;

/// The most calls, launches or kernels that are held. No step can have more.
const MAX_HELD: usize = 4_000_000;

/// All that is known from the events of the segments that are not yet sealed.
pub struct EventStore {
    pub calls: CallTracker,
    pub held_calls: HeldCalls,
    pub launches: LaunchTable,
    pub losses: LossLog,
    markers: MarkerJoiner,
    /// It is set where MSPTI's ids cannot join launches to kernels.
    pub order_pairing: Option<OrderPairing>,
    /// It is set while the window is held.
    pub sync_points: Option<SyncPointCollector>,
    /// When the device was recorded. The end is `Time::MAX` unless the recording broke off.
    pub device_recording: Option<Range<Time>>,
    /// Without probes, MSPTI's records stand for the copies that block.
    pub has_probes: bool,
}

impl EventStore {
    pub fn new(rule: StepRule) -> Self {
        Self {
            calls: CallTracker::new(rule),
            held_calls: HeldCalls::default(),
            launches: LaunchTable::default(),
            losses: LossLog::default(),
            markers: MarkerJoiner::default(),
            order_pairing: None,
            sync_points: None,
            device_recording: None,
            has_probes: true,
        }
    }

    /// A copy of all that is known from the probes, and of no record of MSPTI's.
    pub fn without_records(&self) -> Self {
        let mut launches = LaunchTable::default();
        launches.last_stale_id = self.launches.last_stale_id;
        launches.arrived_work_count = self.launches.arrived_work_count;
        Self {
            calls: self.calls.clone(),
            held_calls: self.held_calls.clone(),
            launches,
            losses: LossLog::default(),
            markers: MarkerJoiner::default(),
            order_pairing: None,
            sync_points: None,
            device_recording: self.device_recording.clone(),
            has_probes: self.has_probes,
        }
    }

    /// Takes one event. `now` is used only to date a loss.
    pub fn push(&mut self, event: Event, now: Time) {
        let is_full = self.launches.size().max(self.held_calls.count()) >= MAX_HELD;
        match event {
            Event::ThreadName { tid, name } => self.calls.name_thread(tid, name),
            Event::Entry(entry) => self.calls.enter(entry),
            Event::Exit(exit) => self.calls.exit(exit),
            Event::Loss(loss) => self.push_loss(loss),
            _ if is_full => self.count_overflow(LossSource::Agent, now),
            Event::Task(task) => self.push_task(task),
            Event::Api(record) => self.push_api(record),
            Event::Work(work) => self.push_work(work),
            Event::Marker(edge) => {
                let completed = self.markers.push(edge, |tid| self.calls.track(tid));
                self.hold_slices(completed);
            }
        }
        if is_full && !self.calls.finished.is_empty() {
            self.calls.finished.clear();
            self.count_overflow(LossSource::Probes, now);
        }
        self.hold_finished_calls();
    }

    fn push_loss(&mut self, loss: Loss) {
        if loss.source == LossSource::Probes {
            self.calls.close_all(loss.from);
            self.calls.queue.reset();
        }
        self.losses.add(loss);
    }

    fn count_overflow(&mut self, source: LossSource, now: Time) {
        self.losses.add(Loss {
            source,
            count: 1,
            from: now - SECOND,
            to: now,
        });
    }

    fn push_task(&mut self, task: Task) {
        if let Some(pairing) = &mut self.order_pairing {
            self.launches.push_api(pairing.launch_of(task), &mut self.calls);
        }
    }

    fn push_api(&mut self, record: Api) {
        if record.is_drain() {
            self.calls
                .queue
                .progress
                .on_drained(record.tid, record.start, Time::MIN, Vec::new);
        } else if !self.has_probes && record.is_blocking_copy() {
            let copy = self.call_for_record(record);
            self.hold(copy);
        } else if let Some(pairing) = &mut self.order_pairing {
            if let Some(record) = pairing.renumber_api(record) {
                self.launches.push_api(record, &mut self.calls);
            }
        } else if record.is_graph_replay() {
            self.push_replay(record);
        } else {
            self.launches.push_api(record, &mut self.calls);
        }
    }

    /// MSPTI's record of a graph replay is used only if no probe saw the call.
    fn push_replay(&mut self, record: Api) {
        let enclosing_call = self
            .calls
            .enclosing_call(record.tid, record.start.midpoint(record.end));
        if enclosing_call.is_none_or(|call| call.role != ProbeRole::Replay) {
            let mut replay = self.call_for_record(record);
            replay.is_replay = true;
            self.hold(replay);
        }
    }

    fn push_work(&mut self, mut work: Work) {
        if let Some(pairing) = &mut self.order_pairing {
            work = pairing.renumber_work(work);
        }
        if let Some(sync_points) = &mut self.sync_points {
            sync_points.on_work_ended(&work);
        }
        self.launches.push_work(work);
    }

    fn call_for_record(&mut self, record: Api) -> HostCall {
        let track = self.calls.track(record.tid);
        let slice = Slice::new(Category::Api, record.name, track, record.start, record.end);
        self.call_for_slice(IssuedSlice {
            issued: record.start,
            slice,
        })
    }

    fn call_for_slice(&mut self, IssuedSlice { issued, slice }: IssuedSlice) -> HostCall {
        HostCall {
            slice,
            serial: self.calls.next_serial(),
            issued,
            enqueue_serial: None,
            is_replay: false,
            is_calibration: false,
        }
    }

    /// Holds slices that come from no probe.
    pub fn hold_slices(&mut self, slices: impl IntoIterator<Item = IssuedSlice>) {
        for slice in slices {
            let call = self.call_for_slice(slice);
            self.hold(call);
        }
    }

    fn hold(&mut self, call: HostCall) {
        hold_call(call, &mut self.held_calls, &mut self.sync_points);
    }

    /// Holds the probed calls that have ended, except those that do not belong in the trace.
    pub fn hold_finished_calls(&mut self) {
        let has_mspti = self.device_recording.is_some();
        for call in self.calls.finished.drain(..) {
            // MSPTI reports markers itself, with their domains and their sides on the device.
            let is_duplicate = has_mspti && call.slice.category == Category::Marker;
            if !call.is_calibration && !is_duplicate {
                hold_call(call, &mut self.held_calls, &mut self.sync_points);
            }
        }
    }

    /// Ends every call, range and marker that is still open, at the window's end.
    pub fn close_all(&mut self, end: Time) {
        self.calls.close_all(end);
        self.hold_finished_calls();
        let open_markers = self.markers.close_all(end, |tid| self.calls.track(tid));
        self.hold_slices(open_markers);
    }
}

fn hold_call(call: HostCall, held_calls: &mut HeldCalls, sync_points: &mut Option<SyncPointCollector>) {
    if let Some(sync_points) = sync_points {
        sync_points.on_call_ended(&call);
    }
    held_calls.insert(call);
}
