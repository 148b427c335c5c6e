//! The report on a capture, made from the summaries of its ranks.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::finding::{Finding, slow_rank_set};
use super::matching::Matching;
use super::ranks::{
    self, Communicator, PairTransfers, Pipeline, RankComparison, ReplayResult, TotalsComparison, Waiting,
};
use super::replay::PathSegment;
use super::rl::{self, ReinforcementLearning};
use super::rules;
use super::serving::{self, Replica, Serving};
use super::shape::{Matrix, Shape};
use super::summary::RankSummary;
use super::verdict::Verdict;
use crate::model::{RangeSet, Time};

/// Everything that the analysis says about one capture.
///
/// `waiting`, `lateness`, `groups` and `stages` have one entry for each rank, in the order of the summaries.
pub struct Report {
    /// The answer to the question what holds the job up.
    pub verdict: Verdict,
    /// The findings. Those that compare ranks are first, because they delay all others. Findings about single steps
    /// are next, and the rest follow. Each of these groups is by falling cost.
    pub findings: Vec<Finding>,
    /// The replay of the job, if at least two ranks have device data.
    pub replay: Option<ReplayResult>,
    /// The chain of work that decides how long the steps take. It is empty unless a replay can be trusted.
    pub critical_path: Vec<PathSegment>,
    /// The job's pipeline, if several of its stages were replayed.
    pub pipeline: Option<Pipeline>,
    /// What the ranks send to each other.
    pub transfers: Vec<PairTransfers>,
    /// The communicators, by falling time.
    pub communicators: Vec<Communicator>,
    /// How long each rank waited for others, and others for it.
    pub waiting: Vec<Waiting>,
    /// For each rank and step, how much longer its own work took than that of its median peer.
    pub lateness: Vec<BTreeMap<Option<u64>, Time>>,
    /// The index of each rank's peer group. The ranks of one group do the same work.
    pub groups: Vec<usize>,
    /// The parallel layout, the communication matrix and the MFU.
    pub shape: Shape,
    /// The pipeline stage of each rank.
    pub stages: Vec<Option<u32>>,
    /// What the ranks do that run an inference engine, if there are any.
    pub serving: Option<Serving>,
    /// The phases of a job of reinforcement learning. Its ranks are compared only in its updates.
    pub rl: Option<ReinforcementLearning>,
}

impl Report {
    /// Analyses the summaries of all ranks of a capture.
    pub fn of(summaries: &[RankSummary]) -> Self {
        if has_only_totals(summaries) {
            return Self::of_totals(summaries);
        }
        let matching = Matching::of(summaries);
        let waiting = ranks::waiting_by_rank(summaries, &matching.collectives);
        let rl = ReinforcementLearning::of(summaries);
        let mut comparison = if is_server(summaries) || rl.is_some() {
            RankComparison::of_none(summaries)
        } else {
            RankComparison::of(summaries, &matching, &waiting)
        };
        let mut findings = std::mem::take(&mut comparison.findings);
        let replicas = serving::replicas(summaries);
        let serving_ranks = RangeSet::of_ranks(replicas.iter().flat_map(|replica| replica.rank_numbers()));
        findings.retain(|finding| {
            !finding
                .rank
                .is_some_and(|rank| serving_ranks.contains(rank.into()))
        });
        findings.extend(rules::findings(summaries, &matching.collectives, &waiting));

        let serving = Serving::of(&replicas);
        // A server's ranks wait for each other only within their replica, which has a path of its own.
        comparison
            .critical_path
            .retain(|segment| !serving_ranks.contains(summaries[segment.rank_index].rank.rank.into()));
        let mut has_peers = !replicas.is_empty();
        for replica in &replicas {
            let within = compare_within(*replica);
            has_peers &=
                within.replay.is_some_and(|replay| replay.trusted) && within.wait_for_absent_ranks.is_none();
            let path = path_among(within.critical_path, replica.ranks, summaries);
            comparison.critical_path.extend(path);
            findings.extend(within.findings.into_iter().filter_map(serving::adapt));
        }
        findings.extend(
            serving
                .iter()
                .flat_map(|serving| serving::findings(serving, &replicas)),
        );
        serving::drop_explained(&mut findings);
        sort_findings(&mut findings);
        let verdict = match &serving {
            Some(serving) if is_server(summaries) => Verdict::of_server(serving, has_peers, &findings),
            _ => Verdict::of(summaries, &comparison, &waiting, &findings),
        };
        let stage_count = comparison
            .pipeline
            .as_ref()
            .and_then(|pipeline| pipeline.stage_count);
        let report = Self {
            verdict,
            serving,
            rl: None,
            shape: Shape::of(summaries, &comparison.stages, stage_count, &comparison.transfers),
            findings,
            replay: comparison.replay,
            critical_path: comparison.critical_path,
            pipeline: comparison.pipeline,
            transfers: comparison.transfers,
            communicators: ranks::communicators(summaries, &matching.collectives),
            waiting,
            lateness: comparison.lateness,
            groups: comparison.groups,
            stages: comparison.stages,
        };
        match rl {
            Some(rl) => report.with_rl(rl, summaries),
            None => report,
        }
    }

