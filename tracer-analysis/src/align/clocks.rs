//! Sets hosts' clocks by the collectives that they share, whose members finish together.

use foldhash::HashMap;

use super::identity::{CollectiveId, CollectiveKind, collectives_in};
use crate::model::{MICROSECOND, Name, StepData, Time};

/// Of each communicator in each step. More add little, and a step may have thousands.
const ANCHORS_A_STEP: usize = 16;
/// One host may finish every collective a little later than another, which no number of them shows.
const LEAST_ERROR: Time = 20 * MICROSECOND;

/// When some collectives ended, by one clock.
#[derive(Default)]
pub struct Anchors(Vec<((Name, CollectiveId), Time)>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClockOffset {
    /// What to add to the clock's times for those of `reference`.
    pub offset: Time,
    pub error: Time,
    /// The first of the clocks that collectives tie this one to, which may be itself.
    pub reference: usize,
}

impl Anchors {
    pub fn add_unit(&mut self, unit: &StepData) {
        let mut counts: HashMap<&Name, usize> = HashMap::default();
        for it in collectives_in(unit)
            .into_iter()
            .filter(|it| it.kind == CollectiveKind::Mutual)
        {
            let count = counts.entry(it.communicator).or_default();
            *count += 1;
            if let Some(identity) = it.identity.filter(|_| *count <= ANCHORS_A_STEP) {
                self.0.push(((it.communicator.clone(), identity), it.slice.end));
            }
        }
    }

    /// Takes in the anchors of a file whose steps are renumbered by `step_offset`.
    /// With none, its steps are not the others', so a position in them means nothing.
    pub fn absorb(&mut self, other: Self, step_offset: Option<i64>) {
        self.0
            .extend(other.0.into_iter().filter_map(|((communicator, identity), end)| {
                let identity = match identity {
                    CollectiveId::Position { step, nth } => CollectiveId::Position {
                        step: step.checked_add_signed(step_offset?)?,
                        nth,
                    },
                    sequence => sequence,
                };
                Some(((communicator, identity), end))
            }));
    }
}

/// Each clock is set by the median difference from those that have been set before it.
pub fn solve_clocks(clocks: &[Anchors]) -> Vec<ClockOffset> {
    let mut solved: Vec<Option<ClockOffset>> = vec![None; clocks.len()];
    while let Some(reference) = solved.iter().position(Option::is_none) {
        // When each collective ended by the reference, and the error of that.
        let mut known: HashMap<&(Name, CollectiveId), (Time, Time)> = HashMap::default();
        let mut has_grown = true;
        while std::mem::take(&mut has_grown) {
            for (index, anchors) in clocks.iter().enumerate() {
                if solved[index].is_some() {
                    continue;
                }
                let found = if index == reference {
                    Some((0, 0))
                } else {
                    estimate(anchors, &known)
                };
                let Some((offset, error)) = found else { continue };
                for (identity, end) in &anchors.0 {
                    known
                        .entry(identity)
                        .or_insert((end.saturating_add(offset), error));
                }
                (solved[index], has_grown) = (
                    Some(ClockOffset {
                        offset,
                        error,
                        reference,
                    }),
                    true,
                );
            }
        }
    }
    solved.into_iter().flatten().collect()
}

/// The offset, and its error: the spread of nine in ten of the differences, on top of the errors that they rest on.
fn estimate(anchors: &Anchors, known: &HashMap<&(Name, CollectiveId), (Time, Time)>) -> Option<(Time, Time)> {
    let shared = anchors
        .0
        .iter()
        .filter_map(|(identity, end)| Some((known.get(identity)?, end)));
    let mut differences: Vec<(Time, Time)> = shared
        .map(|((theirs, error), ours)| (theirs.saturating_sub(*ours), *error))
        .collect();
    differences.sort_unstable();
    let (median, inherited) = *differences.get(differences.len() / 2)?;
    let outliers = differences.len() / 20;
    let (low, high) = (
        differences[outliers].0,
        differences[differences.len() - 1 - outliers].0,
    );
    let spread = median.saturating_sub(low).max(high.saturating_sub(median));
    Some((median, inherited.saturating_add(spread.max(LEAST_ERROR))))
}
