//! Pairs one thread's entries and exits into slices.
//!
//! An exit belongs to the open calls that were entered with its stack pointer. An exception gives no exit, so
//! a call is also closed, with an inferred end, when its thread is next seen outside it.

use std::mem;

use tracer_analysis::model::event::{Entry, Exit, ExitSeen, ProbeRole};
use tracer_analysis::model::{Arg, Name, Slice, Time, Track, key};

use super::enclosing_calls::{EnclosingCall, EnclosingCalls, launches_collectives};
use super::task_queue::{MatchedTask, QueuedTask, TaskQueue, is_collective};

/// Deeper than any real nesting. A thread that reaches it has calls that were never closed.
const MAX_DEPTH: usize = 512;

/// A slice on the host, with what is needed to put it in a step and to link it.
#[derive(Clone, Debug)]
pub struct HostCall {
    pub slice: Slice,
    /// Numbers the calls of all threads, in the order of their entries.
    pub serial: u64,
    /// When the framework asked for the call, which decides its step. That is the time of its enqueue, if it
    /// had one.
    pub issued: Time,
    /// The serial number of its enqueue.
    pub enqueue_serial: Option<u64>,
    /// It replays a graph.
    pub is_replay: bool,
    /// It was probed only for calibration, and does not go in the trace.
    pub is_calibration: bool,
}

/// A call whose exit has not been seen yet.
#[derive(Clone)]
pub struct OpenCall {
    pub call: HostCall,
    /// When the task that the call belongs to was enqueued.
    pub enqueued: Option<Time>,
    role: ProbeRole,
    exit: ExitSeen,
    /// The stack pointer at the entry.
    frame: u64,
    library: u32,
    returns_status: bool,
    /// The operator that this call is, or lies inside, if its name is known.
    operator: Option<Name>,
    /// When it jumped to another function, whose return may or may not be probed.
    jumped_at: Option<Time>,
}

/// The open calls and ranges of one thread.
#[derive(Clone)]
pub struct ThreadCalls {
    pub track: Track,
    /// The name for the thread's next enqueue or operator.
    pub next_name: Option<Name>,
    /// The arguments for the collectives that the thread enqueues next, such as their sequence number.
    pub sequence_args: Vec<Arg>,
    /// A step has ended on this thread. If it also runs the queue's tasks, it runs each in the step that
    /// issued it.
    pub ends_steps: bool,
    pub enclosing_calls: EnclosingCalls,
    /// The outermost comes first.
    stack: Vec<OpenCall>,
    /// Framework ranges and mstx ranges nest neither with each other nor with calls, so each kind has its own
    /// stack.
    framework_ranges: Vec<HostCall>,
    mstx_ranges: Vec<HostCall>,
}

impl OpenCall {
    /// Whether `entry`, at the same stack pointer, is a function that this call has jumped to. Otherwise it
    /// is a later call from the same place.
    fn is_continued_by(&self, entry: &Entry) -> bool {
        self.exit == ExitSeen::Always || self.is_forwarded_to(entry)
    }

    /// Whether `entry` is the same function in another library.
    fn is_forwarded_to(&self, entry: &Entry) -> bool {
        self.library != entry.library && self.call.slice.name == entry.name
    }
}

impl ThreadCalls {
    pub fn new(id: u32, name: Name) -> Self {
        Self {
            track: Track::Thread { id, name },
            next_name: None,
            sequence_args: Vec::new(),
            ends_steps: false,
            enclosing_calls: EnclosingCalls::default(),
            stack: Vec::new(),
            framework_ranges: Vec::new(),
            mstx_ranges: Vec::new(),
        }
    }

    /// Closes the calls that the thread must have left to reach `entry`.
    pub fn unwind_to(&mut self, entry: &Entry, finished: &mut Vec<HostCall>) {
        // A function that was jumped to shares its caller's frame. Any other call at this depth comes after
        // the caller.
        self.abandon_while(entry.time, finished, |open| {
            open.frame < entry.frame || (open.frame == entry.frame && !open.is_continued_by(entry))
        });
    }

