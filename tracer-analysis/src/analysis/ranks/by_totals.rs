//! Finds what holds a job up from msprof-analyze's summary, which has only each step's totals.
//!
//! Nothing can be replayed. A rank is slow if its own work takes longer than that of its peers, and they spend that
//! much longer in communication.

use std::collections::BTreeMap;

use super::advice;
use super::limits::MIN_SLOW_SHARE;
use crate::analysis::breakdown::Breakdown;
use crate::analysis::finding::{Cause, Finding, FindingKind};
use crate::analysis::statistics::{lower_median, scaled, share};
use crate::analysis::summary::RankSummary;
use crate::analysis::typical_steps::MAX_NORMAL_IDLE_SHARE;
use crate::analysis::workload::Workload;
use crate::model::language::{phrase, tr};
use crate::model::quantity::{percent, time};
use crate::model::{LinkTotal, RangeSet, Time};

const LOOK_CLOSER: &str = "Report on the ranks' own captures, which have the kernels and their launches.";
/// A link is compared with at least this many others of its kind that carry about as much.
const MIN_LIKE_LINKS: usize = 2;

/// What the totals show.
pub(in crate::analysis) struct TotalsComparison {
    pub findings: Vec<Finding>,
    /// For each rank and step, how much longer its own work took than that of its median peer.
    pub lateness: Vec<BTreeMap<Option<u64>, Time>>,
    /// How many ranks have a peer.
    pub compared_count: usize,
    /// The ranks wait in receives, and the summary does not say which stage each is in.
    pub lacks_stages: bool,
}

/// A rank with its typical step.
struct Member<'a> {
    index: usize,
    captured: &'a RankSummary,
    step: Breakdown,
}

impl TotalsComparison {
    pub fn of(ranks: &[RankSummary]) -> Self {
        let mut stages: BTreeMap<Option<u32>, Vec<Member>> = BTreeMap::new();
        for (index, captured) in ranks.iter().enumerate() {
            let stage = captured
                .rank
                .imported
                .as_ref()
                .and_then(|imported| imported.stage);
            if let Some(step) = captured.summary.typical() {
                stages.entry(stage).or_default().push(Member {
                    index,
                    captured,
                    step,
                });
            }
        }
        let members: Vec<&Member> = stages.values().flatten().collect();
        let mut unstaged = stages.get(&None).into_iter().flatten();
        let mut comparison = Self {
            findings: Vec::new(),
            lateness: vec![BTreeMap::new(); ranks.len()],
            compared_count: 0,
            lacks_stages: unstaged.any(|member| member.step.bubble > Some(0)),
        };
        if !comparison.lacks_stages {
            for peers in stages.values().filter(|peers| peers.len() > 1) {
                comparison.compare_peers(peers);
            }
        }
        let others = [
            uneven_stages(&stages),
            slow_link(&members),
            idle_device(&members),
            poor_overlap(&members),
        ];
        comparison.findings.extend(others.into_iter().flatten());
        comparison
    }

    fn compare_peers(&mut self, peers: &[Member]) {
        self.compared_count += peers.len();
        let mut work_by_step: BTreeMap<Option<u64>, Vec<(usize, Time)>> = BTreeMap::new();
        for peer in peers {
            for step in &peer.captured.summary.steps {
                work_by_step
                    .entry(step.step)
                    .or_default()
                    .push((peer.index, own_work(step)));
            }
        }
        for (step, work) in work_by_step {
            let usual = lower_median(work.iter().map(|(_, time)| *time)).unwrap_or(0);
            for (index, time) in work {
                self.lateness[index].insert(step, (time - usual).max(0));
            }
        }

        // Most ranks may be slow, so they are held against one of the faster.
        let mut by_work: Vec<&Member> = peers.iter().collect();
        by_work.sort_by_key(|peer| own_work(&peer.step));
        let baseline = by_work[(by_work.len() - 1) / 4];
        let slow: Vec<Finding> = peers
            .iter()
            .filter_map(|peer| slow_rank(peer, baseline))
            .collect();
        for cause in [None, Some(Cause::Host)] {
            let alike = slow.iter().filter(|finding| finding.cause == cause).cloned();
            self.findings.extend(Finding::merged(alike));
        }
    }
}

