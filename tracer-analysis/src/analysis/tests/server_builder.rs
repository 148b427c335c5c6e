//! Builds the steps and ranks of servers for tests. All times are in milliseconds.

use super::builder::{StepBuilder, milliseconds, rank, step};
use crate::analysis::RankSummary;
use crate::model::serving::{Batch, BatchKind, EnginePhase};
use crate::model::{Category, Role};

/// A step of an engine. Its device is idle until the forward pass, computes in it, and is idle again in sampling.
#[derive(Clone, Copy)]
pub struct ServerStep {
    pub kind: BatchKind,
    pub requests: u32,
    pub scheduling: f64,
    pub preparing: f64,
    /// The part of the forward pass before the first launch.
    pub launching: f64,
    pub computing: f64,
    pub experts: f64,
    pub communication: f64,
    pub sampling: f64,
    pub replays_graph: bool,
}

/// A step of 10 ms in which the device always computes.
pub const DECODE: ServerStep = ServerStep {
    kind: BatchKind::Decode,
    requests: 8,
    scheduling: 0.0,
    preparing: 0.0,
    launching: 0.0,
    computing: 10.0,
    experts: 0.0,
    communication: 0.0,
    sampling: 0.0,
    replays_graph: true,
};

impl ServerStep {
    fn build(self) -> StepBuilder {
        let prepared = self.scheduling + self.preparing;
        let launched = prepared + self.launching;
        let computed = launched + self.computing;
        let routed = computed + self.experts;
        let reduced = routed + self.communication;
        let end = reduced + self.sampling;
        let batch = Batch {
            kind: self.kind,
            requests: Some(self.requests),
            tokens: Some(self.requests),
        };
        let mut built = step(end)
            .launched_kernel("MatMul", launched, computed)
            .with_slices([batch.slice((0, milliseconds(end)))])
            .with_slices(EnginePhase::slices(
                [0.0, self.scheduling, prepared, reduced, end].map(milliseconds),
            ));
        if self.experts > 0.0 {
            built = built.kernel("GroupedMatmul", computed, routed);
        }
        if self.communication > 0.0 {
            built = built.all_reduce("world", routed, reduced);
        }
        if self.replays_graph {
            built = built.on_host(Category::Api, "aclmdlRIExecuteAsync", launched, launched);
        }
        built
    }
}

/// A worker of vLLM in the replica with this index.
pub fn worker(number: u32, replica: u32, steps: impl IntoIterator<Item = ServerStep>) -> RankSummary {
    let mut worker = rank(number, steps.into_iter().map(ServerStep::build));
    worker.rank.serving_engine = Some("vllm".into());
    worker.rank.role = Some(Role {
        position: [("dp".into(), replica)].into(),
        ..Role::default()
    });
    worker
}

/// Twenty steps like [`DECODE`], and then these.
pub fn after_usual_steps(steps: &[ServerStep]) -> Vec<ServerStep> {
    [&[DECODE; 20], steps].concat()
}
