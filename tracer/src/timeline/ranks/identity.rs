//! How one collective is known on every rank that takes part in it.

use foldhash::HashMap;

use crate::timeline::{Category, Name, Slice, Track, Unit, key, vocabulary};

/// Within its communicator.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Identity {
    /// The framework's own number.
    Sequence(i64),
    /// Where that is not known: its place in a whole step.
    Position { step: u64, nth: u32 },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Every member waits for every other, so they finish together.
    Mutual,
    /// One member gives or gets, and the others may finish at any time.
    Rooted,
    /// These three repeat the sequence number before them, or count differently on each rank.
    Send,
    Receive,
    Batch,
}

impl Kind {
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
    pub kind: Kind,
    pub identity: Option<Identity>,
}

/// A unit's collectives on the device, in order of start.
pub fn collectives_in(unit: &Unit) -> Vec<Collective<'_>> {
    let mut slices: Vec<&Slice> =
        unit.slices.iter().filter(|it| it.category == Category::Collective).collect();
    slices.sort_by_key(|slice| slice.start);
    let mut counts: HashMap<&Name, u32> = HashMap::default();
    let mut collectives = Vec::with_capacity(slices.len());
    for slice in slices {
        let (Track::Communicator(communicator), kind) = (&slice.track, Kind::of(&slice.name)) else {
            continue;
        };
        let identity = kind.involves_all().then(|| {
            let nth = *counts.entry(communicator).and_modify(|count| *count += 1).or_default();
            let position = unit.whole_step().map(|step| Identity::Position { step, nth });
            slice.number(key::SEQUENCE).map(Identity::Sequence).or(position)
        });
        collectives.push(Collective { slice, communicator, kind, identity: identity.flatten() });
    }
    collectives
}
