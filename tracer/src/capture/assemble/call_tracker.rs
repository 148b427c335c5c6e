//! Follows the entries and exits of all threads, and acts on the role of each probed function.
//!
//! Entries and exits must come in order of time. Each one goes to its thread, to the task queue and to the
//! step finder, as its role says. When probe events are lost, the caller closes all that is open, with
//! inferred ends.

use foldhash::HashMap;
use tracer_analysis::model::event::{Entry, Exit, ExitSeen, ProbeRole};
use tracer_analysis::model::{Name, StepRule, Time, Track};

use super::enclosing_calls::{CollectiveCall, EnclosingCall};
use super::step_finder::{FallbackMarker, StepEnd, StepFinder};
use super::task_queue::{TaskQueue, is_collective};
use super::thread_calls::{HostCall, ThreadCalls};

/// All that is known from the probed calls of a process.
#[derive(Clone)]
pub struct CallTracker {
    threads: HashMap<u32, ThreadCalls>,
    last_serial: u64,
    /// Operators are no longer followed through the task queue.
    has_calibration_ended: bool,
    pub queue: TaskQueue,
    pub steps: StepFinder,
    /// The calls that have ended. The owner empties it after each event.
    pub finished: Vec<HostCall>,
}

impl CallTracker {
    pub fn new(rule: StepRule) -> Self {
        Self {
            threads: HashMap::default(),
            last_serial: 0,
            has_calibration_ended: false,
            queue: TaskQueue::default(),
            steps: StepFinder::new(rule),
            finished: Vec::new(),
        }
    }

    pub fn name_thread(&mut self, tid: u32, name: Name) {
        self.threads
            .entry(tid)
            .or_insert_with(|| ThreadCalls::new(tid, name));
    }

    pub fn track(&self, tid: u32) -> Track {
        match self.threads.get(&tid) {
            Some(thread) => thread.track.clone(),
            None => Track::Thread {
                id: tid,
                name: "".into(),
            },
        }
    }

    pub fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    pub fn enter(&mut self, entry: Entry) {
        let serial = self.next_serial();
        if self.ignores(&entry) {
            return;
        }
        let Entry {
            time,
            tid,
            role,
            exit,
            ..
        } = entry;
        let thread = self
            .threads
            .entry(tid)
            .or_insert_with(|| ThreadCalls::new(tid, "".into()));
        thread.unwind_to(&entry, &mut self.finished);
        if thread.is_forwarding(&entry) {
            return;
        }
        if offer_as_step_end(&mut self.steps, &entry) {
            thread.ends_steps = true;
            self.queue.progress.watch(StepEnd { time, tid });
        }
        // These two are not slices.
        if matches!(role, ProbeRole::Scaler | ProbeRole::Skip) {
            return;
        }

        let mut open = thread.new_call(entry, serial);
        match role {
            ProbeRole::RangeOpen | ProbeRole::MarkerOpen => {
                return self.open_range(tid, role, open.call, exit);
            }
            ProbeRole::RangeClose | ProbeRole::MarkerClose => return self.close_range(tid, role, time),
            ProbeRole::NameNext => {
                thread.next_name = Some(open.call.slice.name);
                return;
            }
            ProbeRole::Sequence => {
                thread.sequence_args = open.call.slice.args.into_vec();
                return;
            }
            ProbeRole::Backward => {
                self.steps.on_backward_started();
                self.queue.progress.begin_closing();
            }
            ProbeRole::Drain => self.queue.on_drained(tid, time),
            ProbeRole::Enqueue | ProbeRole::SequenceAndEnqueue => {
                thread.enqueue(&mut self.queue, tid, &mut open)
            }
            // One collective can be made of another, as a barrier is of an all-reduce. Only the outer one was
            // enqueued.
            ProbeRole::Collective if thread.is_inside(ProbeRole::Collective) => {}
            ProbeRole::Operator | ProbeRole::Collective => thread.dequeue(&mut self.queue, tid, &mut open),
            ProbeRole::GroupStart => thread.enclosing_calls.start_group(),
            ProbeRole::GroupEnd => open.enqueued = thread.enclosing_calls.end_group(),
            ProbeRole::Call
            | ProbeRole::Launch
            | ProbeRole::Replay
            | ProbeRole::Profiler
            | ProbeRole::Task => {}
            ProbeRole::Gradient | ProbeRole::Graph | ProbeRole::Jit | ProbeRole::Scaler | ProbeRole::Skip => {
            }
        }
        thread.push(open, &mut self.finished);
    }

    /// Operators count until calibration ends. Whatever else a calibration probe reports never counts.
    fn ignores(&self, entry: &Entry) -> bool {
        let is_of_operator = matches!(
            entry.role,
            ProbeRole::Enqueue | ProbeRole::NameNext | ProbeRole::Operator
        ) && !is_collective(&entry.name);
        if is_of_operator {
            self.has_calibration_ended
        } else {
            entry.is_calibration
        }
    }

    pub fn exit(&mut self, exit: Exit) {
        if let Some(thread) = self.threads.get_mut(&exit.tid) {
            thread.exit(exit, &mut self.finished);
        }
    }

