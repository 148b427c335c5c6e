//! Divides the time in collectives into transfer and waiting.
//!
//! The members of a collective finish together. So the one that was in it for the shortest time came last, that
//! time is the transfer, and the rest of the others' time is waiting.

use std::collections::BTreeMap;

use foldhash::HashMap;
use serde::Serialize;

use crate::align::{CollectiveId, CollectiveKind};
use crate::analysis::summary::CollectiveRecord;
use crate::analysis::{RankSummary, lower_median, microseconds, share};
use crate::model::{Name, Time};

/// Times are for a typical step.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Waiting {
    /// How long it waited for others in the collectives that it shares with them.
    #[serde(rename = "waited_us", serialize_with = "microseconds")]
    pub waited: Time,
    /// How long the typical other member waited for it.
    #[serde(rename = "waited_for_us", serialize_with = "microseconds")]
    pub waited_for: Time,
    /// How many collectives it shares, and how many of them it came last to.
    pub shared: u64,
    pub last_into: u64,
    /// By the place among the ranks of the one that came last.
    #[serde(skip)]
    pub waited_by_rank: HashMap<usize, Time>,
    /// The time in which nobody who was captured had yet to come, and still no data moved.
    #[serde(skip)]
    pub unexplained: Time,
    /// How much longer it took to move its data than the typical other member, and how long that took.
    #[serde(skip)]
    pub slower_transit: (Time, Time),
}

/// Figures are the mean of its captured members, over the whole capture.
#[derive(Clone, Debug, Serialize)]
pub struct Communicator {
    pub name: Name,
    pub role: Option<String>,
    pub ranks: Vec<u32>,
    pub operations: Vec<Name>,
    pub count: u64,
    pub bytes: Option<i64>,
    #[serde(rename = "time_us", serialize_with = "microseconds")]
    pub time: Time,
    /// These three are unknown where one member alone was captured, and it does not say.
    #[serde(rename = "transfer_us", serialize_with = "microseconds")]
    pub transfer: Option<Time>,
    #[serde(rename = "waiting_us", serialize_with = "microseconds")]
    pub waiting: Option<Time>,
    /// Bytes over the transfer's time.
    pub bandwidth_gb_per_s: Option<f64>,
}

/// One collective, with the place and the record of each captured member.
pub struct MatchedCollective<'a>(pub Vec<(usize, &'a CollectiveRecord)>);

pub struct Waits<'a> {
    /// In the order of the ranks.
    pub by_rank: Vec<Waiting>,
    /// The one with the most time first.
    pub communicators: Vec<Communicator>,
    /// Each has its members in order of the time that they spent in it.
    pub meetings: Vec<MatchedCollective<'a>>,
}

impl MatchedCollective<'_> {
    /// That of the member who came last.
    pub fn shortest(&self) -> &CollectiveRecord {
        self.0[0].1
    }
}

/// Turns a sum over a rank's kept collectives into one for its typical step.
pub fn kept_scale(RankSummary { summary, .. }: &RankSummary) -> f64 {
    let kept: Time = summary.steps[..summary.exchanges.units_kept]
        .iter()
        .map(|unit| unit.duration)
        .sum();
    summary.mean().map_or(0.0, |step| share(step.duration, kept))
}

impl<'a> Waits<'a> {
    pub fn of(ranks: &'a [RankSummary]) -> Self {
        let mut meetings: HashMap<_, Vec<(usize, &CollectiveRecord)>> = HashMap::default();
        for (place, RankSummary { rank, summary }) in ranks.iter().enumerate() {
            for (nth, it) in summary.exchanges.kept.iter().enumerate() {
                let is_shared = |identity: &CollectiveId| {
                    !rank.has_own_steps || matches!(identity, CollectiveId::Sequence(_))
                };
                let identity = it
                    .identity
                    .filter(|identity| it.kind == CollectiveKind::Mutual && is_shared(identity))
                    .ok_or((place, nth));
                meetings
                    .entry((&it.communicator, &it.operation, identity))
                    .or_default()
                    .push((place, it));
            }
        }
        let mut meetings: Vec<MatchedCollective> = meetings.into_values().map(MatchedCollective).collect();
        meetings
            .iter_mut()
            .for_each(|it| it.0.sort_by_key(|(place, it)| (it.duration, *place)));
        Self {
            by_rank: by_rank(ranks, &meetings),
            communicators: communicators(ranks, &meetings),
            meetings,
        }
    }
}

