//! An open large file, from which the document of any part can be read.

use std::ops::Range;

use anyhow::{Context, Result};

use super::index::{FileIndex, StepEvent};
use super::plan::{PartPlan, plan_parts};
use super::scan::scan;
use crate::formats::chrome::document::Document;
use crate::formats::chrome::file::parse_or_repair;
use crate::formats::content::{Content, FileText, check_size, text_of};
use crate::formats::draft::Detail;
use crate::formats::shared_file::SharedFile;
use crate::model::Time;

/// A file of trace events, with its index.
pub struct LargeFile {
    unpacked: SharedFile,
    index: FileIndex,
    /// In order of time.
    pub parts: Vec<PartPlan>,
}

impl LargeFile {
    /// Reads the whole file once. Each part gets about `part_bytes`, or more if its steps or their delays need that.
    pub fn open(content: Content, part_bytes: u64) -> Result<Self> {
        let (unpacked, is_cut_off) = content.into_large_unpacked_file()?;
        let unpacked = SharedFile::new(unpacked);
        let mut index = scan(&unpacked, part_bytes)?;
        index.is_cut_off |= is_cut_off;
        let parts = plan_parts(&index, part_bytes);
        for part in &parts {
            check_size(part.bytes)
                .context("a part of it cannot be divided, as it is one step or is not in order of time")?;
        }
        Ok(Self {
            unpacked,
            index,
            parts,
        })
    }

    /// The size of the events.
    pub fn bytes(&self) -> u64 {
        self.index.blocks.last().map_or(0, |block| block.bytes.end)
    }

    pub fn is_cut_off(&self) -> bool {
        self.index.is_cut_off
    }

    pub fn has_steps(&self) -> bool {
        !self.index.steps.is_empty()
    }

    pub fn slice_count(&self) -> u64 {
        self.index.slice_count
    }

    /// From the start of the first event to that of the last.
    pub fn times(&self) -> Range<Time> {
        let blocks = || self.index.blocks.iter();
        let earliest = blocks().map(|block| block.earliest).min();
        let latest = blocks().map(|block| block.latest).max();
        earliest.unwrap_or(0)..latest.unwrap_or(0)
    }

    /// Gives `read` a document with the file's fields and labels, the part's events, and the steps in and around it.
    pub fn read_part<T>(
        &self,
        part: &PartPlan,
        detail: Detail,
        read: impl FnOnce(&Document) -> Result<T>,
    ) -> Result<T> {
        let mut text = Vec::with_capacity(part.bytes as usize + (1 << 20));
        text.extend([b"{", &self.index.fields[..], b"\"traceEvents\":["].concat());
        self.append_blocks(&part.read, &mut text)?;
        text.extend(&self.index.labels);
        let steps = self.steps_around(&part.read);
        for step in steps {
            text.extend(&step.json);
            text.push(b',');
        }
        text.pop_if(|last| *last == b',');
        text.extend(b"]}");

        let text = FileText {
            text: text_of(text),
            is_cut_off: false,
        };
        parse_or_repair(text, detail, |document| {
            document.keep_events_in(&part.read, steps.len());
            read(document)
        })
    }

    fn append_blocks(&self, times: &Range<Time>, text: &mut Vec<u8>) -> Result<()> {
        for block in self
            .index
            .blocks
            .iter()
            .filter(|block| block.may_have_events_in(times))
        {
            self.unpacked.append_to(text, block.bytes.start, block.length())?;
            text.push(b',');
        }
        Ok(())
    }

    /// The steps that start at these times, and the one before and the one after.
    fn steps_around(&self, times: &Range<Time>) -> &[StepEvent] {
        let steps = &self.index.steps;
        let count_before = |time| steps.partition_point(|step| step.start < time);
        &steps[count_before(times.start).saturating_sub(1)..steps.len().min(count_before(times.end) + 1)]
    }
}
