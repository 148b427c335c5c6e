//! A comparison as one page, with a bar for each change.

use maud::{Markup, html};

use super::compared::ComparedCaptures;
use super::conclusion::conclusion;
use super::rows::{cells, missing_note, regression_line, shown, timing_note, title};
use crate::analysis::{Change, Section};
use crate::model::language::phrase;
use crate::render::report::{html_document, html_notices};
use crate::render::{findings, overview};

/// The comparison as a self-contained page, with the `top` largest changes of each kind.
pub fn html(compared: &ComparedCaptures, top: usize) -> String {
    let comparison = &compared.comparison;
    let body = html! {
        @for (label, side) in compared.labelled_sides() {
            p .aside { b { (label) } ": " (side.path.display()) " · " (overview::headline(&side.ranks)) }
        }
        h1 { (conclusion(compared)) }
        @if let Some(late) = comparison.late_ranks() {
            p { (findings::evidence(late.finding)) }
            p { b { (phrase("Try: ")) } (late.finding.advice) }
        }
        @if let Some(check) = compared.regression {
            p .notice .incomplete[check.has_failed] { (regression_line(check)) }
        }
        @for side in &compared.sides { (html_notices(&side.outcome.notices)) }
        @if let Some(note) = timing_note(comparison) { p .aside { (note) } }
        @for (section, changes) in &comparison.sections {
            (section_table(*section, &shown(comparison, *section, changes, top)))
        }
        @if let Some(note) = missing_note(comparison) { p .aside { (note) } }
    };
    html_document("compare", &body)
}

fn section_table(section: Section, rows: &[&Change]) -> Markup {
    let differences = rows.iter().filter_map(|change| change.difference());
    let largest = differences.map(f64::abs).fold(1.0, f64::max);
    html! {
        @if !rows.is_empty() {
            section {
                h2 { (title(section)) }
                table .changes {
                    tr { th { (phrase("name")) } th { "A" } th { "B" } th { (phrase("change")) } th {} th {} }
                    @for change in rows {
                        @let [name, a, b, difference, counts] = cells(change, section);
                        @let share = change.difference().unwrap_or(0.0) / largest;
                        tr {
                            td { (name) } td { (a) } td { (b) } td { (difference) }
                            td { i .less[share < 0.0] style=(format!("width: {:.1}%", 50.0 * share.abs())) {} }
                            td .aside { (counts) }
                        }
                    }
                }
            }
        }
    }
}
