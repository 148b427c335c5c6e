//! Picks, from each step of a rank, a few things that the same step of other ranks has too.

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::identity::{CollectiveKind, collectives_in};
use crate::model::{Category, MICROSECOND, Name, Slice, StepData, Time, key};

/// How far apart the members of a collective may finish.
const FINISH_SLACK: Time = 200 * MICROSECOND;
const CALLS_A_STEP: usize = 8;

/// What makes two steps the same, the surest first.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
pub enum SyncBasis {
    /// They have a collective of the same communicator and sequence number.
    Sequence,
    /// Without MSPTI, which names communicators: of the same function, size and sequence number.
    Call,
    /// Without probes, which see those numbers: a communicator's first collective ended at the same time.
    CollectiveEnd,
    /// They ended within a quarter of a step, which is no proof.
    StepEnd,
}

impl SyncBasis {
    pub const ALL: [Self; 4] = [Self::Sequence, Self::Call, Self::CollectiveEnd, Self::StepEnd];

    pub fn needs_clock(self) -> bool {
        self >= Self::CollectiveEnd
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SyncPoint {
    pub basis: SyncBasis,
    pub label: String,
    /// A sequence number, or a time.
    pub value: i64,
    /// How far another rank's value may be from this one.
    pub slack: i64,
    /// By the rank's own count.
    pub step: u64,
}

/// Whatever it is given must come in order of time.
#[derive(Default)]
pub struct SyncPointFinder {
    /// The last step in which each communicator was seen.
    communicators: HashMap<Name, u64>,
    /// Those in which a transfer was seen, whose numbers may differ from rank to rank.
    with_transfers: HashSet<Name>,
    /// The step of the last call, and how many were taken from it.
    calls: (u64, usize),
    picked: Vec<SyncPoint>,
}

impl SyncPointFinder {
    pub fn add_unit(&mut self, unit: &StepData) {
        let Some(step) = unit.step else { return };
        for it in collectives_in(unit) {
            let sequence = it.slice.number(key::SEQUENCE);
            self.add_collective(step, &it.slice.name, it.communicator, sequence, it.slice.end);
        }
        unit.slices.iter().for_each(|slice| self.add_call(step, slice));
        if !unit.partial {
            self.add_step(step, unit.start, unit.end);
        }
    }

    pub fn add_collective(
        &mut self,
        step: u64,
        name: &str,
        communicator: &Name,
        sequence: Option<i64>,
        end: Time,
    ) {
        if !CollectiveKind::of(name).involves_all() {
            if self.with_transfers.insert(communicator.clone()) {
                self.picked
                    .retain(|it| it.basis != SyncBasis::Sequence || *it.label != **communicator);
            }
            return;
        }
        if self.communicators.insert(communicator.clone(), step) == Some(step) {
            return;
        }
        let sequence = sequence.filter(|_| !self.with_transfers.contains(communicator));
        let mark = |basis, value, slack| SyncPoint {
            basis,
            label: communicator.to_string(),
            value,
            slack,
            step,
        };
        self.picked
            .extend(sequence.map(|sequence| mark(SyncBasis::Sequence, sequence, 0)));
        self.picked
            .push(mark(SyncBasis::CollectiveEnd, end, FINISH_SLACK));
    }

    /// Whether a host slice is a collective's call with its sequence number.
    pub fn is_numbered_call(slice: &Slice) -> bool {
        slice.category == Category::Api
            && slice.arg(key::SEQUENCE).is_some()
            && CollectiveKind::of(&slice.name).involves_all()
    }

    pub fn add_call(&mut self, step: u64, slice: &Slice) {
        let taken = if self.calls.0 == step { self.calls.1 } else { 0 };
        if taken < CALLS_A_STEP
            && Self::is_numbered_call(slice)
            && let Some(value) = slice.number(key::SEQUENCE)
        {
            self.calls = (step, taken + 1);
            let label = format!("{} {}", slice.name, slice.number(key::COUNT).unwrap_or(0));
            self.picked.push(SyncPoint {
                basis: SyncBasis::Call,
                label,
                value,
                slack: 0,
                step,
            });
        }
    }

    pub fn add_step(&mut self, step: u64, start: Time, end: Time) {
        let slack = (end - start) / 4;
        self.picked.push(SyncPoint {
            basis: SyncBasis::StepEnd,
            label: String::new(),
            value: end,
            slack,
            step,
        });
    }

    pub fn take(&mut self) -> Vec<SyncPoint> {
        std::mem::take(&mut self.picked)
    }
}
