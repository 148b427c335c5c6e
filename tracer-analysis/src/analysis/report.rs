//! The answers about a capture, from its ranks' summaries.

use std::collections::BTreeMap;

use super::ranks::{self, Communicator, Waiting, Waits};
use super::{Finding, RankSummary, Verdict, advice, share};
use crate::analysis::{FindingKind, VerdictKind};
use crate::model::quantity::{percent, time};
use crate::model::{RangeSet, Time};

pub struct Report {
    pub verdict: Verdict,
    /// A slow rank first, as it sets everyone's pace. Then what sets some steps apart, and then the costliest.
    pub findings: Vec<Finding>,
    pub communicators: Vec<Communicator>,
    /// The rest are in the order of the ranks.
    pub waiting: Vec<Waiting>,
    /// By step, how much longer its own part was than its typical peer's.
    pub lateness: Vec<BTreeMap<Option<u64>, Time>>,
    /// Ranks with the same number do the same work.
    pub groups: Vec<usize>,
}

impl Report {
    pub fn of(all: &[RankSummary]) -> Self {
        let (waits, peers) = (Waits::of(all), ranks::peer_groups(all));
        let lateness = ranks::lateness(all, &peers);
        let mut findings = ranks::slow_ranks(all, &peers, &lateness, &waits.by_rank);
        findings.extend(ranks::on_host::slow_ranks(all));
        let links = ranks::slow_links(all, &waits)
            .into_iter()
            .filter(|link| findings.iter().all(|it| it.rank != link.rank));
        findings.extend(links.collect::<Vec<_>>());
        findings.extend(advice::findings(all, &waits));
        let is_of_some_steps = |it: &Finding| {
            [
                FindingKind::SkippedSteps,
                FindingKind::SlowStep,
                FindingKind::Evaluation,
                FindingKind::Checkpoint,
            ]
            .contains(&it.kind)
        };
        findings.sort_by_key(|it| {
            (
                it.kind != FindingKind::SlowRank,
                !is_of_some_steps(it),
                std::cmp::Reverse(it.cost),
            )
        });
        for finding in &mut findings {
            finding.ranks.sort_unstable();
            finding.ranks.dedup();
        }

        let judged = lateness
            .iter()
            .zip(waits.by_rank.iter().zip(all))
            .filter(|(steps, (waiting, it))| {
                !steps.is_empty() && (waiting.shared > 0 || !it.summary.by_fused_kernel.is_empty())
            })
            .count();
        let mut groups = vec![0; all.len()];
        peers
            .iter()
            .enumerate()
            .for_each(|(group, places)| places.iter().for_each(|place| groups[*place] = group));
        Self {
            verdict: verdict(all, &findings, &waits.by_rank, judged, peers.len()),
            findings,
            communicators: waits.communicators,
            waiting: waits.by_rank,
            lateness: lateness
                .into_iter()
                .map(|steps| steps.into_iter().map(|(step, it)| (step, it.0)).collect())
                .collect(),
            groups,
        }
    }

    pub fn slow_ranks(&self) -> RangeSet {
        slow_ranks(&self.findings)
    }
}

fn slow_ranks(findings: &[Finding]) -> RangeSet {
    findings
        .iter()
        .filter(|it| it.cause.is_some())
        .flat_map(|it| &it.ranks)
        .map(|rank| u64::from(*rank))
        .collect()
}

fn verdict(
    all: &[RankSummary],
    findings: &[Finding],
    waits: &[Waiting],
    judged: usize,
    groups: usize,
) -> Verdict {
    let slow = slow_ranks(findings);
    if !slow.is_empty() {
        let verb = if slow.count() == 1 { "is" } else { "are" };
        return Verdict {
            kind: VerdictKind::SlowRank,
            text: format!("R{} {verb} slow.", &slow.labelled("rank")[1..]),
        };
    }

    let steps = || all.iter().filter_map(|it| it.summary.mean());
    let (step_time, world) = (
        steps().map(|step| step.period()).max().unwrap_or(0),
        ranks::larger_world(all),
    );
    let elsewhere = waits
        .iter()
        .map(|it| it.unexplained)
        .min()
        .filter(|time| share(*time, step_time) > 0.1);
    let elsewhere =
        elsewhere.filter(|_| world.is_some() || all.iter().any(|it| it.rank.world_size.is_none()));
    let lack = if steps().all(|step| step.computing.is_none()) {
        let hosts = if ranks::on_host::can_compare(all) {
            ", and no rank's host is slower than the others'"
        } else {
            ""
        };
        Some(format!("the capture has no kernels or collectives{hosts}"))
    } else if let Some(waited) = elsewhere {
        Some(format!(
            "every rank here spends {} or more in collectives with no data moving, so the one that they wait for may not have been captured",
            time(waited)
        ))
    } else if all.len() == 1 {
        Some("the capture has only one rank".into())
    } else if judged == 0 && groups == all.len() {
        Some("each rank here is of another pipeline stage".into())
    } else {
        (judged == 0).then(|| "no two like ranks share a collective in a step that was recorded whole".into())
    };
    if let Some(lack) = lack {
        return Verdict {
            kind: VerdictKind::NotEnoughData,
            text: format!("Not enough data to name a slow rank: {lack}."),
        };
    }

    let total = world.map_or(all.len(), |size| size as usize);
    let among = if judged < total {
        format!(" among the {judged} of {total} that could be compared")
    } else {
        String::new()
    };
    let idle: Option<Vec<f64>> = steps()
        .map(|step| Some(share(step.idle?, step.period())))
        .collect();
    let is_everywhere = findings
        .iter()
        .any(|it| it.kind == FindingKind::HostBound && it.ranks.len() == all.len());
    match idle
        .filter(|_| is_everywhere)
        .and_then(|shares| shares.into_iter().reduce(f64::min))
    {
        Some(least) => Verdict {
            kind: VerdictKind::HostBound,
            text: format!(
                "No slow rank{among}: every rank is host-bound, with its device idle {} of the time or more.",
                percent(least)
            ),
        },
        None => Verdict {
            kind: VerdictKind::Nobody,
            text: format!("No slow rank{among}: nobody holds the others up by 5% of a step."),
        },
    }
}
