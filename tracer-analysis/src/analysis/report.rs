//! The report on a capture, made from the summaries of its ranks.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::finding::{Finding, FindingKind, slow_rank_set};
use super::ranks::{self, Communicator, RankComparison, Waiting};
use super::rules;
use super::shape::Shape;
use super::summary::RankSummary;
use super::verdict::SlowRankVerdict;
use crate::model::{RangeSet, Time};

/// Everything that the analysis says about one capture.
///
/// `waiting`, `lateness` and `groups` have one entry for each rank, in the order of the summaries.
pub struct Report {
    /// The answer to the question which rank is slow.
    pub verdict: SlowRankVerdict,
    /// The findings. Slow ranks are first, because they delay all others. Findings about single steps are next, and
    /// the rest follow by falling cost.
    pub findings: Vec<Finding>,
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
}

impl Report {
    /// Analyses the summaries of all ranks of a capture.
    pub fn of(summaries: &[RankSummary]) -> Self {
        let comparison = RankComparison::of(summaries);
        let mut findings = comparison.findings();
        findings.extend(rules::findings(
            summaries,
            &comparison.matched,
            &comparison.waiting,
        ));
        sort_findings(&mut findings);

        let mut groups = vec![0; summaries.len()];
        for (group, indices) in comparison.peer_groups.iter().enumerate() {
            for &index in indices {
                groups[index] = group;
            }
        }
        let lateness = comparison
            .lateness
            .iter()
            .map(|steps| {
                steps
                    .iter()
                    .map(|(&step, lateness)| (step, lateness.delay))
                    .collect()
            })
            .collect();
        let stages: Vec<Option<u32>> = summaries
            .iter()
            .map(|captured| captured.rank.imported.as_ref()?.stage)
            .collect();
        Self {
            shape: Shape::of(summaries, &stages, None, &[]),
            verdict: SlowRankVerdict::of(&comparison, &findings),
            findings,
            communicators: ranks::communicators(summaries, &comparison.matched),
            waiting: comparison.waiting,
            lateness,
            groups,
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
        let is_slow_rank = finding.kind == FindingKind::SlowRank;
        Reverse((is_slow_rank, finding.kind.is_about_single_steps(), finding.cost))
    });
    for finding in findings {
        finding.ranks.sort_unstable();
        finding.ranks.dedup();
    }
}
