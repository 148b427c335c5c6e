//! Finds the members of each communicator, also where only some of a job's ranks were captured.

use foldhash::HashMap;

use crate::analysis::summary::RankSummary;

/// How the name of a communicator begins if only its stream is known. Different groups share such a name.
const STREAM_PREFIX: &str = "stream ";

/// The communicators of a capture.
pub(super) struct Groups<'a> {
    pub ranks: &'a [RankSummary],
    /// The number of ranks in the job, if the capture states it and does not contradict it.
    pub world_size: Option<u32>,
    /// The index in `ranks` of each captured rank.
    indices: HashMap<u32, usize>,
    users: HashMap<&'a str, Users>,
}

/// The captured ranks that use one communicator.
struct Users {
    /// In rising order.
    ranks: Vec<u32>,
    /// The communicator has no other members.
    are_all: bool,
}

impl<'a> Groups<'a> {
    pub fn of(ranks: &'a [RankSummary]) -> Self {
        let mut groups = Self {
            ranks,
            world_size: world_size(ranks),
            indices: ranks.iter().map(|captured| captured.rank.rank).zip(0..).collect(),
            users: HashMap::default(),
        };
        let mut users: HashMap<&str, Vec<u32>> = HashMap::default();
        for RankSummary { rank, summary } in ranks {
            for key in summary.collective_records.totals.keys() {
                users.entry(&key.communicator).or_default().push(rank.rank);
            }
        }
        // A rank that lacks the device's records says nothing about its groups.
        let is_seen = |number: u32| {
            let index = groups.index_of(number);
            index.is_some_and(|index| ranks[index].summary.collectives > 0)
        };
        let has_all = groups.world_size.is_some_and(|size| (0..size).all(is_seen));
        let describe = |(name, mut ranks): (&'a str, Vec<u32>)| {
            ranks.sort_unstable();
            ranks.dedup();
            let is_whole = has_all || is_enclosed(&ranks, groups.world_size, is_seen);
            let are_all = is_whole && !name.starts_with(STREAM_PREFIX);
            (name, Users { ranks, are_all })
        };
        groups.users = users.into_iter().map(describe).collect();
        groups
    }

    /// The index in `ranks` of the rank with this number, if it was captured.
    pub fn index_of(&self, rank: u32) -> Option<usize> {
        self.indices.get(&rank).copied()
    }

    /// The captured ranks that use a communicator.
    pub fn users(&self, communicator: &str) -> &[u32] {
        self.users.get(communicator).map_or(&[], |users| &users.ranks)
    }

    /// All members of one of a rank's communicators, if they are known.
    pub fn members(&self, captured: &'a RankSummary, communicator: &str) -> Option<&[u32]> {
        let imported = captured.rank.imported.as_ref();
        let stated = imported.and_then(|imported| imported.members.get(communicator));
        let users = self.users.get(communicator).filter(|users| users.are_all);
        let members = stated.or(users.map(|users| &users.ranks))?;
        members.contains(&captured.rank.rank).then_some(members)
    }
}

fn world_size(ranks: &[RankSummary]) -> Option<u32> {
    let mut stated = ranks.iter().filter_map(|captured| captured.rank.world_size);
    let size = stated.next()?;
    let fits = ranks.iter().all(|captured| captured.rank.rank < size);
    (fits && stated.all(|other| other == size)).then_some(size)
}

/// Whether evenly spaced ranks are a whole group: all ranks around them were seen, up to the next that could belong.
fn is_enclosed(members: &[u32], world_size: Option<u32>, is_seen: impl Fn(u32) -> bool) -> bool {
    let [first, second, ..] = *members else {
        return false;
    };
    let stride = second - first;
    let next = members[members.len() - 1].saturating_add(stride);
    let last_needed = world_size.map_or(next, |size| next.min(size - 1));
    members.windows(2).all(|pair| pair[1] - pair[0] == stride)
        && (first.saturating_sub(stride)..=last_needed).all(is_seen)
}
