//! What `tensors` ends with.

use std::path::Path;

use serde_json::{Value, json};
use tracer_analysis::model::metrics::TensorRow;
use tracer_analysis::model::text::{counted, padded, printable, shorten, wrap};
use tracer_analysis::model::{CaptureOutcome, RangeSet};

use super::inputs::InputsFile;
use crate::cli::terminal;
use crate::commands::tensors::training::{FIGURES, StepFigures};
use crate::commands::tensors::{Anomaly, Session};
use crate::sources::bridge::{Shape, Structure};

const LARGEST: usize = 5;
const LAST_STEPS: usize = 5;

fn shapes(all: &[Shape]) -> String {
    let shape = |(sizes, data_type): &Shape| {
        format!("{}{sizes:?}", data_type.trim_start_matches("torch.")).replace(' ', "")
    };
    all.iter().map(shape).collect::<Vec<_>>().join(" ")
}

/// Of the last step, among those of the first kind that has norms.
fn largest(session: &Session) -> Vec<String> {
    let norm = |row: &TensorRow| {
        row.columns
            .iter()
            .position(|it| &**it == "norm")
            .map(|at| row.values[at])
    };
    let all = || {
        session.members.iter().flat_map(|it| {
            it.rows
                .iter()
                .filter_map(move |row| Some((it.who.rank, row, norm(row)?)))
        })
    };
    let Some(kind) = all()
        .map(|it| &it.1.kind)
        .min_by_key(|it| &***it != "grad_reduced")
    else {
        return Vec::new();
    };
    let mut rows: Vec<_> = all().filter(|it| it.1.kind == *kind).collect();
    rows.sort_by(|a, b| b.2.abs().total_cmp(&a.2.abs()));
    let mut seen = foldhash::HashSet::default();
    let line = |(rank, row, norm): (u32, &TensorRow, f64)| {
        format!(
            "{}{rank:>6}{norm:>12.4e}",
            padded(&shorten(&printable(&row.name), 59), 60)
        )
    };
    let head = format!(
        "{:<60}{:>6}{:>12}",
        format!("largest {kind}, in the last step"),
        "rank",
        "norm"
    );
    [String::new(), head]
        .into_iter()
        .chain(
            rows.into_iter()
                .filter(|it| seen.insert(&it.1.name))
                .take(LARGEST)
                .map(line),
        )
        .collect()
}

/// Only the columns that the job has.
fn last_steps(session: &Session) -> Vec<String> {
    let steps = &session.training.steps;
    let last = || steps.iter().skip(steps.len().saturating_sub(LAST_STEPS));
    let columns: Vec<usize> = (0..FIGURES.len())
        .filter(|at| last().any(|it| it.1.values()[*at].is_some()))
        .collect();
    if columns.is_empty() {
        return Vec::new();
    }
    let cell = |value: Option<f64>| match value {
        None => "-".into(),
        Some(it) if it.fract() == 0.0 && it.abs() < 1e10 => it.to_string(),
        Some(it) if (0.01..1e5).contains(&it.abs()) => format!("{it:.4}"),
        Some(it) => format!("{it:.3e}"),
    };
    let line = |step: &str, cell: &dyn Fn(usize) -> String| {
        columns.iter().fold(format!("{step:<10}"), |line, at| {
            format!("{line}{:>15}", cell(*at))
        })
    };
    let rows = last().map(|(step, it)| {
        line(&step.to_string(), &|at| cell(it.values()[at])) + if it.is_skipped { "  skipped" } else { "" }
    });
    [String::new(), line("step", &|at| FIGURES[at].replace('_', " "))]
        .into_iter()
        .chain(rows)
        .collect()
}

/// What the reader should know of the first anomaly, or of the skipped steps if there is none.
fn remarks(session: &Session) -> Vec<String> {
    let (alerts, mut lines) = (&session.alerts, Vec::new());
    let skipped: RangeSet = session.training.skipped().collect();
    if !skipped.is_empty() {
        let (count, which) = (
            counted(skipped.count() as usize, "step"),
            shorten(&skipped.to_string(), 40),
        );
        lines.push(format!("The job skipped the update in {count}: {which}."));
    }
    let Some(first) = alerts.firsts().first().copied() else {
        let overflow = alerts.first_overflow.as_ref();
        lines
            .extend(overflow.map(|it| format!("Its loss scale overflowed, which is by design. First: {it}")));
        return lines;
    };
    let wanted = &session.settings.measures;
    if Some(&first.step) == session.steps.first() {
        lines.push("That is in the first step sampled, so it may have begun earlier.".into());
    }
    if first.from_any_rank && !(wanted.forward && wanted.grads) {
        lines.push(
            "Any rank may have made it. --grads and --activations look before the ranks share it.".into(),
        );
    } else if !wanted.forward && !["actv", "backward"].contains(&&*first.kind) {
        lines.push("With --activations, it is traced to the module that made it.".into());
    }
    lines
}

