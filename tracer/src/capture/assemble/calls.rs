//! Pairs each thread's entries and exits into slices.
//!
//! An exit belongs to the open calls that were entered with its stack pointer. An exception gives no exit, so a
//! call is closed, with an inferred end, when its thread is next seen outside it.

use foldhash::HashMap;
use tracer_analysis::model::event::{Entry, Exit, ExitSeen, Role};
use tracer_analysis::model::{Arg, Name, Slice, StepRule, Time, Track, key};

use super::hosts::{Host, Hosts};
use super::queue::{Enqueued, TaskQueue, is_collective};
use super::steps::{Boundary, Steps, Substitute};

/// Deeper than any real nesting: what lies below was never closed.
const MAX_DEPTH: usize = 512;

/// A finished host slice.
#[derive(Debug)]
pub struct Call {
    pub slice: Slice,
    pub serial: u64,
    /// When the framework asked for it, which decides its step: the time of its enqueue, if it had one.
    pub issued: Time,
    /// The serial number of its enqueue.
    pub cause: Option<u64>,
    pub is_replay: bool,
    pub is_calibration: bool,
}

struct Open {
    call: Call,
    role: Role,
    exit: ExitSeen,
    frame: u64,
    library: u32,
    returns_status: bool,
    enqueued: Option<Time>,
    /// The operator that it is, or lies inside, if its name is known.
    operator: Option<Name>,
    /// It has jumped to another function, whose return may or may not be probed.
    jumped_at: Option<Time>,
}

struct Thread {
    track: Track,
    open: Vec<Open>,
    /// Framework ranges, and mstx ranges: neither kind nests with the other, or with calls.
    ranges: [Vec<Call>; 2],
    next_name: Option<Name>,
    sequence: Vec<Arg>,
    /// A step has ended on it. If it is the queue's own thread, its tasks are in order with the steps as they run.
    ends_steps: bool,
    hosts: Hosts,
}

pub struct Calls {
    threads: HashMap<u32, Thread>,
    serial: u64,
    is_calibrated: bool,
    pub queue: TaskQueue,
    pub steps: Steps,
    pub finished: Vec<Call>,
}

impl Thread {
    fn new(id: u32, name: Name) -> Self {
        Self {
            track: Track::Thread { id, name },
            open: Vec::new(),
            ranges: Default::default(),
            next_name: None,
            sequence: Vec::new(),
            ends_steps: false,
            hosts: Hosts::default(),
        }
    }

    fn close_innermost(&mut self, time: Time, result: Option<u64>, finished: &mut Vec<Call>) {
        let Some(Open {
            mut call,
            returns_status,
            jumped_at,
            ..
        }) = self.open.pop()
        else {
            return;
        };
        call.slice.end = jumped_at
            .filter(|_| result.is_none())
            .unwrap_or(time)
            .max(call.slice.start);
        call.slice.inferred.end = result.is_none();
        if let Some(status) = result
            .map(|result| result as i32)
            .filter(|status| returns_status && *status != 0)
        {
            call.slice.set(key::STATUS, i64::from(status));
        }
        self.hosts.close(call.serial, time);
        finished.push(call);
    }

    fn abandon_while(&mut self, time: Time, finished: &mut Vec<Call>, is_gone: impl Fn(&Open) -> bool) {
        while self.open.last().is_some_and(&is_gone) {
            self.close_innermost(time, None, finished);
        }
    }
}

impl Calls {
    pub fn new(steps: Steps) -> Self {
        Self {
            threads: HashMap::default(),
            serial: 0,
            is_calibrated: false,
            queue: TaskQueue::default(),
            steps,
            finished: Vec::new(),
        }
    }

    pub fn name_thread(&mut self, tid: u32, name: Name) {
        self.threads.entry(tid).or_insert_with(|| Thread::new(tid, name));
    }