/// The time of a step in which the rank did not wait for others.
fn own_work(step: &Breakdown) -> Time {
    [step.computing, step.free, step.preparing]
        .into_iter()
        .flatten()
        .sum()
}

fn slow_rank(member: &Member, baseline: &Member) -> Option<Finding> {
    let extra_work = own_work(&member.step) - own_work(&baseline.step);
    let extra_wait = baseline.step.exposed_communication? - member.step.exposed_communication?;
    let cost = extra_work.min(extra_wait);
    if share(cost, baseline.step.period()) <= MIN_SLOW_SHARE {
        return None;
    }
    let rank = member.captured.rank.rank;
    let peer = baseline.captured.rank.rank;
    let extra_computing = member.step.computing? - baseline.step.computing?;
    let finding = if 2 * extra_computing > extra_work {
        let evidence = tr!(
            "It computes {time} longer than rank {peer}, which spends {other_time} more in communication. Its device is slower, or it has more work.",
            time = time(extra_computing),
            peer,
            other_time = time(extra_wait)
        );
        Finding::new(
            FindingKind::SlowRank,
            tr!("rank {rank} computes longer than its peers", rank),
        )
        .on_rank(rank)
        .with_evidence(evidence)
        .with_advice(phrase(LOOK_CLOSER))
    } else {
        let evidence = tr!(
            "Its device is idle {time} longer than that of rank {peer}, which spends {other_time} more in communication.",
            time = time(extra_work - extra_computing),
            peer,
            other_time = time(extra_wait)
        );
        Finding::slow_rank(
            rank,
            Cause::Host,
            tr!("the host of rank {rank} keeps its device waiting", rank),
        )
        .with_evidence(evidence)
        .with_advice(advice::for_cause(Cause::Host, Workload::default()))
    };
    Some(finding.with_cost(cost).with_share_of(baseline.step.period()))
}

fn uneven_stages(stages: &BTreeMap<Option<u32>, Vec<Member>>) -> Option<Finding> {
    let mut computing = Vec::new();
    for (stage, members) in stages {
        let usual = lower_median(members.iter().filter_map(|member| member.step.computing))?;
        computing.push((usual, (*stage)?, members));
    }
    let mean = computing.iter().map(|(time, ..)| time).sum::<Time>() / computing.len().max(1) as Time;
    let &(most, stage, members) = computing.iter().max_by_key(|(time, ..)| *time)?;
    let period = members[0].step.period();
    if share(most - mean, period) <= MIN_SLOW_SHARE {
        return None;
    }
    let evidence = tr!(
        "It computes for {time} in a step, and the mean stage for {other_time}.",
        time = time(most),
        other_time = time(mean)
    );
    let finding = Finding {
        cause: Some(Cause::UnevenWork),
        rank: Some(members[0].captured.rank.rank),
        ranks: members.iter().map(|member| member.captured.rank.rank).collect(),
        ..Finding::new(
            FindingKind::UnevenStages,
            tr!("stage {stage} has more work than the others", stage),
        )
    };
    Some(
        finding
            .with_cost(most - mean)
            .with_share_of(period)
            .with_evidence(evidence)
            .with_advice(phrase("Move layers from this stage to the others.")),
    )
}

