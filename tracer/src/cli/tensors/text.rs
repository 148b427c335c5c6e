//! The result of `tensors` as text.

use foldhash::HashSet;
use tracer_analysis::analysis::tensors::Anomaly;
use tracer_analysis::analysis::tensors::row_kind::{self, NORM};
use tracer_analysis::model::RangeSet;
use tracer_analysis::model::language::{phrase, tr};
use tracer_analysis::model::metrics::TensorRow;
use tracer_analysis::model::text::{counted, printable, shorten, wrap};
use tracer_analysis::render::tensors::{first_anomaly, verdict};
use tracer_analysis::render::{Column, Table};

use crate::commands::tensors::{METRIC_NAMES, StepMetrics, TensorResult, TensorSamples};
use crate::sources::bridge::TensorShape;

const MAX_LARGEST_ROWS: usize = 5;
const MAX_STEP_ROWS: usize = 5;
const MAX_STEP_LIST_WIDTH: usize = 40;
const NAME_WIDTH: usize = 60;
/// How far the further lines of a wrapped sentence are indented.
const HANGING_INDENT: usize = 2;

/// A row of some rank that has a norm.
struct RowNorm<'a> {
    rank: u32,
    row: &'a TensorRow,
    norm: f64,
}

/// Sentences are wrapped at `width`.
pub fn render(result: &TensorResult, width: usize) -> String {
    let samples = &result.samples;
    let mut lines = vec![String::new()];
    if result.settings.measurements.structure {
        lines.extend(module_list(samples));
    }
    lines.extend(collective_list(samples));
    lines.push(headline(result));

    let firsts = samples.alerts.firsts();
    for anomaly in &firsts {
        let sentence = printable(&first_anomaly(anomaly));
        lines.push(wrap(&sentence, 0, HANGING_INDENT, width));
    }
    for remark in remarks(result, firsts.first().copied()) {
        lines.push(wrap(&remark, 0, HANGING_INDENT, width));
    }
    for file in &result.saved_inputs {
        if firsts.iter().any(|anomaly| anomaly.rank == file.rank) {
            lines.push(printable(&tr!(
                "Inputs of {module} on rank {rank}: {path}",
                module = file.module,
                rank = file.rank,
                path = file.path
            )));
        }
    }

    for table in [last_steps_table(samples), largest_norms_table(samples)]
        .into_iter()
        .flatten()
    {
        lines.push(String::new());
        lines.extend(table.lines());
    }
    lines.push(String::new());
    lines.push(printable(&tr!("Files: {root}", root = result.root.display())));
    lines.join("\n") + "\n"
}

/// The modules of the first rank that has described any.
fn module_list(samples: &TensorSamples) -> Vec<String> {
    let Some(rank) = samples.ranks.iter().find(|rank| !rank.modules.is_empty()) else {
        return Vec::new();
    };
    let mut lines = vec![tr!(
        "The modules of rank {rank}, as they return:",
        rank = rank.label.rank
    )];
    for module in &rank.modules {
        let inputs = shape_list(&module.inputs);
        let outputs = shape_list(&module.outputs);
        lines.push(printable(&format!(
            "{}:{} ({})  {inputs} -> {outputs}",
            module.virtual_stage, module.name, module.class
        )));
    }
    lines.push(String::new());
    lines
}

/// The places from which the first rank that has any starts collectives.
fn collective_list(samples: &TensorSamples) -> Vec<String> {
    let Some(rank) = samples
        .ranks
        .iter()
        .find(|rank| !rank.collective_sites.is_empty())
    else {
        return Vec::new();
    };
    let mut lines = vec![tr!(
        "The collectives of rank {rank}, as they start:",
        rank = rank.label.rank
    )];
    for site in &rank.collective_sites {
        let group = RangeSet::of_ranks(site.ranks.iter().copied());
        let group = if group.is_empty() {
            String::new()
        } else {
            group.labelled("rank")
        };
        let heading = format!("{}  {}  {group}", site.function, shape_list(&site.tensors));
        lines.push(printable(heading.trim_end()));
        lines.extend(site.stack.iter().map(|frame| printable(&format!("    {frame}"))));
    }
    lines.push(String::new());
    lines
}

/// For example, `float32[4,16] int64[4]`.
fn shape_list(shapes: &[TensorShape]) -> String {
    let describe = |shape: &TensorShape| {
        let data_type = shape.data_type.trim_start_matches("torch.");
        format!("{data_type}{:?}", shape.sizes).replace(' ', "")
    };
    shapes.iter().map(describe).collect::<Vec<_>>().join(" ")
}

fn headline(result: &TensorResult) -> String {
    let samples = &result.samples;
    let ranks = RangeSet::of_ranks(samples.ranks.iter().map(|rank| rank.label.rank));
    let is_complete = result.outcome.is_complete();
    verdict(
        &ranks,
        &samples.steps,
        samples.tensor_count,
        samples.alerts.count,
        is_complete,
    )
}

