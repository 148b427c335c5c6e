//! The Prometheus metrics that only the ranks of an inference server have.

use std::collections::BTreeMap;

use tracer_analysis::model::metrics::ServingMetrics;

/// A metric's name after `npu_trace_`, its type and its help.
pub(super) const FAMILIES: [[&str; 3]; 9] = [
    [IDLE, "gauge", "1 if the engine has no request."],
    [WAITING, "counter", "Time in which the engine had no request."],
    [
        STEPS,
        "summary",
        "Step time by the kind of batch; the quantiles are of the last interval with such a step.",
    ],
    [REQUESTS, "counter", "The sum of the steps' numbers of requests."],
    [TOKENS, "counter", "Tokens that the model was given."],
    [GRAPH_STEPS, "counter", "Steps that replayed a graph."],
    [PHASES, "counter", "The host's time in each phase of the steps."],
    [
        PHASES_IDLE,
        "counter",
        "Time in each phase for which the device waited for launches.",
    ],
    [EXPERTS, "counter", "Time in the kernels of the rank's experts."],
];
const IDLE: &str = "server_idle";
const WAITING: &str = "waiting_for_work_seconds_total";
const STEPS: &str = "batch_step_seconds";
const REQUESTS: &str = "batch_requests_total";
const TOKENS: &str = "batch_tokens_total";
const GRAPH_STEPS: &str = "batch_graph_steps_total";
const PHASES: &str = "phase_seconds_total";
const PHASES_IDLE: &str = "phase_device_idle_seconds_total";
const EXPERTS: &str = "experts_seconds_total";

/// One rank's samples of [`FAMILIES`]. A value that has never been known has none.
#[derive(Default)]
pub(super) struct ServingSeries(BTreeMap<SampleName, f64>);

/// What tells one sample of a rank from its others.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct SampleName {
    family: &'static str,
    /// What follows the family's name, such as `_sum`.
    pub suffix: &'static str,
    /// The labels that follow the rank's, each with a comma before it.
    pub labels: String,
}

impl ServingSeries {
    pub fn add(&mut self, metrics: &ServingMetrics) {
        let seconds = |microseconds: f64| microseconds / 1e6;
        let number = |count: Option<u64>| count.map(|count| count as f64);
        *self.sample(IDLE, "", "") = f64::from(metrics.idle);
        self.count(WAITING, "", "", Some(seconds(metrics.waiting_us)));
        self.count(EXPERTS, "", "", metrics.experts_us.map(seconds));
        for (kind, batches) in &metrics.batches {
            let label = format!(",batch=\"{kind}\"");
            for (quantile, time) in [(0.5, batches.median_us), (0.99, batches.p99_us)] {
                *self.sample(STEPS, "", &format!("{label},quantile=\"{quantile}\"")) = seconds(time);
            }
            self.count(STEPS, "_sum", &label, Some(seconds(batches.total_us)));
            self.count(STEPS, "_count", &label, Some(batches.steps as f64));
            self.count(REQUESTS, "", &label, number(batches.requests));
            self.count(TOKENS, "", &label, number(batches.tokens));
            self.count(GRAPH_STEPS, "", &label, number(batches.graph_steps));
        }
        for (phase, times) in &metrics.phases {
            let label = format!(",phase=\"{phase}\"");
            self.count(PHASES, "", &label, Some(seconds(times.host_us)));
            self.count(PHASES_IDLE, "", &label, times.device_idle_us.map(seconds));
        }
    }

    fn sample(&mut self, family: &'static str, suffix: &'static str, labels: &str) -> &mut f64 {
        let labels = labels.into();
        self.0
            .entry(SampleName {
                family,
                suffix,
                labels,
            })
            .or_default()
    }

    fn count(&mut self, family: &'static str, suffix: &'static str, labels: &str, increase: Option<f64>) {
        if let Some(increase) = increase {
            *self.sample(family, suffix, labels) += increase;
        }
    }

    pub fn samples_of(&self, family: &str) -> impl Iterator<Item = (&SampleName, &f64)> {
        self.0.iter().filter(move |(name, _)| name.family == family)
    }
}
