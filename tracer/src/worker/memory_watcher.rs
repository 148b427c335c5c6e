//! Reads the memory of some ranks, and tells its owner how much they use and what grows.
//!
//! It has a thread of its own, because a call of the driver can take long.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use tracer_analysis::analysis::memory_growth::{self, LimitId, MemoryLedger, Reading};
use tracer_analysis::model::metrics::{RankLabel, RankMemory};
use tracer_analysis::model::{Diagnostic, Notice, NoticeKind, Rank, Time};

use crate::os::{Clock, threads};
use crate::sources::memory_use::{Allocator, HostUse, Workers, control_group_usage, host_usage};
use crate::sources::system::device::DeviceMemory;
use crate::sources::system::{Usage, control_groups};
use crate::target::Process;

/// The allocator is read at each tick, so that a reading is likely to fall on the lowest point of a step.
const TICK: Duration = Duration::from_millis(100);
const TICKS_PER_HOST_READING: u64 = 10;
const TICKS_PER_ASSESSMENT: u64 = 20;
/// The driver is asked, and a rank's workers and device are found anew, after this many readings of the host.
const HOST_READINGS_PER_SURVEY: u64 = 10;
/// A source that a rank lacks is looked for again after this many.
const HOST_READINGS_PER_SEARCH: u64 = 120;

/// The owner's own number for a process.
type RankId = u64;

/// What the watcher tells its owner.
pub(super) enum MemoryEvent {
    /// A rank's newest readings, once a second.
    Read {
        id: RankId,
        memory: RankMemory,
        is_rising: bool,
    },
    Notice(Notice),
}

/// The handle to the thread, which ends when this is dropped.
pub(super) struct MemoryWatcher(Sender<Command>);

enum Command {
    Watch(RankId, Box<WatchedRank>),
    StepEnded(RankId),
    Forget(RankId),
}

/// One rank, with the sources of its readings.
struct WatchedRank {
    label: RankLabel,
    identity: Rank,
    process: Process,
    allocator: Option<Allocator>,
    device: Option<DeviceMemory>,
    workers: Workers,
    control_groups: Vec<PathBuf>,
    host_readings: u64,
}

struct WatcherThread {
    clock: Clock,
    on_event: Box<dyn Fn(MemoryEvent) + Send>,
    ranks: BTreeMap<RankId, WatchedRank>,
    ledger: MemoryLedger,
}

impl MemoryWatcher {
    pub fn start(
        clock: Clock,
        ledger: MemoryLedger,
        on_event: impl Fn(MemoryEvent) + Send + 'static,
    ) -> Result<Self> {
        let (sender, commands) = mpsc::channel();
        let mut watcher = WatcherThread {
            clock,
            on_event: Box::new(on_event),
            ranks: BTreeMap::new(),
            ledger,
        };
        threads::spawn("memory", move || {
            if let Err(error) = threads::catch_panic(|| watcher.run(&commands)) {
                let text = Diagnostic::of(&error).prefixed("memory is no longer followed");
                let notice = Notice::warning(NoticeKind::NoSamples, text);
                (watcher.on_event)(MemoryEvent::Notice(notice));
            }
        })?;
        Ok(Self(sender))
    }

    pub fn watch(&self, id: RankId, label: &RankLabel, identity: &Rank) {
        let Ok(process) = Process::open(label.pid) else {
            return;
        };
        let rank = WatchedRank {
            label: label.clone(),
            identity: identity.clone(),
            process,
            allocator: None,
            device: None,
            workers: Workers::default(),
            control_groups: Vec::new(),
            host_readings: 0,
        };
        let _ = self.0.send(Command::Watch(id, Box::new(rank)));
    }

    pub fn on_step_ended(&self, id: RankId) {
        let _ = self.0.send(Command::StepEnded(id));
    }

    pub fn forget(&self, id: RankId) {
        let _ = self.0.send(Command::Forget(id));
    }
}

