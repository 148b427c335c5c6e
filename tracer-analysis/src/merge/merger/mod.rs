//! Puts traces together, with their steps lined up and their clocks set, and cuts parts out of them.
//!
//! Each is read twice, a unit at a time: first to see how it fits the others, and then to be written.

mod alignment;
mod outline;
mod selection;

use std::fs::File;
use std::io::{BufReader, Seek};
use std::path::Path;

use anyhow::{Context, Result, bail};
use foldhash::HashMap;

use self::alignment::MergeAlignment;
use self::outline::Outline;
pub use self::selection::Selection;
use super::MergeTarget;
use super::summary_builder::JOINT_NOTICES;
use crate::formats::import::open_regular;
use crate::formats::perfetto::{Item, Reader};
use crate::model::{CaptureOutcome, Diagnostic, Notice, NoticeKind, Provenance, RangeSet, Rank, Time};

/// One trace.
pub struct TracePart {
    /// What the user knows it by.
    pub name: String,
    pub file: File,
    /// What to add to its times for a clock that all parts were compared with, and the error of that.
    pub clock: Option<(Time, Time)>,
    /// Its steps were agreed with the other parts' during the capture.
    pub is_agreed: bool,
    /// What its capture said at its end, if that did not go into the file.
    pub outcome: CaptureOutcome,
    /// What its one rank is, if that was settled after the file was written.
    pub rank: Option<Rank>,
}

/// Parts that have been read once.
pub struct Merger<'a> {
    parts: &'a [TracePart],
    cut: &'a Selection,
    outlines: Vec<Outline>,
    fit: MergeAlignment,
}

pub fn merge<'a>(parts: &'a [TracePart], cut: &'a Selection) -> Result<Merger<'a>> {
    let mut outlines = parts.iter().map(Outline::of).collect::<Result<Vec<_>>>()?;
    refuse_repeats(parts, &outlines)?;
    let mut fit = MergeAlignment::of(parts, &mut outlines);
    fit.notices.extend(check_cut(cut, &outlines, &fit)?);
    Ok(Merger {
        parts,
        cut,
        outlines,
        fit,
    })
}

impl Merger<'_> {
    /// The options that all the parts were made with.
    pub fn provenance(&self) -> Provenance {
        let mut common = self
            .outlines
            .first()
            .map(|it| it.provenance.clone())
            .unwrap_or_default();
        common.options.retain(|name, value| {
            self.outlines
                .iter()
                .all(|it| it.provenance.options.get(name) == Some(value))
        });
        common
    }

    /// Whether a trace that does not name its command was made from these very parts. It then counts their events.
    pub fn has_made(&self, trace: &Path) -> bool {
        let counts = |ending: &CaptureOutcome| (ending.overhead.probe_hits, ending.overhead.events);
        let mut all = CaptureOutcome::default();
        self.outlines
            .iter()
            .filter_map(|it| it.ending.clone())
            .for_each(|ending| all.merge(ending));
        let Ok(file) = open_regular(trace) else {
            return false;
        };
        let mut reader = Reader::new(BufReader::new(file));
        reader.next();
        reader.command.is_none()
            && counts(&all) != (0, 0)
            && reader.any(|item| matches!(item, Ok(Item::Ending(own)) if counts(&own) == counts(&all)))
    }

    /// Returns what to finish the desk with.
    pub fn write(self, desk: &mut dyn MergeTarget) -> Result<CaptureOutcome> {
        let Self {
            parts,
            cut,
            outlines,
            fit,
        } = self;
        let ranks = outlines
            .iter()
            .flat_map(|outline| &outline.ranks)
            .map(|it| it.rank.rank);
        ranks
            .filter(|rank| cut.keeps(*rank))
            .for_each(|rank| desk.expect(rank));
        let (mut ending, mut written) = (CaptureOutcome::default(), None);
        for (index, (part, outline)) in parts.iter().zip(outlines).enumerate() {
            copy(part, index, &fit, cut, desk, &mut written)?;
            ending.merge(ending_of(part, outline, fit.clock_offsets[index]));
        }
        ending.merge(CaptureOutcome {
            notices: fit.notices,
            ..CaptureOutcome::default()
        });
        ending.notices.retain_mut(|notice| {
            let is_general = notice.ranks.is_empty();
            notice.ranks.retain(|rank| cut.keeps(*rank));
            if let Some((span, (first, last))) =
                notice.span.as_mut().zip(written).filter(|_| cut.steps.is_some())
            {
                *span = (span.0.clamp(first, last), span.1.clamp(first, last));
            }
            is_general || !notice.ranks.is_empty()
        });
        Ok(CaptureOutcome {
            clocks: fit.clocks,
            ..ending
        })
    }
}

