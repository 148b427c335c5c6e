//! Finds how much later than its peers each rank is in each step.
//!
//! All ranks take the same time for a step. So the rank with the least exposed communication has the most work of its
//! own. That holds across communicators: a rank that is late in one because it waited in another has waited as long as
//! any other rank.
//!
//! Fused kernels count as exposed communication here. They compute the same on all peers, so only their waiting differs.

use std::collections::{BTreeMap, BTreeSet};

use crate::analysis::breakdown::Breakdown;
use crate::analysis::statistics::{lower_median, median};
use crate::analysis::summary::RankSummary;
use crate::model::Time;

/// A rank's lateness by step. The key `None` stands for the whole of a capture that has no aligned steps.
pub(in crate::analysis) type LatenessByStep = BTreeMap<Option<u64>, Lateness>;

/// How late one rank is in one step.
#[derive(Clone, Copy)]
pub(in crate::analysis) struct Lateness {
    /// How much less exposed communication it has than its median peer.
    pub delay: Time,
    /// The median distance of the peers from their median.
    pub spread: Time,
}

/// One rank's exposed communication in one step.
struct ExposedTime {
    rank_index: usize,
    step: Option<u64>,
    time: Time,
}

/// The lateness of each rank. It is empty for a rank that has no peer.
pub(super) fn lateness(ranks: &[RankSummary], peer_groups: &[Vec<usize>]) -> Vec<LatenessByStep> {
    // One rank often saves for all, so a step is left out for every rank if any rank evaluates or saves in it.
    let excluded_steps: BTreeSet<u64> = ranks
        .iter()
        .flat_map(|rank| &rank.summary.steps)
        .filter(|step| step.phases.evaluates_or_saves())
        .filter_map(|step| step.step)
        .collect();

    let mut by_rank = vec![LatenessByStep::new(); ranks.len()];
    for group in peer_groups {
        let mut by_step: BTreeMap<Option<u64>, Vec<ExposedTime>> = BTreeMap::new();
        for exposed in group.iter().flat_map(|&index| exposed_times(ranks, index)) {
            if exposed.step.is_none_or(|step| !excluded_steps.contains(&step)) {
                by_step.entry(exposed.step).or_default().push(exposed);
            }
        }
        for peers in by_step.values().filter(|peers| peers.len() > 1) {
            let usual = median(peers.iter().map(|peer| peer.time)).unwrap_or(0);
            let spread = lower_median(peers.iter().map(|peer| (usual - peer.time).abs())).unwrap_or(0);
            for peer in peers {
                let delay = usual - peer.time;
                by_rank[peer.rank_index].insert(peer.step, Lateness { delay, spread });
            }
        }
    }
    by_rank
}

/// A rank's exposed communication in each step whose data can be trusted.
fn exposed_times(ranks: &[RankSummary], rank_index: usize) -> Vec<ExposedTime> {
    let RankSummary { rank, summary } = &ranks[rank_index];
    // If up to 1% of a step's kernels are missing, its times change little.
    let max_missing = summary.kernels / 100 / summary.steps.len().max(1) as u64;
    let exposed_time = |step: &Breakdown| {
        let time = step.exposed_or_fused()?;
        (step.missing_device_records <= max_missing).then_some(ExposedTime {
            rank_index,
            step: step.step,
            time,
        })
    };
    if summary.has_whole_steps() && !rank.has_own_steps {
        summary.whole_steps().filter_map(exposed_time).collect()
    } else {
        summary.mean().iter().filter_map(exposed_time).collect()
    }
}
