//! Writes the CSV files of kernels and of steps, and has the statistics written.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::columns::{CsvWriter, cell, create_csv, step_times, timestamp_cell};
use super::statistics::Statistics;
use super::work::Work;
use crate::formats::microseconds::Microseconds;
use crate::model::text::escape_formula;
use crate::model::{Rank, StepData, Time, key};

const KERNEL_DETAILS_HEADER: &str = "Step Id,Device_id,Model ID,Task ID,Stream ID,Name,Type,OP State,Accelerator Core,\
    Start Time(us),Duration(us),Wait Time(us),Block Dim,Input Shapes";
const OP_SUMMARY_HEADER: &str = "Device_id,Model ID,Task ID,Stream ID,Op Name,OP Type,OP State,Task Type,\
    Task Start Time(us),Task Duration(us),Task Wait Time(us),Block Dim,Input Shapes,Step Id";
const STEPS_HEADER: &str = "Device_id,Step,Computing,Communication(Not Overlapped),Overlapped,Communication,Free,Stage,\
    Bubble,Communication(Not Overlapped and Exclude Receive),Preparing";

/// The CSV files of one rank, except those of memory.
pub struct KernelTables {
    device: String,
    kernels: CsvWriter,
    /// Only the framework's profiler has this table. It also has the step in the kernels' first column, not the last.
    steps: Option<CsvWriter>,
    previous_end: Option<Time>,
    statistics: Statistics,
    operators_path: PathBuf,
    calls_path: PathBuf,
}

impl KernelTables {
    /// Starts the tables of Ascend PyTorch Profiler.
    pub fn of_profiler(folder: &Path, rank: &Rank) -> Result<Self> {
        Ok(Self {
            device: cell(rank.device),
            kernels: create_csv(&folder.join("kernel_details.csv"), KERNEL_DETAILS_HEADER)?,
            steps: Some(create_csv(&folder.join("step_trace_time.csv"), STEPS_HEADER)?),
            previous_end: None,
            statistics: Statistics::default(),
            operators_path: folder.join("op_statistic.csv"),
            calls_path: folder.join("api_statistic.csv"),
        })
    }

    /// Starts the tables of msprof, which have the time `stamp` in their names.
    pub fn of_msprof(folder: &Path, rank: &Rank, stamp: u64) -> Result<Self> {
        Ok(Self {
            device: cell(rank.device),
            kernels: create_csv(&folder.join(format!("op_summary_{stamp}.csv")), OP_SUMMARY_HEADER)?,
            steps: None,
            previous_end: None,
            statistics: Statistics::default(),
            operators_path: folder.join(format!("op_statistic_{stamp}.csv")),
            calls_path: folder.join(format!("api_statistic_{stamp}.csv")),
        })
    }

    pub fn write(&mut self, step: &StepData, all_work: &[Work]) -> Result<()> {
        let step_cell = cell(step.step);
        for work in all_work {
            self.write_kernel(work, &step_cell)?;
        }
        self.statistics.add(step, all_work);
        if let Some(steps) = &mut self.steps
            && let Some(times) = step_times(step)
        {
            let mut cells = vec![self.device.clone(), step_cell];
            cells.extend(times.map(|time| cell(time.map(Microseconds))));
            steps.write_record(cells)?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.kernels.flush()?;
        if let Some(steps) = &mut self.steps {
            steps.flush()?;
        }
        self.statistics
            .write_operators(&self.operators_path, &self.device)?;
        self.statistics.write_calls(&self.calls_path)
    }

    fn write_kernel(&mut self, work: &Work, step_cell: &str) -> Result<()> {
        const UNKNOWN: &str = "";
        let slice = work.slice;
        let wait = self.previous_end.map_or(0, |end| (slice.start - end).max(0));
        self.previous_end = Some(slice.end);
        let op_type = work.op_type();
        let op_state = cell(slice.text(key::OP_STATE));
        let shapes = slice
            .text(key::INPUT_SHAPES)
            .map(|shapes| format!("\"{shapes}\""));
        let cells: [&str; _] = [
            &self.device,
            UNKNOWN, // Model ID
            UNKNOWN, // Task ID
            &cell(work.stream()),
            &escape_formula(&work.name),
            &escape_formula(&op_type),
            &escape_formula(&op_state),
            &escape_formula(work.core()),
            &timestamp_cell(slice.start),
            &Microseconds(slice.duration()).to_string(),
            &Microseconds(wait).to_string(),
            UNKNOWN, // Block Dim
            shapes.as_deref().unwrap_or(UNKNOWN),
        ];
        if self.steps.is_some() {
            self.kernels.write_record([step_cell].into_iter().chain(cells))?;
        } else {
            self.kernels.write_record(cells.into_iter().chain([step_cell]))?;
        }
        Ok(())
    }
}
