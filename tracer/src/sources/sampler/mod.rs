//! The sources that are looked at, rather than listened to. Each has a thread of ours, so that a slow one delays no
//! other, and none touches the job.

mod collections;
mod stacks;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracer_analysis::model::{MILLISECOND, Notice, NoticeKind, Rank, SECOND, Sample, Time};

use self::collections::Collections;
use self::stacks::{Stacks, SystemCalls, Threads};
use super::system::device::{self, Device};
use super::system::host::{self, Host};
use crate::os::Clock;
use crate::target::Process;

const HOST_INTERVAL: Time = 20 * MILLISECOND;
const DEVICE_INTERVAL: Time = 100 * MILLISECOND;
/// A driver's call may never return.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct SamplingOptions {
    pub stacks: bool,
    pub native_frames: bool,
    pub system_calls: bool,
    /// Of those three, in a second.
    pub rate: u32,
    /// The shortest garbage collection to keep.
    pub collections: Option<Time>,
    pub host: Vec<host::Part>,
    pub device: Vec<device::Part>,
    /// The device's state is taken where it can be, though the user did not name it.
    pub state_is_extra: bool,
}

impl SamplingOptions {
    pub fn is_any(&self) -> bool {
        self.stacks || self.system_calls || self.collections.is_some() || !self.device.is_empty()
    }
}

/// Takes the time of the look.
type Look = Box<dyn FnMut(Time) -> Vec<Sample> + Send>;

pub struct Sampler {
    /// Each with its interval, until it is started.
    sources: Vec<(Time, Look)>,
    threads: Vec<JoinHandle<()>>,
    is_over: Arc<AtomicBool>,
    channel: (Sender<Sample>, Receiver<Sample>),
}

impl Sampler {
    /// A source that is not to be had becomes a notice.
    pub fn prepare(
        process: &Process,
        rank: &Rank,
        wanted: &SamplingOptions,
        notices: &mut Vec<Notice>,
    ) -> Self {
        let (mut sources, period): (Vec<(Time, Look)>, _) =
            (Vec::new(), SECOND / Time::from(wanted.rate.max(1)));
        let mut add = |kind, what: &str, source: Result<(Time, Look)>| match source {
            Ok(source) => sources.push(source),
            Err(error) => notices.push(Notice::warning(kind, format!("no {what}: {error:#}"))),
        };
        if wanted.stacks {
            let stacks = Stacks::open(process, wanted.native_frames, period);
            add(
                NoticeKind::NoStacks,
                "Python stacks",
                stacks.map(|mut it| (period, Box::new(move |now| it.look(now)) as Look)),
            );
        }
        if let Some(threshold) = wanted.collections {
            let source = |mut it: Collections| (it.interval, Box::new(move |now| it.look(now)) as Look);
            add(
                NoticeKind::NoGc,
                "garbage collections",
                Collections::open(process, threshold).map(source),
            );
        }
        if wanted.system_calls {
            let mut calls = SystemCalls::new(process, period);
            sources.push((period, Box::new(move |now| calls.look(now))));
        }
        if !wanted.host.is_empty() {
            let (mut host, mut threads) = (Host::open(process, &wanted.host, notices), Threads::of(process));
            let process = process.clone();
            sources.push((
                HOST_INTERVAL,
                Box::new(move |now| host.sample(&process, &threads.launchers(now), now)),
            ));
        }
        for part in &wanted.device {
            let incomplete = !(wanted.state_is_extra && *part == device::Part::State);
            let lack = |text| Notice {
                incomplete,
                ..Notice::note(NoticeKind::NoDeviceCounters, text)
            };
            match Device::open(rank, *part) {
                Ok(mut device) => {
                    let refusals = device.refusals.join("; ");
                    notices.extend(
                        (!refusals.is_empty())
                            .then(|| lack(format!("some of the device's counters are missing: {refusals}"))),
                    );
                    sources.push((DEVICE_INTERVAL, Box::new(move |now| device.sample(now))));
                }
                Err(reason) => {
                    let advice = "DCMI comes with the driver, and a container needs it and /dev/davinci_manager mounted.";
                    notices.push(lack(format!("no counters of the device: {reason}")).with_advice(advice));
                }
            }
        }
        Self {
            sources,
            threads: Vec::new(),
            is_over: Arc::default(),
            channel: mpsc::channel(),
        }
    }

    pub fn start(&mut self, clock: Clock) -> Result<()> {
        for (interval, mut look) in self.sources.drain(..) {
            let (is_over, samples) = (self.is_over.clone(), self.channel.0.clone());
            self.threads
                .push(thread::Builder::new().name("sampler".into()).spawn(move || {
                    loop {
                        let (is_last, now) = (is_over.load(Ordering::Relaxed), clock.now());
                        if look(now)
                            .into_iter()
                            .try_for_each(|sample| samples.send(sample))
                            .is_err()
                            || is_last
                        {
                            return;
                        }
                        thread::park_timeout(Duration::from_nanos(
                            (now + interval - clock.now()).max(0) as u64
                        ));
                    }
                })?);
        }
        Ok(())
    }

    pub fn take(&self) -> impl Iterator<Item = Sample> {
        self.channel.1.try_iter()
    }

    /// Each source takes one more look.
    pub fn stop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
        self.threads.iter().for_each(|it| it.thread().unpark());
        let deadline = Instant::now() + PATIENCE;
        while self.threads.iter().any(|it| !it.is_finished()) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
        self.threads.clear();
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
    }
}