    /// Whether `entry` only passes the innermost call on to another library.
    pub fn is_forwarding(&self, entry: &Entry) -> bool {
        self.stack.last().is_some_and(|open| open.is_forwarded_to(entry))
    }

    pub fn is_inside(&self, role: ProbeRole) -> bool {
        self.stack.iter().any(|open| open.role == role)
    }

    /// Makes the call for an entry. It inherits the task and the operator of the call that it lies inside.
    pub fn new_call(&self, entry: Entry, serial: u64) -> OpenCall {
        let outer = self.stack.last();
        let enqueued = outer.and_then(|outer| outer.enqueued);
        let mut slice = Slice::new(
            entry.category,
            entry.name,
            self.track.clone(),
            entry.time,
            entry.time,
        );
        slice.args = entry.args.into();
        OpenCall {
            call: HostCall {
                slice,
                serial,
                issued: enqueued.unwrap_or(entry.time),
                enqueue_serial: None,
                is_replay: entry.role == ProbeRole::Replay,
                is_calibration: entry.is_calibration,
            },
            enqueued,
            role: entry.role,
            exit: entry.exit,
            frame: entry.frame,
            library: entry.library,
            returns_status: entry.returns_status,
            operator: outer.and_then(|outer| outer.operator.clone()),
            jumped_at: None,
        }
    }

    /// Keeps a call until its exit. A call whose exit is never reported is finished at once.
    pub fn push(&mut self, mut open: OpenCall, finished: &mut Vec<HostCall>) {
        let role = open.role;
        if open.exit == ExitSeen::Never {
            open.call.slice.inferred.end = matches!(
                role,
                ProbeRole::Backward | ProbeRole::Operator | ProbeRole::Collective
            );
            finished.push(open.call);
            return;
        }
        if launches_collectives(role)
            || matches!(role, ProbeRole::Operator | ProbeRole::Launch | ProbeRole::Replay)
        {
            self.enclosing_calls.open(self.to_enclosing_call(&open));
        }
        if self.stack.len() == MAX_DEPTH {
            self.close_calls(open.call.slice.start, finished);
        }
        self.stack.push(open);
    }

    fn to_enclosing_call(&self, open: &OpenCall) -> EnclosingCall {
        let slice = &open.call.slice;
        let is_collective = launches_collectives(open.role);
        let name = slice.text(key::KERNEL).or(is_collective.then_some(&slice.name));
        EnclosingCall {
            serial: open.call.serial,
            role: open.role,
            name: name.cloned(),
            operator: open.operator.clone(),
            enqueued: open.enqueued,
            in_collective: is_collective || self.stack.iter().any(|outer| launches_collectives(outer.role)),
            start: slice.start,
            end: Time::MAX,
        }
    }

    pub fn exit(&mut self, exit: Exit, finished: &mut Vec<HostCall>) {
        self.abandon_while(exit.time, finished, |open| open.frame < exit.frame);
        let is_jump = exit.result.is_none();
        if is_jump {
            for open in self
                .stack
                .iter_mut()
                .rev()
                .take_while(|open| open.frame == exit.frame)
            {
                open.jumped_at = Some(exit.time);
            }
            return;
        }
        while self.stack.last().is_some_and(|open| open.frame == exit.frame) {
            self.close_innermost(exit.time, exit.result, finished);
        }
    }

    /// With no `result`, the call's return was not seen, and its end is inferred.
    fn close_innermost(&mut self, time: Time, result: Option<u64>, finished: &mut Vec<HostCall>) {
        let Some(open) = self.stack.pop() else { return };
        let mut call = open.call;
        let end = match result {
            Some(_) => time,
            None => open.jumped_at.unwrap_or(time),
        };
        call.slice.end = end.max(call.slice.start);
        call.slice.inferred.end = result.is_none();
        let status = result.unwrap_or(0) as i32;
        if open.returns_status && status != 0 {
            call.slice.set(key::STATUS, i64::from(status));
        }
        self.enclosing_calls.close(call.serial, time);
        finished.push(call);
    }

