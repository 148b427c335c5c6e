//! Runs the comparisons between ranks.

use std::collections::BTreeMap;

use serde::Serialize;

use super::absent::describe_wait_for_absent_ranks;
use super::like_transfers::LikeTransfers;
use super::links::{find_slow_links, find_slow_transit};
use super::on_host;
use super::pipeline::{PairTransfers, Pipeline, pair_transfers};
use super::slow_collective::find_slow_collectives;
use super::slow_launches::find_slow_launches;
use super::stage_work::{make_even, stages};
use super::straggler::find_stragglers;
use super::uneven_stages::find_slow_stages;
use super::variation::Variation;
use super::waiting::Waiting;
use crate::analysis::finding::{Cause, Finding, FindingKind};
use crate::analysis::matching::Matching;
use crate::analysis::microseconds::microseconds;
use crate::analysis::replay::{Durations, PathSegment, Replay};
use crate::analysis::statistics::{lower_median, share};
use crate::analysis::summary::RankSummary;
use crate::model::Time;
use crate::model::language::tr;

/// How the ranks of a capture compare. The lists `stages`, `groups` and `lateness` have one entry for each rank.
#[derive(Default)]
pub(in crate::analysis) struct RankComparison {
    pub findings: Vec<Finding>,
    pub replay: Option<ReplayResult>,
    pub critical_path: Vec<PathSegment>,
    pub pipeline: Option<Pipeline>,
    pub transfers: Vec<PairTransfers>,
    pub stages: Vec<Option<u32>>,
    pub groups: Vec<usize>,
    pub lateness: Vec<BTreeMap<Option<u64>, Time>>,
    /// How many ranks could be compared with others.
    pub compared_count: usize,
    /// Says that the ranks wait for one that was not captured, if they do.
    pub wait_for_absent_ranks: Option<String>,
}

/// The mean step as it was measured, as it was replayed, and as it could be.
#[derive(Clone, Debug, Serialize)]
pub struct ReplayResult {
    /// The measured step.
    #[serde(rename = "step_us", serialize_with = "microseconds")]
    pub step: Time,
    /// The replay of the unchanged step.
    #[serde(rename = "replayed_us", serialize_with = "microseconds")]
    pub replayed: Time,
    /// The step with all ranks, stages, transfers and pauses made typical. It is unknown unless the replay is trusted.
    #[serde(rename = "ideal_us", serialize_with = "microseconds")]
    pub ideal: Option<Time>,
    /// `replayed` divided by `ideal`.
    pub slowdown: Option<f64>,
    /// `replayed` is within 2% of `step`.
    #[serde(skip)]
    pub is_close: bool,
    /// The replay agrees with the capture, so findings have costs.
    pub trusted: bool,
    /// The time in a step of the calls whose other members could not be found, or did not end with them.
    #[serde(rename = "unmatched_us", serialize_with = "microseconds")]
    pub unmatched: Time,
    /// How many steps were replayed. A capture without aligned steps is replayed as one.
    pub steps: usize,
    /// How many steps were left out, because their collectives could not be matched.
    pub unmatched_steps: usize,
    /// How many ranks were replayed.
    pub ranks: usize,
    /// The job has ranks that were not replayed. Waits for them count as transfers, unless a peer shows otherwise.
    pub lacks_ranks: bool,
}

impl RankComparison {
    /// The result if no ranks are compared.
    pub fn of_none(ranks: &[RankSummary]) -> Self {
        let named_stages: Vec<Option<u32>> = ranks
            .iter()
            .map(|captured| captured.rank.imported.as_ref()?.stage)
            .collect();
        Self {
            groups: named_stages
                .iter()
                .map(|stage| stage.unwrap_or(0) as usize)
                .collect(),
            stages: named_stages,
            lateness: vec![BTreeMap::new(); ranks.len()],
            ..Self::default()
        }
    }

    /// `waiting` has one entry for each rank.
    pub fn of(ranks: &[RankSummary], matching: &Matching, waiting: &[Waiting]) -> Self {
        let mut comparison = Self {
            findings: on_host::slow_ranks(ranks),
            ..Self::of_none(ranks)
        };
        if let Some(replay) = Replay::of(ranks, matching) {
            comparison.add_ranks(&replay);
            comparison.add_findings(&replay, waiting);
            comparison.critical_path = replay.critical_path();
        }
        comparison
    }

