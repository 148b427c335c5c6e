//! The request that follows a host's trainers from outside while `diagnose` runs: their loss, their memory and their exits.
//!
//! The first request starts the watch. Each one answers with what is known by then.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracer_analysis::analysis::memory_growth::MemoryLedger;
use tracer_analysis::formats::logs::{may_be_console, read_losses};
use tracer_analysis::model::logs::LogSummary;
use tracer_analysis::model::loss::LossState;
use tracer_analysis::model::metrics::MemoryGrowth;

use super::logs::{TrainerLogs, read_dead};
use super::memory_watcher::{MemoryEvent, MemoryWatcher};
use super::{NoCommand, Replies, Request};
use crate::os::Clock;
use crate::target::{Trainer, consoles};

static WATCH: Mutex<Option<Watch>> = Mutex::new(None);

/// The request for what is known of these trainers. Only those of the first request count.
#[derive(Deserialize, Serialize)]
pub struct WatchTrainers {
    pub trainers: Vec<Trainer>,
    /// Also read their logs, because a rank of the job has died.
    pub with_logs: bool,
}

/// What is known of some trainers.
#[derive(Default, Deserialize, Serialize)]
pub struct Watched {
    pub losses: Vec<LossState>,
    /// Each with its rank.
    pub growths: Vec<(u32, MemoryGrowth)>,
    /// A longer watch may find a growth.
    pub is_memory_rising: bool,
    /// The ranks that have exited since the watch began.
    pub exited: Vec<u32>,
    pub logs: LogSummary,
}

struct Watch {
    trainers: Vec<(Trainer, TrainerLogs)>,
    /// By the device and the inode of the file.
    consoles: BTreeMap<(u64, u64), Console>,
    /// By the trainer's index.
    memory: Arc<Mutex<BTreeMap<u64, RankGrowth>>>,
    _memory_watcher: MemoryWatcher,
}

struct Console {
    path: PathBuf,
    file: File,
    /// The ranks of this host that write to it.
    ranks: Vec<u32>,
}

struct RankGrowth {
    growths: Vec<MemoryGrowth>,
    is_rising: bool,
}

impl Request for WatchTrainers {
    const NAME: &str = "watch";
    type Command = NoCommand;
    type Reply = Watched;

    fn run(self, _: Receiver<NoCommand>, replies: Replies<Watched>) -> Result<()> {
        let mut current = WATCH.lock().unwrap_or_else(PoisonError::into_inner);
        let watch = match &mut *current {
            Some(watch) => watch,
            none => none.insert(Watch::start(self.trainers)?),
        };
        replies.send(watch.read(self.with_logs)?);
        Ok(())
    }
}

impl Watched {
    /// Adds what is known of another host.
    pub fn merge(&mut self, other: Self) {
        self.losses.extend(other.losses);
        self.growths.extend(other.growths);
        self.is_memory_rising |= other.is_memory_rising;
        self.exited.extend(other.exited);
        self.logs.merge(other.logs);
    }
}

impl Watch {
    fn start(trainers: Vec<Trainer>) -> Result<Self> {
        let memory: Arc<Mutex<BTreeMap<u64, RankGrowth>>> = Arc::default();
        let newest = memory.clone();
        let on_memory = move |event| {
            if let MemoryEvent::Read {
                id,
                memory,
                is_rising,
            } = event
            {
                let growth = RankGrowth {
                    growths: memory.growth,
                    is_rising,
                };
                newest
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .insert(id, growth);
            }
        };
        let memory_watcher = MemoryWatcher::start(Clock::start(), MemoryLedger::for_short_look(), on_memory)?;
        for (id, trainer) in (0..).zip(&trainers) {
            memory_watcher.watch(id, &trainer.label(), &trainer.rank);
        }
        Ok(Self {
            consoles: consoles_of(&trainers),
            trainers: trainers
                .into_iter()
                .map(|trainer| (trainer.clone(), TrainerLogs::watch(&trainer)))
                .collect(),
            memory,
            _memory_watcher: memory_watcher,
        })
    }

    fn read(&self, with_logs: bool) -> Result<Watched> {
        let mut watched = Watched::default();
        for Console { path, file, ranks } in self.consoles.values() {
            for mut series in read_losses(path, file).unwrap_or_default() {
                // A rank that is alone on its host may print the loss of the whole job.
                if let [only] = ranks[..]
                    && self.trainers.len() > 1
                {
                    series.rank.get_or_insert(only);
                }
                watched.losses.push(LossState::of(series));
            }
        }
        let memory = self.memory.lock().unwrap_or_else(PoisonError::into_inner);
        for (id, (trainer, logs)) in (0..).zip(&self.trainers) {
            let rank = trainer.rank.rank;
            if logs.has_exited() || logs.is_exiting() {
                watched.exited.push(rank);
            }
            if let Some(own) = memory.get(&id) {
                watched
                    .growths
                    .extend(own.growths.iter().map(|growth| (rank, growth.clone())));
                watched.is_memory_rising |= own.is_rising;
            }
        }
        if with_logs {
            let ranks: Vec<_> = self
                .trainers
                .iter()
                .map(|(trainer, logs)| (trainer, logs))
                .collect();
            watched.logs = read_dead(&ranks)?;
        }
        Ok(watched)
    }
}

fn consoles_of(trainers: &[Trainer]) -> BTreeMap<(u64, u64), Console> {
    let mut by_file = BTreeMap::new();
    for trainer in trainers {
        for (path, file) in consoles::find(trainer) {
            let Some(metadata) = file.metadata().ok().filter(|_| may_be_console(&path)) else {
                continue;
            };
            let console = by_file
                .entry((metadata.dev(), metadata.ino()))
                .or_insert(Console {
                    path,
                    file,
                    ranks: Vec::new(),
                });
            console.ranks.push(trainer.rank.rank);
            console.ranks.dedup();
        }
    }
    by_file
}
