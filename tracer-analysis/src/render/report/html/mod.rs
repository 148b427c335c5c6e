//! The report as one page, with no script and nothing to fetch. maud escapes every name.

mod bars;
mod heat;
mod waiting;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::analysis::{Communicator, Finding, Row};
use crate::model::quantity::{percent, size, time};
use crate::model::text::{printable, shorten};
use crate::model::{Notice, RangeSet};
use crate::render::report::{LISTINGS, Subject};
use crate::render::summary;

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";
/// These have their evidence and advice shown from the start.
const OPEN_FINDINGS: usize = 3;

pub fn render(
    subject @ Subject {
        ranks,
        report,
        outcome: ending,
    }: &Subject,
    top: usize,
) -> String {
    let headline = summary::headline(ranks);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "npu-trace: " (headline) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                p .aside { "npu-trace report · " (headline) }
                h1 .(report.verdict.kind) { (report.verdict.text) }
                @for it in ending.notices.iter().take(20) { (notice(it)) }
                @if ending.notices.len() > 20 { p .aside { (ending.notices.len() - 20) " more warnings are in the JSON report." } }
                section #findings {
                    h2 { "Findings" }
                    p .aside { @if report.findings.is_empty() { "None." } @else { "Costs are for a typical step, or with no steps for the whole capture, and may overlap." } }
                    @for (place, it) in report.findings.iter().enumerate() { (finding(it, ranks.len(), place < OPEN_FINDINGS)) }
                }
                (heat::map(subject))
                (bars::breakdown(subject))
                (waiting::matrix(subject))
                (communicators(&report.communicators, top))
                @for (listing, _, title) in LISTINGS { (listed(title, &listing.top(ranks, top))) }
            }
        }
    };
    // HTML has no escape for a control character, and the page may be looked at in a terminal.
    page.into_string()
        .split('\n')
        .map(printable)
        .collect::<Vec<_>>()
        .join("\n")
}

fn notice(it: &Notice) -> Markup {
    let ranks: RangeSet = it.ranks.iter().map(|rank| u64::from(*rank)).collect();
    html! {
        p .notice .incomplete[it.incomplete] {
            b { @if it.incomplete { "Incomplete" } @else { "Note" } @if !ranks.is_empty() { ", " (ranks.labelled("rank")) } ": " }
            (it.diagnostic.text) ". " (it.diagnostic.advice.as_deref().unwrap_or_default())
        }
    }
}

fn finding(it: &Finding, ranks: usize, is_open: bool) -> Markup {
    html! {
        details .finding .slow[it.cause.is_some()] open[is_open] {
            summary {
                span .cost { @if let Some((cost, share)) = it.cost.zip(it.share) { (time(cost)) " · " (percent(share)) } }
                span { (it.text) @if let Some(whose) = crate::render::findings::whose(it, ranks) { span .aside { " (" (whose) ")" } } }
            }
            p { @if let Some(rank) = it.rank.filter(|_| it.ranks.len() > 1) { "On rank " (rank) ": " } (it.evidence) }
            p { b { "Try: " } (it.advice) }
        }
    }
}

fn known(text: Option<String>) -> String {
    text.unwrap_or("unknown".into())
}

fn communicators(all: &[Communicator], top: usize) -> Markup {
    html! {
        @if !all.is_empty() {
            section #communicators {
                h2 { "Communicators" }
                p .aside { "The mean member, over the whole capture." @if all.len() > top { " These are the " (top) " of " (all.len()) " that take longest." } }
                table {
                    tr { @for name in ["name", "ranks", "count", "bytes", "transfer", "waiting", "GB/s"] { th { (name) } } }
                    @for it in all.iter().take(top) {
                        tr {
                            td { @if let Some(role) = &it.role { b { (role) } " " } (&*it.name) }
                            td { (shorten(&it.ranks.iter().map(|it| u64::from(*it)).collect::<RangeSet>().to_string(), 24)) }
                            td { (it.count) }
                            td { (known(it.bytes.map(|bytes| size(bytes as u64)))) }
                            td { (known(it.transfer.map(time))) }
                            td { (known(it.waiting.map(time))) }
                            td { (known(it.bandwidth_gb_per_s.map(|rate| format!("{rate:.2}")))) }
                        }
                    }
                }
            }
        }
    }
}

fn listed(title: &str, rows: &[Row]) -> Markup {
    html! {
        @if !rows.is_empty() {
            section {
                h2 { (title) }
                table {
                    tr { @for name in ["name", "count", "total", "share"] { th { (name) } } }
                    @for it in rows { tr { td { (&*it.name) } td { (it.count) } td { (time(it.total)) } td { (percent(it.share)) } } }
                }
            }
        }
    }
}
