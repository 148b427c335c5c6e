//! Opens the sources that were asked for, and runs each on a thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use tracer_analysis::model::{Diagnostic, Notice, NoticeKind, Rank, SECOND, Sample, Time};

use super::counters::{DeviceSource, HostSource};
use super::garbage_collections::GcSource;
use super::options::SamplingOptions;
use super::source::SampleSource;
use super::stacks::{StackSource, SystemCallSource};
use super::thread_list::ThreadList;
use crate::os::{Clock, threads};
use crate::sources::system::device::{self, DeviceCounters};
use crate::sources::system::host::HostCounters;
use crate::target::Process;

/// How long the last samples are waited for. A call of the driver may never return.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// A source, with the words for its samples in a notice.
struct NamedSource {
    name: &'static str,
    source: Box<dyn SampleSource>,
}

/// What every sampling thread shares with the [`Sampler`].
#[derive(Clone)]
struct ThreadContext {
    is_stopping: Arc<AtomicBool>,
    samples: Sender<Sample>,
    failures: Sender<Notice>,
}

/// The sampled sources of one capture, and their threads.
pub struct Sampler {
    /// The sources that have not been started yet.
    sources: Vec<NamedSource>,
    threads: Vec<JoinHandle<()>>,
    context: ThreadContext,
    samples: Receiver<Sample>,
    failures: Receiver<Notice>,
}

impl Sampler {
    /// Opens the sources. One that cannot be opened becomes a notice.
    pub fn prepare(
        process: &Process,
        rank: &Rank,
        options: &SamplingOptions,
        notices: &mut Vec<Notice>,
    ) -> Self {
        let mut sampler = Self::empty();
        let period = SECOND / Time::from(options.rate.max(1));
        if options.stacks {
            let source = StackSource::open(process, options.native_frames, period);
            notices.extend(sampler.try_add("Python stacks", source, NoticeKind::NoStacks));
        }
        if let Some(threshold) = options.collections {
            let source = GcSource::open(process, threshold);
            notices.extend(sampler.try_add("garbage collections", source, NoticeKind::NoGc));
        }
        if options.system_calls {
            sampler.add("system calls", SystemCallSource::new(process, period));
        }
        if !options.host.is_empty() {
            let source = HostSource {
                counters: HostCounters::open(process, &options.host, notices),
                threads: ThreadList::of(process),
            };
            sampler.add("the host's counters", source);
        }
        for &group in &options.device {
            if let Some(missing) = sampler.add_device_counters(rank, group, options.device_rate) {
                let is_extra = options.state_is_extra && group == device::DeviceCounterGroup::State;
                notices.push(Notice {
                    incomplete: !is_extra,
                    ..Notice::note(NoticeKind::NoDeviceCounters, missing)
                });
            }
        }
        sampler
    }

    fn empty() -> Self {
        let (sample_sender, samples) = mpsc::channel();
        let (failure_sender, failures) = mpsc::channel();
        Self {
            sources: Vec::new(),
            threads: Vec::new(),
            context: ThreadContext {
                is_stopping: Arc::default(),
                samples: sample_sender,
                failures: failure_sender,
            },
            samples,
            failures,
        }
    }

    fn add(&mut self, name: &'static str, source: impl SampleSource + 'static) {
        self.sources.push(NamedSource {
            name,
            source: Box::new(source),
        });
    }

    /// Returns a notice of this kind if the source could not be opened.
    fn try_add(
        &mut self,
        name: &'static str,
        source: Result<impl SampleSource + 'static>,
        kind: NoticeKind,
    ) -> Option<Notice> {
        match source {
            Ok(source) => {
                self.add(name, source);
                None
            }
            Err(error) => Some(Notice::warning(
                kind,
                Diagnostic::of(&error).prefixed(format!("no {name}")),
            )),
        }
    }