    pub fn track(&self, tid: u32) -> Track {
        self.threads.get(&tid).map_or(
            Track::Thread {
                id: tid,
                name: "".into(),
            },
            |thread| thread.track.clone(),
        )
    }

    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn enter(&mut self, entry: Entry) {
        let serial = self.next_serial();
        let Entry {
            time,
            tid,
            frame,
            role,
            exit,
            library,
            returns_status,
            is_calibration,
            ..
        } = entry;
        let is_operators =
            matches!(role, Role::Enqueue | Role::NameNext | Role::Operator) && !is_collective(&entry.name);
        if (is_operators && self.is_calibrated) || (!is_operators && is_calibration) {
            return;
        }
        let thread = self
            .threads
            .entry(tid)
            .or_insert_with(|| Thread::new(tid, "".into()));
        // A function that was jumped to shares its caller's frame. Any other call at this depth comes after it.
        thread.abandon_while(time, &mut self.finished, |open| {
            open.frame < frame || (open.frame == frame && !continues(open, &entry))
        });
        if thread
            .open
            .last()
            .is_some_and(|open| open.call.slice.name == entry.name && open.library != library)
        {
            return;
        }

        if matches!(role, Role::Scaler | Role::Skip) {
            let boundary = Boundary { time, tid };
            let may_end_step = match role {
                Role::Skip => self.steps.skipped(boundary),
                _ => self.steps.scaler_ran(boundary),
            };
            if may_end_step {
                thread.ends_steps = true;
                self.queue.passes.watch(boundary);
            }
            return;
        }
        let is_marker =
            entry.ends_step || (role == Role::Backward && self.steps.marks_steps(StepRule::BACKWARD));
        let substitute = match role {
            Role::Gradient => Some(Substitute::Gradient),
            Role::Graph => Some(Substitute::Graph),
            Role::Jit => Some(Substitute::Jit),
            _ => None,
        };
        if self.steps.passed(is_marker, substitute, Boundary { time, tid }) {
            thread.ends_steps = true;
            self.queue.passes.watch(Boundary { time, tid });
        }
        let mut slice = Slice::new(entry.category, entry.name, thread.track.clone(), time, time);
        slice.args = entry.args.into();
        let enqueued = thread.open.last().and_then(|outer| outer.enqueued);
        let call = Call {
            slice,
            serial,
            issued: enqueued.unwrap_or(time),
            cause: None,
            is_replay: role == Role::Replay,
            is_calibration,
        };
        let operator = thread.open.last().and_then(|outer| outer.operator.clone());
        let mut open = Open {
            call,
            role,
            exit,
            frame,
            library,
            returns_status,
            enqueued,
            operator,
            jumped_at: None,
        };
        match role {
            Role::RangeOpen | Role::MarkerOpen => {
                return self.open_range(tid, role, open.call, exit != ExitSeen::Never);
            }
            Role::RangeClose | Role::MarkerClose => return self.close_range(tid, role, time),
            Role::NameNext => return thread.next_name = Some(open.call.slice.name),
            Role::Sequence => return thread.sequence = open.call.slice.args.into_vec(),
            Role::Backward => {
                self.steps.backward_started();
                self.queue.passes.begin_closing();
            }
            Role::Drain => self.queue.drained(tid, time),
            Role::Enqueue | Role::SequenceAndEnqueue => enqueue(&mut self.queue, thread, tid, &mut open),
            // One collective can be made of another, as a barrier is of an all-reduce.
            Role::Collective if thread.open.iter().any(|outer| outer.role == role) => {}
            Role::Operator | Role::Collective => dequeue(&mut self.queue, thread, tid, &mut open),
            Role::Call | Role::Launch | Role::Replay | Role::Profiler | Role::Task => {}
            Role::GroupStart => thread.hosts.start_group(),
            Role::GroupEnd => open.enqueued = thread.hosts.end_group(),
            Role::Gradient | Role::Graph | Role::Jit | Role::Scaler | Role::Skip => {}
        }

        if exit == ExitSeen::Never {
            open.call.slice.inferred.end = matches!(role, Role::Backward | Role::Operator | Role::Collective);
            return self.finished.push(open.call);
        }
        let is_collective = |role| matches!(role, Role::Collective | Role::GroupEnd);
        if is_collective(role) || matches!(role, Role::Operator | Role::Launch | Role::Replay) {
            let slice = &open.call.slice;
            thread.hosts.open(Host {
                serial,
                role,
                name: slice
                    .text(key::KERNEL)
                    .or(is_collective(role).then_some(&slice.name))
                    .cloned(),
                operator: open.operator.clone(),
                enqueued: open.enqueued,
                in_collective: is_collective(role) || thread.open.iter().any(|it| is_collective(it.role)),
                start: time,
                end: Time::MAX,
            });
        }
        if thread.open.len() == MAX_DEPTH {
            thread.abandon_while(time, &mut self.finished, |_| true);
        }
        thread.open.push(open);
    }

    pub fn exit(
        &mut self,
        Exit {
            time,
            tid,
            frame,
            result,
        }: Exit,
    ) {
        let Some(thread) = self.threads.get_mut(&tid) else {
            return;
        };
        thread.abandon_while(time, &mut self.finished, |open| open.frame < frame);
        if result.is_none() {
            for open in thread
                .open
                .iter_mut()
                .rev()
                .take_while(|open| open.frame == frame)
            {
                open.jumped_at = Some(time);
            }
            return;
        }
        while thread.open.last().is_some_and(|open| open.frame == frame) {
            thread.close_innermost(time, result, &mut self.finished);
        }
    }

    fn open_range(&mut self, tid: u32, role: Role, call: Call, ends: bool) {
        let Some(thread) = self.threads.get_mut(&tid) else {
            return;
        };
        self.steps.range_opened(&call.slice.name);
        if self.steps.marks_steps(&call.slice.name) {
            self.queue.passes.begin_closing();
        }
        let ranges = &mut thread.ranges[usize::from(role == Role::MarkerOpen)];
        if ranges.len() == MAX_DEPTH {
            ranges.remove(0);
        }
        let time = call.slice.start;
        ranges.push(call);
        if !ends {
            self.close_range(tid, role, time);
            self.finished
                .last_mut()
                .into_iter()
                .for_each(|call| call.slice.inferred.end = true);
        }
    }

