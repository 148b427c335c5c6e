//! Samples of what threads are doing: their stacks, and the system calls that they wait in.

use anyhow::Result;
use tracer_analysis::model::{Category, Frame, Name, SECOND, Sample, Time, Track};

use crate::sources::stacks::native::Snapshot;
use crate::sources::stacks::{Native, Python};
use crate::sources::system_call::SystemCall;
use crate::sources::threads::{AGENT_THREAD, Thread};
use crate::target::{Maps, Process};

/// Enough for what lies below the innermost Python frame.
const STACK_BYTES: usize = 32 << 10;
const WHOLE_STACK_BYTES: usize = 128 << 10;
const MAX_THREADS: usize = 64;

/// A process's threads, listed anew every second.
pub struct Threads {
    process: Process,
    all: Vec<Thread>,
    listed_at: Time,
}

/// A sample stands for the time from the one before, but not for a time in which we could not look.
struct Pace {
    period: Time,
    last: Option<Time>,
}

pub struct Stacks {
    threads: Threads,
    pace: Pace,
    /// One of these two is there.
    python: Option<Python>,
    native: Option<Native>,
}

pub struct SystemCalls {
    threads: Threads,
    pace: Pace,
}

impl Threads {
    pub fn of(process: &Process) -> Self {
        Self {
            process: process.clone(),
            all: Vec::new(),
            listed_at: 0,
        }
    }

    fn all(&mut self, now: Time) -> &[Thread] {
        if now - self.listed_at > SECOND {
            (self.all, self.listed_at) = (Thread::all(&self.process), now);
        }
        &self.all
    }

    pub fn launchers(&mut self, now: Time) -> Vec<Thread> {
        self.all(now);
        self.all
            .iter()
            .filter(|it| it.launches(&self.process))
            .take(MAX_THREADS)
            .cloned()
            .collect()
    }
}

impl Pace {
    /// Around the instant of the look, with the gap before it, if there is one.
    fn span(&mut self, now: Time, category: Category) -> ((Time, Time), Option<Sample>) {
        let (start, end) = (now + self.period / 2 - self.period, now + self.period / 2);
        match self.last.replace(end) {
            Some(last) if end - last < 4 * self.period => ((last, end), None),
            last => (
                (start, end),
                last.map(|last| Sample::Gap(category, (last, start))),
            ),
        }
    }
}

/// Beside the thread's own, so that sampled slices do not cut across measured ones.
fn track(id: u32, name: &str, what: &str) -> Track {
    Track::Thread {
        id,
        name: format!("{name} {what}").into(),
    }
}

impl Stacks {
    pub fn open(process: &Process, native_frames: bool, period: Time) -> Result<Self> {
        let maps = Maps::read(process)?;
        let python = (!native_frames || Python::is_in(process, &maps))
            .then(|| Python::open(process, &maps))
            .transpose()?;
        let native = native_frames.then(|| Native::new(process, maps));
        native.iter().for_each(Native::prepare);
        Ok(Self {
            threads: Threads::of(process),
            pace: Pace { period, last: None },
            python,
            native,
        })
    }

    pub fn look(&mut self, now: Time) -> Vec<Sample> {
        let (span, gap) = self.pace.span(now, Category::Python);
        let mut wanted: Vec<(u32, Option<u64>)> = self
            .python
            .iter()
            .flat_map(Python::threads)
            .map(|(tid, state)| (tid, Some(state)))
            .collect();
        for thread in self
            .threads
            .launchers(now)
            .iter()
            .filter(|_| self.native.is_some())
        {
            wanted.extend(
                wanted
                    .iter()
                    .all(|it| it.0 != thread.inner_tid)
                    .then_some((thread.inner_tid, None)),
            );
        }
        let sample = |(id, state): (u32, Option<u64>)| {
            let thread = self
                .threads
                .all
                .iter()
                .find(|it| it.inner_tid == id && &*it.name != AGENT_THREAD);
            let bytes = if state.is_some() {
                STACK_BYTES
            } else {
                WHOLE_STACK_BYTES
            };
            let snapshot = |it: &Thread| Snapshot::take(&self.threads.process, it.tid, bytes, 1);
            let snapshot = thread.filter(|_| self.native.is_some()).and_then(snapshot);
            let outer = state
                .zip(self.python.as_mut())
                .map_or(Some(Vec::new()), |(state, python)| python.stack(state))?;
            let inner = snapshot
                .zip(self.native.as_mut())
                .map(|(snapshot, native)| native.stack(&snapshot));
            let frames: Vec<Frame> = inner.into_iter().flatten().chain(outer).rev().collect();
            let track = track(id, &thread?.name, "stack");
            (!frames.is_empty()).then_some(Sample::Stack {
                track,
                category: Category::Python,
                span,
                frames,
            })
        };
        // Python lists its oldest threads last.
        wanted
            .into_iter()
            .rev()
            .take(MAX_THREADS)
            .filter_map(sample)
            .chain(gap)
            .collect()
    }
}

impl SystemCalls {
    pub fn new(process: &Process, period: Time) -> Self {
        Self {
            threads: Threads::of(process),
            pace: Pace { period, last: None },
        }
    }

    pub fn look(&mut self, now: Time) -> Vec<Sample> {
        let ((span, gap), launchers) = (self.pace.span(now, Category::System), self.threads.launchers(now));
        let sample = |thread: Thread| {
            let call = SystemCall::of(&self.threads.process, thread.tid)?
                .describe(&self.threads.process)
                .call;
            let frames = vec![Frame {
                function: call.into(),
                file: Name::default(),
                line: None,
            }];
            let track = track(thread.inner_tid, &thread.name, "system calls");
            Some(Sample::Stack {
                track,
                category: Category::System,
                span,
                frames,
            })
        };
        launchers.into_iter().filter_map(sample).chain(gap).collect()
    }
}
