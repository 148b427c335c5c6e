//! Writes `kernel_details.csv`, or msprof's `op_summary_*.csv`.

use std::borrow::Cow;
use std::path::Path;

use anyhow::Result;

use super::columns::{CsvWriter, cell, timestamp_cell};
use super::work::Work;
use crate::formats::ascend::kept_columns::{KeptCells, KeptColumns};
use crate::formats::ascend::names;
use crate::formats::microseconds::Microseconds;
use crate::model::text::escape_formula;
use crate::model::{Rank, Slice, Time, key};

/// The columns that every table starts with. Those of an imported table follow, and then [`INPUT_COLUMNS`].
const PROFILER_HEADER: &str = "Step Id,Device_id,Model ID,Task ID,Stream ID,Name,Type,OP State,Accelerator Core,\
    Start Time(us),Duration(us),Wait Time(us),Block Dim";
const MSPROF_HEADER: &str = "Device_id,Model ID,Task ID,Stream ID,Op Name,OP Type,OP State,Task Type,\
    Task Start Time(us),Task Duration(us),Task Wait Time(us),Block Dim";
const STEP_COLUMN: &str = "Step Id";
const INPUT_COLUMNS: [&str; 2] = ["Input Shapes", "Input Data Types"];

/// The kernel table of one rank.
pub struct KernelTable {
    file: CsvWriter,
    /// msprof's table has the step in its last column, and not in its first.
    is_msprof: bool,
    device: String,
    kept: KeptColumns,
    further_columns: Vec<String>,
    previous_end: Option<Time>,
}

impl KernelTable {
    pub fn create(path: &Path, rank: &Rank, is_msprof: bool) -> Result<Self> {
        let first_columns = if is_msprof { MSPROF_HEADER } else { PROFILER_HEADER };
        let mut header: Vec<&str> = first_columns.split(',').collect();
        let first_count = header.len();
        let kept = KeptColumns::of(rank);
        for name in kept.names.iter().map(String::as_str).chain(INPUT_COLUMNS) {
            if !header.iter().any(|known| known.eq_ignore_ascii_case(name)) {
                header.push(name);
            }
        }
        let further_columns = header[first_count..].iter().map(ToString::to_string).collect();
        header.extend(is_msprof.then_some(STEP_COLUMN));

        let mut file = CsvWriter::from_path(path)?;
        file.write_record(header.into_iter().map(|name| escape_formula(name).into_owned()))?;
        Ok(Self {
            file,
            is_msprof,
            device: cell(rank.device),
            kept,
            further_columns,
            previous_end: None,
        })
    }

    pub fn write(&mut self, work: &Work, step: &str) -> Result<()> {
        let slice = work.slice;
        let wait = self.previous_end.map_or(0, |end| (slice.start - end).max(0));
        self.previous_end = Some(slice.end);
        let kept = self.kept.cells_of(slice);
        let further = |column: &str| further_cell(column, &kept, slice);

        let mut cells = Vec::from_iter((!self.is_msprof).then(|| step.to_owned()));
        cells.extend([
            self.device.clone(),
            further("Model ID"),
            further("Task ID"),
            cell(work.stream()),
            escape_formula(&work.name).into(),
            escape_formula(&work.op_type()).into(),
            escape_formula(&cell(slice.text(key::OP_STATE))).into(),
            escape_formula(work.core()).into(),
            timestamp_cell(slice.start),
            Microseconds(slice.duration()).to_string(),
            Microseconds(wait).to_string(),
            further("Block Dim"),
        ]);
        cells.extend(self.further_columns.iter().map(|column| further(column)));
        cells.extend(self.is_msprof.then(|| step.to_owned()));
        Ok(self.file.write_record(cells)?)
    }

    pub fn finish(mut self) -> Result<()> {
        Ok(self.file.flush()?)
    }
}

/// What the imported table had in a column, or else what the slice says about it. It is empty if neither is known.
pub fn known_cell<'a>(column: &str, kept: &KeptCells<'a>, slice: &Slice) -> Option<Cow<'a, str>> {
    if let Some(cell) = kept.get(column) {
        return Some(cell.into());
    }
    let own = match column {
        "Block Dim" => slice.number(key::BLOCK_DIM)?.to_string(),
        "Input Shapes" => format!("\"{}\"", slice.text(key::INPUT_SHAPES)?),
        "Input Data Types" => names::kernel_data_types(slice.text(key::INPUT_TYPES)?),
        _ => return None,
    };
    Some(own.into())
}

fn further_cell(column: &str, kept: &KeptCells, slice: &Slice) -> String {
    let cell = known_cell(column, kept, slice).unwrap_or_default();
    if cell.parse::<f64>().is_ok() {
        cell.into()
    } else {
        escape_formula(&cell).into()
    }
}
