//! Puts traces together, with their steps and clocks aligned, and keeps the selected ranks and steps.
//!
//! Each part is read twice, one step at a time: first to align it with the others, and then to write it.

use std::io::BufReader;
use std::path::Path;

use anyhow::{Result, bail};
use foldhash::HashMap;

use super::clock_alignment::{ClockAlignment, PartClocks};
use super::outline::{PartOutline, RankOutline};
use super::part::TracePart;
use super::selection::Selection;
use super::step_alignment::align_steps;
use super::summary_builder::CROSS_RANK_NOTICES;
use super::target::MergeTarget;
use crate::formats::fs::open_regular;
use crate::formats::perfetto::{TraceItem, TraceReader};
use crate::model::{
    CaptureOutcome, Diagnostic, Notice, NoticeKind, Provenance, RangeSet, Rank, StepData, Time,
};

/// Parts that have been read once and aligned, and are ready to be written.
pub struct Merger<'a> {
    parts: &'a [TracePart],
    selection: &'a Selection,
    /// One for each part.
    outlines: Vec<PartOutline>,
    clocks: ClockAlignment,
    /// What the alignment and the selection have to report.
    notices: Vec<Notice>,
}

/// The time from the start of the first step that was written to the end of the last.
#[derive(Clone, Copy)]
struct WrittenSpan {
    start: Time,
    end: Time,
}

/// Reads the parts once, and aligns them. It fails if a process is in two parts, or if nothing selected is there.
pub fn merge<'a>(parts: &'a [TracePart], selection: &'a Selection) -> Result<Merger<'a>> {
    let mut outlines = parts.iter().map(TracePart::outline).collect::<Result<Vec<_>>>()?;
    refuse_repeated_processes(parts, &outlines)?;

    let part_clocks = PartClocks::of(&outlines);
    let mut notices = Vec::new();
    if parts.len() > 1 && !parts.iter().all(|part| part.has_aligned_steps) {
        notices = align_steps(&mut outlines, &part_clocks.clock_of_part);
    }
    let measured: Vec<_> = parts.iter().map(|part| part.clock).collect();
    let mut clocks = part_clocks.align(&measured, &mut outlines);
    notices.append(&mut clocks.notices);
    notices.extend(check_selection(selection, &outlines)?);
    Ok(Merger {
        parts,
        selection,
        outlines,
        clocks,
        notices,
    })
}

impl Merger<'_> {
    /// The first part's provenance, with only the options that all the parts were made with.
    pub fn provenance(&self) -> Provenance {
        let provenances = || self.outlines.iter().map(|outline| &outline.provenance);
        let mut common = provenances().next().cloned().unwrap_or_default();
        common.options.retain(|name, value| {
            provenances().all(|provenance| provenance.options.get(name) == Some(value))
        });
        common
    }

    /// Whether a trace that does not name its command was made from exactly these parts. It then counts their events.
    pub fn is_source_of(&self, trace: &Path) -> bool {
        let counts = |outcome: &CaptureOutcome| [outcome.overhead.probe_hits, outcome.overhead.events];
        let mut merged = CaptureOutcome::default();
        for outcome in self.outlines.iter().filter_map(|outline| outline.outcome.clone()) {
            merged.merge(outcome);
        }
        let Ok(file) = open_regular(trace) else {
            return false;
        };
        let mut reader = TraceReader::new(BufReader::new(file));
        // The command is known after the first item.
        reader.next();
        reader.command().is_none()
            && counts(&merged) != [0, 0]
            && reader
                .any(|item| matches!(item, Ok(TraceItem::Outcome(own)) if counts(&own) == counts(&merged)))
    }

    /// Sends the selected ranks and steps to `target`. Returns the outcome to finish the target with.
    pub fn write(self, target: &mut dyn MergeTarget) -> Result<CaptureOutcome> {
        for rank in self.outlines.iter().flat_map(PartOutline::rank_numbers) {
            if self.selection.keeps_rank(rank) {
                target.on_rank_expected(rank);
            }
        }
        let mut outcome = CaptureOutcome::default();
        let mut written = None;
        for part_index in 0..self.parts.len() {
            self.write_part(part_index, target, &mut written)?;
            outcome.merge(self.outcome_of_part(part_index));
        }
        outcome.merge(CaptureOutcome {
            notices: self.notices,
            ..CaptureOutcome::default()
        });
        restrict_notices(&mut outcome.notices, self.selection, written);
        outcome.clocks = self.clocks.host_clocks;
        Ok(outcome)
    }

    fn write_part(
        &self,
        part_index: usize,
        target: &mut dyn MergeTarget,
        written: &mut Option<WrittenSpan>,
    ) -> Result<()> {
        // The ranks come in the same order as in the first reading, which has found their final descriptions.
        let mut outlines = self.outlines[part_index].ranks.iter();
        let mut selected_ranks = HashMap::default();
        self.parts[part_index].read_ahead(|item| {
            match item {
                TraceItem::Rank(id, _) => {
                    if let Some(RankOutline { rank, numbering, .. }) = outlines.next()
                        && self.selection.keeps_rank(rank.rank)
                    {
                        let rank = Rank {
                            has_own_steps: numbering.has_own_steps,
                            ..rank.clone()
                        };
                        selected_ranks.insert(id, (target.on_rank(rank)?, *numbering));
                    }
                }
                TraceItem::Step(id, mut step) => {
                    let Some(&(rank_index, numbering)) = selected_ranks.get(&id) else {
                        return Ok(());
                    };
                    step.step = step.step.map(|number| numbering.apply(number));
                    if self.selection.keeps_step(step.step) {
                        step.shift(self.clocks.part_offsets[part_index]);
                        *written = Some(WrittenSpan::extended(*written, &step));
                        target.on_step(rank_index, &step)?;
                    }
                }
                TraceItem::Provenance(_) | TraceItem::AmendedRank(..) | TraceItem::Outcome(_) => {}
            }
            Ok(())
        })
    }

    /// How a part's capture ended, with its times on the merged trace's clock.
    fn outcome_of_part(&self, part_index: usize) -> CaptureOutcome {
        let part = &self.parts[part_index];
        let outline = &self.outlines[part_index];
        let mut outcome = part.outcome.clone();
        if let Some(stored) = &outline.outcome {
            outcome.merge(stored.clone());
        } else if !part.has_aligned_steps {
            let text = format!(
                "{} was cut off, so its last steps and its warnings are missing",
                part.name
            );
            outcome
                .notices
                .push(Notice::warning(NoticeKind::CutOff, text).for_ranks(outline.rank_numbers()));
        }
        outcome
            .notices
            .retain(|notice| !CROSS_RANK_NOTICES.contains(&notice.kind));
        let shifted = |time: Time| time.saturating_add(self.clocks.part_offsets[part_index]).max(0);
        for notice in &mut outcome.notices {
            notice.span = notice.span.map(|(start, end)| (shifted(start), shifted(end)));
        }
        outcome
    }
}