    fn open_range(&mut self, tid: u32, role: ProbeRole, range: HostCall, exit: ExitSeen) {
        let Some(thread) = self.threads.get_mut(&tid) else {
            return;
        };
        let start = range.slice.start;
        if range.slice.name.starts_with(StepRule::ENGINE_RANGE_PREFIX) {
            let end = StepEnd { time: start, tid };
            if self.steps.on_engine_range(&range.slice.name, end) {
                thread.ends_steps = true;
                // An engine's step closes with whatever it launched last, so all its steps count as closing alike.
                self.queue.progress.begin_closing();
                self.queue.progress.watch(end);
            }
        } else {
            self.steps.on_range_opened(&range.slice.name);
        }
        if self.steps.marks_steps(&range.slice.name) {
            self.queue.progress.begin_closing();
        }
        thread.open_range(role, range);
        if exit == ExitSeen::Never {
            let finished_before = self.finished.len();
            self.close_range(tid, role, start);
            if let Some(range) = self.finished.get_mut(finished_before) {
                range.slice.inferred.end = true;
            }
        }
    }

    fn close_range(&mut self, tid: u32, role: ProbeRole, time: Time) {
        let Some(thread) = self.threads.get_mut(&tid) else {
            return;
        };
        let open_ranges = thread.ranges_for(role);
        // With nothing open, the range began before the attach.
        let Some(mut range) = open_ranges.pop() else {
            return;
        };
        if range.slice.name.starts_with(StepRule::ENGINE_RANGE_PREFIX) {
            return;
        }
        range.slice.end = time.max(range.slice.start);

        let name = &range.slice.name;
        let marks_steps = |range: &HostCall| self.steps.marks_steps(&range.slice.name);
        let is_outermost_marker = marks_steps(&range) && !open_ranges.iter().any(marks_steps);
        let fallback = name
            .starts_with(FallbackMarker::ZERO_GRAD_RANGE)
            .then_some(FallbackMarker::ZeroGrad);
        let end = StepEnd { time, tid };
        if self.steps.on_range_closed(name, end)
            || self.steps.on_candidate(is_outermost_marker, fallback, end)
        {
            thread.ends_steps = true;
            self.queue.progress.watch(end);
        }
        self.finished.push(range);
    }

    /// Every entry and exit before `now` has come.
    pub fn advance(&mut self, now: Time) {
        let mut open_ranges = self.threads.values().flat_map(ThreadCalls::open_ranges);
        let in_marking_range = open_ranges.any(|range| self.steps.marks_steps(&range.slice.name));
        self.steps.advance(now, in_marking_range);
    }

    /// The time before which no further step can turn out to have ended, if every entry before `now` has
    /// come.
    pub fn steps_known_until(&self, now: Time) -> Time {
        self.steps.tentative_end().map_or(now, |end| end.min(now))
    }

    /// Closes every call and range, with an inferred end: when the capture ends, or when exits may have been
    /// lost.
    pub fn close_all(&mut self, time: Time) {
        self.close_calls(time);
        for thread in self.threads.values_mut() {
            thread.close_ranges(time, &mut self.finished);
        }
    }

    /// Closes every call, with an inferred end. Ranges stay open.
    pub fn close_calls(&mut self, time: Time) {
        for thread in self.threads.values_mut() {
            thread.close_calls(time, &mut self.finished);
        }
    }

    /// The calibration probes are about to be removed, so their open calls will see no exit.
    pub fn end_calibration(&mut self, time: Time) {
        self.has_calibration_ended = true;
        self.queue.forget_operators();
        for thread in self.threads.values_mut() {
            thread.end_calibration(time);
        }
    }

    /// The innermost operator, launch or collective that a thread was in at `time`.
    pub fn enclosing_call(&self, tid: u32, time: Time) -> Option<EnclosingCall> {
        self.threads.get(&tid)?.enclosing_calls.at(time).cloned()
    }

    /// Finds the call that issued the collective of this name which a thread launched at `time`.
    pub fn claim_collective(&mut self, tid: u32, name: &str, time: Time) -> Option<CollectiveCall> {
        self.threads
            .get_mut(&tid)?
            .enclosing_calls
            .claim_collective(name, time)
    }

    /// MSPTI has reported everything before `time`, so calls that ended earlier are no longer searched.
    pub fn forget_enclosing_calls_before(&mut self, time: Time) {
        for thread in self.threads.values_mut() {
            thread.enclosing_calls.forget_before(time);
        }
    }
}

/// Shows an entry to the step finder. Returns whether a step may end there.
fn offer_as_step_end(steps: &mut StepFinder, entry: &Entry) -> bool {
    let end = StepEnd {
        time: entry.time,
        tid: entry.tid,
    };
    let fallback = match entry.role {
        ProbeRole::Scaler => return steps.on_loss_scaler(end),
        ProbeRole::Skip => return steps.on_skipped_update(end),
        ProbeRole::Gradient => Some(FallbackMarker::Gradient),
        ProbeRole::Graph => Some(FallbackMarker::Graph),
        ProbeRole::Jit => Some(FallbackMarker::Jit),
        _ => None,
    };
    let is_marker =
        entry.ends_step || (entry.role == ProbeRole::Backward && steps.marks_steps(StepRule::BACKWARD));
    steps.on_candidate(is_marker, fallback, end)
}
