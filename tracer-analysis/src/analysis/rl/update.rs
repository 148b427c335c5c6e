//! Presents the updates of an RL job as a job that only trains.

use crate::analysis::summary::RankSummary;
use crate::model::Rank;

/// The ranks that update the policy, with each update as a step.
pub fn updates(ranks: &[RankSummary]) -> Vec<RankSummary> {
    let of_rank = |RankSummary { rank, summary }: &RankSummary| {
        Some(RankSummary {
            summary: summary.updates.as_deref()?.clone(),
            rank: Rank {
                has_rl_steps: false,
                world_size: rank.role.as_ref().and_then(|role| role.world.size),
                ..rank.clone()
            },
        })
    };
    ranks.iter().filter_map(of_rank).collect()
}