impl WrittenSpan {
    fn extended(earlier: Option<Self>, step: &StepData) -> Self {
        Self {
            start: earlier.map_or(step.start, |earlier| earlier.start.min(step.start)),
            end: earlier.map_or(step.end, |earlier| earlier.end.max(step.end)),
        }
    }

    fn clamp(self, time: Time) -> Time {
        time.clamp(self.start, self.end)
    }
}

fn refuse_repeated_processes(parts: &[TracePart], outlines: &[PartOutline]) -> Result<()> {
    let mut part_of_process = HashMap::default();
    for (part_index, outline) in outlines.iter().enumerate() {
        for rank_outline in &outline.ranks {
            let Rank {
                host,
                boot_id,
                pid,
                rank,
                ..
            } = &rank_outline.rank;
            if let Some(other_index) = part_of_process.insert((host, boot_id, pid, rank), part_index)
                && other_index != part_index
            {
                let text = format!(
                    "rank {rank} (pid {pid} on {host}) is in both {} and {}",
                    parts[other_index].name, parts[part_index].name
                );
                bail!(
                    Diagnostic::new(text)
                        .with_advice("A trace has each process once. Leave one of the two out.")
                );
            }
        }
    }
    Ok(())
}

fn check_selection(selection: &Selection, outlines: &[PartOutline]) -> Result<Vec<Notice>> {
    let ranks: RangeSet = outlines
        .iter()
        .flat_map(PartOutline::rank_numbers)
        .map(u64::from)
        .collect();
    let step_ranges = outlines
        .iter()
        .flat_map(|outline| &outline.ranks)
        .filter(|outline| selection.keeps_rank(outline.rank.rank))
        .filter_map(|outline| {
            let steps = outline.steps?;
            Some((
                outline.numbering.apply(steps.first),
                outline.numbering.apply(steps.last),
            ))
        });
    selection.check(&ranks, &RangeSet::of_ranges(step_ranges))
}

/// Removes the notices about ranks that were not selected, and draws the others within the selected steps.
fn restrict_notices(notices: &mut Vec<Notice>, selection: &Selection, written: Option<WrittenSpan>) {
    notices.retain(|notice| {
        notice.ranks.is_empty() || notice.ranks.iter().any(|rank| selection.keeps_rank(*rank))
    });
    for notice in notices {
        notice.ranks.retain(|rank| selection.keeps_rank(*rank));
        if selection.steps.is_some()
            && let Some(written) = written
        {
            notice.span = notice
                .span
                .map(|(start, end)| (written.clamp(start), written.clamp(end)));
        }
    }
}
