//! The report on a capture, made from the summaries of its ranks.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::finding::{Finding, slow_rank_set};
use super::matching::Matching;
use super::ranks::{self, Communicator, PairTransfers, Pipeline, RankComparison, ReplayResult, Waiting};
use super::rules;
use super::shape::Shape;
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
}

impl Report {
    /// Analyses the summaries of all ranks of a capture.
    pub fn of(summaries: &[RankSummary]) -> Self {
        let matching = Matching::of(summaries);
        let waiting = ranks::waiting_by_rank(summaries, &matching.collectives);
        let mut comparison = RankComparison::of(summaries, &matching, &waiting);
        let mut findings = std::mem::take(&mut comparison.findings);
        findings.extend(rules::findings(summaries, &matching.collectives, &waiting));
        sort_findings(&mut findings);
        let stage_count = comparison
            .pipeline
            .as_ref()
            .and_then(|pipeline| pipeline.stage_count);
        Self {
            verdict: Verdict::of(summaries, &comparison, &waiting, &findings),
            shape: Shape::of(summaries, &comparison.stages, stage_count, &comparison.transfers),
            findings,
            replay: comparison.replay,
            pipeline: comparison.pipeline,
            transfers: comparison.transfers,
            communicators: ranks::communicators(summaries, &matching.collectives),
            waiting,
            lateness: comparison.lateness,
            groups: comparison.groups,
            stages: comparison.stages,
        }
    }

    /// The ranks that a finding calls slow.
    pub fn slow_ranks(&self) -> RangeSet {
        slow_rank_set(&self.findings)
    }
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
