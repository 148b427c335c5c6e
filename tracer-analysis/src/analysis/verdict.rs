//! A report's answer to the question what holds the job up.

use serde::Serialize;

use super::breakdown::Breakdown;
use super::finding::{Finding, FindingKind};
use super::lone_rank::LoneRank;
use super::membership::Membership;
use super::ranks::{self, MAX_UNEXPLAINED_SHARE, RankComparison, TotalsComparison, Waiting};
use super::rl::ReinforcementLearning;
use super::serving::Serving;
use super::statistics::share;
use super::summary::RankSummary;
use crate::model::language::{phrase, tr};
use crate::model::quantity::{percent, time};
use crate::model::text::shorten;
use crate::model::{RangeSet, Time};

const MAX_RANK_LIST_WIDTH: usize = 48;

/// The answer to the question what holds the job up.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Verdict {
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
    /// The work is spread unevenly: over the stages of a pipeline, or over other ranks in each step.
    Imbalance,
    /// A collective or a link is slow, and no rank is late.
    SlowCommunication,
    /// The ranks could be compared, and none is slow.
    Nobody,
    /// No rank is slower than the others, but every rank is host-bound.
    HostBound,
    /// The ranks could not be compared, or the one that they wait for may be missing from the capture.
    NotEnoughData,
    /// The job is a server, and had no request.
    Idle,
}

impl Verdict {
    /// `findings` are in the order of the report.
    pub(super) fn of(
        ranks: &[RankSummary],
        comparison: &RankComparison,
        waiting: &[Waiting],
        findings: &[Finding],
    ) -> Self {
        if let Some(verdict) = Self::of_costliest(findings) {
            return verdict;
        }
        let mean_steps: Vec<Breakdown> = ranks.iter().filter_map(|rank| rank.summary.mean()).collect();
        let membership = Membership::of(&Vec::from_iter(ranks), ranks.len());
        let waited = time_without_transit(&membership, waiting, &mean_steps);
        if let [only] = ranks {
            let LoneRank { is_host_bound, text } = LoneRank::of(only, findings, waited);
            let kind = if is_host_bound {
                VerdictKind::HostBound
            } else {
                VerdictKind::NotEnoughData
            };
            return Self { kind, text };
        }
        if let Some(reason) = missing_data(ranks, comparison, waited, &mean_steps) {
            return Self {
                kind: VerdictKind::NotEnoughData,
                text: tr!("Not enough data to name a slow rank: {reason}.", reason),
            };
        }

        let compared = comparison.compared_count;
        let total = membership
            .larger_world_size
            .map_or(ranks.len(), |size| size as usize);
        let among = if compared < total {
            tr!(
                " among the {compared} of {total} that could be compared",
                compared,
                total
            )
        } else {
            String::new()
        };
        let are_all_host_bound = findings
            .iter()
            .any(|finding| finding.kind == FindingKind::HostBound && finding.ranks.len() == ranks.len());
        if are_all_host_bound && let Some(idle_share) = min_idle_share(&mean_steps) {
            return Self {
                kind: VerdictKind::HostBound,
                text: tr!(
                    "No slow rank{among}: every rank is host-bound, with its device idle {percent} of the time or more.",
                    among,
                    percent = percent(idle_share)
                ),
            };
        }
        Self {
            kind: VerdictKind::Nobody,
            text: tr!(
                "No slow rank{among}: nobody holds the others up by 5% of a step.",
                among
            ),
        }
    }

    /// The verdict on msprof-analyze's summary.
    pub(super) fn of_totals(ranks: &[RankSummary], comparison: &TotalsComparison) -> Self {
        if let Some(verdict) = Self::of_costliest(&comparison.findings) {
            return verdict;
        }
        let world_size = ranks
            .iter()
            .filter_map(|captured| captured.rank.world_size)
            .max()
            .unwrap_or(0);
        let reason = if comparison.lacks_stages {
            phrase("the ranks form a pipeline, and the summary does not say which stage each is in").into()
        } else if comparison.compared_count == 0 {
            phrase("no two ranks of the summary do the same work").into()
        } else if ranks.len() < world_size as usize {
            tr!(
                "only {count} of the job's {world_size} ranks are here, and none of these is slow",
                count = ranks.len(),
                world_size
            )
        } else {
            return Self {
                kind: VerdictKind::Nobody,
                text: phrase(
                    "No slow rank: by the totals of its steps, nobody holds the others up by 5% of a step.",
                )
                .into(),
            };
        };
        Self {
            kind: VerdictKind::NotEnoughData,
            text: tr!("Not enough data to name a slow rank: {reason}.", reason),
        }
    }

