//! Picks sync points: a few events in each step of a rank that the same step of other ranks has too.

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::identity::{CollectiveKind, collectives_in};
use crate::model::{Category, MICROSECOND, Name, Slice, StepData, Time, key};

/// How far apart the members of a collective may finish.
const COLLECTIVE_END_SLACK: Time = 200 * MICROSECOND;
const MAX_CALLS_PER_STEP: usize = 8;

/// The kind of evidence that the steps of two ranks are the same. The most reliable kind is first.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
pub enum SyncBasis {
    /// Both steps have a collective with the same communicator and sequence number.
    Sequence,
    /// Both have a call with the same function, size and sequence number. This works without MSPTI, which is the only
    /// source of communicators' names.
    Call,
    /// The first collective of a communicator ended at the same time in both. This works without probes, which are the
    /// only source of sequence numbers.
    CollectiveEnd,
    /// The steps ended within a quarter of a step of each other, which is not a proof.
    StepEnd,
}

impl SyncBasis {
    /// Every kind, with the most reliable first.
    pub const ALL: [Self; 4] = [Self::Sequence, Self::Call, Self::CollectiveEnd, Self::StepEnd];

    /// Whether sync points of this kind are times, which can be compared only on one clock.
    pub fn needs_clock(self) -> bool {
        self >= Self::CollectiveEnd
    }
}

/// An event in one step of a rank that the same step of other ranks has too.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SyncPoint {
    /// The kind of the event.
    pub basis: SyncBasis,
    /// What the value belongs to, such as a communicator. Only points with the same label are compared.
    pub label: String,
    /// A sequence number, or a time.
    pub value: i64,
    /// How far another rank's value may be from this one.
    pub slack: i64,
    /// The step, by the rank's own count.
    pub step: u64,
}

/// A collector of one rank's sync points. Its input must come in order of time.
#[derive(Default)]
pub struct SyncPointFinder {
    /// The last step in which each communicator was seen.
    last_steps: HashMap<Name, u64>,
    /// The communicators in which a transfer was seen. Their sequence numbers may differ between ranks.
    with_transfers: HashSet<Name>,
    /// The step of the last call that was picked.
    call_step: u64,
    /// How many calls were picked from that step.
    call_count: usize,
    picked: Vec<SyncPoint>,
}

impl SyncPointFinder {
    /// Picks all kinds of sync point from a finished step.
    pub fn add_step_data(&mut self, data: &StepData) {
        let Some(step) = data.step else { return };
        for collective in collectives_in(data) {
            let slice = collective.slice;
            let sequence = slice.number(key::SEQUENCE);
            self.add_collective(
                step,
                collective.operation,
                collective.communicator,
                sequence,
                slice.end,
            );
        }
        for slice in &data.slices {
            self.add_call(step, slice);
        }
        if !data.partial {
            self.add_step(step, data.start, data.end);
        }
    }

    /// Picks a collective on the device, if it is the first of its communicator in this step.
    pub fn add_collective(
        &mut self,
        step: u64,
        name: &str,
        communicator: &Name,
        sequence: Option<i64>,
        end: Time,
    ) {
        if !CollectiveKind::of(name).involves_all() {
            self.distrust_sequence_numbers(communicator);
            return;
        }
        if self.last_steps.insert(communicator.clone(), step) == Some(step) {
            return;
        }
        let point = |basis, value, slack| SyncPoint {
            basis,
            label: communicator.to_string(),
            value,
            slack,
            step,
        };
        if let Some(sequence) = sequence
            && !self.with_transfers.contains(communicator)
        {
            self.picked.push(point(SyncBasis::Sequence, sequence, 0));
        }
        self.picked
            .push(point(SyncBasis::CollectiveEnd, end, COLLECTIVE_END_SLACK));
    }

    fn distrust_sequence_numbers(&mut self, communicator: &Name) {
        if self.with_transfers.insert(communicator.clone()) {
            self.picked
                .retain(|point| point.basis != SyncBasis::Sequence || point.label != communicator.as_str());
        }
    }

    /// Whether a slice is the call of a collective on the host, and has a sequence number.
    pub fn is_numbered_call(slice: &Slice) -> bool {
        slice.category == Category::Api
            && slice.arg(key::SEQUENCE).is_some()
            && CollectiveKind::of(&slice.name).involves_all()
    }

    /// Picks a slice if it is one of the first numbered calls of this step.
    pub fn add_call(&mut self, step: u64, slice: &Slice) {
        let count = if self.call_step == step {
            self.call_count
        } else {
            0
        };
        if count < MAX_CALLS_PER_STEP
            && Self::is_numbered_call(slice)
            && let Some(value) = slice.number(key::SEQUENCE)
        {
            self.call_step = step;
            self.call_count = count + 1;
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

    /// Picks the end of a whole step.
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

    /// Returns the sync points that were picked since the last call.
    pub fn take(&mut self) -> Vec<SyncPoint> {
        std::mem::take(&mut self.picked)
    }
}
