//! Finds how long each rank waits for others in collectives.
//!
//! The members of a collective finish together. So the member that was in it for the shortest time arrived last. Its
//! time is the transfer, and the rest of the other members' time is waiting.

use foldhash::HashMap;
use serde::Serialize;

use crate::align::CollectiveKind;
use crate::analysis::matching::{MatchedCollective, MemberRecord, records_per_step_factor};
use crate::analysis::microseconds::microseconds;
use crate::analysis::statistics::{lower_median, scaled};
use crate::analysis::summary::RankSummary;
use crate::model::Time;

/// How one rank waits for others, and others for it. The times are for the mean step.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Waiting {
    /// How long it waited for others in the collectives that it shares with them.
    #[serde(rename = "waited_us", serialize_with = "microseconds")]
    pub waited: Time,
    /// How long the median member of its collectives waited for it.
    #[serde(rename = "waited_for_us", serialize_with = "microseconds")]
    pub waited_for: Time,
    /// How many collectives it shares with other captured ranks.
    pub shared: u64,
    /// How many of these it was the last to enter.
    pub last_into: u64,
    /// The parts of `waited`, by the index of the rank that arrived last.
    #[serde(skip)]
    pub waited_by_rank: HashMap<usize, Time>,
    /// The time in which all captured members had arrived, and still no data moved.
    #[serde(skip)]
    pub(in crate::analysis) unexplained: Time,
    /// How long the median member of its collectives moved data.
    #[serde(skip)]
    pub(super) usual_transit: Time,
    /// How much longer than that it moved data itself.
    #[serde(skip)]
    pub(super) extra_transit: Time,
}

/// The waiting of each rank.
pub(in crate::analysis) fn waiting_by_rank(
    ranks: &[RankSummary],
    collectives: &[MatchedCollective],
) -> Vec<Waiting> {
    let mut by_rank = vec![Waiting::default(); ranks.len()];
    for collective in collectives {
        if collective.shortest().kind == CollectiveKind::Mutual {
            add_collective(&mut by_rank, collective);
        }
    }
    for (waiting, rank) in by_rank.iter_mut().zip(ranks) {
        waiting.scale(records_per_step_factor(rank));
    }
    by_rank
}

fn add_collective(by_rank: &mut [Waiting], collective: &MatchedCollective) {
    let members = &collective.members;
    let last_rank = members[0].rank_index;
    let shortest = collective.shortest().duration;
    let usual_duration = members[members.len() / 2].record.duration;
    let transits = || members.iter().filter_map(|member| member.record.transit);
    let usual_transit = lower_median(transits());
    let unexplained = transits().max().map_or(0, |transit| (shortest - transit).max(0));

    for &MemberRecord { rank_index, record } in members {
        let waiting = &mut by_rank[rank_index];
        waiting.unexplained += unexplained;
        if !collective.is_shared() {
            continue;
        }
        let waited = record.duration - shortest;
        waiting.shared += 1;
        waiting.last_into += u64::from(rank_index == last_rank);
        waiting.waited += waited;
        waiting.waited_for += (usual_duration - record.duration).max(0);
        *waiting.waited_by_rank.entry(last_rank).or_default() += waited;
        if let Some((transit, usual)) = record.transit.zip(usual_transit) {
            waiting.usual_transit += usual;
            waiting.extra_transit += transit - usual;
        }
    }
}

impl Waiting {
    fn scale(&mut self, factor: f64) {
        let times = [
            &mut self.waited,
            &mut self.waited_for,
            &mut self.unexplained,
            &mut self.usual_transit,
            &mut self.extra_transit,
        ];
        for time in times.into_iter().chain(self.waited_by_rank.values_mut()) {
            *time = scaled(*time, factor);
        }
    }
}
