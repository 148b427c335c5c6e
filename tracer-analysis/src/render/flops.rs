//! The floating-point operations of each operator, which a capture with `--with-flops` has.

use serde_json::{Value, json};

use super::table::{Column, Table};
use super::values::or_unknown;
use crate::analysis::{Arithmetic, RankSummary};
use crate::model::language::phrase;

/// One for each power of 1,000.
const PREFIXES: [&str; 6] = [" ", "k", "M", "G", "T", "P"];

/// A table of the first `top` operators and an empty line, or nothing if no operator has a count.
pub(super) fn lines(ranks: &[RankSummary], top: usize) -> Vec<String> {
    let mut table = Table::new([
        Column::left(phrase("arithmetic")).width(48).shorten_to(47),
        Column::right(phrase("count")).width(8),
        Column::right("FLOP").width(11),
        Column::right("FLOP/s").width(11),
    ]);
    for (name, arithmetic) in Arithmetic::by_operator(ranks).iter().take(top) {
        table.push([
            name.to_string(),
            arithmetic.count.to_string(),
            with_prefix(arithmetic.flops),
            or_unknown(arithmetic.flops_per_second().map(with_prefix)),
        ]);
    }
    table.paragraph()
}

/// All operators, as a JSON array.
pub(super) fn json(ranks: &[RankSummary]) -> Value {
    Arithmetic::by_operator(ranks)
        .into_iter()
        .map(|(name, arithmetic)| {
            json!({
                "name": name,
                "count": arithmetic.count,
                "flops": arithmetic.flops,
                "flops_per_s": arithmetic.flops_per_second(),
            })
        })
        .collect()
}

/// Such as `1.5 G`.
fn with_prefix(number: f64) -> String {
    let max_power = (PREFIXES.len() - 1) as f64;
    let power = (number.max(1.0).log10() / 3.0).floor().min(max_power);
    format!("{:.1} {}", number / 1e3f64.powf(power), PREFIXES[power as usize])
}
