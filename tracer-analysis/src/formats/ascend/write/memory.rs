//! Writes `memory_record.csv` and `operator_memory.csv`.
//!
//! npu-trace sees no single allocation. So the second file has only the largest blocks, with no operator and no times.

use anyhow::Result;

use super::columns::{CsvWriter, TableNames, cell, create_csv, timestamp_cell};
use crate::analysis::memory::{Block, DeviceMemory, samples};
use crate::model::memory::MEBIBYTE;
use crate::model::{Category, Rank, StepData, Time, counter};

/// The vendor's name for the allocator of PyTorch on Ascend.
pub const ALLOCATOR_COMPONENT: &str = "PTA";
const RECORDS_HEADER: &str =
    "Component,Timestamp(us),Total Allocated(MB),Total Reserved(MB),Total Active(MB),Stream Ptr,Device Type";
const BLOCKS_HEADER: &str = "Name,Size(KB),Allocation Time(us),Release Time(us),Active Release Time(us),Duration(us),\
    Active Duration(us),Allocation Total Allocated(MB),Allocation Total Reserved(MB),Allocation Total Active(MB),\
    Release Total Allocated(MB),Release Total Reserved(MB),Release Total Active(MB),Stream Ptr,Device Type";
/// The columns between a block's size and its device.
const UNKNOWN_BLOCK_COLUMNS: usize = 12;

/// The two tables of one rank. Neither is written if the rank has no sample of its memory.
pub struct MemoryTables {
    names: TableNames,
    device: String,
    /// The file is made with the first sample.
    records: Option<CsvWriter>,
    memory: DeviceMemory,
}

impl MemoryTables {
    pub fn new(names: TableNames, rank: &Rank) -> Self {
        Self {
            names,
            device: format!("NPU:{}", cell(rank.device)),
            records: None,
            memory: DeviceMemory::default(),
        }
    }

    pub fn write(&mut self, step: &StepData) -> Result<()> {
        collect_blocks(&mut self.memory, step);
        for (time, [allocated, reserved, ..]) in samples(step) {
            let records = match &mut self.records {
                Some(records) => records,
                None => self
                    .records
                    .insert(create_csv(&self.names.path("memory_record"), RECORDS_HEADER)?),
            };
            let megabytes = |bytes: Option<u64>| cell(bytes.map(|bytes| bytes as f64 / MEBIBYTE));
            records.write_record([
                ALLOCATOR_COMPONENT,
                &timestamp_cell(time),
                &megabytes(allocated),
                &megabytes(reserved),
                "",
                "",
                &self.device,
            ])?;
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        let Some(mut records) = self.records else {
            return Ok(());
        };
        records.flush()?;
        let mut blocks = create_csv(&self.names.path("operator_memory"), BLOCKS_HEADER)?;
        for block in &self.memory.largest {
            let kilobytes = (block.bytes as f64 / 1024.0).to_string();
            let mut cells = vec![block_name(block), &kilobytes];
            cells.extend([""; UNKNOWN_BLOCK_COLUMNS]);
            cells.push(&self.device);
            blocks.write_record(cells)?;
        }
        Ok(blocks.flush()?)
    }
}

/// The device memory that was in use at each sample of a step, in bytes, as the driver counts it.
pub fn device_memory_samples(step: &StepData) -> impl Iterator<Item = (Time, i64)> {
    let samples = step
        .counter_values
        .iter()
        .filter(|sample| sample.counter == counter::HBM_USED);
    samples.map(|sample| (sample.time, (sample.value * MEBIBYTE) as i64))
}

/// Adds to `memory` what a step says about the largest blocks.
pub fn collect_blocks(memory: &mut DeviceMemory, step: &StepData) {
    for slice in &step.slices {
        if slice.category == Category::Derived {
            memory.add_slice(slice);
        }
    }
}

/// What stands in place of the operator that allocated a block.
pub fn block_name(block: &Block) -> &'static str {
    if block.earlier {
        "(allocated before recording)"
    } else {
        "(allocated during recording)"
    }
}
