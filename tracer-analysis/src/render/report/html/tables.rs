//! The page's tables of communicators, kernels, operators, calls and memory.

use maud::{Markup, html};

use crate::analysis::{Communicator, Listing, RankSummary};
use crate::model::language::{phrase, tr};
use crate::model::quantity::{percent, size, time};
use crate::model::text::shorten;
use crate::render::values::{or_unknown, rank_set};
use crate::render::{listings, memory};

const MAX_RANK_LIST_WIDTH: usize = 24;

/// A section with the first `top` communicators, or nothing if there is none.
pub(super) fn communicators(communicators: &[Communicator], top: usize) -> Markup {
    html! {
        @if !communicators.is_empty() {
            section #communicators {
                h2 { (phrase("Communicators")) }
                p .aside {
                    (phrase("The mean member, over the whole capture."))
                    @if communicators.len() > top {
                        " " (tr!("These are the {shown} of {count} that take longest.", shown = top, count = communicators.len()))
                    }
                }
                table {
                    (title_row(&[phrase("name"), phrase("ranks"), phrase("count"), phrase("bytes"), phrase("transfer"), phrase("waiting"), "GB/s"]))
                    @for communicator in communicators.iter().take(top) {
                        (communicator_row(communicator))
                    }
                }
            }
        }
    }
}

fn communicator_row(communicator: &Communicator) -> Markup {
    html! {
        tr {
            td {
                @if let Some(role) = &communicator.role { b { (role) } " " }
                (&*communicator.name)
            }
            td { (shorten(&rank_set(&communicator.ranks).to_string(), MAX_RANK_LIST_WIDTH)) }
            td { (communicator.count) }
            td { (or_unknown(communicator.bytes.map(|bytes| size(bytes as u64)))) }
            td { (or_unknown(communicator.transfer.map(time))) }
            td { (or_unknown(communicator.waiting.map(time))) }
            td { (or_unknown(communicator.bandwidth_gb_per_s.map(|rate| format!("{rate:.2}")))) }
        }
    }
}

/// A section with the first `top` rows of a listing, or nothing if it has none.
pub(super) fn listing(listing: Listing, ranks: &[RankSummary], top: usize) -> Markup {
    let rows = listing.top(ranks, top);
    html! {
        @if !rows.is_empty() {
            section {
                h2 { (listings::title(listing)) }
                table {
                    (title_row(&[phrase("name"), phrase("count"), phrase("total"), phrase("share")]))
                    @for row in &rows {
                        tr {
                            td { (&*row.name) }
                            td { (row.count) }
                            td { (time(row.total)) }
                            td { (percent(row.share)) }
                        }
                    }
                }
            }
        }
    }
}

/// A section with the first `top` lines that keep device memory, or nothing if there is none.
pub(super) fn kept_memory(ranks: &[RankSummary], top: usize) -> Markup {
    html! {
        @if let Some(listing) = memory::kept_listing(ranks).filter(|listing| !listing.lines.is_empty()) {
            section #memory {
                h2 { (listing.title) }
                table {
                    (title_row(&[phrase("line"), phrase("bytes a step"), phrase("tensors a step")]))
                    @for line in listing.lines.iter().take(top) {
                        tr {
                            td { (line.name()) }
                            td { (size(line.bytes_per_step)) }
                            td { (format!("{:.1}", line.blocks_per_step)) }
                        }
                    }
                }
            }
        }
    }
}

fn title_row(titles: &[&str]) -> Markup {
    html! {
        tr {
            @for title in titles { th { (title) } }
        }
    }
}
