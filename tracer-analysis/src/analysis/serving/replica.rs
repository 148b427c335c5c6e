//! The groups of ranks that run the same batches.

use crate::analysis::summary::{EngineStep, RankSummary};
use crate::model::Rank;
use crate::model::serving::BatchKind;

/// The ranks that have one data-parallel rank in common. There is at least one.
#[derive(Clone, Copy)]
pub(in crate::analysis) struct Replica<'a> {
    pub ranks: &'a [RankSummary],
}

/// Divides the ranks that serve into replicas. The engines number the ranks of a replica one after another.
pub(in crate::analysis) fn replicas(ranks: &[RankSummary]) -> Vec<Replica<'_>> {
    ranks
        .chunk_by(|a, b| run_same_batches(&a.rank, &b.rank))
        .filter(|ranks| ranks[0].rank.serving_engine.is_some())
        .map(|ranks| Replica { ranks })
        .collect()
}

/// A process with no role is a script that generates by itself.
fn run_same_batches(one: &Rank, other: &Rank) -> bool {
    let Some((role, other_role)) = one.role.as_ref().zip(other.role.as_ref()) else {
        return false;
    };
    one.serving_engine == other.serving_engine
        && role.world.name == other_role.world.name
        && role.position.get("dp") == other_role.position.get("dp")
}

impl<'a> Replica<'a> {
    /// The rank whose steps stand for the replica's. It is the first that has any.
    pub fn leader(self) -> &'a RankSummary {
        let has_steps = |rank: &&RankSummary| !rank.summary.engine.steps.is_empty();
        self.ranks.iter().find(has_steps).unwrap_or(&self.ranks[0])
    }

    pub fn steps(self) -> &'a [EngineStep] {
        &self.leader().summary.engine.steps
    }

    pub fn steps_of_kind(self, kind: BatchKind) -> impl Iterator<Item = &'a EngineStep> + Clone {
        self.steps().iter().filter(move |step| step.batch.kind == kind)
    }

    pub fn rank_numbers(self) -> Vec<u32> {
        self.ranks.iter().map(|rank| rank.rank.rank).collect()
    }
}

/// The step of a rank that is under way on the host in the middle of `other`.
pub(super) fn step_during<'a>(rank: &'a RankSummary, other: &EngineStep) -> Option<&'a EngineStep> {
    let middle = other.span.0.midpoint(other.span.1);
    let steps = &rank.summary.engine.steps;
    let step = steps.get(steps.partition_point(|step| step.span.1 <= middle))?;
    (step.span.0 <= middle).then_some(step)
}
