//! Writes msMonitor's `--log-file`: a directory with a file for each process.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::Path;

use anyhow::Result;
use tracer_analysis::model::metrics::{Interval, MonitorMessage, RankLabel};

use super::directory::Directory;
use super::exporter::Exporter;
use super::jsonl::{Jsonl, Rotation};
use super::sqlite::Sqlite;

/// The exporter that gives each process a file of its own.
pub struct PerProcess {
    directory: Directory,
    format: FileFormat,
    files: BTreeMap<RankLabel, Box<dyn Exporter>>,
    /// The sum over the files. A large job has too many files to add them up for each message.
    buffered_items: u64,
}

/// The format of the files of a [`PerProcess`].
#[derive(Clone, Copy)]
pub enum FileFormat {
    Jsonl(Rotation),
    Sqlite,
}

impl PerProcess {
    /// Creates the directory if it does not exist. A process's file is created when it first has something to hold.
    pub fn open(path: &Path, format: FileFormat) -> Result<Self> {
        Ok(Self {
            directory: Directory::open(path)?,
            format,
            files: BTreeMap::new(),
            buffered_items: 0,
        })
    }

    fn export_to_file_of(&mut self, label: &RankLabel, message: &MonitorMessage) -> Result<()> {
        let file = match self.files.entry(label.clone()) {
            Entry::Occupied(entry) => {
                self.buffered_items -= entry.get().buffered_items();
                entry.into_mut()
            }
            Entry::Vacant(entry) => entry.insert(create_file(&self.directory, self.format, label)?),
        };
        let outcome = file.export(message);
        self.buffered_items += file.buffered_items();
        outcome
    }

    fn close_file_of(&mut self, label: &RankLabel) -> Result<()> {
        let Some(mut file) = self.files.remove(label) else {
            return Ok(());
        };
        self.buffered_items -= file.buffered_items();
        file.flush()
    }

    /// Gives each rank's file an interval with that rank alone.
    fn export_interval(&mut self, interval: &Interval) -> Result<()> {
        for metrics in &interval.ranks {
            let of_one_rank = Interval {
                host: interval.host.clone(),
                start_ns: interval.start_ns,
                end_ns: interval.end_ns,
                ranks: vec![metrics.clone()],
            };
            self.export_to_file_of(&metrics.label, &MonitorMessage::Interval(of_one_rank))?;
        }
        Ok(())
    }
}

impl Exporter for PerProcess {
    fn export(&mut self, message: &MonitorMessage) -> Result<()> {
        match message {
            MonitorMessage::Records(label, _) => self.export_to_file_of(label, message),
            MonitorMessage::Interval(interval) => self.export_interval(interval),
            MonitorMessage::Left(label) => self.close_file_of(label),
            _ => Ok(()),
        }
    }

    /// Flushes every file, even after one has failed. Returns the first error.
    fn flush(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        for file in self.files.values_mut() {
            outcome = outcome.and(file.flush());
        }
        self.buffered_items = 0;
        outcome
    }

    fn buffered_items(&self) -> u64 {
        self.buffered_items
    }

    fn wants_records(&self) -> bool {
        true
    }
}

fn create_file(directory: &Directory, format: FileFormat, label: &RankLabel) -> Result<Box<dyn Exporter>> {
    let time = jiff::Zoned::now().strftime("%Y%m%d%H%M%S%3f");
    let stem = directory
        .path
        .join(format!("msmonitor_{}_{time}_{}", label.pid, label.rank));
    let mut file: Box<dyn Exporter> = match format {
        FileFormat::Jsonl(rotation) => Box::new(Jsonl::open(&stem.with_extension("jsonl"), rotation)?),
        FileFormat::Sqlite => Box::new(Sqlite::open(&stem.with_extension("db"))?),
    };
    file.export(&MonitorMessage::Joined(label.clone()))?;
    Ok(file)
}
