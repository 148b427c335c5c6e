//! What the first reading of a trace keeps: enough to line it up with others.

use anyhow::Result;
use foldhash::HashMap;

use super::TracePart;
use crate::align::{Anchors, SyncPoint, SyncPointFinder};
use crate::formats::perfetto::Item;
use crate::model::{CaptureOutcome, ClockBasis, Provenance, Rank};

/// A rank's later steps add nothing once it has given this many marks, unless another trace overlaps only those.
/// So this many are kept from each end.
const MARKS_AT_AN_END: usize = 2048;

#[derive(Default)]
pub struct Outline {
    pub provenance: Provenance,
    pub ranks: Vec<RankOutline>,
    pub ending: Option<CaptureOutcome>,
}

pub struct RankOutline {
    pub rank: Rank,
    /// The first and the last.
    pub steps: Option<(u64, u64)>,
    pub marks: Vec<SyncPoint>,
    pub anchors: Anchors,
}

impl Outline {
    pub fn of(part: &TracePart) -> Result<Self> {
        let (mut outline, mut pickers) = (Self::default(), HashMap::default());
        for item in part.items()? {
            match item? {
                Item::Provenance(provenance) => outline.provenance = provenance,
                Item::Ending(ending) => outline.ending = Some(ending),
                Item::Rank(id, rank) => {
                    pickers.insert(id, (outline.ranks.len(), SyncPointFinder::default()));
                    outline.ranks.push(RankOutline {
                        rank,
                        steps: None,
                        marks: Vec::new(),
                        anchors: Anchors::default(),
                    });
                }
                Item::Unit(id, unit) => {
                    let Some((index, picker)) = pickers.get_mut(&id) else {
                        continue;
                    };
                    let rank = &mut outline.ranks[*index];
                    if let Some(step) = unit.step {
                        rank.steps = Some(
                            rank.steps
                                .map_or((step, step), |(first, last)| (first.min(step), last.max(step))),
                        );
                    }
                    rank.anchors.add_unit(&unit);
                    picker.add_unit(&unit);
                    rank.marks.extend(picker.take());
                    if rank.marks.len() > 4 * MARKS_AT_AN_END {
                        rank.marks.drain(MARKS_AT_AN_END..3 * MARKS_AT_AN_END);
                    }
                }
            }
        }
        Ok(outline)
    }

    /// The host on whose clock its times are, and that host's boot.
    pub fn clock(&self) -> (String, String) {
        let mut clocks = self.ending.iter().flat_map(|ending| &ending.clocks);
        let reference = clocks
            .find(|clock| clock.basis == ClockBasis::Reference)
            .map(|clock| &clock.host);
        let rank = self
            .ranks
            .iter()
            .map(|it| &it.rank)
            .find(|rank| reference.is_none_or(|host| *host == rank.host));
        let host = reference.or(rank.map(|rank| &rank.host));
        (
            host.cloned().unwrap_or_default(),
            rank.map(|rank| rank.boot_id.clone()).unwrap_or_default(),
        )
    }
}
