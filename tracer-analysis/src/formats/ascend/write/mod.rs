//! Exports ranks in the vendor's layouts, a unit at a time. What was not measured is left empty.

mod communication;
#[cfg_attr(not(feature = "sqlite"), path = "no_database.rs")]
mod database;
mod memory;
mod overlap;
mod tables;
mod timeline;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use foldhash::HashMap;
use serde_json::{Value, json};

use self::communication::Communication;
use self::database::Database;
use self::memory::MemoryTables;
use self::tables::Tables;
use self::timeline::Timeline;
use super::{METADATA_FILE, MSPROF_FOLDER, NOTICES_KEY, OUTPUT_FOLDER, names};
use crate::align::CollectiveKind;
use crate::formats::folder::Folders;
use crate::model::{
    CaptureOutcome, Category, Name, Notice, Rank, Slice, StepData, Time, Track, kernels, key, vocabulary,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// Ascend PyTorch Profiler's, as CSV and JSON.
    Text,
    /// The same profiler's, as SQLite.
    Db,
    /// msprof's tables.
    Msprof,
}

pub struct Export {
    layout: Layout,
    folders: Folders,
    ranks: Vec<(Rank, Option<RankFiles>)>,
}

struct RankFiles {
    root: PathBuf,
    tables: Option<Tables>,
    memory: Option<MemoryTables>,
    timeline: Option<Timeline>,
    database: Option<Database>,
    communication: Communication,
    units: i64,
}

/// A unit's kernel or collective, as the vendor would have named it.
struct Row<'a> {
    slice: &'a Slice,
    /// Among the unit's slices.
    index: usize,
    name: Name,
    /// Of a collective's communicator.
    hash: Option<u64>,
}

impl Export {
    pub fn create(directory: &Path, layout: Layout) -> Result<Self> {
        Ok(Self {
            layout,
            folders: Folders::within(directory)?,
            ranks: Vec::new(),
        })
    }

    pub fn add_rank(&mut self, rank: Rank) -> usize {
        self.ranks.push((rank, None));
        self.ranks.len() - 1
    }

    pub fn write(&mut self, index: usize, unit: &StepData) -> Result<()> {
        let (rank, files) = &mut self.ranks[index];
        let mut write = || {
            let files = match files {
                Some(files) => files,
                None => files.insert(RankFiles::create(
                    &mut self.folders,
                    self.layout,
                    rank,
                    unit.start,
                )?),
            };
            files.write(unit)
        };
        write().with_context(|| failure(self.folders.path()))
    }

    /// Returns a folder for each rank that had a unit.
    pub fn finish(self, ending: &CaptureOutcome) -> Result<Vec<PathBuf>> {
        for (rank, files) in self
            .ranks
            .into_iter()
            .filter_map(|(rank, files)| Some((rank, files?)))
        {
            files
                .finish(self.layout, &rank, ending)
                .with_context(|| failure(self.folders.path()))?;
        }
        self.folders.finish()
    }
}

fn failure(directory: &Path) -> String {
    format!(
        "cannot write in {}\nFree some space, or name another directory with -o.",
        directory.display()
    )
}

impl RankFiles {
    fn create(folders: &mut Folders, layout: Layout, rank: &Rank, start: Time) -> Result<Self> {
        let time = jiff::Timestamp::from_nanosecond(start.into())?.to_zoned(jiff::tz::TimeZone::system());
        let stamp: u64 = time.strftime("%Y%m%d%H%M%S%3f").to_string().parse()?;
        let host: String = rank
            .host
            .chars()
            .take(64)
            .map(|c| if c.is_ascii_alphanumeric() { c } else { '-' })
            .collect();
        let host = if host.is_empty() {
            format!("rank{}", rank.rank)
        } else {
            host.trim_start_matches('-').into()
        };
        let name = |stamp| match layout {
            Layout::Msprof => format!("PROF_{:06}_{stamp}_{host}", rank.rank),
            _ => format!("{host}_{}_{stamp}_ascend_pt", rank.pid),
        };
        let root = folders.add(name, stamp)?;
        let inner = root.join(if layout == Layout::Msprof {
            MSPROF_FOLDER
        } else {
            OUTPUT_FOLDER
        });
        fs::create_dir(&inner)?;
        let (tables, timeline, database) = match layout {
            Layout::Text => (
                Some(Tables::of_profiler(&inner, rank)?),
                Some(Timeline::create(&inner, rank)?),
                None,
            ),
            Layout::Db => (None, None, Some(Database::create(&inner, rank)?)),
            Layout::Msprof => (Some(Tables::of_msprof(&inner, rank, stamp / 1000)?), None, None),
        };
        let memory = (layout == Layout::Text).then(|| MemoryTables::new(&inner, rank));
        Ok(Self {
            root,
            tables,
            memory,
            timeline,
            database,
            communication: Communication::default(),
            units: 0,
        })
    }

    fn write(&mut self, unit: &StepData) -> Result<()> {
        let rows = rows_of(unit, unit.step.map_or(self.units, |step| step as i64));
        self.units += 1;
        self.communication.add(unit.step, &rows);
        self.tables.iter_mut().try_for_each(|it| it.write(unit, &rows))?;
        self.memory.iter_mut().try_for_each(|it| it.write(unit))?;
        self.timeline
            .iter_mut()
            .try_for_each(|it| it.write(unit, &rows))?;
        self.database.iter_mut().try_for_each(|it| it.write(unit, &rows))
    }

