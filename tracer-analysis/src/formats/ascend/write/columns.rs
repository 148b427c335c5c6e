//! What the exported tables share: how a cell is written, and the columns of a step.

use std::fmt::Display;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::analysis::Breakdown;
use crate::formats::microseconds::Microseconds;
use crate::model::{StepData, Time};

/// A CSV file that is being written.
pub type CsvWriter = csv::Writer<File>;

/// How a step's time was spent, in the order of the vendor's columns.
pub type StepTimes = [Option<Time>; 9];

/// Where the tables of one rank go. msprof puts a time into each name.
#[derive(Clone)]
pub struct TableNames {
    folder: PathBuf,
    ending: String,
}

impl TableNames {
    pub fn plain(folder: &Path) -> Self {
        Self {
            folder: folder.into(),
            ending: ".csv".into(),
        }
    }

    pub fn stamped(folder: &Path, stamp: u64) -> Self {
        Self {
            folder: folder.into(),
            ending: format!("_{stamp}.csv"),
        }
    }

    pub fn path(&self, table: &str) -> PathBuf {
        self.folder.join(format!("{table}{}", self.ending))
    }
}

/// Creates a CSV file with its header, whose names are separated by commas.
pub fn create_csv(path: &Path, header: &str) -> Result<CsvWriter> {
    let mut writer = CsvWriter::from_path(path)?;
    writer.write_record(header.split(','))?;
    Ok(writer)
}

/// The cell is empty for a value that is not known.
pub fn cell(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// The tab keeps a spreadsheet from rounding the time, as in the vendor's files.
pub fn timestamp_cell(time: Time) -> String {
    format!("{}\t", Microseconds(time))
}

/// Returns `None` for a step in which the device was not recorded.
pub fn step_times(step: &StepData) -> Option<StepTimes> {
    let breakdown = Breakdown::of(step);
    let computing = breakdown.computing?;
    let exposed_without_receives = breakdown
        .exposed_communication
        .zip(breakdown.bubble)
        .map(|(exposed, bubble)| (exposed - bubble).max(0));
    Some([
        Some(computing),
        breakdown.exposed_communication,
        breakdown.overlapped,
        breakdown.communication,
        breakdown.free,
        breakdown.stage,
        breakdown.bubble,
        exposed_without_receives,
        breakdown.preparing,
    ])
}
