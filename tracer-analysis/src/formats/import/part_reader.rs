//! Reads the steps of one part of a large timeline. Each part is read by itself, so several can be read at once.

use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::formats::ascend::read::Surroundings;
use crate::formats::chrome::{Document, LargeFile, PartPlan, read_kineto};
use crate::formats::content::{MAX_BYTES, WhileReading};
use crate::formats::draft::{Detail, Draft, DraftStep, ImportedRank};
use crate::model::{Diagnostic, Time};

/// All that is needed to read any part of one timeline.
pub struct PartReader {
    pub path: PathBuf,
    pub file: LargeFile,
    /// `None` if the timeline is not from one of the vendor's profilers.
    pub surroundings: Option<Surroundings>,
    pub detail: Detail,
}

/// The error for a large timeline that would give more than one rank.
pub fn several_devices() -> Diagnostic {
    Diagnostic::new(format!(
        "it has the work of several devices, and such a file is read only up to {} GiB",
        MAX_BYTES >> 30
    ))
    .with_advice("Export a timeline for each device, or capture fewer steps.")
}

fn shifted(times: &Range<Time>, offset: Time) -> Range<Time> {
    times.start.saturating_add(offset)..times.end.saturating_add(offset)
}

impl PartReader {
    /// Returns the rank with the steps that the part owns, or `None` if the part has no slice.
    pub fn read(&self, index: usize) -> Result<Option<ImportedRank>> {
        self.read_own_steps(index).while_reading(&self.path)
    }

    fn read_own_steps(&self, index: usize) -> Result<Option<ImportedRank>> {
        let part = &self.file.parts[index];
        let (mut draft, base_time) = self.file.read_part(part, self.detail, |document| {
            Ok((self.draft_of(document, part)?, document.base_time()))
        })?;
        if draft.slices.is_empty() {
            return Ok(None);
        }
        if !self.file.has_steps() {
            draft.steps = self.spans_around(index, base_time);
        }
        draft.is_cut_off = self.file.is_cut_off();

        let mut ranks = draft.finish()?;
        ensure!(ranks.len() == 1, several_devices());
        let mut rank = ranks.remove(0);
        let own = shifted(&part.own, base_time);
        rank.steps.retain(|step| own.contains(&step.start));
        Ok(Some(rank))
    }

    fn draft_of(&self, document: &Document, part: &PartPlan) -> Result<Draft> {
        match &self.surroundings {
            Some(surroundings) => {
                surroundings.read_part(document, &shifted(&part.read, document.base_time()))
            }
            None => read_kineto(document),
        }
    }

    /// In a file with no steps, each part is one span. Returns that of this part, and those of its neighbours.
    fn spans_around(&self, index: usize, base_time: Time) -> Vec<DraftStep> {
        let all = self.file.times();
        let span_of = |part: &PartPlan| {
            let times = shifted(
                &(part.own.start.max(all.start)..part.own.end.min(all.end)),
                base_time,
            );
            DraftStep {
                start: times.start,
                end: times.end,
                ..DraftStep::default()
            }
        };
        let parts = &self.file.parts;
        parts[index.saturating_sub(1)..parts.len().min(index + 2)]
            .iter()
            .map(span_of)
            .collect()
    }
}
