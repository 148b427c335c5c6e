//! Analyses the traces of many hosts without moving them.
//!
//! Each host sends a [`HostOutline`] of its trace. From those, one [`SummaryPlan`] aligns the clocks as a merge would, and
//! chooses the steps. Each host then sends what [`summarise`] makes of its ranks.

use anyhow::{Result, ensure};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::clock_alignment::PartClocks;
use super::outline::{PartOutline, RankOutline, StepRange};
use super::part::TracePart;
use super::selection::Selection;
use super::summary_builder::SummaryBuilder;
use crate::align::ClockAnchors;
use crate::analysis::RankSummary;
use crate::formats::perfetto::TraceItem;
use crate::model::quantity::size;
use crate::model::{CaptureOutcome, Category, Diagnostic, RangeSet, Rank, StepData, Time};

/// Only so many steps are summed up that their analysis takes about this much memory.
const WANTED_BYTES: u64 = 1 << 30;
/// A job is refused if the analysis of one step would take more.
const MAX_BYTES: u64 = 16 << 30;
/// What the analysis takes for a step, a kernel and a collective of one rank.
const BYTES_PER_STEP: u64 = 2000;
const BYTES_PER_KERNEL: u64 = 16;
const BYTES_PER_COLLECTIVE: u64 = 510;
/// A rank's first whole steps give anchors, until there are this many and two steps have given some.
const ANCHORS_PER_RANK: usize = 64;

/// What must be known of a host's trace to plan the summaries.
#[derive(Default, Deserialize, Serialize)]
pub struct HostOutline {
    ranks: Vec<RankSize>,
    anchors: ClockAnchors,
}

#[derive(Deserialize, Serialize)]
struct RankSize {
    rank: Rank,
    whole_steps: Option<StepRange>,
    /// What the analysis of all its steps takes, and that of its largest whole step.
    bytes: u64,
    step_bytes: u64,
}

/// How each host is to sum up its trace.
pub struct SummaryPlan {
    /// The steps, or `None` for everything that was recorded.
    pub steps: Option<RangeSet>,
    /// What each host adds to its times.
    pub offsets: Vec<Time>,
    /// The corrections of the clocks, and the notices about them.
    pub outcome: CaptureOutcome,
}

impl HostOutline {
    /// Reads a trace whose steps have the numbers that all hosts agreed on.
    pub fn read(part: &TracePart) -> Result<Self> {
        let mut outline = Self::default();
        let mut by_id = HashMap::default();
        let mut anchors: Vec<ClockAnchors> = Vec::new();
        for item in part.items()? {
            match item? {
                TraceItem::Rank(id, rank) => {
                    by_id.insert(id, outline.ranks.len());
                    anchors.push(ClockAnchors::default());
                    outline.ranks.push(RankSize {
                        rank,
                        whole_steps: None,
                        bytes: 0,
                        step_bytes: 0,
                    });
                }
                TraceItem::Step(id, step) => {
                    if let Some(&index) = by_id.get(&id) {
                        outline.ranks[index].add(&step, &mut anchors[index]);
                    }
                }
                TraceItem::Provenance(_) | TraceItem::AmendedRank(..) | TraceItem::Outcome(_) => {}
            }
        }
        for (size, anchors) in outline.ranks.iter().zip(anchors) {
            outline
                .anchors
                .absorb(anchors, (!size.rank.has_own_steps).then_some(0));
        }
        outline.anchors.remove_repeats();
        Ok(outline)
    }

    fn into_part_outline(self) -> PartOutline {
        let mut ranks: Vec<RankOutline> = self
            .ranks
            .into_iter()
            .map(|size| RankOutline::new(size.rank))
            .collect();
        if let Some(first) = ranks.first_mut() {
            first.anchors = self.anchors;
        }
        PartOutline {
            ranks,
            ..PartOutline::default()
        }
    }
}

impl RankSize {
    fn add(&mut self, step: &StepData, anchors: &mut ClockAnchors) {
        let bytes_of_slices = step.slices.iter().map(|slice| match slice.category {
            Category::Kernel => BYTES_PER_KERNEL,
            Category::Collective => BYTES_PER_COLLECTIVE,
            _ => 0,
        });
        let bytes = BYTES_PER_STEP + bytes_of_slices.sum::<u64>();
        self.bytes += bytes;
        let Some(number) = step.whole_step() else { return };
        self.step_bytes = self.step_bytes.max(bytes);
        let first = self.whole_steps.map_or(number, |steps| steps.first);
        self.whole_steps = Some(StepRange { first, last: number });
        if anchors.count() < ANCHORS_PER_RANK || number <= first + 1 {
            anchors.add_step_data(step);
        }
    }
}

impl SummaryPlan {
    /// Each outline comes with the offset and the error that its connection has measured. The first has the reference clock.
    pub fn of(hosts: Vec<(HostOutline, (Time, Time))>) -> Result<Self> {
        let ranks: Vec<&RankSize> = hosts.iter().flat_map(|(outline, _)| &outline.ranks).collect();
        let steps = affordable_steps(&ranks)?;
        let (mut outlines, measured): (Vec<_>, Vec<_>) = hosts
            .into_iter()
            .map(|(outline, clock)| (outline.into_part_outline(), Some(clock)))
            .unzip();
        let clocks = PartClocks::of(&outlines).align(&measured, &mut outlines);
        Ok(Self {
            steps,
            offsets: clocks.part_offsets,
            outcome: CaptureOutcome {
                notices: clocks.notices,
                clocks: clocks.host_clocks,
                ..CaptureOutcome::default()
            },
        })
    }
}

/// The first whole steps that all ranks have, as far as memory allows. It is `None` if it allows everything.
fn affordable_steps(ranks: &[&RankSize]) -> Result<Option<RangeSet>> {
    let total: u64 = ranks.iter().map(|rank| rank.bytes).sum();
    let first = ranks
        .iter()
        .filter_map(|rank| Some(rank.whole_steps?.first))
        .max();
    let step_bytes: u64 = ranks.iter().map(|rank| rank.step_bytes).sum();
    let least = if first.is_some() { step_bytes } else { total };
    ensure!(
        least <= MAX_BYTES,
        Diagnostic::new(format!(
            "the analysis of one step of {} ranks would take {}",
            ranks.len(),
            size(least)
        ))
        .with_advice(format!(
            "The limit is {}. Choose a part of the job with --ranks.",
            size(MAX_BYTES)
        ))
    );
    let count = (WANTED_BYTES / step_bytes.max(1)).max(1);
    Ok(first
        .filter(|_| total > WANTED_BYTES)
        .map(|first| RangeSet::of_ranges([(first, first + count - 1)])))
}

/// The summaries of a trace's ranks, for these steps, with `offset` added to their times.
pub fn summarise(part: &TracePart, steps: Option<RangeSet>, offset: Time) -> Result<Vec<RankSummary>> {
    let selection = Selection { ranks: None, steps };
    let mut summaries = SummaryBuilder::default();
    let mut by_id = HashMap::default();
    for item in part.items()? {
        match item? {
            TraceItem::Rank(id, rank) => {
                by_id.insert(id, summaries.add_rank(rank));
            }
            TraceItem::Step(id, mut step) => {
                if let Some(&index) = by_id.get(&id).filter(|_| selection.keeps_step(step.step)) {
                    step.shift(offset);
                    summaries.add_step(index, &step);
                }
            }
            TraceItem::Provenance(_) | TraceItem::AmendedRank(..) | TraceItem::Outcome(_) => {}
        }
    }
    Ok(summaries.into_ranks())
}
