//! The recording of one host, and how it becomes any host of a large data-parallel job.
//!
//! One recorded rank is slow. One host replays it, and all others replay a healthy rank in its place.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use npu_trace::target::Scope;
use npu_trace::worker::discover::{Discover, Discovered};
use npu_trace::worker::hang::take_snapshot;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tracer_analysis::align::{SyncPoint, SyncPointFinder};
use tracer_analysis::merge::{HostOutline, MergeTarget, Selection, TracePart, TraceWriter, merge, summarise};
use tracer_analysis::model::snapshot::JobSnapshot;
use tracer_analysis::model::{RangeSet, Rank, StepData, Time};

pub const RANKS: u32 = 8;
const SLOW_RANK: u32 = 3;

/// One host of the large job.
#[derive(Clone)]
pub struct ReplayedHost {
    directory: PathBuf,
    name: String,
    index: u32,
    host_count: u32,
}

/// The length and the sync points of each whole step of one rank.
#[derive(Default)]
struct RecordedSteps {
    finder: SyncPointFinder,
    steps: Vec<(Time, Vec<SyncPoint>)>,
}

/// Writes the steps of recorded ranks under the identities of others.
struct Renamer<'a> {
    writer: &'a mut TraceWriter,
    /// Each new identity, with the recorded rank that it replays.
    ranks: Vec<(u32, Rank)>,
    indices: Vec<Vec<usize>>,
}

pub fn record(directory: &Path, pid: u32) -> Result<()> {
    let save = |name: &str, value: Value| fs::write(directory.join(name), value.to_string());
    let mut discovered = Discover::new(Scope::Processes(vec![pid]), None).find()?;
    discovered.trainers.sort_by_key(|trainer| trainer.rank.rank);
    let mut snapshot = take_snapshot(&discovered.trainers);
    for rank in &mut snapshot.ranks {
        rank.threads.truncate(1);
    }
    save("discovered.json", json!(discovered))?;
    save("snapshot.json", json!(snapshot))?;

    let parts = [trace_in(directory)?];
    save("outline.json", json!(HostOutline::read(&parts[0])?))?;
    let first_rank = Selection {
        ranks: Some(RangeSet::of_ranks([0])),
        steps: None,
    };
    let mut recorded = RecordedSteps::default();
    merge(&parts, &first_rank)?.write(&mut recorded)?;
    Ok(save("steps.json", json!(recorded.steps))?)
}

fn trace_in(directory: &Path) -> Result<TracePart> {
    Ok(TracePart::new(
        "the recording".into(),
        File::open(directory.join("trace.pftrace"))?,
    ))
}

impl ReplayedHost {
    /// `name` is `node0`, `node1` and so on.
    pub fn new(directory: PathBuf, name: &str, host_count: u32) -> Result<Self> {
        Ok(Self {
            directory,
            name: name.into(),
            index: name
                .strip_prefix("node")
                .context("the name is not nodeN")?
                .parse()?,
            host_count,
        })
    }

