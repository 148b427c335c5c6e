//! Finds slow links.
//!
//! Nobody waits for a rank with a slow link: every member of its collectives just stays in them for longer. So each
//! link is compared with others that have the same transfers. The rank is the one that the slow ones share.

use std::collections::BTreeSet;

use super::advice;
use super::like_transfers::{LikeTransfers, Link};
use super::waiting::Waiting;
use crate::analysis::finding::{Cause, Finding, FindingKind};
use crate::analysis::replay::Replay;
use crate::analysis::statistics::{lower_median, share};
use crate::model::Time;
use crate::model::language::{phrase, tr};
use crate::model::quantity::time;

/// Transfers are slow if they take more than this many times as long as usual.
const MIN_SLOWDOWN: f64 = 1.3;
/// A link is slow if its slow transfers are more than this share of its usual time.
const MIN_SLOW_TRANSFER_SHARE: f64 = 0.5;
const MAX_DESCRIBED_LINKS: usize = 3;

/// Sums over the transfers of one link.
#[derive(Clone, Copy, Default)]
struct LinkTimes {
    own: Time,
    usual: Time,
    /// The usual time of its slow transfers.
    usual_of_slow: Time,
}

/// The slow links of a job.
pub(super) struct SlowLinks {
    /// For each link, whether it is slow.
    pub is_slow: Vec<bool>,
    pub finding: Option<Finding>,
}

impl LinkTimes {
    fn is_slow(&self) -> bool {
        share(self.usual_of_slow, self.usual) > MIN_SLOW_TRANSFER_SHARE
            && share(self.own, self.usual) > MIN_SLOWDOWN
    }
}

pub(super) fn find_slow_links(replay: &Replay, like: &LikeTransfers) -> SlowLinks {
    let mut times = vec![LinkTimes::default(); like.links.len()];
    for transfer in &like.transfers {
        let of_link = &mut times[transfer.link];
        of_link.own += transfer.time;
        of_link.usual += transfer.usual;
        if share(transfer.time, transfer.usual) > MIN_SLOWDOWN {
            of_link.usual_of_slow += transfer.usual;
        }
    }
    // Links whose transfers are too short to matter are often slower by chance.
    let excess = |times: &LinkTimes| {
        if times.is_slow() {
            times.own - times.usual
        } else {
            0
        }
    };
    let worst = times.iter().map(excess).max().unwrap_or(0);
    let is_slow: Vec<bool> = times.iter().map(|times| 10 * excess(times) > worst).collect();
    let finding = (worst > 0)
        .then(|| finding(replay, like, &times, &is_slow))
        .flatten();
    SlowLinks { is_slow, finding }
}

fn finding(replay: &Replay, like: &LikeTransfers, times: &[LinkTimes], is_slow: &[bool]) -> Option<Finding> {
    let mut durations = replay.durations.clone();
    for transfer in like.transfers.iter().filter(|transfer| is_slow[transfer.link]) {
        transfer.make_typical(replay, &mut durations);
    }
    let saving = replay.saving(&durations);
    if !replay.is_costly(saving) {
        return None;
    }

    let slow: Vec<usize> = (0..is_slow.len()).filter(|&index| is_slow[index]).collect();
    let describe = |&index: &usize| {
        let slowdown = share(times[index].own, times[index].usual);
        tr!(
            "{rank_list} take {slowdown} times as long",
            rank_list = replay.rank_list(&like.links[index].lanes),
            slowdown = format_args!("{slowdown:.1}")
        )
    };
    let descriptions = slow
        .iter()
        .take(MAX_DESCRIBED_LINKS)
        .map(describe)
        .collect::<Vec<_>>()
        .join(phrase(", and "));
    let links: Vec<&Link> = slow.iter().map(|&index| &like.links[index]).collect();
    if let Some(lane) = only_common_lane(&links) {
        let evidence = tr!(
            "Only it is in all the groups whose transfers are slower than in similar groups: {descriptions}.",
            descriptions
        );
        return Some(blame_link(replay, lane, saving, evidence));
    }
    let lanes: BTreeSet<usize> = links.iter().flat_map(|link| link.lanes.iter().copied()).collect();
    let lanes = Vec::from_iter(lanes);
    let text = if links
        .iter()
        .all(|link| link.communicator == links[0].communicator)
    {
        tr!(
            "transfers of {rank_list} in communicator {communicator} are slow",
            rank_list = replay.rank_list(&lanes),
            communicator = links[0].communicator
        )
    } else {
        tr!(
            "transfers of {rank_list} are slow",
            rank_list = replay.rank_list(&lanes)
        )
    };
    let evidence = tr!(
        "Once all have come, {descriptions} as other groups do for the same transfers.",
        descriptions
    );
    let finding = replay.priced(Finding::new(FindingKind::SlowLink, text), &lanes, saving);
    Some(
        finding
            .with_evidence(evidence)
            .with_advice(advice::for_cause(Cause::Link, replay.workload())),
    )
}

/// The one lane that several links have in common.
fn only_common_lane(links: &[&Link]) -> Option<usize> {
    let mut common = links[0]
        .lanes
        .iter()
        .filter(|lane| links.iter().all(|link| link.lanes.contains(lane)));
    let lane = *common.next()?;
    (links.len() > 1 && common.next().is_none()).then_some(lane)
}

fn blame_link(replay: &Replay, lane: usize, saving: Time, evidence: String) -> Finding {
    let number = replay.rank_number(lane);
    let text = tr!(
        "rank {number} holds the others up{by_time}: its link is slower",
        number,
        by_time = replay.by_time(saving)
    );
    let finding = replay.priced(Finding::slow_rank(number, Cause::Link, text), &[lane], saving);
    finding
        .with_evidence(evidence)
        .with_advice(advice::for_cause(Cause::Link, replay.workload()))
}

/// Finds a slow link by the vendor's transit times, which measure each rank's own transfers.
pub(super) fn find_slow_transit(replay: &Replay, waiting: &[Waiting]) -> Option<Finding> {
    let waiting_of = |lane: usize| &waiting[replay.rank_indices[lane]];
    let lane = (0..replay.ranks.len()).max_by_key(|&lane| waiting_of(lane).extra_transit)?;
    let Waiting {
        usual_transit,
        extra_transit,
        ..
    } = *waiting_of(lane);
    if share(usual_transit + extra_transit, usual_transit) <= MIN_SLOWDOWN {
        return None;
    }
    let mut durations = replay.durations.clone();
    for (graph, durations) in replay.steps.iter().zip(&mut durations) {
        for call in &graph.calls[graph.lanes[lane].calls.clone()] {
            let Some(&meeting) = call.arrives_at.first() else {
                continue;
            };
            let members = graph.meetings[meeting as usize].released();
            let usual = lower_median(members.iter().map(|&id| graph.call(id).transit)).unwrap_or(0);
            for &id in members {
                let transfer = &mut durations.transfer[id as usize];
                *transfer = (*transfer - (call.transit - usual).max(0)).max(0);
            }
        }
    }
    let saving = replay.saving(&durations);
    let evidence = tr!(
        "It moves data for {time} where the other members take {other_time}.",
        time = time(usual_transit + extra_transit),
        other_time = time(usual_transit)
    );
    replay
        .is_costly(saving)
        .then(|| blame_link(replay, lane, saving, evidence))
}
