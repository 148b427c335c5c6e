//! Watches one process's threads.

use std::collections::BTreeMap;

use anyhow::Result;
use tracer_analysis::model::snapshot::{COLLECTIVES_FILE, ThreadActivity, ThreadSnapshot};
use tracer_analysis::model::{Frame, MICROSECOND, Time};

use crate::sources::stacks::native::Snapshot;
use crate::sources::stacks::{Native, Python};
use crate::sources::system_call::SystemCall;
use crate::sources::threads::{AUTOGRAD_THREAD, Thread, Usage};
use crate::target::{Bytes, Maps, Process};

const STACK_BYTES: usize = 128 << 10;
/// How long a thread that is ready to run is waited for, in milliseconds.
const PATIENCE: u8 = 30;
/// A thread that runs for longer each time that it wakes does more than look whether it may go on.
const LONGEST_CHECK: Time = 400 * MICROSECOND;

pub struct Watch {
    pub process: Process,
    pub native: Native,
    /// `None` in a process that has none.
    pub python: Option<Result<Python>>,
    /// By thread, as they were at the start.
    usages: BTreeMap<u32, (Thread, Usage)>,
    /// The Python stack of the watched thread each time, and whether it was in a system call.
    glances: Vec<(Vec<Frame>, bool)>,
}

impl Watch {
    pub fn start(process: Process) -> Result<Self> {
        let maps = Maps::read(&process)?;
        let python = Python::is_in(&process, &maps).then(|| Python::open(&process, &maps));
        let usages = Thread::all(&process)
            .into_iter()
            .map(|it| (it.tid, (it.clone(), it.usage(&process).unwrap_or_default())));
        Ok(Self {
            native: Native::new(&process, maps),
            python,
            usages: usages.collect(),
            glances: Vec::new(),
            process,
        })
    }

    /// With the peer of a `send` or a `recv` in it, which is their second argument.
    fn python_stack(&mut self, thread: &Thread) -> (Vec<Frame>, Option<u32>) {
        let Some(Ok(python)) = &mut self.python else {
            return Default::default();
        };
        let states = python
            .threads()
            .into_iter()
            .filter(|(tid, _)| *tid == thread.inner_tid);
        let calls = states
            .filter_map(|(_, state)| python.calls(state))
            .max_by_key(Vec::len)
            .unwrap_or_default();
        let transfer = calls.iter().find(|it| {
            ["send", "recv"].contains(&&*it.frame.function) && it.frame.file.ends_with(COLLECTIVES_FILE)
        });
        let peer = transfer
            .and_then(|it| python.number(*python.locals(it).get(1)?))
            .map(|it| it as u32);
        (calls.into_iter().map(|it| it.frame).collect(), peer)
    }

    /// With the thread's stack as it lies in memory.
    pub fn see(&mut self, thread: &Thread) -> (ThreadSnapshot, Bytes) {
        let snapshot = Snapshot::take(&self.process, thread.tid, STACK_BYTES, PATIENCE);
        let (python, peer) = self.python_stack(thread);
        let sight = ThreadSnapshot {
            pid: self.process.pid(),
            tid: thread.tid,
            name: thread.name.clone(),
            state: thread.state,
            blocked: snapshot
                .as_ref()
                .and_then(|it| it.call)
                .map(|call| call.describe(&self.process)),
            python,
            peer,
            native: snapshot
                .as_ref()
                .map(|it| self.native.stack(it))
                .unwrap_or_default(),
            ..ThreadSnapshot::default()
        };
        (sight, snapshot.map(|it| it.stack).unwrap_or_default())
    }

    /// The main thread, unless that only waits for another to train.
    pub fn lead(&mut self) -> Option<(Thread, ThreadSnapshot)> {
        let threads = Thread::all(&self.process);
        let (main, own) = (threads.first()?, self.see(threads.first()?).0);
        let is_in_backward = own
            .native
            .iter()
            .any(|it| it.function.ends_with("Engine::execute"));
        let is_joining = own.is_in("/threading.py")
            && own
                .python
                .iter()
                .take(2)
                .any(|it| it.function.ends_with("join") || &*it.function == "_shutdown");
        let stands_in = |it: &ThreadSnapshot| match it.name.starts_with(AUTOGRAD_THREAD) {
            true => is_in_backward && (!it.python.is_empty() || it.is_waiting() || it.blocked.is_none()),
            false => is_joining && it.python.iter().any(Frame::is_users),
        };
        let others = threads[1..]
            .iter()
            .filter(|_| is_in_backward || is_joining)
            .map(|it| (it.clone(), self.see(it).0));
        let best = others
            .filter(|it| stands_in(&it.1))
            .max_by_key(|(_, it)| (it.is_waiting(), it.python.len()));
        Some(best.unwrap_or((main.clone(), own)))
    }

    pub fn glance(&mut self, thread: &Thread) {
        let glance = (
            self.python_stack(thread).0,
            SystemCall::of(&self.process, thread.tid).is_some(),
        );
        self.glances.push(glance);
    }

    /// What the threads that are wanted have used since the start.
    pub fn used(&self, is_wanted: impl Fn(&Thread) -> bool) -> Usage {
        let wanted = self.usages.values().filter(|(thread, _)| is_wanted(thread));
        wanted.fold(Usage::default(), |sum, (thread, before)| {
            let now = thread.usage(&self.process).unwrap_or(*before);
            Usage {
                running: sum.running + now.running - before.running,
                turns: sum.turns + now.turns.saturating_sub(before.turns),
                ..sum
            }
        })
    }

    /// Sees the thread that was glanced at, with its conduct. One that polls is now and then caught awake.
    pub fn conclude(&mut self, thread: &Thread) -> Option<ThreadSnapshot> {
        let thread = Thread::read(&self.process, thread.tid)?;
        let is_most = |count: usize| 5 * count >= 4 * self.glances.len();
        let is_blocked = is_most(self.glances.iter().filter(|it| it.1).count());
        let is_one_place = is_most(
            self.glances
                .iter()
                .map(|it| self.glances.iter().filter(|other| other.0 == it.0).count())
                .max()?,
        );
        let mut sight = self.see(&thread).0;
        if is_blocked && sight.blocked.is_none() {
            sight = self.see(&thread).0;
        }
        let used = self.used(|it| it.tid == thread.tid);
        sight.activity = match (is_one_place, is_blocked) {
            (true, true) if used.running <= LONGEST_CHECK * used.turns as Time => {
                ThreadActivity::Stays { wakeups: used.turns }
            }
            (true, false) => ThreadActivity::Spins,
            _ => ThreadActivity::Moves,
        };
        super::source::add(&self.process, &mut sight);
        Some(sight)
    }
}
