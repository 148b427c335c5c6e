//! Finds the offsets between hosts' clocks from the collectives that they share, whose members finish together.

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::identity::{CollectiveId, CollectiveKind, collectives_in};
use crate::model::{MICROSECOND, Name, StepData, Time};

/// The limit for each communicator in each step. More anchors add little, and a step may have thousands.
const MAX_ANCHORS_PER_STEP: usize = 16;
/// One host may finish every collective a little later than another, and no number of collectives can show that.
const MIN_ERROR: Time = 20 * MICROSECOND;
/// One in this many of the differences is ignored as an outlier, at each end.
const OUTLIER_DIVISOR: usize = 20;

/// The times at which some collectives ended, by one host's clock.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct ClockAnchors(Vec<Anchor>);

#[derive(Clone, Deserialize, Serialize)]
struct Anchor {
    key: AnchorKey,
    end: Time,
}

/// The identity of a collective in the whole job.
#[derive(Clone, Deserialize, Eq, Hash, PartialEq, Serialize)]
struct AnchorKey {
    communicator: Name,
    id: CollectiveId,
}

/// How one clock differs from a reference clock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClockOffset {
    /// What to add to this clock's times to get those of the reference.
    pub offset: Time,
    /// How wrong the offset may be.
    pub error: Time,
    /// The index of the reference: the first clock that collectives link to this one. It may be this clock itself.
    pub reference: usize,
}

/// A time or an offset, and how wrong it may be.
#[derive(Clone, Copy, Default, Eq, Ord, PartialEq, PartialOrd)]
struct Estimate {
    value: Time,
    error: Time,
}

impl ClockAnchors {
    /// Adds the first collectives of each communicator in a step.
    pub fn add_step_data(&mut self, step: &StepData) {
        let mut counts: HashMap<&Name, usize> = HashMap::default();
        for collective in collectives_in(step) {
            if collective.kind != CollectiveKind::Mutual {
                continue;
            }
            let count = counts.entry(collective.communicator).or_default();
            *count += 1;
            if *count <= MAX_ANCHORS_PER_STEP
                && let Some(id) = collective.id
            {
                let key = AnchorKey {
                    communicator: collective.communicator.clone(),
                    id,
                };
                self.0.push(Anchor {
                    key,
                    end: collective.slice.end,
                });
            }
        }
    }

    /// The number of anchors.
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Keeps one anchor of each collective. Several ranks of a host end it at the same time.
    pub fn remove_repeats(&mut self) {
        let mut seen = HashSet::default();
        self.0.retain(|anchor| seen.insert(anchor.key.clone()));
    }

    /// Adds the anchors of a file whose steps are renumbered by `step_offset`.
    ///
    /// With no offset, the file's steps are not aligned, so the anchors that are known by their position are dropped.
    pub fn absorb(&mut self, other: Self, step_offset: Option<i64>) {
        for mut anchor in other.0 {
            if let CollectiveId::Position { step, .. } = &mut anchor.key.id {
                match step_offset.and_then(|offset| step.checked_add_signed(offset)) {
                    Some(renumbered) => *step = renumbered,
                    None => continue,
                }
            }
            self.0.push(anchor);
        }
    }
}

/// The offset of each clock. It is the median difference from the clocks that were solved before it.
pub fn solve_clocks(clocks: &[ClockAnchors]) -> Vec<ClockOffset> {
    let mut solved: Vec<Option<ClockOffset>> = vec![None; clocks.len()];
    while let Some(reference) = solved.iter().position(Option::is_none) {
        solve_linked_clocks(clocks, reference, &mut solved);
    }
    solved.into_iter().flatten().collect()
}

/// Solves `reference`, and every clock that a chain of collectives links to it.
fn solve_linked_clocks(clocks: &[ClockAnchors], reference: usize, solved: &mut [Option<ClockOffset>]) {
    // When each collective ended, by the reference clock.
    let mut known_ends: HashMap<&AnchorKey, Estimate> = HashMap::default();
    let mut has_solved_any = true;
    while has_solved_any {
        has_solved_any = false;
        for (index, anchors) in clocks.iter().enumerate() {
            if solved[index].is_some() {
                continue;
            }
            let estimate = if index == reference {
                Some(Estimate::default())
            } else {
                estimate_offset(anchors, &known_ends)
            };
            let Some(Estimate { value: offset, error }) = estimate else {
                continue;
            };
            for anchor in &anchors.0 {
                let value = anchor.end.saturating_add(offset);
                known_ends.entry(&anchor.key).or_insert(Estimate { value, error });
            }
            solved[index] = Some(ClockOffset {
                offset,
                error,
                reference,
            });
            has_solved_any = true;
        }
    }
}

/// The offset of a clock, if it has any of the known collectives.
///
/// Its error is the spread of the middle 90% of the differences, plus the error of the clock that it is compared with.
fn estimate_offset(anchors: &ClockAnchors, known_ends: &HashMap<&AnchorKey, Estimate>) -> Option<Estimate> {
    let mut differences = Vec::new();
    for anchor in &anchors.0 {
        if let Some(known) = known_ends.get(&anchor.key) {
            differences.push(Estimate {
                value: known.value.saturating_sub(anchor.end),
                error: known.error,
            });
        }
    }
    differences.sort_unstable();
    let median = *differences.get(differences.len() / 2)?;
    let outlier_count = differences.len() / OUTLIER_DIVISOR;
    let low = differences[outlier_count].value;
    let high = differences[differences.len() - 1 - outlier_count].value;
    let spread = median
        .value
        .saturating_sub(low)
        .max(high.saturating_sub(median.value));
    Some(Estimate {
        value: median.value,
        error: median.error.saturating_add(spread.max(MIN_ERROR)),
    })
}
