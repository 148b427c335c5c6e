//! Sums up the steps of one rank's inference engine into the metrics of an interval.

use std::collections::BTreeMap;

use strum::IntoEnumIterator;
use tracer_analysis::analysis::{Breakdown, EngineStep, percentile};
use tracer_analysis::model::metrics::{BatchMetrics, PhaseMetrics, ServingMetrics};
use tracer_analysis::model::serving::{self, BatchKind, EnginePhase};
use tracer_analysis::model::{MICROSECOND, StepData, Time};

/// The totals of one rank's engine in the current interval.
#[derive(Default)]
pub(super) struct ServingMeter {
    metrics: ServingMetrics,
    step_times: BTreeMap<BatchKind, Vec<Time>>,
}

pub(super) fn microseconds(time: Time) -> f64 {
    time as f64 / MICROSECOND as f64
}

/// Adds a value to a sum that is unknown until it has one.
fn add_known<T: std::ops::AddAssign + Default>(sum: &mut Option<T>, value: Option<T>) {
    if let Some(value) = value {
        *sum.get_or_insert_default() += value;
    }
}

impl ServingMeter {
    /// Adds a step or a wait for work. Anything else is ignored.
    pub fn add(&mut self, data: &StepData, breakdown: &Breakdown) {
        self.metrics.waiting_us += microseconds(serving::waiting_time(data));
        let Some(step) = EngineStep::of(data, breakdown) else {
            return;
        };
        self.step_times
            .entry(step.batch.kind)
            .or_default()
            .push(step.duration);
        let batches = self.metrics.batches.entry(step.batch.kind).or_default();
        add_known(&mut batches.requests, step.batch.requests.map(u64::from));
        add_known(&mut batches.tokens, step.batch.tokens.map(u64::from));
        add_known(&mut batches.graph_steps, step.replays_graph.map(u64::from));
        for phase in EnginePhase::iter() {
            let total: &mut PhaseMetrics = self.metrics.phases.entry(phase).or_default();
            total.host_us += microseconds(step.on_host[phase as usize]);
            let device_idle = step.device_idle.map(|idle| microseconds(idle[phase as usize]));
            add_known(&mut total.device_idle_us, device_idle);
        }
        let experts = step.computing.map(|_| microseconds(step.expert_time()));
        add_known(&mut self.metrics.experts_us, experts);
    }

    /// `idle` says that the engine has had no request for a while.
    pub fn into_metrics(mut self, idle: bool) -> ServingMetrics {
        for (kind, mut times) in self.step_times {
            times.sort_unstable();
            let batches = self.metrics.batches.entry(kind).or_default();
            *batches = BatchMetrics {
                steps: times.len() as u64,
                total_us: microseconds(times.iter().sum()),
                median_us: percentile(&times, 50).map_or(0.0, microseconds),
                p99_us: percentile(&times, 99).map_or(0.0, microseconds),
                ..*batches
            };
        }
        ServingMetrics { idle, ..self.metrics }
    }
}
