//! Sums up each communicator, and divides its time into transfer and waiting.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::HashMap;
use serde::Serialize;

use crate::analysis::matching::{MatchedCollective, MemberRecord};
use crate::analysis::microseconds::microseconds;
use crate::analysis::statistics::share;
use crate::analysis::summary::RankSummary;
use crate::model::{Name, Rank, Time};

/// A communicator's time is divided only if the transfer is known for more than this share of it.
const MIN_KNOWN_SHARE: f64 = 0.9;

/// The traffic of one communicator over the whole capture. Counts, sizes and times are means over its captured members.
#[derive(Clone, Debug, Serialize)]
pub struct Communicator {
    /// The communicator's name.
    pub name: Name,
    /// What the job uses it for, such as `tp`.
    pub role: Option<String>,
    /// The captured ranks that use it.
    pub ranks: Vec<u32>,
    /// The operations of its collectives.
    pub operations: Vec<Name>,
    /// The number of its collectives.
    pub count: u64,
    /// Their total size, if that of each is known.
    pub bytes: Option<i64>,
    /// Their total time.
    #[serde(rename = "time_us", serialize_with = "microseconds")]
    pub time: Time,
    /// The part of the time in which data moved. It needs two captured members, or the vendor's transit times.
    #[serde(rename = "transfer_us", serialize_with = "microseconds")]
    pub transfer: Option<Time>,
    /// The rest of the time, in which the member waited for others.
    #[serde(rename = "waiting_us", serialize_with = "microseconds")]
    pub waiting: Option<Time>,
    /// `bytes` divided by `transfer`.
    pub bandwidth_gb_per_s: Option<f64>,
}

/// Sums of times over the kept collectives of one communicator.
#[derive(Default)]
struct KeptTimes {
    total: f64,
    /// The time of the collectives whose transfer is known.
    with_known_transfer: f64,
    transfer: f64,
}

/// All communicators, with the one that takes the most time first.
pub(in crate::analysis) fn communicators(
    ranks: &[RankSummary],
    collectives: &[MatchedCollective],
) -> Vec<Communicator> {
    let kept_times = kept_times(collectives);
    let mut communicators = sums_over_members(ranks);
    for communicator in &mut communicators {
        communicator.divide_by_members();
        if let Some(kept) = kept_times.get(&communicator.name) {
            communicator.set_transfer(kept);
        }
    }
    communicators.sort_by_key(|communicator| Reverse(communicator.time));
    communicators
}

fn kept_times<'a>(collectives: &'a [MatchedCollective]) -> HashMap<&'a Name, KeptTimes> {
    let mut by_name: HashMap<&Name, KeptTimes> = HashMap::default();
    for collective in collectives {
        let shortest = collective.shortest();
        let inferred_transfer = collective.is_shared().then_some(shortest.duration);
        let times = by_name.entry(&shortest.communicator).or_default();
        for MemberRecord { record, .. } in &collective.members {
            times.total += record.duration as f64;
            if let Some(transfer) = record.transit.or(inferred_transfer) {
                times.with_known_transfer += record.duration as f64;
                times.transfer += transfer as f64;
            }
        }
    }
    by_name
}

fn sums_over_members(ranks: &[RankSummary]) -> Vec<Communicator> {
    let mut by_name: BTreeMap<&Name, Communicator> = BTreeMap::new();
    for RankSummary { rank, summary } in ranks {
        for (key, total) in &summary.collective_records.totals {
            let name = &key.communicator;
            let sum = by_name
                .entry(name)
                .or_insert_with(|| Communicator::empty(name, rank));
            if sum.ranks.last() != Some(&rank.rank) {
                sum.ranks.push(rank.rank);
            }
            if !sum.operations.contains(&key.operation) {
                sum.operations.push(key.operation.clone());
            }
            sum.count += total.calls.count;
            sum.time = sum.time.saturating_add(total.calls.time);
            sum.bytes = sum
                .bytes
                .filter(|_| !total.lacks_sizes)
                .map(|bytes| bytes.saturating_add(total.bytes));
        }
    }
    by_name.into_values().collect()
}

impl Communicator {
    fn empty(name: &Name, member: &Rank) -> Self {
        let role = member
            .imported
            .as_ref()
            .and_then(|imported| imported.roles.get(name.as_str()));
        Self {
            name: name.clone(),
            role: role.cloned(),
            ranks: Vec::new(),
            operations: Vec::new(),
            count: 0,
            bytes: Some(0),
            time: 0,
            transfer: None,
            waiting: None,
            bandwidth_gb_per_s: None,
        }
    }

    fn divide_by_members(&mut self) {
        let member_count = self.ranks.len();
        self.count /= member_count as u64;
        self.time /= member_count as Time;
        self.bytes = self.bytes.map(|bytes| bytes / member_count as i64);
    }

    /// Divides the whole time in the proportion that the kept collectives show.
    fn set_transfer(&mut self, kept: &KeptTimes) {
        if kept.with_known_transfer <= MIN_KNOWN_SHARE * kept.total {
            return;
        }
        let transfer = (self.time as f64 * kept.transfer / kept.with_known_transfer) as Time;
        self.transfer = Some(transfer);
        self.waiting = Some(self.time - transfer);
        if transfer > 0 {
            self.bandwidth_gb_per_s = self.bytes.map(|bytes| share(bytes, transfer));
        }
    }
}