impl WatcherThread {
    /// Returns when the owner has dropped its handle.
    fn run(&mut self, commands: &Receiver<Command>) -> Result<()> {
        for tick in 0_u64.. {
            loop {
                match commands.try_recv() {
                    Ok(command) => self.handle(command),
                    Err(TryRecvError::Empty) => break,
                    Err(TryRecvError::Disconnected) => return Ok(()),
                }
            }
            let now = self.clock.now();
            for (id, rank) in &self.ranks {
                if let Some(reading) = rank.read_allocator() {
                    self.ledger.add(*id, now, reading);
                }
            }
            if tick.is_multiple_of(TICKS_PER_HOST_READING) {
                self.read_host(now);
                if tick.is_multiple_of(TICKS_PER_ASSESSMENT) {
                    self.assess(now);
                }
                for &id in self.ranks.keys() {
                    (self.on_event)(MemoryEvent::Read {
                        id,
                        memory: self.ledger.memory_of(id),
                        is_rising: self.ledger.is_rising(id),
                    });
                }
            }
            thread::sleep(TICK);
        }
        Ok(())
    }

    fn handle(&mut self, command: Command) {
        match command {
            Command::Watch(id, rank) => {
                self.ranks.insert(id, *rank);
            }
            Command::StepEnded(id) => self.ledger.on_step_ended(id),
            Command::Forget(id) => {
                self.ranks.remove(&id);
                self.ledger.forget(id);
            }
        }
    }

    fn read_host(&mut self, now: Time) {
        let pids: Vec<u32> = self.ranks.values().map(|rank| rank.label.pid).collect();
        let host = self.ranks.values().next().and_then(|_| host_usage());
        // Ranks share most of their groups, and each is read once.
        let mut groups: BTreeMap<PathBuf, Option<Usage>> = BTreeMap::new();
        for (id, rank) in &mut self.ranks {
            let mut readings = rank.read(&pids);
            if let Some(host) = host {
                readings.push(limit_reading(LimitId::Host, host));
                for folder in &rank.control_groups {
                    let usage = groups.entry(folder.clone());
                    let usage = usage.or_insert_with(|| control_group_usage(folder, host.total));
                    let group = || LimitId::ControlGroup(folder.to_string_lossy().into());
                    readings.extend(usage.map(|usage| limit_reading(group(), usage)));
                }
            }
            for reading in readings {
                self.ledger.add(*id, now, reading);
            }
        }
    }

    fn assess(&mut self, now: Time) {
        for (id, growth) in self.ledger.assess(now) {
            let notice = memory_growth::notice(&self.ranks[&id].label, &growth);
            (self.on_event)(MemoryEvent::Notice(notice));
        }
    }
}

impl WatchedRank {
    fn read_allocator(&self) -> Option<Reading> {
        let totals = self.allocator.as_ref()?.read()?;
        Some(Reading::Allocator {
            allocated: totals.allocated,
            reserved: totals.reserved,
            peak: totals.peak,
        })
    }

    /// The readings of the rank's own processes, and those of its device when they are due.
    fn read(&mut self, pids_of_ranks: &[u32]) -> Vec<Reading> {
        let Some(own) = HostUse::of(&self.process) else {
            return Vec::new();
        };
        let mut readings = vec![Reading::Process {
            used: own.used,
            peak: own.peak,
        }];
        if self.host_readings.is_multiple_of(HOST_READINGS_PER_SEARCH) {
            self.allocator = self.allocator.take().or_else(|| Allocator::open(&self.process));
            self.device = self.device.take().or_else(|| DeviceMemory::open(&self.identity));
            self.control_groups = control_groups::folders(&self.process, "memory").unwrap_or_default();
        }
        if self.host_readings.is_multiple_of(HOST_READINGS_PER_SURVEY) {
            self.workers = Workers::of(&self.process, pids_of_ranks);
            if let Some(allocator) = &mut self.allocator {
                allocator.choose_device();
            }
            // The device's reading is compared with the allocator's, so the two must be of the same moment.
            let device = self.device.as_ref().and_then(DeviceMemory::read);
            readings.extend(self.read_allocator());
            readings.extend(device.map(|Usage { used, total }| Reading::Device { used, total }));
        }
        self.host_readings += 1;
        let workers = self.workers.host_use();
        readings.push(Reading::Workers {
            used: workers.used,
            peak: Some(workers.peak).filter(|_| !self.workers.may_be_restarted),
        });
        readings
    }
}

fn limit_reading(id: LimitId, Usage { used, total }: Usage) -> Reading {
    Reading::Limit { id, used, total }
}
