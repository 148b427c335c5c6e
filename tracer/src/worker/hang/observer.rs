//! Observes the threads of one process: where each is, and whether the one that trains moves.

use anyhow::Result;
use tracer_analysis::model::snapshot::{COLLECTIVES_FILE, EngineState, ThreadActivity, ThreadSnapshot};
use tracer_analysis::model::{Frame, MICROSECOND, Role, Time};

use super::source_line;
use crate::sources::engine_state::{self, EngineThread};
use crate::sources::stacks::native::StackSnapshot;
use crate::sources::stacks::{NativeStackReader, PythonReader};
use crate::sources::system_call::SystemCall;
use crate::sources::threads::{AUTOGRAD_THREAD, Thread, ThreadUsage};
use crate::target::{Bytes, Maps, Process};

/// How much of a thread's stack is read.
const MAX_STACK_BYTES: usize = 128 << 10;
/// How long to wait for the registers of a thread that is ready to run.
const RUNNABLE_THREAD_TIMEOUT_MS: u8 = 30;
/// A thread that runs for longer than this each time it wakes is doing work, and not just polling.
const MAX_POLL_TIME: Time = 400 * MICROSECOND;
/// What holds in this share of the samples is taken to hold throughout. A thread that polls is sometimes caught awake.
const MAJORITY_PERCENT: usize = 80;

/// A process that is being observed. Only one of its threads is sampled.
pub(super) struct ProcessObserver {
    pub process: Process,
    native: NativeStackReader,
    /// `None` in a process with no Python.
    python: Option<Result<PythonReader>>,
    /// `None` in a process that is not part of an engine.
    pub role: Option<Role>,
    threads_at_start: Vec<ThreadAtStart>,
    samples: Vec<Sample>,
}

/// The thread that does a process's work, and where it was when it was chosen.
pub(super) struct TrainingThread {
    pub thread: Thread,
    pub snapshot: ThreadSnapshot,
}

struct ThreadAtStart {
    thread: Thread,
    usage: ThreadUsage,
}

/// Where the sampled thread was at one moment.
struct Sample {
    python_frames: Vec<Frame>,
    is_in_system_call: bool,
    /// No thread of an engine's process had work.
    has_no_work: bool,
}

#[derive(Default)]
struct PythonStack {
    frames: Vec<Frame>,
    /// The other rank, if the thread is in a `send` or a `recv`.
    peer: Option<u32>,
}

impl ProcessObserver {
    pub fn start(process: Process, role: Option<Role>) -> Result<Self> {
        let maps = Maps::read(&process)?;
        let python = PythonReader::is_in(&process, &maps).then(|| PythonReader::open(&process, &maps));
        let threads = Thread::all(&process).into_iter();
        let with_usage = |thread: Thread| ThreadAtStart {
            usage: thread.usage(&process).unwrap_or_default(),
            thread,
        };
        Ok(Self {
            native: NativeStackReader::new(&process, maps),
            python,
            role,
            threads_at_start: threads.map(with_usage).collect(),
            samples: Vec::new(),
            process,
        })
    }

    pub fn maps(&self) -> &Maps {
        self.native.maps()
    }

    /// Why there are no Python stacks, in a process that has Python.
    pub fn python_error(&self) -> Option<&anyhow::Error> {
        self.python.as_ref()?.as_ref().err()
    }

    fn python_stack(&mut self, thread: &Thread) -> PythonStack {
        let Some(Ok(python)) = &mut self.python else {
            return PythonStack::default();
        };
        let states = python
            .threads()
            .into_iter()
            .filter(|(tid, _)| *tid == thread.inner_tid);
        let calls = states
            .filter_map(|(_, state)| python.calls(state))
            .max_by_key(Vec::len)
            .unwrap_or_default();
        // The peer is the second argument.
        let transfer = calls.iter().find(|call| is_send_or_recv(&call.frame));
        let peer = transfer.and_then(|call| python.number(*python.locals(call).get(1)?));
        PythonStack {
            peer: peer.map(|peer| peer as u32),
            frames: calls.into_iter().map(|call| call.frame).collect(),
        }
    }

    fn snapshot(&mut self, thread: &Thread) -> ThreadSnapshot {
        let (snapshot, _) = self.snapshot_with_stack(thread);
        snapshot
    }

    /// Returns where a thread is now, and the raw bytes of its stack.
    pub fn snapshot_with_stack(&mut self, thread: &Thread) -> (ThreadSnapshot, Bytes) {
        let native = StackSnapshot::take(
            &self.process,
            thread.tid,
            MAX_STACK_BYTES,
            RUNNABLE_THREAD_TIMEOUT_MS,
        );
        let python = self.python_stack(thread);
        let mut snapshot = ThreadSnapshot {
            pid: self.process.pid(),
            tid: thread.tid,
            name: thread.name.clone(),
            state: thread.state,
            engine_state: (self.role.as_ref()).and_then(|role| engine_state::state_of(&python.frames, role)),
            python: python.frames,
            peer: python.peer,
            ..ThreadSnapshot::default()
        };
        let Some(native) = native else {
            return (snapshot, Bytes::default());
        };
        snapshot.blocked = native.call.map(|call| call.describe(&self.process));
        snapshot.native = self.native.stack(&native);
        (snapshot, native.stack)
    }

    /// Takes the process as a server's worker, if its main thread is in the loop of one.
    pub fn guess_role(&mut self) {
        if let Some(main) = Thread::read(&self.process, self.process.pid()) {
            self.role = engine_state::role_by_stack(&self.python_stack(&main).frames);
        }
    }

