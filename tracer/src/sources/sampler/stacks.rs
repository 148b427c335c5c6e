//! Samples of what threads are doing: their stacks, and the system calls that they wait in.

use anyhow::Result;
use tracer_analysis::model::{Category, Frame, Name, Sample, Time, Track};

use super::source::SampleSource;
use super::thread_list::{MAX_THREADS, ThreadList};
use crate::sources::stacks::native::StackSnapshot;
use crate::sources::stacks::{NativeStackReader, PythonReader};
use crate::sources::system_call::SystemCall;
use crate::sources::threads::Thread;
use crate::target::{Maps, Process};

/// Enough for what lies below the innermost Python frame.
const STACK_BYTES: usize = 32 << 10;
/// For a thread that runs no Python.
const WHOLE_STACK_BYTES: usize = 128 << 10;
/// How long a thread that is ready to run is waited for.
const SNAPSHOT_TIMEOUT_MS: u8 = 1;
/// A sample that comes this many periods after the one before leaves a gap.
const GAP_PERIODS: Time = 4;

/// Gives each sample the span of time that it stands for: the time since the sample before, unless that was long ago.
struct SampleSpans {
    period: Time,
    last_end: Option<Time>,
}

/// The source of stack samples. It has a reader for Python stacks, for native stacks, or for both.
pub struct StackSource {
    threads: ThreadList,
    spans: SampleSpans,
    python: Option<PythonReader>,
    native: Option<NativeStackReader>,
}

/// The source of samples of the system calls that the launching threads wait in.
pub struct SystemCallSource {
    threads: ThreadList,
    spans: SampleSpans,
}

/// A thread whose stack is to be sampled.
struct SampledThread {
    inner_tid: u32,
    /// The address of its Python state, if it has one.
    python_state: Option<u64>,
}

impl SampleSpans {
    fn new(period: Time) -> Self {
        Self {
            period,
            last_end: None,
        }
    }

    /// The start and end of a sample that is taken `now`. If there is a gap before it, that is added to `gaps`.
    fn next(&mut self, now: Time, category: Category, gaps: &mut Vec<Sample>) -> (Time, Time) {
        let end = now + self.period / 2;
        let start = end - self.period;
        match self.last_end.replace(end) {
            Some(last_end) if end - last_end < GAP_PERIODS * self.period => (last_end, end),
            Some(last_end) => {
                gaps.push(Sample::Gap(category, (last_end, start)));
                (start, end)
            }
            None => (start, end),
        }
    }
}

/// A track beside the thread's own, so that sampled slices do not cut across measured ones.
fn track(thread: &Thread, suffix: &str) -> Track {
    Track::Thread {
        id: thread.inner_tid,
        name: format!("{} {suffix}", thread.name).into(),
    }
}

impl StackSource {
    pub fn open(process: &Process, native_frames: bool, period: Time) -> Result<Self> {
        let maps = Maps::read(process)?;
        let mut python = None;
        if !native_frames || PythonReader::is_in(process, &maps) {
            python = Some(PythonReader::open(process, &maps)?);
        }
        let native = native_frames.then(|| NativeStackReader::new(process, maps));
        if let Some(native) = &native {
            native.prepare();
        }
        Ok(Self {
            threads: ThreadList::of(process),
            spans: SampleSpans::new(period),
            python,
            native,
        })
    }

    /// The threads that run Python, and with native frames also the launching threads. The most important come last.
    fn threads_to_sample(&mut self, now: Time) -> Vec<SampledThread> {
        // Python lists its oldest threads last.
        let mut threads: Vec<SampledThread> = self
            .python
            .iter()
            .flat_map(PythonReader::threads)
            .map(|(inner_tid, state)| SampledThread {
                inner_tid,
                python_state: Some(state),
            })
            .collect();
        for Thread { inner_tid, .. } in self.threads.launchers(now) {
            if self.native.is_some() && threads.iter().all(|thread| thread.inner_tid != inner_tid) {
                threads.push(SampledThread {
                    inner_tid,
                    python_state: None,
                });
            }
        }
        threads
    }

    fn sample_thread(&mut self, sampled: &SampledThread, span: (Time, Time)) -> Option<Sample> {
        let thread = self.threads.find(sampled.inner_tid)?;
        // The native stack is copied first and unwound last, so that both stacks are from nearly the same moment.
        let mut snapshot = None;
        if self.native.is_some() {
            let bytes = if sampled.python_state.is_some() {
                STACK_BYTES
            } else {
                WHOLE_STACK_BYTES
            };
            snapshot = StackSnapshot::take(self.threads.process(), thread.tid, bytes, SNAPSHOT_TIMEOUT_MS);
        }
        let python_frames = match (&mut self.python, sampled.python_state) {
            (Some(python), Some(state)) => python.stack(state)?,
            _ => Vec::new(),
        };
        let native_frames = match (&mut self.native, snapshot) {
            (Some(native), Some(snapshot)) => native.stack(&snapshot),
            _ => Vec::new(),
        };

        let frames: Vec<Frame> = native_frames.into_iter().chain(python_frames).rev().collect();
        (!frames.is_empty()).then(|| Sample::Stack {
            track: track(thread, "stack"),
            category: Category::Python,
            span,
            frames,
        })
    }
}

impl SampleSource for StackSource {
    fn interval(&self) -> Time {
        self.spans.period
    }

    fn sample(&mut self, now: Time) -> Vec<Sample> {
        let mut gaps = Vec::new();
        let span = self.spans.next(now, Category::Python, &mut gaps);
        self.threads_to_sample(now)
            .iter()
            .rev()
            .take(MAX_THREADS)
            .filter_map(|thread| self.sample_thread(thread, span))
            .chain(gaps)
            .collect()
    }
}

impl SystemCallSource {
    pub fn new(process: &Process, period: Time) -> Self {
        Self {
            threads: ThreadList::of(process),
            spans: SampleSpans::new(period),
        }
    }

    fn sample_thread(&self, thread: &Thread, span: (Time, Time)) -> Option<Sample> {
        let process = self.threads.process();
        let blocked = SystemCall::of(process, thread.tid)?.describe(process);
        let frame = Frame {
            function: blocked.call.into(),
            file: Name::default(),
            line: None,
        };
        Some(Sample::Stack {
            track: track(thread, "system calls"),
            category: Category::System,
            span,
            frames: vec![frame],
        })
    }
}

impl SampleSource for SystemCallSource {
    fn interval(&self) -> Time {
        self.spans.period
    }

    fn sample(&mut self, now: Time) -> Vec<Sample> {
        let mut gaps = Vec::new();
        let span = self.spans.next(now, Category::System, &mut gaps);
        let launchers = self.threads.launchers(now);
        launchers
            .iter()
            .filter_map(|thread| self.sample_thread(thread, span))
            .chain(gaps)
            .collect()
    }
}
