//! Compares the time that the ranks' experts compute.
//!
//! In each layer, all ranks wait for the one whose experts got most tokens. So the kernels are compared one by one, and
//! not by their totals, in which a different rank for each layer would look even.

use serde::Serialize;

use super::replica::step_during;
use crate::analysis::microseconds::microseconds;
use crate::analysis::statistics::{saturating_sum, share};
use crate::analysis::summary::{EngineStep, RankSummary};
use crate::model::Time;

/// The load of the ranks' experts, in the mean of the steps that the ranks ran together.
#[derive(Clone, Debug, Serialize)]
pub struct ExpertLoad {
    /// The time of each rank's experts.
    pub ranks: Vec<RankExperts>,
    /// The time of the busiest rank of each kernel, divided by the time of the mean rank.
    pub imbalance: f64,
    /// What a step would save if all ranks had the mean load.
    #[serde(rename = "cost_us", serialize_with = "microseconds")]
    pub cost: Time,
    /// The length of that step.
    #[serde(skip)]
    pub(super) step: Time,
}

/// The load of one rank's experts.
#[derive(Clone, Debug, Serialize)]
pub struct RankExperts {
    /// The rank.
    pub rank: u32,
    /// The time of its experts' kernels in a step.
    #[serde(rename = "time_us", serialize_with = "microseconds")]
    pub time: Time,
    /// The time of its other computing kernels.
    #[serde(skip)]
    pub(super) other_time: Time,
}

impl ExpertLoad {
    /// Returns `None` unless several ranks have experts, and run most of their steps together.
    pub(super) fn of(ranks: &[&RankSummary]) -> Option<Self> {
        let has_experts = |step: &&EngineStep| !step.expert_kernels.is_empty();
        let first = ranks.first().filter(|_| ranks.len() > 1)?;
        let candidates: Vec<&EngineStep> = first.summary.engine.steps.iter().filter(has_experts).collect();
        let rounds: Vec<Vec<&EngineStep>> = candidates
            .iter()
            .filter_map(|step| steps_with(step, ranks))
            .collect();
        if rounds.is_empty() || 2 * rounds.len() < candidates.len() {
            return None;
        }

        let mut busiest = 0;
        for round in &rounds {
            for kernel in 0..round[0].expert_kernels.len() {
                let longest = round.iter().map(|step| step.expert_kernels[kernel]).max();
                busiest += Time::from(longest.unwrap_or(0));
            }
        }
        let round_count = rounds.len() as Time;
        let mean_of = |rank: usize, time_of: fn(&EngineStep) -> Time| {
            saturating_sum(rounds.iter().map(|round| time_of(round[rank]))) / round_count
        };
        let by_rank: Vec<RankExperts> = (0..ranks.len())
            .map(|index| RankExperts {
                rank: ranks[index].rank.rank,
                time: mean_of(index, EngineStep::expert_time),
                other_time: mean_of(index, |step| step.computing.unwrap_or(0) - step.expert_time()),
            })
            .collect();
        let even = saturating_sum(by_rank.iter().map(|rank| rank.time)) / ranks.len() as Time;
        Some(Self {
            imbalance: share(busiest / round_count, even),
            cost: (busiest / round_count - even).max(0),
            step: mean_of(0, |step| step.duration),
            ranks: by_rank,
        })
    }
}

/// Each rank's step that ends together with `step` and has as many expert kernels, if all ranks have one.
fn steps_with<'a>(step: &EngineStep, ranks: &[&'a RankSummary]) -> Option<Vec<&'a EngineStep>> {
    let slack = (step.span.1 - step.span.0) / 4;
    let is_alike = |other: &&EngineStep| {
        other.expert_kernels.len() == step.expert_kernels.len() && (other.span.1 - step.span.1).abs() <= slack
    };
    ranks
        .iter()
        .map(|rank| step_during(rank, step).filter(is_alike))
        .collect()
}