/// What the reader should know about the skipped steps and the first anomaly.
fn remarks(result: &TensorResult, earliest: Option<&Anomaly>) -> Vec<String> {
    let samples = &result.samples;
    let mut remarks = Vec::new();
    let skipped: RangeSet = samples.training.skipped_steps().collect();
    if !skipped.is_empty() {
        let count = counted(skipped.count() as usize, "step");
        let steps = shorten(&skipped.to_string(), MAX_STEP_LIST_WIDTH);
        remarks.push(tr!(
            "The job skipped the update in {count}: {steps}.",
            count,
            steps
        ));
    }
    let Some(first) = earliest else {
        if let Some(overflow) = &samples.alerts.first_overflow {
            remarks.push(printable(&tr!(
                "Its loss scale overflowed, which is by design. First: {overflow}",
                overflow
            )));
        }
        return remarks;
    };

    if samples.steps.first() == Some(&first.step) {
        remarks.push(phrase("That is in the first step sampled, so it may have begun earlier.").into());
    }
    let wanted = &result.settings.measurements;
    let names_its_module = matches!(&*first.kind, row_kind::ACTIVATION | row_kind::BACKWARD_CHECK);
    if first.from_any_rank && !(wanted.forward && wanted.grads) {
        remarks.push(
            phrase("Any rank may have made it. --grads and --activations look before the ranks share it.")
                .into(),
        );
    } else if !wanted.forward && !names_its_module {
        remarks.push(phrase("With --activations, it is traced to the module that made it.").into());
    }
    remarks
}

/// The metrics of the last steps. A metric that none of them has gets no column.
fn last_steps_table(samples: &TensorSamples) -> Option<Table> {
    let steps = &samples.training.steps;
    let last_steps: Vec<(&u64, &StepMetrics)> = steps
        .iter()
        .skip(steps.len().saturating_sub(MAX_STEP_ROWS))
        .collect();
    let has_metric = |index: &usize| {
        last_steps
            .iter()
            .any(|(_, metrics)| metrics.values()[*index].is_some())
    };
    let shown_metrics: Vec<usize> = (0..METRIC_NAMES.len()).filter(has_metric).collect();
    if shown_metrics.is_empty() {
        return None;
    }

    let mut columns = vec![Column::left("step").width(10)];
    for index in &shown_metrics {
        columns.push(Column::right(METRIC_NAMES[*index].replace('_', " ")).width(15));
    }
    columns.push(Column::left("").gap(2));
    let mut table = Table::new(columns);
    for (step, metrics) in last_steps {
        let values = metrics.values();
        let mut cells = vec![step.to_string()];
        cells.extend(shown_metrics.iter().map(|index| metric_cell(values[*index])));
        if metrics.is_skipped {
            cells.push(phrase("skipped").into());
        }
        table.push(cells);
    }
    Some(table)
}

fn metric_cell(value: Option<f64>) -> String {
    match value {
        None => "-".into(),
        Some(value) if value.fract() == 0.0 && value.abs() < 1e10 => value.to_string(),
        Some(value) if (0.01..1e5).contains(&value.abs()) => format!("{value:.4}"),
        Some(value) => format!("{value:.3e}"),
    }
}

/// The largest norms of the last step: those of the reduced gradients, or else of the first kind that has norms.
fn largest_norms_table(samples: &TensorSamples) -> Option<Table> {
    let mut norms = last_norms(samples);
    let reduced = norms
        .iter()
        .find(|entry| &*entry.row.kind == row_kind::REDUCED_GRADIENT);
    let kind = &reduced.or(norms.first())?.row.kind;
    norms.retain(|entry| entry.row.kind == *kind);
    norms.sort_by(|first, second| second.norm.abs().total_cmp(&first.norm.abs()));
    // Each name is shown once, with the rank on which it is largest.
    let mut seen_names = HashSet::default();
    norms.retain(|entry| seen_names.insert(&entry.row.name));

    let mut table = Table::new([
        Column::left(tr!("largest {kind}, in the last step", kind))
            .width(NAME_WIDTH)
            .shorten_to(NAME_WIDTH - 1),
        Column::right("rank").width(6),
        Column::right("norm").width(12),
    ]);
    for entry in norms.iter().take(MAX_LARGEST_ROWS) {
        table.push([
            entry.row.name.to_string(),
            entry.rank.to_string(),
            format!("{:.4e}", entry.norm),
        ]);
    }
    Some(table)
}

fn last_norms(samples: &TensorSamples) -> Vec<RowNorm<'_>> {
    let mut norms = Vec::new();
    for rank in &samples.ranks {
        for row in &rank.last_rows {
            if let Some(column) = row.columns.iter().position(|column| &**column == NORM) {
                norms.push(RowNorm {
                    rank: rank.label.rank,
                    row,
                    norm: row.values[column],
                });
            }
        }
    }
    norms
}