    fn of_totals(summaries: &[RankSummary]) -> Self {
        let RankComparison { groups, stages, .. } = RankComparison::of_none(summaries);
        let mut comparison = TotalsComparison::of(summaries);
        sort_findings(&mut comparison.findings);
        let stage_count = stages
            .iter()
            .max()
            .copied()
            .flatten()
            .map(|last| last.saturating_add(1));
        Self {
            verdict: Verdict::of_totals(summaries, &comparison),
            findings: comparison.findings,
            replay: None,
            critical_path: Vec::new(),
            pipeline: None,
            transfers: Vec::new(),
            communicators: Vec::new(),
            waiting: vec![Waiting::default(); summaries.len()],
            lateness: comparison.lateness,
            shape: Shape {
                matrix: Matrix::of_totals(summaries),
                ..Shape::of(summaries, &stages, stage_count, &[])
            },
            groups,
            stages,
            serving: None,
            rl: None,
        }
    }

    /// Completes a report whose findings so far are those on the servers that generate.
    fn with_rl(mut self, rl: ReinforcementLearning, summaries: &[RankSummary]) -> Self {
        let updates = rl::updates(summaries);
        let of_updates = Self::of(&updates);
        for (place, update) in updates.iter().enumerate() {
            let is_same = |summary: &RankSummary| summary.rank.rank == update.rank.rank;
            if let Some(index) = summaries.iter().position(is_same) {
                self.lateness[index].clone_from(&of_updates.lateness[place]);
                self.stages[index] = of_updates.stages[place];
            }
        }
        let path = path_among(of_updates.critical_path, &updates, summaries);
        self.critical_path.extend(path);
        let mut findings = rl::findings(&rl, summaries, self.findings, of_updates.findings);
        sort_findings(&mut findings);
        Self {
            verdict: Verdict::of_rl(&rl, &of_updates.verdict, &findings),
            findings,
            transfers: of_updates.transfers,
            shape: Shape {
                mfu: self.shape.mfu,
                ..of_updates.shape
            },
            rl: Some(rl),
            ..self
        }
    }

    /// The ranks that a finding calls slow.
    pub fn slow_ranks(&self) -> RangeSet {
        slow_rank_set(&self.findings)
    }
}

/// Whether the ranks are known only from msprof-analyze's summary.
pub(crate) fn has_only_totals(summaries: &[RankSummary]) -> bool {
    summaries
        .iter()
        .any(|captured| captured.rank.cluster_totals().is_some())
}

/// Whether all ranks run an inference engine.
pub(crate) fn is_server(summaries: &[RankSummary]) -> bool {
    !summaries.is_empty() && summaries.iter().all(|rank| rank.rank.serving_engine.is_some())
}

/// Only the ranks of one replica do the same work in a step, so only they can be compared.
fn compare_within(replica: Replica) -> RankComparison {
    /// A server's steps are so short that a few of them show mostly noise.
    const MIN_STEPS: usize = 20;

    if replica.ranks.len() < 2 || replica.steps().len() < MIN_STEPS {
        return RankComparison::default();
    }
    let matching = Matching::of(replica.ranks);
    let waiting = ranks::waiting_by_rank(replica.ranks, &matching.collectives);
    RankComparison::of(replica.ranks, &matching, &waiting)
}

/// Turns a path through some ranks into one that counts its ranks among all.
fn path_among(path: Vec<PathSegment>, some: &[RankSummary], all: &[RankSummary]) -> Vec<PathSegment> {
    let mut indices = BTreeMap::new();
    let among_all = |segment: PathSegment| {
        let rank = &some[segment.rank_index].rank;
        let is_same = |other: &RankSummary| other.rank.rank == rank.rank && other.rank.pid == rank.pid;
        let index = indices
            .entry(segment.rank_index)
            .or_insert_with(|| all.iter().position(is_same));
        index.map(|rank_index| PathSegment {
            rank_index,
            ..segment
        })
    };
    path.into_iter().filter_map(among_all).collect()
}

/// Sorts the findings, and the ranks of each.
fn sort_findings(findings: &mut [Finding]) {
    findings.sort_by_key(|finding| {
        Reverse((
            finding.kind.compares_ranks(),
            finding.kind.is_about_single_steps(),
            finding.cost,
        ))
    });
    for finding in findings {
        finding.ranks.sort_unstable();
        finding.ranks.dedup();
    }
}