    pub fn load<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        Ok(serde_json::from_slice(&fs::read(self.directory.join(name))?)?)
    }

    fn rename(&self, rank: &mut Rank) {
        rank.rank += self.index * RANKS;
        rank.host.clone_from(&self.name);
        rank.boot_id.clone_from(&self.name);
        rank.world_size = Some(self.host_count * RANKS);
    }

    /// The recorded rank that a rank of this host replays.
    fn source_of(&self, local_rank: u32) -> u32 {
        let has_slow_rank = self.index == self.host_count * 3 / 4;
        if local_rank == SLOW_RANK && !has_slow_rank {
            SLOW_RANK + 1
        } else {
            local_rank
        }
    }

    pub fn discovered(&self) -> Result<Discovered> {
        let mut discovered: Discovered = self.load("discovered.json")?;
        discovered.host_name.clone_from(&self.name);
        discovered.boot_id.clone_from(&self.name);
        for trainer in &mut discovered.trainers {
            self.rename(&mut trainer.rank);
            trainer.world_size = trainer.rank.world_size;
        }
        Ok(discovered)
    }

    pub fn snapshot(&self) -> Result<JobSnapshot> {
        let mut snapshot: JobSnapshot = self.load("snapshot.json")?;
        for rank in &mut snapshot.ranks {
            self.rename(&mut rank.rank);
        }
        Ok(snapshot)
    }

    pub fn outline(&self) -> Result<impl Serialize> {
        let mut outline: Value = self.load("outline.json")?;
        for size in outline["ranks"]
            .as_array_mut()
            .context("the outline has no ranks")?
        {
            let mut rank: Rank = serde_json::from_value(size["rank"].take())?;
            self.rename(&mut rank);
            size["rank"] = json!(rank);
        }
        Ok(outline)
    }

    /// This host's ranks, as the trace describes them.
    fn traced_ranks(&self) -> Result<Vec<Rank>> {
        let outline = json!(self.outline()?);
        let sizes = outline["ranks"].as_array().into_iter().flatten();
        let mut ranks: Vec<Rank> = sizes
            .map(|size| serde_json::from_value(size["rank"].clone()))
            .collect::<Result<_, _>>()?;
        ranks.sort_by_key(|rank| rank.rank);
        Ok(ranks)
    }

    /// Each rank with its packed summary. Real hosts would all work at once, so here only the first to ask does.
    pub fn summaries(&self, steps: Option<RangeSet>, offset: Time) -> Result<Vec<(Rank, Vec<u8>)>> {
        let key = steps.as_ref().map_or("all".into(), ToString::to_string);
        let path_of = |rank: u32| self.directory.join(format!("summary-{key}-{offset}-{rank}"));
        let lock = File::open(&self.directory)?;
        lock.lock()?;
        if !path_of(RANKS - 1).exists() {
            for rank in summarise(&trace_in(&self.directory)?, steps, offset)? {
                fs::write(path_of(rank.rank.rank), rank.summary.pack()?)?;
            }
        }
        drop(lock);
        let with_summary = |rank: Rank| {
            let packed = fs::read(path_of(self.source_of(rank.rank % RANKS)))?;
            Ok((rank, packed))
        };
        self.traced_ranks()?.into_iter().map(with_summary).collect()
    }

    pub fn write_trace(&self, wanted: &[u32], out: File) -> Result<()> {
        let parts = [trace_in(&self.directory)?];
        let everything = Selection::default();
        let merger = merge(&parts, &everything)?;
        let mut writer = TraceWriter::streaming_to(Box::new(out), u64::MAX, &merger.provenance())?;
        let ranks = self
            .traced_ranks()?
            .into_iter()
            .filter(|rank| wanted.contains(&rank.rank));
        merger.write(&mut Renamer {
            writer: &mut writer,
            ranks: ranks
                .map(|rank| (self.source_of(rank.rank % RANKS), rank))
                .collect(),
            indices: Vec::new(),
        })?;
        writer.finish(Default::default())?;
        Ok(())
    }
}

impl MergeTarget for RecordedSteps {
    fn on_rank(&mut self, _: Rank) -> Result<usize> {
        Ok(0)
    }

    fn on_step(&mut self, _: usize, step: &StepData) -> Result<()> {
        if step.whole_step().is_some() {
            self.finder.add_step_data(step);
            self.steps.push((step.end - step.start, self.finder.take()));
        }
        Ok(())
    }
}

impl MergeTarget for Renamer<'_> {
    fn on_rank(&mut self, recorded: Rank) -> Result<usize> {
        let replaying = self.ranks.iter().filter(|(source, _)| *source == recorded.rank);
        self.indices.push(
            replaying
                .map(|(_, rank)| self.writer.add_rank(rank.clone()))
                .collect(),
        );
        Ok(self.indices.len() - 1)
    }

    fn on_step(&mut self, recorded: usize, step: &StepData) -> Result<()> {
        for index in &self.indices[recorded] {
            self.writer.write(*index, step);
        }
        Ok(())
    }
}