    fn add_ranks(&mut self, replay: &Replay) {
        let has_stages = replay.stages.captured().len() > 1;
        for (group, lanes) in replay.peer_groups.iter().enumerate() {
            for &lane in lanes {
                let index = replay.rank_indices[lane];
                self.groups[index] = group;
                if has_stages && replay.stages.are_numbered {
                    self.stages[index] = Some(replay.stages.of_lane[lane]);
                }
            }
            self.compared_count += if lanes.len() > 1 || has_stages {
                lanes.len()
            } else {
                0
            };
            for step in (0..replay.steps.len()).filter(|_| lanes.len() > 1) {
                let own_work = |&lane: &usize| replay.own_work(&replay.durations, lane, step).total();
                let usual = lower_median(lanes.iter().map(own_work)).unwrap_or(0);
                for lane in lanes {
                    let own_step =
                        &replay.ranks[*lane].summary.steps[replay.steps[step].lanes[*lane].steps.start];
                    let number = replay.steps[step].number.and(own_step.step);
                    self.lateness[replay.rank_indices[*lane]]
                        .insert(number, replay.per_step(own_work(lane) - usual));
                }
            }
        }
        self.transfers = pair_transfers(replay);
    }

    /// Makes one suspect after another typical. Each is priced by itself, and what is left is the ideal job.
    fn add_findings(&mut self, replay: &Replay, waiting: &[Waiting]) {
        let stragglers = find_stragglers(replay);
        let mut findings = stragglers.findings;
        let base = stragglers.without_them;

        let computing = Variation::of_computing(replay, &base);
        findings.extend(computing.finding(replay, &base));
        let mut ideal: Durations = computing.even;
        let pauses = Variation::of_pauses(replay, &base);
        findings.extend(pauses.finding(replay, &base));
        for (step, without_pauses) in ideal.iter_mut().zip(pauses.even) {
            step.idle = without_pauses.idle;
            step.host = without_pauses.host;
        }

        let stages = stages(replay, &base);
        drop(base);
        findings.extend(find_slow_stages(replay, &stages));
        if let Some(launches) = find_slow_launches(replay, &findings) {
            add_slow_launches(&mut findings, launches);
        }

        let like = LikeTransfers::of(replay);
        let links = find_slow_links(replay, &like);
        // A rank that is already slow for another reason is not also blamed for its link.
        let link = find_slow_transit(replay, waiting).or(links.finding);
        let link = link.filter(|link| {
            link.cause.is_none() || findings.iter().all(|finding| finding.ranks != link.ranks)
        });
        findings.extend(link);
        findings.extend(find_slow_collectives(replay, &like, &links.is_slow));
        for transfer in like
            .transfers
            .iter()
            .filter(|transfer| transfer.has_known_like || links.is_slow[transfer.link])
        {
            transfer.make_typical(replay, &mut ideal);
        }
        if stages.len() > 1 {
            make_even(replay, &mut ideal, &stages, false);
        }

        self.wait_for_absent_ranks = describe_wait_for_absent_ranks(replay);
        if let Some(wait) = &self.wait_for_absent_ranks {
            // All captured ranks wait for another. So one of them is blamed only if it explains more than that wait.
            let waited = Some(replay.per_step(replay.wait_for_absent_ranks));
            let is_slow_rank = |finding: &Finding| finding.kind == FindingKind::SlowRank;
            findings.retain(|finding| !is_slow_rank(finding) || finding.cost > waited);
            for finding in findings.iter_mut().filter(|finding| is_slow_rank(finding)) {
                finding.evidence += &tr!(" Another rank may be slower still: {wait}.", wait);
            }
        }
        self.findings.extend(findings);
        self.pipeline = Pipeline::of(replay, &stages, &ideal);
        let largest_saving = self
            .findings
            .iter()
            .filter_map(|finding| finding.cost)
            .max()
            .unwrap_or(0);
        self.replay = Some(ReplayResult::of(
            replay,
            replay.per_step(replay.saving(&ideal)).max(largest_saving),
        ));
    }
}

/// Slow launches also show as idle time, on all of their ranks or on some. The finding that explains more is kept.
fn add_slow_launches(findings: &mut Vec<Finding>, launches: Finding) {
    let is_part_of_it = |finding: &Finding| {
        finding.cause == Some(Cause::Host) && finding.ranks.iter().all(|rank| launches.ranks.contains(rank))
    };
    let explains_as_much =
        |finding: &Finding| finding.ranks.len() == launches.ranks.len() && finding.cost >= launches.cost;
    if !findings
        .iter()
        .any(|finding| is_part_of_it(finding) && explains_as_much(finding))
    {
        findings.retain(|finding| !is_part_of_it(finding));
        findings.push(launches);
    }
}

impl ReplayResult {
    /// `saving` is what the ideal job saves in a step.
    fn of(replay: &Replay, saving: Time) -> Self {
        let check = replay.check;
        let replayed = replay.per_step(check.replayed);
        let ideal = check
            .is_trusted()
            .then_some(replayed - saving)
            .filter(|&ideal| ideal > 0);
        Self {
            step: replay.per_step(check.measured),
            replayed,
            ideal,
            slowdown: ideal.map(|ideal| share(replayed, ideal)),
            is_close: check.is_close(),
            trusted: check.is_trusted(),
            unmatched: replay.per_step(check.unmatched),
            steps: replay.steps.len(),
            unmatched_steps: check.circular_steps,
            ranks: replay.ranks.len(),
            lacks_ranks: replay.membership.larger_world_size.is_some(),
        }
    }
}