    fn finish(self, layout: Layout, rank: &Rank, ending: &CaptureOutcome) -> Result<()> {
        let own = ending
            .notices
            .iter()
            .filter(|it| it.ranks.is_empty() || it.ranks.contains(&rank.rank));
        let notices: Vec<Notice> = own
            .map(|notice| {
                Notice {
                    span: None,
                    ..notice.clone()
                }
                .for_ranks([])
            })
            .collect();
        let mut metadata = json!({ NOTICES_KEY: notices });
        if !rank.settings.is_empty() {
            metadata["ENV_VARIABLES"] = json!(rank.settings);
        }
        let write = |path: PathBuf, json: &Value| fs::write(path, format!("{json:#}\n"));
        self.tables.map(Tables::finish).transpose()?;
        self.memory.map(MemoryTables::finish).transpose()?;
        self.timeline.map(Timeline::finish).transpose()?;
        self.database
            .map(|it| it.finish(&self.communication, &metadata))
            .transpose()?;
        if layout == Layout::Text && !self.communication.0.is_empty() {
            write(
                self.root.join(OUTPUT_FOLDER).join("communication.json"),
                &self.communication.json(),
            )?;
        }
        write(self.root.join(METADATA_FILE), &metadata)?;
        // Level1 is what tells the vendor's tools to look for collectives and types of operators.
        let config = json!({
            "common_config": { "activities": ["ProfilerActivity.CPU", "ProfilerActivity.NPU"] },
            "experimental_config": { "_profiler_level": "Level1", "_export_type": if layout == Layout::Db { "db" } else { "text" } },
        });
        let info = json!({ "rank_id": rank.rank, "config": config, "exported_by": concat!("npu-trace ", env!("CARGO_PKG_VERSION")) });
        Ok(write(
            self.root.join(format!("profiler_info_{}.json", rank.rank)),
            &info,
        )?)
    }
}

/// Coalesced collectives share a sequence number, so all but the first are numbered from here, beyond any of those.
const COALESCED: i64 = 1_000_000_000;

/// In order of start. The vendor's tools match collectives across ranks by name, so the index in a name is the
/// framework's sequence number, or else made of the step and the place in it: never a count from the attach.
fn rows_of(unit: &StepData, step: i64) -> Vec<Row<'_>> {
    let mut work: Vec<(usize, &Slice)> = unit
        .slices
        .iter()
        .enumerate()
        .filter(|(_, it)| it.category.is_work())
        .collect();
    work.sort_by_key(|(_, slice)| slice.start);
    let mut counts: HashMap<&Name, i64> = HashMap::default();
    let (mut rows, mut used) = (Vec::with_capacity(work.len()), foldhash::HashSet::default());
    for (index, slice) in work {
        let (mut name, mut hash) = (slice.name.clone(), None);
        if let (Category::Collective, Track::Communicator(communicator)) = (slice.category, &slice.track) {
            let (digits, nth) = (
                *hash.insert(names::group_hash(communicator)) % 1000,
                counts.entry(communicator).or_default(),
            );
            *nth += 1;
            let is_numbered = CollectiveKind::of(&name).involves_all();
            let by_place = step.saturating_mul(100_000).saturating_add(*nth);
            let number = match slice.number(key::SEQUENCE).filter(|_| is_numbered) {
                Some(sequence) if used.insert((communicator, sequence)) => sequence,
                Some(_) => by_place.saturating_add(COALESCED),
                None => by_place,
            };
            if names::collective_parts(&name).is_none() {
                name = format!("hcom_{}__{digits:03}_{number}_1", vocabulary::operation(&name)).into();
            }
        }
        rows.push(Row {
            slice,
            index,
            name,
            hash,
        });
    }
    rows
}

impl Row<'_> {
    fn op_type(&self) -> String {
        match self.hash {
            Some(_) => format!("hcom_{}_", vocabulary::operation(&self.name)),
            None => kernels::op_type(self.slice).into(),
        }
    }

    fn core(&self) -> &str {
        match self.slice.is_computing() || self.slice.is_fused() {
            true => self.slice.text(key::KERNEL_TYPE).map_or("", |it| names::core(it)),
            false => "COMMUNICATION",
        }
    }

    fn stream(&self) -> Option<u32> {
        match self.slice.track {
            Track::Stream { id, .. } => Some(id).filter(|id| *id != super::NO_NUMBER),
            _ => None,
        }
    }
}

/// The vendor's level of a host call, and its name without that.
fn api_level(name: &str) -> (&'static str, &str) {
    match name.split_once('@') {
        Some(("Node", name)) => ("node", name),
        Some(("Hccl", name)) => ("hccl", name),
        Some(("Runtime", name)) => ("runtime", name),
        Some(("Model", name)) => ("model", name),
        Some((_, name)) => ("acl", name),
        None if name.starts_with("acl") => ("acl", name),
        None if name.starts_with("Hccl") || name.starts_with("hcom") => ("hccl", name),
        None if name == "launch" => ("node", name),
        None => ("runtime", name),
    }
}
