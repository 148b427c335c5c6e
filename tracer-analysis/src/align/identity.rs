//! How one collective is known on every rank that takes part in it.

use foldhash::{HashMap, HashSet};

use crate::model::{Category, Name, Slice, StepData, Track, key, vocabulary};

/// Within its communicator.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum CollectiveId {
    Sequence(Sequence),
    /// Where that is not known, or differs from rank to rank: its place in a whole step.
    Position {
        step: u64,
        nth: u32,
    },
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Sequence {
    /// The framework's own.
    pub number: i64,
    /// Its place among those of that number. Collectives that are coalesced share one.
    pub part: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CollectiveKind {
    /// Every member waits for every other, so they finish together.
    Mutual,
    /// One member gives or gets, and the others may finish at any time.
    Rooted,
    /// These three repeat the sequence number before them, or count differently on each rank.
    Send,
    Receive,
    Batch,
}

impl CollectiveKind {
    /// `name` is MSPTI's, such as `hcom_allReduce_`, HCCL's, such as `HcclAllReduce`, or an NCCL kernel's.
    pub fn of(name: &str) -> Self {
        match vocabulary::operation(name).to_ascii_lowercase().as_str() {
            "send" => Self::Send,
            "receive" | "recv" => Self::Receive,
            "batchsendrecv" | "sendrecv" => Self::Batch,
            "broadcast" | "reduce" | "scatter" => Self::Rooted,
            _ => Self::Mutual,
        }
    }

    pub fn involves_all(self) -> bool {
        matches!(self, Self::Mutual | Self::Rooted)
    }
}

pub struct Collective<'a> {
    pub slice: &'a Slice,
    pub communicator: &'a Name,
    pub kind: CollectiveKind,
    pub identity: Option<CollectiveId>,
    /// What [`Self::identity`] is if it cannot be a number.
    pub position: Option<CollectiveId>,
}

/// A unit's collectives on the device, in order of start.
pub fn collectives_in(unit: &StepData) -> Vec<Collective<'_>> {
    let mut slices: Vec<&Slice> = unit
        .slices
        .iter()
        .filter(|it| it.category == Category::Collective)
        .collect();
    slices.sort_by_key(|slice| slice.start);
    let on_communicators = || {
        slices.iter().filter_map(|slice| match &slice.track {
            Track::Communicator(communicator) => {
                Some((*slice, communicator, CollectiveKind::of(&slice.name)))
            }
            _ => None,
        })
    };
    // A transfer may take a number, on the ranks that make it and on no other.
    let with_transfers: HashSet<&Name> = on_communicators()
        .filter(|(.., kind)| !kind.involves_all())
        .map(|(_, name, _)| name)
        .collect();
    let mut counts: HashMap<&Name, u32> = HashMap::default();
    let mut parts: HashMap<(&Name, i64), u32> = HashMap::default();
    let mut collectives = Vec::with_capacity(slices.len());
    for (slice, communicator, kind) in on_communicators() {
        let (mut identity, mut position) = (None, None);
        if kind.involves_all() {
            let nth = *counts
                .entry(communicator)
                .and_modify(|count| *count += 1)
                .or_default();
            position = unit.whole_step().map(|step| CollectiveId::Position { step, nth });
            let number = slice
                .number(key::SEQUENCE)
                .filter(|_| !with_transfers.contains(communicator));
            let sequence = number.map(|number| {
                let part = *parts
                    .entry((communicator, number))
                    .and_modify(|part| *part += 1)
                    .or_default();
                CollectiveId::Sequence(Sequence { number, part })
            });
            identity = sequence.or(position);
        }
        collectives.push(Collective {
            slice,
            communicator,
            kind,
            identity,
            position,
        });
    }
    collectives
}
