//! The report on tensors as JSON. The keys that `tensors --json` also has mean the same.

use serde_json::{Value, json};

use super::sentences::first_anomaly;
use crate::analysis::tensors::{Alerts, TensorHealth};
use crate::model::CaptureOutcome;

/// The report with the first `top` of the recorded anomalies.
pub fn json(health: &TensorHealth, outcome: &CaptureOutcome, top: usize) -> String {
    let document = json!({
        "complete": outcome.is_complete(),
        "notices": outcome.notices,
        "ranks": health.ranks,
        "steps": health.steps,
        "rows": health.row_counts,
        "anomaly_count": health.alerts.count,
        "anomalies": health.alerts.anomalies,
        "first": first_anomalies(&health.alerts),
        "recorded_count": health.recorded.len(),
        "recorded": health.recorded[..top.min(health.recorded.len())],
    });
    format!("{document:#}\n")
}

/// The sentence about the first anomaly of each rule, by the rule's name.
pub fn first_anomalies(alerts: &Alerts) -> Value {
    let firsts = alerts.firsts().into_iter();
    firsts
        .map(|anomaly| (anomaly.rule.to_string(), first_anomaly(anomaly)))
        .collect()
}