fn by_rank(ranks: &[RankSummary], meetings: &[MatchedCollective]) -> Vec<Waiting> {
    let mut all = vec![Waiting::default(); ranks.len()];
    for MatchedCollective(members) in meetings
        .iter()
        .filter(|it| it.shortest().kind == CollectiveKind::Mutual)
    {
        let ((last, shortest), usual) = (members[0], members[members.len() / 2].1.duration);
        let transits = || members.iter().filter_map(|(_, it)| it.transit);
        let usual_transit = lower_median(transits());
        let unexplained = transits()
            .max()
            .map_or(0, |transit| (shortest.duration - transit).max(0));
        for &(place, it) in members {
            let own = &mut all[place];
            own.unexplained += unexplained;
            if members.len() > 1 {
                (own.shared, own.last_into) = (own.shared + 1, own.last_into + u64::from(place == last));
                own.waited += it.duration - shortest.duration;
                own.waited_for += (usual - it.duration).max(0);
                *own.waited_by_rank.entry(last).or_default() += it.duration - shortest.duration;
                if let Some((transit, usual)) = it.transit.zip(usual_transit) {
                    own.slower_transit = (
                        own.slower_transit.0 + transit - usual,
                        own.slower_transit.1 + usual,
                    );
                }
            }
        }
    }
    for (own, scale) in all.iter_mut().zip(ranks.iter().map(kept_scale)) {
        let (excess, usual) = &mut own.slower_transit;
        let times = [
            &mut own.waited,
            &mut own.waited_for,
            &mut own.unexplained,
            excess,
            usual,
        ];
        times
            .into_iter()
            .chain(own.waited_by_rank.values_mut())
            .for_each(|time| *time = (*time as f64 * scale) as Time);
    }
    all
}

fn communicators(ranks: &[RankSummary], meetings: &[MatchedCollective]) -> Vec<Communicator> {
    #[derive(Default)]
    struct Sums {
        /// Of the kept collectives: all their time, that of those whose transfer is known, and that transfer.
        kept: f64,
        judged: f64,
        transfer: f64,
    }
    let mut judged: HashMap<&Name, Sums> = HashMap::default();
    for meeting @ MatchedCollective(members) in meetings {
        let sums = judged.entry(&meeting.shortest().communicator).or_default();
        for (_, it) in members {
            sums.kept += it.duration as f64;
            if let Some(transfer) = it
                .transit
                .or((members.len() > 1).then_some(meeting.shortest().duration))
            {
                (sums.judged, sums.transfer) =
                    (sums.judged + it.duration as f64, sums.transfer + transfer as f64);
            }
        }
    }

    let mut all: BTreeMap<&Name, Communicator> = BTreeMap::new();
    for RankSummary { rank, summary } in ranks {
        for ((name, operation), sum) in &summary.exchanges.sums {
            let it = all.entry(name).or_insert_with(|| Communicator {
                name: name.clone(),
                role: rank
                    .imported
                    .as_ref()
                    .and_then(|it| it.roles.get(&**name).cloned()),
                ranks: Vec::new(),
                operations: Vec::new(),
                count: 0,
                bytes: Some(0),
                time: 0,
                transfer: None,
                waiting: None,
                bandwidth_gb_per_s: None,
            });
            it.ranks
                .extend((it.ranks.last() != Some(&rank.rank)).then_some(rank.rank));
            it.operations
                .extend((!it.operations.contains(operation)).then(|| operation.clone()));
            (it.count, it.time) = (it.count + sum.count, it.time.saturating_add(sum.time));
            it.bytes = it
                .bytes
                .filter(|_| !sum.lacks_sizes)
                .map(|bytes| bytes.saturating_add(sum.bytes));
        }
    }
    let mut all: Vec<Communicator> = all.into_values().collect();
    for it in &mut all {
        let members = it.ranks.len() as i64;
        (it.count, it.time, it.bytes) = (
            it.count / members as u64,
            it.time / members,
            it.bytes.map(|bytes| bytes / members),
        );
        let sums = judged.get(&it.name).filter(|sums| sums.judged > 0.9 * sums.kept);
        it.transfer = sums.map(|sums| (it.time as f64 * sums.transfer / sums.judged) as Time);
        it.waiting = it.transfer.map(|transfer| it.time - transfer);
        it.bandwidth_gb_per_s = it
            .bytes
            .zip(it.transfer.filter(|time| *time > 0))
            .map(|(bytes, time)| share(bytes, time));
    }
    all.sort_by_key(|it| -it.time);
    all
}
