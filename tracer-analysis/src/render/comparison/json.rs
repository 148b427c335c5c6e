//! A comparison for programs.

use serde_json::{Value, json};

use super::compared::{ComparedCaptures, LABELS, Side, shows_all_rows};
use super::conclusion::conclusion;
use crate::analysis::{Change, LateRanks, Section};

/// The comparison as JSON, with the `top` largest changes of each kind.
pub fn json(compared: &ComparedCaptures, top: usize) -> String {
    let comparison = &compared.comparison;
    let [side_a, side_b] = &compared.sides;
    let mut result = json!({
        "a": side_json(side_a),
        "b": side_json(side_b),
        "text": conclusion(compared),
        "step": change_json(&comparison.step, Section::Breakdown),
        "timed_on": if comparison.is_device_span { "device" } else { "host" },
        "explanation": comparison.explanation().map(|change| &change.name),
        "late": comparison.late_ranks().map(late_json),
        "regression": compared.regression.map(|check| check.has_failed),
    });
    for (section, changes) in &comparison.sections {
        let max_rows = if shows_all_rows(*section) { usize::MAX } else { top };
        result[section.to_string()] = changes
            .iter()
            .take(max_rows)
            .map(|change| change_json(change, *section))
            .collect();
    }
    format!("{result:#}\n")
}

fn late_json(LateRanks { side, finding }: LateRanks) -> Value {
    json!({ "side": LABELS[side].to_lowercase(), "ranks": finding.ranks, "finding": finding })
}

fn side_json(side: &Side) -> Value {
    let ranks: Vec<u32> = side.ranks.iter().map(|rank| rank.rank.rank).collect();
    json!({
        "path": side.path.to_string_lossy(),
        "ranks": ranks,
        "complete": side.outcome.is_complete(),
        "notices": side.outcome.notices,
    })
}

fn change_json(change: &Change, section: Section) -> Value {
    let is_memory = section == Section::Memory;
    let unit = if is_memory { "bytes" } else { "us" };
    let divisor = if is_memory { 1.0 } else { 1e3 };
    let in_unit = |value: Option<f64>| json!(value.map(|value| value.round() / divisor));

    let [value_a, value_b] = change.values;
    let mut entry = json!({ "name": change.name, "ratio": change.ratio() });
    entry[format!("a_{unit}")] = in_unit(value_a);
    entry[format!("b_{unit}")] = in_unit(value_b);
    entry[format!("change_{unit}")] = in_unit(change.difference());
    if let Some([count_a, count_b]) = change.counts {
        entry["a_count"] = json!(count_a);
        entry["b_count"] = json!(count_b);
    }
    entry
}
