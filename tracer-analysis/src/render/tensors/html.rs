//! The report on tensors as one page, with a heat map of the norms by layer and step for each kind.

use maud::{Markup, html};

use super::sentences::{first_anomaly, headline, lists, remarks};
use crate::analysis::tensors::{NormGrid, TensorHealth, row_kind, short_number};
use crate::model::CaptureOutcome;
use crate::model::language::{phrase, tr};
use crate::model::metrics::TensorRow;
use crate::render::report::{html_document, html_notices};

/// The kinds that are plotted first. The others follow by their names.
const FIRST_KINDS: [&str; 5] = [
    TensorRow::TRAINING_KIND,
    row_kind::REDUCED_GRADIENT,
    row_kind::UNREDUCED_GRADIENT,
    row_kind::ACTIVATION,
    row_kind::ACTIVATION_GRADIENT,
];
const MAX_LAYERS: usize = 256;
const MAX_STEP_LABELS: usize = 12;
/// A norm that is this many times its layer's usual one, or as much smaller, has the darkest shade.
const DARKEST_RATIO: f64 = 4.0;

/// The report as a self-contained page, with the first `top` anomalies.
pub fn html(health: &TensorHealth, outcome: &CaptureOutcome, top: usize) -> String {
    let mut plots: Vec<_> = health.norms.iter().collect();
    plots.sort_by_key(|(kind, _)| {
        FIRST_KINDS
            .iter()
            .position(|first| **first == ***kind)
            .unwrap_or(usize::MAX)
    });
    let body = html! {
        p .aside { "npu-trace report" }
        h1 .diverging[health.has_anomaly()] { (headline(health, outcome.is_complete())) }
        @for anomaly in health.alerts.firsts() { p { b { (first_anomaly(anomaly)) } } }
        @for remark in remarks(health) { p .aside { (remark) } }
        (html_notices(&outcome.notices))
        @if !plots.is_empty() {
            h2 { (phrase("Norms by layer and step")) }
            p .aside { (phrase("A cell is the largest norm of the layer's tensors on any rank, against the layer's usual norm.")) }
            p .aside .legend {
                i .above {} (tr!("{darkest_ratio} times as large", darkest_ratio = DARKEST_RATIO))
                i .below {} (tr!("{darkest_ratio} times as small", darkest_ratio = DARKEST_RATIO))
                i .broken {} (phrase("NaN or infinite"))
            }
        }
        @for (kind, grid) in plots { (plot(kind, grid)) }
        @for (title, lines) in lists(health, top) {
            h2 { (title) }
            ol { @for line in lines { li { (line) } } }
        }
    };
    html_document("tensors", &body)
}

fn plot(kind: &str, grid: &NormGrid) -> Markup {
    let layers = grid.layers();
    let columns_per_label = grid.columns.len().div_ceil(MAX_STEP_LABELS).max(1);
    html! {
        h3 { (kind) }
        @if grid.steps_per_column > 1 {
            p .aside { (tr!("A column shows the largest of {steps_per_column} steps.", steps_per_column = grid.steps_per_column)) }
        }
        div .norms style=(format!("--columns: {}", grid.columns.len())) {
            span { "step" }
            @for (index, step) in grid.columns.keys().enumerate() {
                span { @if index % columns_per_label == 0 { (step) } }
            }
            span .usual { (phrase("usual")) }
            @for (layer, name) in layers.iter().take(MAX_LAYERS) {
                @let usual = grid.usual_norm(*layer);
                span .layer title=(name) { (name) }
                @for (step, norms) in &grid.columns { (cell(*step, norms.get(layer).copied(), usual)) }
                span .usual { @if let Some(usual) = usual { (short_number(usual)) } }
            }
        }
        @if layers.len() > MAX_LAYERS {
            p .aside { (tr!("{number} more layers are not shown.", number = layers.len() - MAX_LAYERS)) }
        }
    }
}

fn cell(step: u64, norm: Option<f64>, usual: Option<f64>) -> Markup {
    let Some(norm) = norm else {
        return html! { span {} };
    };
    let title = format!("{step}: {}", short_number(norm));
    if !norm.is_finite() {
        return html! { b .broken title=(title) {} };
    }
    let distance = (norm / usual.unwrap_or(norm)).log(DARKEST_RATIO);
    // Zero against zero has no ratio.
    let shade = if distance.is_nan() {
        0.0
    } else {
        distance.abs().min(1.0)
    };
    html! { b .below[distance < 0.0] style=(format!("--shade:{:.0}%", 100.0 * shade)) title=(title) {} }
}
