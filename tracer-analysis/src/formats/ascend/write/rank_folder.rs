//! Writes the folder of one exported rank.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde_json::{Value, json};

use super::columns::TableNames;
use super::communication::CollectiveList;
#[cfg(feature = "sqlite")]
use super::database::DatabaseWriter;
use super::layout::Layout;
use super::memory::MemoryTables;
use super::metadata::metadata_with_notices;
use super::tables::Tables;
use super::timeline::TimelineWriter;
use super::work::work_of;
use crate::formats::ascend::names::host_in_folder_name;
use crate::formats::ascend::schema::{COMMUNICATION_FILE, METADATA_FILE, MSPROF_FOLDER, OUTPUT_FOLDER};
use crate::formats::folder::Folders;
use crate::model::{CaptureOutcome, Rank, StepData, Time};

/// A folder's name has at most this many characters of the host's name.
const MAX_HOST_CHARACTERS: usize = 64;

/// The open files of one rank. Which of them exist depends on the layout.
pub struct RankFolder {
    layout: Layout,
    root: PathBuf,
    tables: Option<Tables>,
    memory: Option<MemoryTables>,
    timeline: Option<TimelineWriter>,
    #[cfg(feature = "sqlite")]
    database: Option<DatabaseWriter>,
    collectives: CollectiveList,
    steps_written: i64,
}

impl RankFolder {
    /// Adds a folder to `folders`. It is named after `start`, in local time, as the vendor's are.
    pub fn create(folders: &mut Folders, layout: Layout, rank: &Rank, start: Time) -> Result<Self> {
        let local_time = Timestamp::from_nanosecond(start.into())?.to_zoned(TimeZone::system());
        let millisecond_stamp: u64 = local_time.strftime("%Y%m%d%H%M%S%3f").to_string().parse()?;
        let root = folders.add(|stamp| folder_name(layout, rank, stamp), millisecond_stamp)?;
        let output = root.join(match layout {
            Layout::Text | Layout::Db => OUTPUT_FOLDER,
            Layout::Msprof => MSPROF_FOLDER,
        });
        fs::create_dir(&output)?;

        let mut folder = Self {
            layout,
            root,
            tables: None,
            memory: None,
            timeline: None,
            #[cfg(feature = "sqlite")]
            database: None,
            collectives: CollectiveList::default(),
            steps_written: 0,
        };
        match layout {
            Layout::Text => {
                folder.tables = Some(Tables::of_profiler(&output, rank)?);
                folder.memory = Some(MemoryTables::new(TableNames::plain(&output), rank));
                folder.timeline = Some(TimelineWriter::create(&output.join("trace_view.json"), rank)?);
            }
            #[cfg(feature = "sqlite")]
            Layout::Db => {
                let path = output.join(format!("ascend_pytorch_profiler_{}.db", rank.rank));
                folder.database = Some(DatabaseWriter::create(path, rank)?);
            }
            #[cfg(not(feature = "sqlite"))]
            Layout::Db => anyhow::bail!(crate::formats::ascend::no_sqlite::refusal()),
            Layout::Msprof => {
                let stamp = millisecond_stamp / 1000;
                let names = TableNames::stamped(&output, stamp);
                folder.tables = Some(Tables::of_msprof(names.clone(), rank)?);
                folder.memory = Some(MemoryTables::new(names, rank));
                folder.timeline = Some(TimelineWriter::create(
                    &output.join(format!("msprof_{stamp}.json")),
                    rank,
                )?);
                #[cfg(feature = "sqlite")]
                {
                    let path = folder.root.join(format!("msprof_{stamp}.db"));
                    folder.database = Some(DatabaseWriter::create(path, rank)?);
                }
            }
        }
        Ok(folder)
    }

    pub fn write(&mut self, step: &StepData) -> Result<()> {
        let step_number = step.step.map_or(self.steps_written, |number| number as i64);
        let work = work_of(step, step_number);
        self.steps_written += 1;
        self.collectives.add(step.step, &work);
        if let Some(tables) = &mut self.tables {
            tables.write(step, &work)?;
        }
        if let Some(memory) = &mut self.memory {
            memory.write(step)?;
        }
        if let Some(timeline) = &mut self.timeline {
            timeline.write(step, &work)?;
        }
        #[cfg(feature = "sqlite")]
        if let Some(database) = &mut self.database {
            database.write(step, &work)?;
        }
        Ok(())
    }

    pub fn finish(self, rank: &Rank, outcome: &CaptureOutcome) -> Result<()> {
        let metadata = metadata_with_notices(rank, outcome);
        if let Some(tables) = self.tables {
            tables.finish()?;
        }
        if let Some(memory) = self.memory {
            memory.finish()?;
        }
        if let Some(timeline) = self.timeline {
            timeline.finish()?;
        }
        #[cfg(feature = "sqlite")]
        if let Some(database) = self.database {
            if self.layout == Layout::Db {
                let path = self.root.join(OUTPUT_FOLDER).join("analysis.db");
                database.write_analysis(&path, &self.collectives)?;
            }
            database.finish(&metadata)?;
        }
        if self.layout == Layout::Text && !self.collectives.entries.is_empty() {
            let path = self.root.join(OUTPUT_FOLDER).join(COMMUNICATION_FILE);
            write_json(&path, &self.collectives.to_json())?;
        }
        write_json(&self.root.join(METADATA_FILE), &metadata)?;
        let info_path = self.root.join(format!("profiler_info_{}.json", rank.rank));
        write_json(&info_path, &profiler_info(self.layout, rank))?;
        Ok(())
    }
}

fn folder_name(layout: Layout, rank: &Rank, stamp: u64) -> String {
    let host = if rank.host.is_empty() {
        format!("rank{}", rank.rank)
    } else {
        let mut host = host_in_folder_name(&rank.host);
        host.truncate(MAX_HOST_CHARACTERS);
        host.trim_start_matches('-').into()
    };
    match layout {
        Layout::Text | Layout::Db => format!("{host}_{}_{stamp}_ascend_pt", rank.pid),
        Layout::Msprof => format!("PROF_{:06}_{stamp}_{host}", rank.rank),
    }
}

/// The content of `profiler_info_N.json`.
fn profiler_info(layout: Layout, rank: &Rank) -> Value {
    let export_type = if layout == Layout::Db { "db" } else { "text" };
    json!({
        "rank_id": rank.rank,
        "config": {
            "common_config": { "activities": ["ProfilerActivity.CPU", "ProfilerActivity.NPU"] },
            // Level1 makes the vendor's tools look for collectives and for the types of operators.
            "experimental_config": { "_profiler_level": "Level1", "_export_type": export_type },
        },
        "exported_by": concat!("npu-trace ", env!("CARGO_PKG_VERSION")),
    })
}

fn write_json(path: &Path, json: &Value) -> io::Result<()> {
    fs::write(path, format!("{json:#}\n"))
}
