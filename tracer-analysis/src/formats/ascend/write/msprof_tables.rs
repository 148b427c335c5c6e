//! The tables that only msprof has: `task_time`, `step_trace` and `npu_mem`.

use anyhow::Result;

use super::columns::{CsvWriter, TableNames, cell, create_csv, timestamp_cell};
use super::memory::device_memory_samples;
use super::work::Work;
use crate::analysis::is_backward;
use crate::formats::ascend::kept_columns::KeptColumns;
use crate::formats::microseconds::Microseconds;
use crate::model::text::escape_formula;
use crate::model::{Category, Rank, Slice, StepData, Time, Track};

const TASKS_HEADER: &str =
    "Device_id,kernel_name,kernel_type,stream_id,task_id,task_time(us),task_start(us),task_stop(us)";
const ITERATIONS_HEADER: &str = "Device_id,Iteration ID,FP Start(us),BP End(us),Iteration End(us),Iteration Time(us),\
    FP to BP Time(us),Iteration Refresh(us),Data Aug Bound(us),Model ID";
/// These two columns follow once for each reduction.
const REDUCTION_HEADER: &str = ",Reduce Start(us),Reduce Duration(us)";
const MEMORY_HEADER: &str = "Device_id,event,ddr(KB),hbm(KB),memory(KB),timestamp(us)";
const UNKNOWN: &str = "N/A";

pub struct MsprofTables {
    names: TableNames,
    device: String,
    kept: KeptColumns,
    tasks: CsvWriter,
    /// The file is made with the first sample.
    memory: Option<CsvWriter>,
    /// The table's width is known only after the last step.
    iterations: Vec<Iteration>,
}

/// One step, as the device ran it.
struct Iteration {
    number: u64,
    start: Time,
    backward_end: Option<Time>,
    end: Time,
    /// The start and the duration of each.
    reductions: Vec<(Time, Time)>,
}

impl MsprofTables {
    pub fn create(names: TableNames, rank: &Rank) -> Result<Self> {
        Ok(Self {
            device: cell(rank.device),
            kept: KeptColumns::of(rank),
            tasks: create_csv(&names.path("task_time"), TASKS_HEADER)?,
            memory: None,
            iterations: Vec::new(),
            names,
        })
    }

    pub fn write(&mut self, step: &StepData, all_work: &[Work]) -> Result<()> {
        self.write_tasks(step, all_work)?;
        self.iterations.extend(Iteration::of(step, all_work));
        for (time, bytes) in device_memory_samples(step) {
            let table = match &mut self.memory {
                Some(table) => table,
                None => self
                    .memory
                    .insert(create_csv(&self.names.path("npu_mem"), MEMORY_HEADER)?),
            };
            let kilobytes = (bytes / 1024).to_string();
            table.write_record([
                &self.device,
                "Device",
                "",
                &kilobytes,
                &kilobytes,
                &timestamp_cell(time),
            ])?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.tasks.flush()?;
        if let Some(memory) = &mut self.memory {
            memory.flush()?;
        }
        self.write_iterations()
    }

    /// Writes the kernels, and an imported capture's other tasks.
    fn write_tasks(&mut self, step: &StepData, all_work: &[Work]) -> Result<()> {
        let kernels = all_work.iter().filter(|work| work.group_hash.is_none());
        let mut tasks: Vec<(&Slice, &str, &str)> = kernels
            .map(|work| (work.slice, work.name.as_str(), work.kernel_core()))
            .collect();
        let others = step
            .slices
            .iter()
            .filter(|slice| slice.category == Category::Task);
        tasks.extend(others.map(|slice| (slice, UNKNOWN, slice.name.as_str())));
        tasks.sort_by_key(|(slice, ..)| slice.start);
        for (slice, name, task_type) in tasks {
            let Track::Stream { id: stream, .. } = slice.track else {
                continue;
            };
            self.tasks.write_record([
                &self.device,
                &*escape_formula(name),
                &escape_formula(task_type),
                &stream.to_string(),
                &escape_formula(self.kept.cells_of(slice).get("Task ID").unwrap_or_default()),
                &Microseconds(slice.duration()).to_string(),
                &timestamp_cell(slice.start),
                &timestamp_cell(slice.end),
            ])?;
        }
        Ok(())
    }

    fn write_iterations(&self) -> Result<()> {
        let Some(reduction_count) = self.iterations.iter().map(|step| step.reductions.len()).max() else {
            return Ok(());
        };
        let header = ITERATIONS_HEADER.to_owned() + &REDUCTION_HEADER.repeat(reduction_count);
        let mut table = create_csv(&self.names.path("step_trace"), &header)?;
        let instant = |time: Option<Time>| time.map_or(UNKNOWN.into(), timestamp_cell);
        let length = |time: Option<Time>| time.map_or(UNKNOWN.into(), |time| Microseconds(time).to_string());
        let mut previous: Option<&Iteration> = None;
        for step in &self.iterations {
            let previous_end = previous
                .replace(step)
                .filter(|previous| previous.number.checked_add(1) == Some(step.number))
                .map(|previous| previous.end);
            let mut cells = vec![
                self.device.clone(),
                step.number.to_string(),
                instant(Some(step.start)),
                instant(step.backward_end),
                instant(Some(step.end)),
                length(Some(step.end - previous_end.unwrap_or(step.start))),
                length(step.backward_end.map(|end| end - step.start)),
                length(step.backward_end.map(|end| step.end - end)),
                length(previous_end.map(|end| (step.start - end).max(0))),
                UNKNOWN.into(),
            ];
            for index in 0..reduction_count {
                let (start, duration) = step.reductions.get(index).copied().unzip();
                cells.extend([instant(start), length(duration)]);
            }
            table.write_record(cells)?;
        }
        Ok(table.flush()?)
    }
}

impl Iteration {
    /// The backward pass ends with the last kernel that was launched before the host had left that pass.
    fn of(step: &StepData, all_work: &[Work]) -> Option<Self> {
        let slices = || all_work.iter().map(|work| work.slice);
        let passes = step.slices.iter().filter(|slice| is_backward(&slice.name));
        let end_on_host = passes.map(|pass| pass.end).max();
        let is_in_backward = |kernel: &&Slice| {
            let launch = kernel.cause.map(|cause| step.slices[cause as usize].start);
            kernel.is_computing() && launch.zip(end_on_host).is_some_and(|(launch, end)| launch <= end)
        };
        let is_reduction = |slice: &&Slice| {
            slice.category == Category::Collective
                && ["allReduce", "reduceScatter"].contains(&slice.operation())
        };
        Some(Self {
            number: step.whole_step()?,
            start: slices().next()?.start,
            backward_end: slices().filter(is_in_backward).map(|kernel| kernel.end).max(),
            end: slices().map(|slice| slice.end).max()?,
            reductions: slices()
                .filter(is_reduction)
                .map(|slice| (slice.start, slice.duration()))
                .collect(),
        })
    }
}
