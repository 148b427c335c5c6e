//! The report as one page, with no script and nothing to fetch. maud escapes every name.

mod bars;
mod heat;
mod pipeline;
mod tables;
mod waiting;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::analysed::AnalysedCapture;
use super::shape;
use crate::analysis::{Finding, has_only_totals, is_server};
use crate::model::Notice;
use crate::model::language::{Language, phrase};
use crate::model::quantity::{percent, time};
use crate::model::text::printable;
use crate::render::values::rank_set;
use crate::render::{findings, listings, overview, replay, rl, serving};

const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";
/// This many findings show their evidence and advice without a click.
const OPEN_FINDINGS: usize = 3;
const MAX_NOTICES: usize = 20;

/// The report as a self-contained page, with `top` rows in each table.
pub fn html(capture: &AnalysedCapture, top: usize) -> String {
    document(&overview::headline(&capture.ranks), &body(capture, top))
}

/// A whole page around a body.
pub(in crate::render) fn document(title: &str, body: &Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang=(Language::current().tag()) {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(CONTENT_SECURITY_POLICY);
                // `formats::authorship` recognises our pages by these two elements.
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "npu-trace: " (title) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body { (body) }
        }
    };
    // HTML has no escape for a control character, and someone may print the file in a terminal.
    let lines: Vec<String> = page.into_string().split('\n').map(printable).collect();
    lines.join("\n")
}

pub(in crate::render) fn body(capture: &AnalysedCapture, top: usize) -> Markup {
    let AnalysedCapture {
        ranks,
        report,
        outcome,
    } = capture;
    html! {
        p .aside { "npu-trace report · " (overview::headline(ranks)) }
        h1 .(report.verdict.kind) { (report.verdict.text) }
        @if let Some(result) = &report.replay {
            p .aside { (replay::describe(result)) }
            @if let Some(doubt) = replay::doubt(result) { p .notice .incomplete { (doubt) } }
        }
        (notices(&outcome.notices))
        (findings_section(&report.findings, ranks.len()))
        @if let Some(rl) = &report.rl { (rl::sections(rl)) }
        (tables::kept_memory(ranks, top))
        @if let Some(server) = &report.serving { (serving::sections(server, ranks, top)) }
        @if report.rl.is_some() {
            (shape::section(&report.shape))
        } @else if !is_server(ranks) {
            (pipeline::section(report))
            (heat::section(capture))
            (bars::section(capture))
            @if !has_only_totals(ranks) { (waiting::section(capture)) }
            (shape::section(&report.shape))
        }
        (tables::communicators(&report.communicators, top))
        @for listing in listings::ALL {
            (tables::listing(listing, ranks, top))
        }
    }
}

pub(in crate::render) fn notices(notices: &[Notice]) -> Markup {
    html! {
        @for notice in notices.iter().take(MAX_NOTICES) {
            p .notice .incomplete[notice.incomplete] {
                b {
                    @if notice.incomplete { (phrase("Incomplete")) } @else { (phrase("Note")) }
                    @if !notice.ranks.is_empty() { ", " (rank_set(&notice.ranks).labelled("rank")) }
                    ": "
                }
                (notice.diagnostic.text) ". " (notice.diagnostic.advice.as_deref().unwrap_or_default())
            }
        }
        @if notices.len() > MAX_NOTICES {
            p .aside { (notices.len() - MAX_NOTICES) (phrase(" more warnings are in the JSON report.")) }
        }
    }
}

fn findings_section(findings: &[Finding], rank_count: usize) -> Markup {
    html! {
        section #findings {
            h2 { (phrase("Findings")) }
            p .aside {
                @if findings.is_empty() {
                    (phrase("None."))
                } @else {
                    (phrase("Costs are for a typical step, or with no steps for the whole capture, and may overlap."))
                }
            }
            @for (index, finding) in findings.iter().enumerate() {
                (finding_details(finding, rank_count, index < OPEN_FINDINGS))
            }
        }
    }
}

fn finding_details(finding: &Finding, rank_count: usize, is_open: bool) -> Markup {
    html! {
        details .finding .slow[finding.kind.compares_ranks()] open[is_open] {
            summary {
                span .cost {
                    @if let Some((cost, share)) = finding.cost.zip(finding.share) {
                        (time(cost)) " · " (percent(share))
                    }
                }
                span {
                    (finding.text)
                    @if let Some(ranks) = findings::affected_ranks(finding, rank_count) {
                        span .aside { " (" (ranks) ")" }
                    }
                }
            }
            p { (findings::evidence(finding)) }
            p { b { (phrase("Try: ")) } (finding.advice) }
        }
    }
}