    /// Returns what is missing, if the driver refuses some or all of the counters.
    fn add_device_counters(
        &mut self,
        rank: &Rank,
        group: device::DeviceCounterGroup,
        rate: Option<u32>,
    ) -> Option<Diagnostic> {
        match DeviceCounters::open(rank, group) {
            Ok(counters) => {
                let refusals = counters.refusals.join("; ");
                self.add("the device's counters", DeviceSource { counters, rate });
                let text = format!("some of the device's counters are missing: {refusals}");
                (!refusals.is_empty()).then(|| Diagnostic::new(text))
            }
            Err(reason) => {
                let advice =
                    "DCMI comes with the driver, and a container needs it and /dev/davinci_manager mounted.";
                Some(Diagnostic::new(format!("no counters of the device: {reason}")).with_advice(advice))
            }
        }
    }

    /// Starts a thread for each source.
    pub fn start(&mut self, clock: Clock) -> Result<()> {
        for source in self.sources.drain(..) {
            let context = self.context.clone();
            self.threads
                .push(threads::spawn("sampler", move || context.run(source, clock))?);
        }
        Ok(())
    }

    /// The samples since the last call.
    pub fn take(&self) -> impl Iterator<Item = Sample> {
        self.samples.try_iter()
    }

    /// A notice for each source that has failed since the last call. Such a source gives no further samples.
    pub fn take_failures(&self) -> impl Iterator<Item = Notice> {
        self.failures.try_iter()
    }

    /// Has each source take one last sample, and waits for that.
    pub fn stop(&mut self) {
        self.context.is_stopping.store(true, Ordering::Relaxed);
        for handle in &self.threads {
            handle.thread().unpark();
        }
        let deadline = Instant::now() + STOP_TIMEOUT;
        while !self.threads.iter().all(JoinHandle::is_finished) && Instant::now() < deadline {
            thread::sleep(STOP_POLL_INTERVAL);
        }
        self.threads.clear();
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        self.context.is_stopping.store(true, Ordering::Relaxed);
    }
}

impl ThreadContext {
    /// The body of a sampling thread.
    fn run(&self, NamedSource { name, mut source }: NamedSource, clock: Clock) {
        let result = threads::catch_panic(|| {
            self.sample_until_stopped(source.as_mut(), clock);
            Ok(())
        });
        if let Err(error) = result {
            let diagnostic = Diagnostic::of(&error).prefixed(format!("the sampling of {name} stopped early"));
            let _ = self
                .failures
                .send(Notice::warning(NoticeKind::NoSamples, diagnostic));
        }
    }

    fn sample_until_stopped(&self, source: &mut dyn SampleSource, clock: Clock) {
        loop {
            let is_last = self.is_stopping.load(Ordering::Relaxed);
            let now = clock.now();
            for sample in source.sample(now) {
                if self.samples.send(sample).is_err() {
                    return;
                }
            }
            if is_last {
                return;
            }
            let time_left = (now + source.interval() - clock.now()).max(0);
            thread::park_timeout(Duration::from_nanos(time_left as u64));
        }
    }
}

#[cfg(test)]
mod tests {
    use tracer_analysis::model::Category;

    use super::*;

    /// A source whose every sample is the result of a function.
    struct FunctionSource(fn(Time) -> Sample);

    impl SampleSource for FunctionSource {
        fn interval(&self) -> Time {
            SECOND
        }

        fn sample(&mut self, now: Time) -> Vec<Sample> {
            vec![self.0(now)]
        }
    }

    #[test]
    fn a_source_that_panics_becomes_a_notice_and_the_others_go_on() {
        let mut sampler = Sampler::empty();
        sampler.add("Python stacks", FunctionSource(|_| panic!("a bad frame")));
        sampler.add(
            "system calls",
            FunctionSource(|now| Sample::Gap(Category::System, (now, now))),
        );
        sampler.start(Clock::start()).unwrap();
        sampler.context.is_stopping.store(true, Ordering::Relaxed);
        for handle in sampler.threads.drain(..) {
            handle.thread().unpark();
            handle.join().unwrap();
        }

        let failures: Vec<Notice> = sampler.take_failures().collect();
        assert_eq!(failures.len(), 1);
        assert_eq!(
            failures[0].diagnostic.text,
            "the sampling of Python stacks stopped early: internal error: a bad frame"
        );
        assert!(failures[0].incomplete);
        assert!(sampler.take().next().is_some());
    }
}