fn slow_link(members: &[&Member]) -> Option<Finding> {
    let rate = |link: &LinkTotal| link.bytes as f64 / link.transit as f64;
    let mut alike: BTreeMap<(&str, u32), Vec<(&Member, &LinkTotal)>> = BTreeMap::new();
    for member in members {
        let links = &member.captured.rank.cluster_totals()?.links;
        for link in links.iter().filter(|link| link.bytes > 0 && link.transit > 0) {
            alike
                .entry((&link.transport, link.bytes.ilog2()))
                .or_default()
                .push((member, link));
        }
    }
    let mut findings = Vec::new();
    for mut links in alike.into_values().filter(|links| links.len() > MIN_LIKE_LINKS) {
        links.sort_by(|(_, first), (_, second)| rate(first).total_cmp(&rate(second)));
        let usual_rate = rate(links[links.len() / 2].1);
        let (member, link) = links[0];
        let cost = scaled(link.transit, 1.0 - rate(link) / usual_rate);
        if 2.0 * rate(link) > usual_rate || share(cost, member.step.period()) <= MIN_SLOW_SHARE {
            continue;
        }
        let from = member.captured.rank.rank;
        let evidence = tr!(
            "It moves {rate} GB/s, and the median {transport} link with as much traffic moves {usual_rate} GB/s.",
            rate = format_args!("{:.2}", rate(link)),
            transport = link.transport,
            usual_rate = format_args!("{usual_rate:.2}")
        );
        let finding = Finding {
            rank: Some(from),
            ranks: RangeSet::of_ranks([from, link.to])
                .numbers()
                .map(|rank| rank as u32)
                .collect(),
            ..Finding::new(
                FindingKind::SlowLink,
                tr!(
                    "the link from rank {from} to rank {to} is slow",
                    from,
                    to = link.to
                ),
            )
        };
        findings.push(
            finding
                .with_cost(cost)
                .with_share_of(member.step.period())
                .with_evidence(evidence)
                .with_advice(advice::for_cause(Cause::Link, Workload::default())),
        );
    }
    findings.into_iter().max_by_key(|finding| finding.cost)
}

fn idle_device(members: &[&Member]) -> Option<Finding> {
    let of_member = |Member { captured, step, .. }: &&Member| {
        let free = step
            .free
            .filter(|free| share(*free, step.period()) > MAX_NORMAL_IDLE_SHARE)?;
        let finding = Finding::new(
            FindingKind::DeviceIdle,
            phrase("the device is often idle, for an unknown reason"),
        )
        .on_rank(captured.rank.rank)
        .with_cost(free)
        .with_share_of(step.period())
        .with_evidence(phrase(
            "The summary does not show whether the device waits for its host, for copies or for events.",
        ));
        Some(finding.with_advice(phrase(LOOK_CLOSER)))
    };
    Finding::merged(members.iter().filter_map(of_member))
}

/// The rank that spends the least time in collectives has waited least, so its time is nearest to that of the transfers.
fn poor_overlap(members: &[&Member]) -> Option<Finding> {
    const MIN_GOOD_OVERLAP_SHARE: f64 = 0.5;

    let in_collectives = |step: &Breakdown| Some(step.exposed_communication? - step.bubble.unwrap_or(0));
    let Member { captured, step, .. } = members.iter().min_by_key(|member| in_collectives(&member.step))?;
    let exposed = in_collectives(step)?;
    let overlapped = step.overlapped?;
    let cost = exposed.min(step.computing? - overlapped);
    let overlap_share = share(overlapped, exposed + overlapped);
    if share(cost, step.period()) <= MIN_SLOW_SHARE || overlap_share >= MIN_GOOD_OVERLAP_SHARE {
        return None;
    }
    let evidence = tr!(
        "No rank spends less than {time} in collectives with no kernel beside them. Kernels run beside {percent} of this rank's collectives. Waiting for other ranks may be in that time.",
        time = time(exposed),
        percent = percent(overlap_share)
    );
    let finding = Finding {
        rank: Some(captured.rank.rank),
        ranks: members.iter().map(|member| member.captured.rank.rank).collect(),
        ..Finding::new(
            FindingKind::PoorOverlap,
            phrase("communication is not hidden behind computing"),
        )
    };
    Some(
        finding
            .with_cost(cost)
            .with_share_of(step.period())
            .with_evidence(evidence)
            .with_advice(phrase(LOOK_CLOSER)),
    )
}