pub fn text(session: &Session, root: &Path, saved: &[InputsFile], ending: &CaptureOutcome) -> String {
    let mut lines = vec![String::new()];
    if let Some(member) = session
        .members
        .iter()
        .find(|it| session.settings.measures.structure && !it.structure.is_empty())
    {
        let line = |it: &Structure| {
            printable(&format!(
                "{}:{} ({})  {} -> {}",
                it.stage,
                it.name,
                it.r#type,
                shapes(&it.inputs),
                shapes(&it.outputs)
            ))
        };
        lines.extend(
            [format!(
                "The modules of rank {}, as they return:",
                member.who.rank
            )]
            .into_iter()
            .chain(member.structure.iter().map(line)),
        );
        lines.push(String::new());
    }
    let ranks: RangeSet = session.members.iter().map(|it| u64::from(it.who.rank)).collect();
    let steps = shorten(
        &session
            .steps
            .iter()
            .copied()
            .collect::<RangeSet>()
            .labelled("step"),
        40,
    );
    let (tensors, alerts) = (counted(session.tensors as usize, "tensor"), &session.alerts);
    let verdict = match alerts.count {
        _ if session.tensors == 0 => "no statistics".into(),
        0 if ending.is_complete() => format!("{tensors}, and no anomaly"),
        0 => format!("{tensors} that are in order, but not all were seen"),
        1 => format!("{tensors}, of which 1 is an anomaly"),
        count => format!("{tensors}, of which {count} are anomalies"),
    };
    lines.push(format!("{}, {steps}: {verdict}.", ranks.labelled("rank")));
    let width = terminal::result_width();
    lines.extend(
        alerts
            .firsts()
            .iter()
            .map(|it| wrap(&printable(&format!("first {}: {it}", it.rule)), 0, 2, width)),
    );
    lines.extend(remarks(session).iter().map(|it| wrap(it, 0, 2, width)));
    let is_first = |it: &&InputsFile| alerts.firsts().iter().any(|first| first.rank == it.rank);
    let file = |it: &InputsFile| {
        printable(&format!(
            "Inputs of {} on rank {}: {}",
            it.module, it.rank, it.path
        ))
    };
    lines.extend(saved.iter().filter(is_first).map(file));
    lines.extend(last_steps(session));
    lines.extend(largest(session));
    lines.extend([String::new(), printable(&format!("Files: {}", root.display()))]);
    lines.join("\n") + "\n"
}

pub fn json(session: &Session, root: &Path, saved: &[InputsFile], ending: &CaptureOutcome) -> String {
    // JSON has no NaN, so that and infinity are texts.
    let number = |it: f64| {
        if it.is_finite() {
            json!(it)
        } else {
            json!(it.to_string())
        }
    };
    let step = |(step, it): (&u64, &StepFigures)| {
        let figures = FIGURES
            .into_iter()
            .zip(it.values().map(|it| json!(it.map(number))));
        figures
            .chain([("step", json!(step)), ("skipped", json!(it.is_skipped))])
            .collect::<Value>()
    };
    let first = |it: &&Anomaly| (it.rule, json!(format!("first {}: {it}", it.rule)));
    let result = json!({
        "directory": root.to_string_lossy(),
        "complete": ending.is_complete(),
        "notices": ending.notices,
        "ranks": session.members.iter().map(|it| &it.who).collect::<Vec<_>>(),
        "steps": session.steps,
        "numbering": session.window.as_ref().map(|it| if it.1.is_some() { "job" } else { "attach" }),
        "rows": session.kinds,
        "anomaly_count": session.alerts.count,
        "anomalies": session.alerts.anomalies,
        "first": session.alerts.firsts().iter().map(first).collect::<Value>(),
        "training": session.training.steps.iter().map(step).collect::<Value>(),
        "saved_inputs": saved,
    });
    format!("{result:#}\n")
}
