//! A report's answer to the question which rank is slow.

use serde::Serialize;

use super::breakdown::Breakdown;
use super::finding::{Finding, FindingKind, slow_rank_set};
use super::lone_rank::LoneRank;
use super::ranks::{self, RankComparison};
use super::statistics::share;
use crate::model::Time;
use crate::model::quantity::{percent, time};

/// If every rank waits for more than this share of a step with no explanation, the slow rank may not be in the capture.
const MAX_UNEXPLAINED_SHARE: f64 = 0.1;

/// The answer to the question which rank is slow.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SlowRankVerdict {
    /// The answer, for programs.
    pub kind: VerdictKind,
    /// The answer as a sentence.
    pub text: String,
}

/// The kinds of verdict. JSON holds their names in snake case, so a variant is never renamed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display, strum::EnumIter)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum VerdictKind {
    /// The other ranks wait for one or more slow ranks.
    SlowRank,
    /// The ranks could be compared, and none is slow.
    Nobody,
    /// No rank is slower than the others, but every rank is host-bound.
    HostBound,
    /// The ranks could not be compared, or the one that they wait for may be missing from the capture.
    NotEnoughData,
}

impl SlowRankVerdict {
    pub(super) fn of(comparison: &RankComparison, findings: &[Finding]) -> Self {
        let slow = slow_rank_set(findings);
        if !slow.is_empty() {
            let text = match slow.count() {
                1 => format!("Rank {slow} is slow."),
                _ => format!("Ranks {slow} are slow."),
            };
            return Self {
                kind: VerdictKind::SlowRank,
                text,
            };
        }

        let mean_steps: Vec<Breakdown> = comparison
            .ranks
            .iter()
            .filter_map(|rank| rank.summary.mean())
            .collect();
        if let [only] = comparison.ranks {
            let waited = wait_for_absent_rank(comparison, &mean_steps);
            let LoneRank { is_host_bound, text } = LoneRank::of(only, findings, waited);
            let kind = if is_host_bound {
                VerdictKind::HostBound
            } else {
                VerdictKind::NotEnoughData
            };
            return Self { kind, text };
        }
        if let Some(reason) = missing_data(comparison, &mean_steps) {
            return Self {
                kind: VerdictKind::NotEnoughData,
                text: format!("Not enough data to name a slow rank: {reason}."),
            };
        }

        let captured = comparison.ranks.len();
        let compared = comparison.compared_count();
        let total = ranks::larger_world_size(comparison.ranks).map_or(captured, |size| size as usize);
        let among = if compared < total {
            format!(" among the {compared} of {total} that could be compared")
        } else {
            String::new()
        };
        let are_all_host_bound = findings
            .iter()
            .any(|finding| finding.kind == FindingKind::HostBound && finding.ranks.len() == captured);
        if are_all_host_bound && let Some(idle_share) = min_idle_share(&mean_steps) {
            return Self {
                kind: VerdictKind::HostBound,
                text: format!(
                    "No slow rank{among}: every rank is host-bound, with its device idle {} of the time or more.",
                    percent(idle_share)
                ),
            };
        }
        Self {
            kind: VerdictKind::Nobody,
            text: format!("No slow rank{among}: nobody holds the others up by 5% of a step."),
        }
    }
}

/// Why the capture cannot show a slow rank, if it cannot.
fn missing_data(comparison: &RankComparison, mean_steps: &[Breakdown]) -> Option<String> {
    let rank_count = comparison.ranks.len();
    if mean_steps.iter().all(|step| step.computing.is_none()) {
        let mut reason = String::from("the capture has no kernels or collectives");
        if ranks::can_compare_hosts(comparison.ranks) {
            reason += ", and no rank's host is slower than the others'";
        }
        Some(reason)
    } else if let Some(waited) = wait_for_absent_rank(comparison, mean_steps) {
        Some(format!(
            "every rank here spends {} or more in collectives with no data moving, \
             so the one that they wait for may not have been captured",
            time(waited)
        ))
    } else if comparison.compared_count() > 0 {
        None
    } else if comparison.peer_groups.len() == rank_count {
        Some("each rank here is of another pipeline stage".into())
    } else {
        Some("no two like ranks share a collective in a step that was recorded whole".into())
    }
}

/// The time for which every rank waits with no explanation, if it is long and the job may have more ranks.
fn wait_for_absent_rank(comparison: &RankComparison, mean_steps: &[Breakdown]) -> Option<Time> {
    let may_lack_ranks = ranks::larger_world_size(comparison.ranks).is_some()
        || comparison
            .ranks
            .iter()
            .any(|captured| captured.rank.world_size.is_none());
    let step_time = mean_steps.iter().map(Breakdown::period).max().unwrap_or(0);
    let unexplained = comparison
        .waiting
        .iter()
        .map(|waiting| waiting.unexplained)
        .min()?;
    (may_lack_ranks && share(unexplained, step_time) > MAX_UNEXPLAINED_SHARE).then_some(unexplained)
}

/// The idle share of the least idle rank, if that of every rank is known.
fn min_idle_share(mean_steps: &[Breakdown]) -> Option<f64> {
    let shares: Option<Vec<f64>> = mean_steps
        .iter()
        .map(|step| Some(share(step.idle?, step.period())))
        .collect();
    shares?.into_iter().reduce(f64::min)
}
