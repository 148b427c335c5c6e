//! The rules that look at one rank at a time. What a rule finds on several ranks becomes one finding.
//!
//! To add a finding, add a variant to [`FindingKind`], write its rule in the file for its topic, and list the rule in
//! that file's `RULES`. Then add its case to `analysis/tests/thresholds.rs`, and its row to docs/report.md.

mod communication;
mod device;
mod environment;
mod extra_time;
mod host;
mod idle;
mod kernels;
mod memory;
mod overlap;
mod rank_view;
mod start_up;
mod steps;
mod system;
mod transfers;

use std::collections::BTreeMap;

use self::rank_view::{CollectiveView, RankView, Rule};
use super::finding::{Finding, FindingKind};
use super::matching::MatchedCollective;
use super::ranks::Waiting;
use super::serving;
use super::summary::RankSummary;

/// All rules. Findings of equal cost are reported in this order.
const RULES: [&[Rule]; 11] = [
    memory::RULES,
    start_up::RULES,
    steps::RULES,
    idle::RULES,
    host::RULES,
    device::RULES,
    kernels::RULES,
    overlap::RULES,
    communication::RULES,
    system::RULES,
    environment::RULES,
];

/// Applies every rule to every rank. `waiting` has one entry for each rank.
pub(super) fn findings(
    ranks: &[RankSummary],
    collectives: &[MatchedCollective],
    waiting: &[Waiting],
) -> Vec<Finding> {
    let mut collectives_by_rank = vec![Vec::new(); ranks.len()];
    for collective in collectives {
        for member in &collective.members {
            let last = if collective.is_shared() {
                collective.shortest()
            } else {
                member.record
            };
            let shortest = last.duration;
            collectives_by_rank[member.rank_index].push(CollectiveView {
                record: member.record,
                shortest,
            });
        }
    }
    // In reinforcement learning, a rank that does not serve waits for the other roles during much of each step.
    let is_rl = ranks.iter().any(|rank| rank.rank.has_rl_steps);
    let views: Vec<RankView> = collectives_by_rank
        .into_iter()
        .enumerate()
        .filter(|(index, _)| !is_rl || ranks[*index].rank.serving_engine.is_some())
        .filter_map(|(index, collectives)| RankView::new(&ranks[index], &waiting[index], collectives))
        .collect();

    let mut findings = Vec::new();
    for rule in RULES.into_iter().flatten() {
        // One rule can find different kinds on different ranks.
        let mut by_kind: BTreeMap<FindingKind, Vec<Finding>> = BTreeMap::new();
        for view in &views {
            let found = match view.rank.serving_engine {
                Some(_) => rule(view).and_then(serving::adapt),
                None => rule(view),
            };
            if let Some(finding) = found {
                let finding = finding.on_rank(view.rank.rank).with_share_of(view.step.period());
                by_kind.entry(finding.kind).or_default().push(finding);
            }
        }
        findings.extend(by_kind.into_values().filter_map(Finding::merged));
    }
    findings
}