    /// The verdict on a job that only serves. `has_peers` says that the ranks of a replica could be compared.
    pub(super) fn of_server(serving: &Serving, has_peers: bool, findings: &[Finding]) -> Self {
        let description = serving.describe();
        if let Some(Self { kind, text }) = Self::of_costliest(findings) {
            let text = format!("{text} {description}");
            return Self { kind, text };
        }
        let is_host_bound = findings
            .iter()
            .any(|finding| finding.kind == FindingKind::HostBound);
        let (kind, ending) = if serving.is_idle {
            (VerdictKind::Idle, "")
        } else if is_host_bound {
            (VerdictKind::HostBound, phrase(" It is host-bound."))
        } else if has_peers {
            (VerdictKind::Nobody, phrase(" No rank is slow."))
        } else {
            (VerdictKind::NotEnoughData, "")
        };
        Self {
            kind,
            text: description + ending,
        }
    }

    /// The verdict on reinforcement learning. `of_updates` is the one on its updates alone.
    pub(super) fn of_rl(rl: &ReinforcementLearning, of_updates: &Self, findings: &[Finding]) -> Self {
        let (kind, opening) = match (Self::of_costliest(findings), of_updates.kind) {
            (Some(Self { kind, text }), _) => (kind, text + " "),
            (None, VerdictKind::NotEnoughData) => (VerdictKind::NotEnoughData, String::new()),
            (None, _) => (
                VerdictKind::Nobody,
                phrase("No rank is slow in the update. ").into(),
            ),
        };
        Self {
            kind,
            text: opening + &rl.describe(),
        }
    }

    /// The verdict of the first finding, if that compares ranks.
    fn of_costliest(findings: &[Finding]) -> Option<Self> {
        let first = findings.first()?;
        let same_kind = findings.iter().filter(|finding| finding.kind == first.kind);
        let ranks = RangeSet::of_ranks(same_kind.flat_map(|finding| finding.ranks.iter().copied()));
        let list = shorten(&ranks.to_string(), MAX_RANK_LIST_WIDTH);
        let verdict = |kind, text: &str| {
            Some(Self {
                kind,
                text: text.into(),
            })
        };
        match first.kind {
            FindingKind::SlowRank if ranks.count() == 1 => {
                verdict(VerdictKind::SlowRank, &tr!("Rank {list} is slow.", list))
            }
            FindingKind::SlowRank => verdict(VerdictKind::SlowRank, &tr!("Ranks {list} are slow.", list)),
            FindingKind::UnevenStages => verdict(
                VerdictKind::Imbalance,
                phrase("The pipeline's stages are uneven."),
            ),
            FindingKind::MovingStraggler => verdict(
                VerdictKind::Imbalance,
                phrase("No rank is always slow, but the ranks take turns to hold the job up."),
            ),
            FindingKind::UnevenReplicas | FindingKind::UnevenExperts => {
                verdict(VerdictKind::Imbalance, phrase("The ranks are unevenly loaded."))
            }
            FindingKind::GenerationTail => verdict(
                VerdictKind::Imbalance,
                phrase("The ranks' generations are uneven."),
            ),
            FindingKind::SlowCollective => verdict(
                VerdictKind::SlowCommunication,
                phrase("No rank is late, but one collective is slow."),
            ),
            FindingKind::SlowLink => verdict(
                VerdictKind::SlowCommunication,
                phrase("No rank is late, but a link is slow."),
            ),
            _ => None,
        }
    }
}

/// Why the capture cannot show what holds the job up, if it cannot.
fn missing_data(
    ranks: &[RankSummary],
    comparison: &RankComparison,
    waited: Option<Time>,
    mean_steps: &[Breakdown],
) -> Option<String> {
    if mean_steps.iter().all(|step| step.computing.is_none()) {
        let mut reason = String::from(phrase("the capture has no kernels or collectives"));
        if ranks::can_compare_hosts(ranks) {
            reason += phrase(", and no rank's host is slower than the others'");
        }
        Some(reason)
    } else if let Some(reason) = &comparison.wait_for_absent_ranks {
        Some(reason.clone())
    } else if let Some(waited) = waited {
        Some(tr!(
            "every rank here spends {time} or more in collectives with no data moving, \
             so the one that they wait for may not have been captured",
            time = time(waited)
        ))
    } else if comparison.compared_count == 0 {
        Some(phrase("no two ranks share a collective in a step that was recorded whole").into())
    } else if comparison.replay.as_ref().is_some_and(|replay| !replay.trusted) {
        Some(phrase("the ranks' collectives do not fit together, so the step cannot be replayed").into())
    } else {
        None
    }
}

/// The time for which every rank is in collectives that move no data, if it is long and the job may have more ranks.
fn time_without_transit(
    membership: &Membership,
    waiting: &[Waiting],
    mean_steps: &[Breakdown],
) -> Option<Time> {
    let may_lack_ranks = membership.larger_world_size.is_some() || !membership.knows_world_size;
    let step_time = mean_steps.iter().map(Breakdown::period).max().unwrap_or(0);
    let unexplained = waiting.iter().map(|waiting| waiting.unexplained).min()?;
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
