//! `memory_record.csv` and `operator_memory.csv`. We see no single allocation, so the second has only the largest
//! blocks, with no operator and no times.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Result;
use csv::Writer;

use super::tables::{cell, table};
use crate::analysis::memory::{Block, Memory, samples};
use crate::formats::microseconds::Microseconds;
use crate::model::memory::MEBIBYTE;
use crate::model::{Category, Rank, StepData};

const RECORDS: &str =
    "Component,Timestamp(us),Total Allocated(MB),Total Reserved(MB),Total Active(MB),Stream Ptr,Device Type";
const BLOCKS: &str = "Name,Size(KB),Allocation Time(us),Release Time(us),Active Release Time(us),Duration(us),\
    Active Duration(us),Allocation Total Allocated(MB),Allocation Total Reserved(MB),Allocation Total Active(MB),\
    Release Total Allocated(MB),Release Total Reserved(MB),Release Total Active(MB),Stream Ptr,Device Type";

pub struct MemoryTables {
    folder: PathBuf,
    device: String,
    /// Made with the first sample.
    records: Option<Writer<File>>,
    memory: Memory,
}

pub fn add_landmarks(memory: &mut Memory, unit: &StepData) {
    unit.slices
        .iter()
        .filter(|it| it.category == Category::Derived)
        .for_each(|it| memory.add_landmark(it));
}

pub fn name_of(block: &Block) -> &'static str {
    if block.earlier {
        "(allocated before recording)"
    } else {
        "(allocated during recording)"
    }
}

impl MemoryTables {
    pub fn new(folder: &Path, rank: &Rank) -> Self {
        Self {
            folder: folder.into(),
            device: format!("NPU:{}", cell(rank.device)),
            records: None,
            memory: Memory::default(),
        }
    }

    pub fn write(&mut self, unit: &StepData) -> Result<()> {
        add_landmarks(&mut self.memory, unit);
        for (time, figures) in samples(unit) {
            let records = match &mut self.records {
                Some(records) => records,
                none => none.insert(table(&self.folder.join("memory_record.csv"), RECORDS)?),
            };
            let [allocated, reserved, ..] = figures.map(|it| cell(it.map(|bytes| bytes as f64 / MEBIBYTE)));
            records.write_record([
                "PTA",
                &format!("{}\t", Microseconds(time)),
                &allocated,
                &reserved,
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
        let mut blocks = table(&self.folder.join("operator_memory.csv"), BLOCKS)?;
        for block in &self.memory.largest {
            let size = (block.bytes as f64 / 1024.0).to_string();
            blocks.write_record(
                [name_of(block), &size]
                    .into_iter()
                    .chain([""; 12])
                    .chain([&*self.device]),
            )?;
        }
        Ok(records.flush().and(blocks.flush())?)
    }
}
