//! The CSV files of one rank, except those of memory. Which there are depends on the profiler that is imitated.

use std::path::Path;

use anyhow::Result;

use super::columns::{CsvWriter, TableNames, cell, create_csv, step_times};
use super::kernel_table::KernelTable;
use super::msprof_tables::MsprofTables;
use super::statistics::Statistics;
use super::work::Work;
use crate::formats::microseconds::Microseconds;
use crate::model::{Rank, StepData};

const STEPS_HEADER: &str = "Device_id,Step,Computing,Communication(Not Overlapped),Overlapped,Communication,Free,Stage,\
    Bubble,Communication(Not Overlapped and Exclude Receive),Preparing";

pub struct Tables {
    names: TableNames,
    device: String,
    kernels: KernelTable,
    statistics: Statistics,
    /// Only the framework's profiler has this table.
    steps: Option<CsvWriter>,
    of_msprof: Option<MsprofTables>,
}

impl Tables {
    /// Starts the tables of Ascend PyTorch Profiler.
    pub fn of_profiler(folder: &Path, rank: &Rank) -> Result<Self> {
        let names = TableNames::plain(folder);
        Ok(Self {
            device: cell(rank.device),
            kernels: KernelTable::create(&names.path("kernel_details"), rank, false)?,
            statistics: Statistics::default(),
            steps: Some(create_csv(&names.path("step_trace_time"), STEPS_HEADER)?),
            of_msprof: None,
            names,
        })
    }

    pub fn of_msprof(names: TableNames, rank: &Rank) -> Result<Self> {
        Ok(Self {
            device: cell(rank.device),
            kernels: KernelTable::create(&names.path("op_summary"), rank, true)?,
            statistics: Statistics::default(),
            steps: None,
            of_msprof: Some(MsprofTables::create(names.clone(), rank)?),
            names,
        })
    }

    pub fn write(&mut self, step: &StepData, all_work: &[Work]) -> Result<()> {
        let step_cell = cell(step.step);
        for work in all_work {
            self.kernels.write(work, &step_cell)?;
        }
        self.statistics.add(step, all_work);
        if let Some(steps) = &mut self.steps
            && let Some(times) = step_times(step)
        {
            let mut cells = vec![self.device.clone(), step_cell];
            cells.extend(times.map(|time| cell(time.map(Microseconds))));
            steps.write_record(cells)?;
        }
        if let Some(tables) = &mut self.of_msprof {
            tables.write(step, all_work)?;
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        self.kernels.finish()?;
        if let Some(mut steps) = self.steps {
            steps.flush()?;
        }
        if let Some(tables) = self.of_msprof {
            tables.finish()?;
            self.statistics
                .write_collectives(&self.names.path("communication_statistic"), &self.device)?;
        }
        self.statistics
            .write_operators(&self.names.path("op_statistic"), &self.device)?;
        self.statistics.write_calls(&self.names.path("api_statistic"))
    }
}