impl TracePart {
    pub fn new(name: String, file: File) -> Self {
        Self {
            name,
            file,
            clock: None,
            is_agreed: false,
            outcome: CaptureOutcome::default(),
            rank: None,
        }
    }

    fn items(&self) -> Result<impl Iterator<Item = Result<Item>>> {
        let context = || format!("cannot read {}", self.name);
        (&self.file).rewind().with_context(context)?;
        Ok(
            Reader::new(BufReader::with_capacity(1 << 16, &self.file)).map(move |item| {
                match (item.with_context(context)?, &self.rank) {
                    (Item::Rank(id, _), Some(rank)) => Ok(Item::Rank(id, rank.clone())),
                    (item, _) => Ok(item),
                }
            }),
        )
    }
}

fn refuse_repeats(parts: &[TracePart], outlines: &[Outline]) -> Result<()> {
    let mut seen = HashMap::default();
    for (index, outline) in outlines.iter().enumerate() {
        for Rank {
            host,
            boot_id,
            pid,
            rank,
            ..
        } in outline.ranks.iter().map(|it| &it.rank)
        {
            if let Some(other) = seen
                .insert((host, boot_id, pid, rank), index)
                .filter(|other| *other != index)
            {
                bail!(
                    Diagnostic::new(format!(
                        "rank {rank} (pid {pid} on {host}) is in both {} and {}",
                        parts[other].name, parts[index].name
                    ))
                    .with_advice("A trace has each process once. Leave one of the two out.")
                );
            }
        }
    }
    Ok(())
}

fn check_cut(cut: &Selection, outlines: &[Outline], fit: &MergeAlignment) -> Result<Vec<Notice>> {
    let all = || {
        outlines
            .iter()
            .zip(&fit.steps)
            .flat_map(|(outline, steps)| outline.ranks.iter().zip(steps))
    };
    let ranks: RangeSet = all().map(|(it, _)| it.rank.rank.into()).collect();
    let kept = all().filter(|(it, _)| cut.keeps(it.rank.rank));
    let steps = RangeSet::of_ranges(kept.filter_map(|(it, fitted)| {
        let (first, last) = it.steps?;
        Some((
            first.saturating_add(fitted.offset),
            last.saturating_add(fitted.offset),
        ))
    }));

    cut.check(ranks, steps)
}

fn copy(
    part: &TracePart,
    index: usize,
    fit: &MergeAlignment,
    cut: &Selection,
    desk: &mut dyn MergeTarget,
    written: &mut Option<(Time, Time)>,
) -> Result<()> {
    let (mut fitted, mut places) = (fit.steps[index].iter(), HashMap::default());
    for item in part.items()? {
        match item? {
            Item::Rank(id, rank) => {
                if let Some(steps) = fitted.next().filter(|_| cut.keeps(rank.rank)) {
                    places.insert(
                        id,
                        (
                            desk.admit(Rank {
                                has_own_steps: steps.are_own,
                                ..rank
                            })?,
                            steps.offset,
                        ),
                    );
                }
            }
            Item::Unit(id, mut unit) => {
                let Some(&(place, offset)) = places.get(&id) else {
                    continue;
                };
                unit.step = unit.step.map(|step| step.saturating_add(offset));
                if cut.keeps_step(unit.step) {
                    unit.shift(fit.clock_offsets[index]);
                    let (first, last) = written.unwrap_or((unit.start, unit.end));
                    *written = Some((first.min(unit.start), last.max(unit.end)));
                    desk.take(place, &unit)?;
                }
            }
            Item::Provenance(_) | Item::Ending(_) => {}
        }
    }
    Ok(())
}

fn ending_of(part: &TracePart, outline: Outline, clock_offset: Time) -> CaptureOutcome {
    let mut ending = part.outcome.clone();
    match outline.ending {
        Some(own) => ending.merge(own),
        None if part.is_agreed => {}
        None => {
            let text = format!(
                "{} was cut off, so its last steps and its warnings are missing",
                part.name
            );
            ending.notices.push(
                Notice::warning(NoticeKind::CutOff, text)
                    .for_ranks(outline.ranks.iter().map(|it| it.rank.rank)),
            );
        }
    }
    ending
        .notices
        .retain(|notice| !JOINT_NOTICES.contains(&notice.kind));
    for notice in &mut ending.notices {
        notice.span = notice.span.map(|span| {
            <[Time; 2]>::from(span)
                .map(|it| it.saturating_add(clock_offset).max(0))
                .into()
        });
    }
    ending
}
