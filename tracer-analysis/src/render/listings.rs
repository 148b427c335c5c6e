//! The lists of the kernels, operators, modules and calls that take most time.

use super::table::{Column, Table};
use crate::analysis::{Listing, RankSummary};
use crate::model::language::phrase;
use crate::model::quantity::time;

/// The listings of a report, in the order in which it shows them.
pub(super) const ALL: [Listing; 8] = [
    Listing::IdleLines,
    Listing::Kernels,
    Listing::Fusions,
    Listing::OperatorsOnDevice,
    Listing::OperatorsOnHost,
    Listing::ModulesOnDevice,
    Listing::ModulesOnHost,
    Listing::Calls,
];

/// The title of a listing in text and in HTML.
pub(super) fn title(listing: Listing) -> &'static str {
    match listing {
        Listing::IdleLines => phrase("Python lines, while the device is idle"),
        Listing::Kernels => phrase("top kernels"),
        Listing::Fusions => phrase("sequences that torch_npu has a fused form of"),
        Listing::OperatorsOnDevice => phrase("top operators, on the device"),
        Listing::OperatorsOnHost => phrase("top operators and ranges, on the host"),
        Listing::ModulesOnDevice => phrase("top modules, by their own kernels in forward"),
        Listing::ModulesOnHost => phrase("top modules, on the host"),
        Listing::Calls => phrase("top API calls"),
    }
}

/// The key of a listing in JSON.
pub(super) fn json_key(listing: Listing) -> &'static str {
    match listing {
        Listing::IdleLines => "idle_lines",
        Listing::Kernels => "top_kernels",
        Listing::Fusions => "fusions",
        Listing::OperatorsOnDevice => "top_operators",
        Listing::OperatorsOnHost => "top_host_operators",
        Listing::ModulesOnDevice => "top_modules",
        Listing::ModulesOnHost => "top_host_modules",
        Listing::Calls => "top_api_calls",
    }
}

/// A table of the first `top` rows and an empty line, or nothing if there are no rows.
pub(super) fn lines(listing: Listing, ranks: &[RankSummary], top: usize) -> Vec<String> {
    let mut table = Table::new([
        Column::left(title(listing)).width(51).shorten_to(50),
        Column::right(phrase("count")).width(8),
        Column::right(phrase("total")).width(12),
        Column::right(phrase("share")).width(7),
    ]);
    for row in listing.top(ranks, top) {
        table.push([
            row.name.to_string(),
            row.count.to_string(),
            time(row.total),
            format!("{:.0}%", 100.0 * row.share),
        ]);
    }
    table.paragraph()
}
