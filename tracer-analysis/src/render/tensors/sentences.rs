//! What the terminal and the page both say about tensors.

use std::collections::BTreeSet;

use crate::analysis::tensors::{Anomaly, RecordedAnomaly, StepPhase, TensorHealth};
use crate::model::RangeSet;
use crate::model::language::{phrase, tr};
use crate::model::text::{counted, shorten};

const MAX_LIST_WIDTH: usize = 40;

/// How many of the tensors of these ranks and steps are anomalies.
pub fn verdict(
    ranks: &RangeSet,
    steps: &BTreeSet<u64>,
    tensors: u64,
    anomalies: u64,
    is_complete: bool,
) -> String {
    let steps = shorten(
        &steps.iter().copied().collect::<RangeSet>().labelled("step"),
        MAX_LIST_WIDTH,
    );
    let scope = tr!("{ranks}, {steps}", ranks = ranks.labelled("rank"), steps);
    let has_tensors = tensors > 0;
    let tensors = counted(tensors as usize, "tensor");
    match anomalies {
        _ if !has_tensors => tr!("{scope}: no statistics.", scope),
        0 if is_complete => tr!("{scope}: {tensors}, and no anomaly.", scope, tensors),
        0 => tr!(
            "{scope}: {tensors} that are in order, but not all were seen.",
            scope,
            tensors
        ),
        1 => tr!("{scope}: {tensors}, of which 1 is an anomaly.", scope, tensors),
        count => tr!(
            "{scope}: {tensors}, of which {count} are anomalies.",
            scope,
            tensors,
            count
        ),
    }
}

/// The line about the earliest anomaly of a rule.
pub fn first_anomaly(anomaly: &Anomaly) -> String {
    tr!("first {rule}: {anomaly}", rule = anomaly.rule, anomaly)
}

pub(super) fn headline(health: &TensorHealth, is_complete: bool) -> String {
    let recorded = counted(health.recorded.len(), "anomaly");
    if health.steps.is_empty() {
        return tr!("The job recorded {recorded}.", recorded);
    }
    let ranks = RangeSet::of_ranks(health.ranks.iter().copied());
    if health.alerts.count == 0 && !health.recorded.is_empty() {
        return tr!(
            "The job recorded {recorded}. The rules of this report find none in its statistics.",
            recorded
        );
    }
    verdict(
        &ranks,
        &health.steps,
        health.tensor_count(),
        health.alerts.count,
        is_complete,
    )
}

pub(super) fn remarks(health: &TensorHealth) -> Vec<String> {
    let mut remarks = Vec::new();
    let firsts = health.alerts.firsts();
    if let Some(first) = firsts.first() {
        if health.steps.first() == Some(&first.step) {
            remarks.push(phrase("That is in the first step sampled, so it may have begun earlier.").into());
        }
        if health.has_float16 && first.is_not_finite() && first.phase != StepPhase::Forward {
            remarks.push(
                phrase(
                    "The job uses float16. Its loss scale makes gradients overflow now and then, by design.",
                )
                .into(),
            );
        }
    } else if let Some(overflow) = &health.alerts.first_overflow {
        remarks.push(tr!(
            "Its loss scale overflowed, which is by design. First: {overflow}",
            overflow
        ));
    }
    if health.false_alarms > 0 {
        remarks.push(tr!(
            "msprobe writes NaN for a gradient that does not exist. Left out for that reason: {anomalies}.",
            anomalies = counted(health.false_alarms, "recorded anomaly")
        ));
    }
    remarks
}

/// The title and the lines of the anomalies that the rules have found now, and of those that the job recorded.
pub(super) fn lists(health: &TensorHealth, top: usize) -> Vec<(String, Vec<String>)> {
    let found = health.alerts.anomalies.iter().take(top);
    let found = found.map(|anomaly| tr!("{rule}: {anomaly}", rule = anomaly.rule, anomaly));
    let recorded = health.recorded.iter().take(top).map(recorded_line);
    let recorded_title = tr!(
        "The first of the {anomalies} that the job recorded",
        anomalies = counted(health.recorded.len(), "anomaly")
    );
    let mut lists: Vec<(String, Vec<String>)> = vec![
        (
            phrase("The first anomalies in the statistics").into(),
            found.collect(),
        ),
        (recorded_title, recorded.collect()),
    ];
    lists.retain(|(_, lines)| !lines.is_empty());
    lists
}

fn recorded_line(anomaly: &RecordedAnomaly) -> String {
    if anomaly.message.is_empty() {
        format!("step {}: {}", anomaly.step, anomaly.tag_name)
    } else {
        anomaly.message.clone()
    }
}