    /// A close with nothing open belongs to a range from before we came.
    fn close_range(&mut self, tid: u32, role: Role, time: Time) {
        let Some(thread) = self.threads.get_mut(&tid) else {
            return;
        };
        let ranges = &mut thread.ranges[usize::from(matches!(role, Role::MarkerOpen | Role::MarkerClose))];
        let Some(mut call) = ranges.pop() else { return };
        call.slice.end = time.max(call.slice.start);
        let marks_steps = |call: &Call| self.steps.marks_steps(&call.slice.name);
        let is_marker = marks_steps(&call) && !ranges.iter().any(marks_steps);
        let substitute = call
            .slice
            .name
            .starts_with(Substitute::ZERO_GRAD_RANGE)
            .then_some(Substitute::ZeroGrad);
        let is_told = self.steps.told(&call.slice.name, Boundary { time, tid });
        if is_told || self.steps.passed(is_marker, substitute, Boundary { time, tid }) {
            thread.ends_steps = true;
            self.queue.passes.watch(Boundary { time, tid });
        }
        self.finished.push(call);
    }

    pub fn advance(&mut self, now: Time) {
        let mut ranges = self
            .threads
            .values()
            .flat_map(|thread| thread.ranges.iter().flatten());
        let in_marking_range = ranges.any(|call| self.steps.marks_steps(&call.slice.name));
        self.steps.advance(now, in_marking_range);
    }

    /// Ends everything that is open, with an inferred end: at the capture's end, or when exits may have been lost.
    pub fn close_all(&mut self, time: Time) {
        self.close_calls(time);
        for thread in self.threads.values_mut() {
            for mut call in thread.ranges.iter_mut().flat_map(std::mem::take) {
                (call.slice.end, call.slice.inferred.end) = (time.max(call.slice.start), true);
                self.finished.push(call);
            }
        }
    }

    /// The same, but ranges stay open.
    pub fn close_calls(&mut self, time: Time) {
        self.threads
            .values_mut()
            .for_each(|thread| thread.abandon_while(time, &mut self.finished, |_| true));
    }

    /// The probes that calibrate are about to go, so their open calls will see no exit.
    pub fn end_calibration(&mut self, time: Time) {
        self.is_calibrated = true;
        self.queue.forget_operators();
        for thread in self.threads.values_mut() {
            thread.open.retain(|open| !open.call.is_calibration);
            thread.hosts.close_operators(time);
        }
    }

    pub fn host_at(&self, tid: u32, time: Time) -> Option<Host> {
        self.threads.get(&tid)?.hosts.at(time).cloned()
    }

    /// See [`Hosts::claim_collective`].
    pub fn claim_collective(&mut self, tid: u32, name: &str, time: Time) -> Option<(Host, bool)> {
        self.threads.get_mut(&tid)?.hosts.claim_collective(name, time)
    }

    /// MSPTI has reported everything before `time`.
    pub fn forget_hosts_before(&mut self, time: Time) {
        self.threads
            .values_mut()
            .for_each(|thread| thread.hosts.forget_before(time));
    }
}

/// Whether `entry` is a function that `open` has jumped to, and not a later call from the same place.
fn continues(open: &Open, entry: &Entry) -> bool {
    open.exit == ExitSeen::Always || (open.library != entry.library && open.call.slice.name == entry.name)
}

fn enqueue(queue: &mut TaskQueue, thread: &mut Thread, tid: u32, open: &mut Open) {
    let slice = &mut open.call.slice;
    if let Some(name) = thread.next_name.take() {
        slice.name = name;
    }
    // Its end is not probed, and a viewer draws thousands of instants as a heap of arrowheads.
    slice.end += 1;
    let name = (open.role == Role::Enqueue).then(|| slice.name.clone());
    if name.as_deref().is_some_and(is_collective) {
        slice.args.extend(thread.sequence.iter().cloned());
    }
    queue.push(Enqueued {
        time: slice.start,
        tid,
        name,
        call: open.call.serial,
        args: slice.args.to_vec(),
    });
}

fn dequeue(queue: &mut TaskQueue, thread: &mut Thread, tid: u32, open: &mut Open) {
    let slice = &mut open.call.slice;
    let name = match open.role {
        Role::Operator => thread.next_name.take(),
        _ => Some(slice.name.clone()),
    };
    let entry = queue.take(tid, name.as_deref(), slice.start);
    if let Some(name) = name.or_else(|| entry.as_ref().and_then(|(entry, _)| entry.name.clone())) {
        open.operator = (open.role == Role::Operator).then(|| name.clone());
        slice.name = name;
    }
    if let Some((entry, is_certain)) = entry {
        slice.args.extend(entry.args);
        slice.set(key::QUEUE_DELAY, slice.start - entry.time);
        slice.inferred.link = !is_certain;
        let issued = if thread.ends_steps {
            slice.start
        } else {
            entry.time
        };
        (open.enqueued, open.call.issued, open.call.cause) = (Some(issued), issued, Some(entry.call));
    }
}
