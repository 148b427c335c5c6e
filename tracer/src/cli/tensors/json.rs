//! The result of `tensors` as JSON.

use serde_json::{Map, Value, json};
use tracer_analysis::render::tensors::first_anomalies;

use crate::commands::tensors::{METRIC_NAMES, Numbering, StepMetrics, TensorResult};

pub fn render(result: &TensorResult) -> String {
    let samples = &result.samples;
    let notices: Vec<_> = result
        .outcome
        .notices
        .iter()
        .chain(&result.config_notices)
        .collect();
    let ranks: Vec<_> = samples.ranks.iter().map(|rank| &rank.label).collect();
    let numbering = result.numbering.as_ref().map(|numbering| match numbering {
        Numbering::Job { .. } => "job",
        Numbering::Attach => "attach",
    });
    let steps = samples.training.steps.iter();
    let training: Value = steps.map(|(step, metrics)| step_json(*step, metrics)).collect();
    let ranks_with_sites = samples
        .ranks
        .iter()
        .filter(|rank| !rank.collective_sites.is_empty());
    let sites: Value = ranks_with_sites
        .map(|rank| (rank.label.rank.to_string(), json!(rank.collective_sites)))
        .collect();
    let document = json!({
        "directory": result.root.to_string_lossy(),
        "complete": result.outcome.is_complete(),
        "notices": notices,
        "ranks": ranks,
        "steps": samples.steps,
        "numbering": numbering,
        "rows": samples.row_counts,
        "anomaly_count": samples.alerts.count,
        "anomalies": samples.alerts.anomalies,
        "first": first_anomalies(&samples.alerts),
        "training": training,
        "collective_sites": sites,
        "saved_inputs": result.saved_inputs,
    });
    format!("{document:#}\n")
}

fn step_json(step: u64, metrics: &StepMetrics) -> Value {
    let mut entries = Map::new();
    for (name, value) in METRIC_NAMES.into_iter().zip(metrics.values()) {
        entries.insert(name.into(), value.map_or(Value::Null, number_json));
    }
    entries.insert("step".into(), json!(step));
    entries.insert("skipped".into(), json!(metrics.is_skipped));
    Value::Object(entries)
}

/// JSON has no NaN and no infinity, so those are written as text.
fn number_json(number: f64) -> Value {
    if number.is_finite() {
        json!(number)
    } else {
        json!(number.to_string())
    }
}