    /// Closes calls from the inside out, with inferred ends, as long as `has_been_left` holds.
    fn abandon_while(
        &mut self,
        time: Time,
        finished: &mut Vec<HostCall>,
        has_been_left: impl Fn(&OpenCall) -> bool,
    ) {
        while self.stack.last().is_some_and(&has_been_left) {
            self.close_innermost(time, None, finished);
        }
    }

    /// Closes every open call, with an inferred end.
    pub fn close_calls(&mut self, time: Time, finished: &mut Vec<HostCall>) {
        self.abandon_while(time, finished, |_| true);
    }

    /// Drops the open calls of the calibration probes, whose exits will not be seen.
    pub fn end_calibration(&mut self, time: Time) {
        self.stack.retain(|open| !open.call.is_calibration);
        self.enclosing_calls.close_operators(time);
    }

    /// The open ranges of the kind that an entry with this role opens or closes. The outermost comes first.
    pub fn ranges_for(&mut self, role: ProbeRole) -> &mut Vec<HostCall> {
        match role {
            ProbeRole::MarkerOpen | ProbeRole::MarkerClose => &mut self.mstx_ranges,
            _ => &mut self.framework_ranges,
        }
    }

    pub fn open_range(&mut self, role: ProbeRole, range: HostCall) {
        let ranges = self.ranges_for(role);
        if ranges.len() == MAX_DEPTH {
            ranges.remove(0);
        }
        ranges.push(range);
    }

    pub fn open_ranges(&self) -> impl Iterator<Item = &HostCall> {
        self.framework_ranges.iter().chain(&self.mstx_ranges)
    }

    /// Closes every open range, with an inferred end.
    pub fn close_ranges(&mut self, time: Time, finished: &mut Vec<HostCall>) {
        let framework_ranges = mem::take(&mut self.framework_ranges);
        let mstx_ranges = mem::take(&mut self.mstx_ranges);
        for mut range in framework_ranges.into_iter().chain(mstx_ranges) {
            range.slice.end = time.max(range.slice.start);
            range.slice.inferred.end = true;
            finished.push(range);
        }
    }

    /// Adds to `queue` the task that `open` enqueues.
    pub fn enqueue(&mut self, queue: &mut TaskQueue, tid: u32, open: &mut OpenCall) {
        let slice = &mut open.call.slice;
        if let Some(name) = self.next_name.take() {
            slice.name = name;
        }
        // An enqueue's end is not probed. It gets a length, because a viewer draws thousands of instants
        // unreadably.
        slice.end += 1;
        let name = (open.role == ProbeRole::Enqueue).then(|| slice.name.clone());
        if name.as_deref().is_some_and(is_collective) {
            slice.args.extend(self.sequence_args.iter().cloned());
        }
        queue.push(QueuedTask {
            time: slice.start,
            tid,
            name,
            enqueue_serial: open.call.serial,
            args: slice.args.to_vec(),
        });
    }

    /// Takes from `queue` the task that `open` runs, and gives `open` that task's name, arguments and issue
    /// time.
    pub fn dequeue(&mut self, queue: &mut TaskQueue, tid: u32, open: &mut OpenCall) {
        let slice = &mut open.call.slice;
        let own_name = match open.role {
            ProbeRole::Operator => self.next_name.take(),
            _ => Some(slice.name.clone()),
        };
        let matched = queue.take(tid, own_name.as_deref(), slice.start);
        if let Some(name) = own_name.or_else(|| matched.as_ref()?.task.name.clone()) {
            open.operator = (open.role == ProbeRole::Operator).then(|| name.clone());
            slice.name = name;
        }
        let Some(MatchedTask { task, is_certain }) = matched else {
            return;
        };
        slice.args.extend(task.args);
        slice.set(key::QUEUE_DELAY, slice.start - task.time);
        slice.inferred.link = !is_certain;
        let issued = if self.ends_steps { slice.start } else { task.time };
        open.enqueued = Some(issued);
        open.call.issued = issued;
        open.call.enqueue_serial = Some(task.enqueue_serial);
    }
}
