//! Writes tensors' statistics as msprobe's `csv2tensorboard_by_step` does: a run for each rank and kind.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use tracer_analysis::model::metrics::{MonitorMessage, TensorRow};
use tracer_analysis::model::{Name, Time};

use super::event_file::{EventFile, SummaryValue};
use super::is_histogram;
use crate::exporters::directory::Directory;
use crate::exporters::exporter::Exporter;

/// Only this exporter writes a file of this name, so it may replace one. TensorBoard reads any name with `tfevents`.
const FILE_NAME: &str = "events.out.tfevents.npu-trace-convert";

/// The exporter to `rankN/KIND` below a directory. It replaces what an earlier conversion wrote for those runs.
pub struct RunsByKind {
    root: PathBuf,
    /// Only the files of one rank are open, because a job may have more runs than a process may have files.
    open_rank: u32,
    open_files: BTreeMap<Name, EventFile>,
    begun_runs: BTreeSet<PathBuf>,
}

impl RunsByKind {
    /// Creates the directory if it does not exist.
    pub fn open(root: &Path) -> Result<Self> {
        Directory::open(root)?.check_writable()?;
        Ok(Self {
            root: root.into(),
            open_rank: 0,
            open_files: BTreeMap::new(),
            begun_runs: BTreeSet::new(),
        })
    }

    fn event_file(&mut self, rank: u32, kind: &Name, time: Time) -> Result<&mut EventFile> {
        if std::mem::replace(&mut self.open_rank, rank) != rank {
            self.open_files.clear();
        }
        Ok(match self.open_files.entry(kind.clone()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let run = self.root.join(format!("rank{rank}/{kind}"));
                let file = Directory::open(&run)?.append_to(FILE_NAME)?;
                if self.begun_runs.insert(run) {
                    file.set_len(0)?;
                }
                entry.insert(EventFile::begin(file, time)?)
            }
        })
    }
}

impl Exporter for RunsByKind {
    fn export(&mut self, message: &MonitorMessage) -> Result<()> {
        let MonitorMessage::Tensors {
            label,
            step,
            time,
            rows,
        } = message
        else {
            return Ok(());
        };
        for rows in rows.chunk_by(|first, second| first.kind == second.kind) {
            let values = rows.iter().flat_map(values_of).collect();
            self.event_file(label.rank, &rows[0].kind, *time)?.add_summary(
                *time,
                Some(*step as i64),
                values,
            )?;
        }
        Ok(())
    }
}

fn values_of(row: &TensorRow) -> Vec<SummaryValue> {
    let micro_step = row.micro_step.map(|number| format!(":micro{number}"));
    let tag = format!("vp{}:{}{}", row.stage, row.name, micro_step.unwrap_or_default());
    if is_histogram(row) {
        return vec![SummaryValue::histogram(tag, &row.values)];
    }
    let statistics = row.columns.iter().zip(&row.values);
    statistics
        .map(|(column, value)| SummaryValue::scalar(format!("{tag}/{column}"), *value))
        .collect()
}
