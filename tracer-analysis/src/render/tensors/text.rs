//! The report on tensors, for a terminal.

use super::sentences::{first_anomaly, headline, lists, remarks};
use crate::analysis::tensors::TensorHealth;
use crate::model::CaptureOutcome;
use crate::model::text::{printable, wrap};

/// How far the further lines of a wrapped sentence are indented.
const HANGING_INDENT: usize = 2;
const NUMBER_WIDTH: usize = 5;

/// The report with the first `top` anomalies. Sentences are wrapped at `width`.
pub fn text(health: &TensorHealth, outcome: &CaptureOutcome, top: usize, width: usize) -> String {
    let mut sentences = vec![headline(health, outcome.is_complete())];
    sentences.extend(health.alerts.firsts().into_iter().map(first_anomaly));
    sentences.extend(remarks(health));
    let wrapped = sentences
        .iter()
        .map(|sentence| wrap(&printable(sentence), 0, HANGING_INDENT, width));
    let mut lines: Vec<String> = wrapped.collect();
    for (title, anomalies) in lists(health, top) {
        lines.push(format!("\n{title}:"));
        for (number, anomaly) in (1..).zip(anomalies) {
            lines.push(format!(
                "{number:>3}. {}",
                wrap(&printable(&anomaly), NUMBER_WIDTH, NUMBER_WIDTH, width)
            ));
        }
    }
    lines.join("\n") + "\n"
}
