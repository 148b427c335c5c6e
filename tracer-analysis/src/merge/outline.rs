//! What the first reading of a trace keeps: enough to align it with others.

use anyhow::Result;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::align::{ClockAnchors, SyncPoint, SyncPointFinder};
use crate::formats::perfetto::TraceItem;
use crate::model::{CaptureOutcome, ClockBasis, Provenance, Rank, StepData};

/// A rank's later steps add nothing once it has given this many sync points, unless another trace overlaps only those.
/// So this many are kept from each end.
const SYNC_POINTS_AT_EACH_END: usize = 2048;

/// One part without its slices.
#[derive(Default)]
pub struct PartOutline {
    pub provenance: Provenance,
    pub ranks: Vec<RankOutline>,
    /// `None` if the trace was cut off, or was written without an outcome.
    pub outcome: Option<CaptureOutcome>,
}

/// One rank of a part without its slices.
#[derive(Clone)]
pub struct RankOutline {
    pub rank: Rank,
    /// `None` for a rank that has no numbered step.
    pub steps: Option<StepRange>,
    /// What the steps are aligned by.
    pub sync_points: Vec<SyncPoint>,
    /// What the clocks are aligned by.
    pub anchors: ClockAnchors,
    /// How the steps are numbered in the merged trace. At first they keep their numbers.
    pub numbering: StepNumbering,
}

/// The lowest and the highest number of a rank's steps.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct StepRange {
    pub first: u64,
    pub last: u64,
}

impl StepRange {
    /// Makes a range include a step, if that has a number.
    pub(super) fn widen(range: &mut Option<Self>, step: &StepData) {
        if let Some(number) = step.step {
            let range = range.get_or_insert(Self {
                first: number,
                last: number,
            });
            range.first = range.first.min(number);
            range.last = range.last.max(number);
        }
    }
}

/// How a rank's step numbers in its part become those in the merged trace.
#[derive(Clone, Copy)]
pub struct StepNumbering {
    /// What is added to each number.
    pub offset: u64,
    /// The rank's steps are not aligned with those of the other ranks.
    pub has_own_steps: bool,
}

/// Identifies a clock: that of one host, since one boot.
#[derive(Default, PartialEq)]
pub struct ClockIdentity {
    pub host: String,
    pub boot_id: String,
}

impl PartOutline {
    pub fn read(items: impl Iterator<Item = Result<TraceItem>>) -> Result<Self> {
        let mut outline = Self::default();
        let mut ranks_by_id = HashMap::default();
        for item in items {
            match item? {
                TraceItem::Provenance(provenance) => outline.provenance = provenance,
                TraceItem::Outcome(outcome) => outline.outcome = Some(outcome),
                TraceItem::Rank(id, rank) => {
                    ranks_by_id.insert(id, (outline.ranks.len(), SyncPointFinder::default()));
                    outline.ranks.push(RankOutline::new(rank));
                }
                TraceItem::AmendedRank(id, rank) => {
                    if let Some((index, _)) = ranks_by_id.get(&id) {
                        outline.ranks[*index].rank = rank;
                    }
                }
                TraceItem::Step(id, step) => {
                    if let Some((index, finder)) = ranks_by_id.get_mut(&id) {
                        outline.ranks[*index].add_step(&step, finder);
                    }
                }
            }
        }
        Ok(outline)
    }

    /// The outline of the temporary trace of an imported rank.
    pub fn of_import(rank: RankOutline) -> Self {
        Self {
            provenance: Self::provenance_of_import(),
            ranks: vec![rank],
            outcome: None,
        }
    }

    pub fn provenance_of_import() -> Provenance {
        Provenance {
            tool_version: env!("CARGO_PKG_VERSION").into(),
            ..Provenance::default()
        }
    }

    pub fn rank_numbers(&self) -> impl Iterator<Item = u32> {
        self.ranks.iter().map(|outline| outline.rank.rank)
    }

    /// The clock that the part's times are on. A part that was merged before names it in its outcome.
    pub fn clock(&self) -> ClockIdentity {
        let mut clocks = self.outcome.iter().flat_map(|outcome| &outcome.clocks);
        let reference = clocks.find(|clock| clock.basis == ClockBasis::Reference);
        let mut ranks = self.ranks.iter().map(|outline| &outline.rank);
        match ranks.find(|rank| reference.is_none_or(|clock| clock.host == rank.host)) {
            Some(rank) => ClockIdentity {
                host: rank.host.clone(),
                boot_id: rank.boot_id.clone(),
            },
            None => ClockIdentity {
                host: reference.map(|clock| clock.host.clone()).unwrap_or_default(),
                boot_id: String::new(),
            },
        }
    }
}

impl RankOutline {
    pub fn new(rank: Rank) -> Self {
        Self {
            numbering: StepNumbering {
                offset: 0,
                has_own_steps: rank.has_own_steps,
            },
            rank,
            steps: None,
            sync_points: Vec::new(),
            anchors: ClockAnchors::default(),
        }
    }

    pub fn add_step(&mut self, step: &StepData, finder: &mut SyncPointFinder) {
        StepRange::widen(&mut self.steps, step);
        self.anchors.add_step_data(step);
        finder.add_step_data(step);
        self.sync_points.extend(finder.take());
        // The middle is removed in large pieces, so that this happens seldom.
        if self.sync_points.len() > 4 * SYNC_POINTS_AT_EACH_END {
            self.sync_points
                .drain(SYNC_POINTS_AT_EACH_END..3 * SYNC_POINTS_AT_EACH_END);
        }
    }
}

impl StepNumbering {
    /// A step's number in the merged trace.
    pub fn apply(self, number: u64) -> u64 {
        number.saturating_add(self.offset)
    }
}
