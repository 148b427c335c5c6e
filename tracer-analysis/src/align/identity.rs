//! Gives each collective an id that is the same on every rank that takes part in it.

use borsh::{BorshDeserialize, BorshSerialize};
use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use crate::model::{Category, Name, Slice, StepData, Track, key, vocabulary};

/// The id of a collective within its communicator.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
pub enum CollectiveId {
    /// The framework's sequence number.
    Sequence {
        number: i64,
        /// The index among the collectives with this number. Coalesced collectives share one number.
        part: u32,
    },
    /// The position in a whole step. It is used where sequence numbers are not known, or differ between ranks.
    Position { step: u64, nth: u32 },
}

/// Who waits for whom in a collective.
///
/// Sends, receives and batches are together called transfers. A transfer repeats the sequence number before it, or
/// takes a number only on the ranks that make it.
#[derive(BorshDeserialize, BorshSerialize, Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum CollectiveKind {
    /// Every member waits for every other, so they finish together.
    Mutual,
    /// One member gives or gets the data, and the others may finish at any time.
    Rooted,
    /// A send to one peer.
    Send,
    /// A receive from one peer.
    Receive,
    /// A batch of sends and receives.
    Batch,
}

impl CollectiveKind {
    /// The kind that a name shows. The name may be MSPTI's (`hcom_allReduce_`), HCCL's (`HcclAllReduce`), or that of
    /// an NCCL kernel, or it may be an operation. For a slice, pass [`Slice::operation`].
    pub fn of(name: &str) -> Self {
        match vocabulary::operation(name).to_ascii_lowercase().as_str() {
            "send" => Self::Send,
            "receive" | "recv" => Self::Receive,
            "batchsendrecv" | "sendrecv" => Self::Batch,
            "broadcast" | "reduce" | "scatter" | "gather" => Self::Rooted,
            _ => Self::Mutual,
        }
    }

    /// Whether it is one send or one receive.
    pub fn has_one_peer(self) -> bool {
        matches!(self, Self::Send | Self::Receive)
    }

    /// Whether every member of the communicator takes part. This is false for a transfer.
    pub fn involves_all(self) -> bool {
        matches!(self, Self::Mutual | Self::Rooted)
    }
}

/// A collective on the device, with its ids.
pub struct Collective<'a> {
    pub slice: &'a Slice,
    pub communicator: &'a Name,
    /// The operation, such as `allReduce` or `alltoall`.
    pub operation: &'a str,
    pub kind: CollectiveKind,
    /// The sequence number if that can be trusted, or else `position`. A transfer has no id.
    pub id: Option<CollectiveId>,
    /// The id by position. Only a collective in a whole step has one.
    pub position: Option<CollectiveId>,
}

/// The collectives of a step, in order of start.
pub fn collectives_in(step: &StepData) -> Vec<Collective<'_>> {
    let mut collectives = Vec::new();
    for slice in &step.slices {
        if slice.category == Category::Collective
            && let Track::Communicator(communicator) = &slice.track
        {
            let operation = slice.operation();
            collectives.push(Collective {
                slice,
                communicator,
                operation,
                kind: CollectiveKind::of(operation),
                id: None,
                position: None,
            });
        }
    }
    collectives.sort_by_key(|collective| collective.slice.start);
    assign_ids(&mut collectives, step.whole_step());
    collectives
}

fn assign_ids(collectives: &mut [Collective], whole_step: Option<u64>) {
    // A transfer may take a sequence number on the ranks that make it, and on no other.
    let with_transfers: HashSet<&Name> = collectives
        .iter()
        .filter(|collective| !collective.kind.involves_all())
        .map(|collective| collective.communicator)
        .collect();
    let mut next_nth: HashMap<&Name, u32> = HashMap::default();
    let mut next_part: HashMap<(&Name, i64), u32> = HashMap::default();
    for collective in collectives {
        if !collective.kind.involves_all() {
            continue;
        }
        let communicator = collective.communicator;
        let nth = post_increment(next_nth.entry(communicator).or_default());
        collective.position = whole_step.map(|step| CollectiveId::Position { step, nth });
        collective.id = match collective.slice.number(key::SEQUENCE) {
            Some(number) if !with_transfers.contains(communicator) => {
                let part = post_increment(next_part.entry((communicator, number)).or_default());
                Some(CollectiveId::Sequence { number, part })
            }
            _ => collective.position,
        };
    }
}

/// Adds 1 to a counter, and returns the value that it had before.
fn post_increment(counter: &mut u32) -> u32 {
    *counter += 1;
    *counter - 1
}