    fn engine_thread(&mut self) -> Option<EngineThread> {
        let python = self.python.as_mut()?.as_mut().ok()?;
        EngineThread::find(python, &self.process, self.role.as_ref()?)
    }

    /// Returns the main thread or the one that does an engine's work, unless that only waits for the backward pass or
    /// for another Python thread.
    pub fn training_thread(&mut self) -> Option<TrainingThread> {
        let mut threads = Thread::all(&self.process);
        let engine_tid = self.engine_thread().map(|thread| thread.inner_tid);
        let first = threads
            .iter()
            .position(|thread| Some(thread.inner_tid) == engine_tid);
        if threads.is_empty() {
            return None;
        }
        let main = self.candidate(threads.remove(first.unwrap_or(0)));
        let waits_for_backward = main
            .snapshot
            .native
            .iter()
            .any(|frame| frame.function.ends_with("Engine::execute"));
        let waits_for_thread = is_joining_a_thread(&main.snapshot);
        if !waits_for_backward && !waits_for_thread {
            return Some(main);
        }
        let is_waited_for = |other: &ThreadSnapshot| {
            if other.name.starts_with(AUTOGRAD_THREAD) {
                waits_for_backward
                    && (!other.python.is_empty() || other.is_waiting() || other.blocked.is_none())
            } else {
                waits_for_thread && other.python.iter().any(Frame::is_user_code)
            }
        };
        let best = threads
            .into_iter()
            .map(|thread| self.candidate(thread))
            .filter(|other| is_waited_for(&other.snapshot))
            .max_by_key(|other| (other.snapshot.is_waiting(), other.snapshot.python.len()));
        Some(best.unwrap_or(main))
    }

    fn candidate(&mut self, thread: Thread) -> TrainingThread {
        TrainingThread {
            snapshot: self.snapshot(&thread),
            thread,
        }
    }

    /// Notes where the thread is now. Every call must be for the same thread.
    pub fn sample(&mut self, thread: &Thread) {
        let state = self.engine_thread().and_then(|thread| thread.state);
        let sample = Sample {
            has_no_work: matches!(state, Some(EngineState::Idle | EngineState::Polling)),
            python_frames: self.python_stack(thread).frames,
            is_in_system_call: SystemCall::of(&self.process, thread.tid).is_some(),
        };
        self.samples.push(sample);
    }

    /// The CPU time and the wake-ups of the wanted threads together, since the observation began.
    pub fn usage_since_start(&self, is_wanted: impl Fn(&Thread) -> bool) -> ThreadUsage {
        let mut total = ThreadUsage::default();
        for ThreadAtStart {
            thread,
            usage: before,
        } in &self.threads_at_start
        {
            if is_wanted(thread)
                && let Some(now) = thread.usage(&self.process)
            {
                total.running += now.running - before.running;
                total.turns += now.turns.saturating_sub(before.turns);
            }
        }
        total
    }

    /// A snapshot of the sampled thread, with its activity and its line of source. Returns `None` if it has exited.
    pub fn final_snapshot(&mut self, thread: &Thread) -> Option<ThreadSnapshot> {
        let thread = Thread::read(&self.process, thread.tid)?;
        let is_blocked = self.is_majority(
            self.samples
                .iter()
                .filter(|sample| sample.is_in_system_call)
                .count(),
        );
        let is_in_one_place = self.is_majority(self.count_of_commonest_stack()?);
        let mut snapshot = self.snapshot(&thread);
        if is_blocked && snapshot.blocked.is_none() {
            // It was caught awake, which is not typical of it.
            snapshot = self.snapshot(&thread);
        }
        let usage = self.usage_since_start(|other| other.tid == thread.tid);
        let only_polls = usage.running <= MAX_POLL_TIME * usage.turns as Time;
        snapshot.activity = if is_in_one_place && is_blocked && only_polls {
            ThreadActivity::Stays { wakeups: usage.turns }
        } else if is_in_one_place && !is_blocked {
            ThreadActivity::Spins
        } else {
            ThreadActivity::Moves
        };
        self.judge_idleness(&mut snapshot);
        source_line::add_to(&mut snapshot, &self.process);
        Some(snapshot)
    }

    /// A process is idle only if no sample found it at work. One that was found both with and without work moves.
    fn judge_idleness(&self, snapshot: &mut ThreadSnapshot) {
        let idle_count = self.samples.iter().filter(|sample| sample.has_no_work).count();
        let seems_idle = matches!(
            snapshot.engine_state,
            Some(EngineState::Idle | EngineState::Polling)
        );
        if (idle_count > 0 || seems_idle) && !(idle_count == self.samples.len() && seems_idle) {
            snapshot.activity = ThreadActivity::Moves;
            snapshot.engine_state = Some(EngineState::Working);
        }
    }

    fn is_majority(&self, count: usize) -> bool {
        100 * count >= MAJORITY_PERCENT * self.samples.len()
    }

    /// Returns `None` if there are no samples.
    fn count_of_commonest_stack(&self) -> Option<usize> {
        let count_of = |sample: &Sample| {
            self.samples
                .iter()
                .filter(|other| other.python_frames == sample.python_frames)
                .count()
        };
        self.samples.iter().map(count_of).max()
    }
}

fn is_send_or_recv(frame: &Frame) -> bool {
    matches!(&*frame.function, "send" | "recv") && frame.file.ends_with(COLLECTIVES_FILE)
}

/// Whether the thread is in `Thread.join`, or at the end of the program waits for all other threads.
fn is_joining_a_thread(thread: &ThreadSnapshot) -> bool {
    let is_join = |frame: &Frame| frame.function.ends_with("join") || &*frame.function == "_shutdown";
    thread.is_in("/threading.py") && thread.python.iter().take(2).any(is_join)
}
