//! Memory and arithmetic, which only a capture from inside the framework has.

use serde_json::{Value, json};

use crate::analysis::{Arithmetic, RankSummary};
use crate::model::Name;
use crate::model::quantity::{percent, size};
use crate::model::text::{padded, printable, shorten};

const LARGEST: usize = 5;

/// Of the rank that allocates most.
pub fn memory(ranks: &[RankSummary]) -> Vec<String> {
    let Some((rank, [Some(allocated), reserved])) =
        ranks.iter().map(|it| (it, it.peaks())).max_by_key(|it| it.1[0])
    else {
        return Vec::new();
    };
    let (own, whose) = (
        &rank.summary.memory,
        if ranks.len() > 1 {
            format!(" of rank {}", rank.rank.rank)
        } else {
            String::new()
        },
    );
    let reserved = reserved
        .map(|it| format!(", of {} reserved", size(it)))
        .unwrap_or_default();
    let mut lines = vec![format!(
        "Device memory{whose}: up to {} seen allocated{reserved}.",
        size(allocated)
    )];
    lines.extend(own.before.map(|it| {
        format!(
            "  {} was allocated before recording began; by whom is not known.",
            size(it)
        )
    }));
    lines.extend(
        own.most_ever
            .map(|it| format!("  The job's own peak, which misses no instant, is {}.", size(it))),
    );
    lines.extend(own.fragmentation.map(|it| {
        format!(
            "  Fragmentation: {} of the reserved is free in split blocks.",
            percent(it)
        )
    }));
    let blocks = own
        .largest
        .iter()
        .take(LARGEST)
        .map(|it| size(it.bytes) + if it.earlier { "*" } else { "" });
    lines.extend(
        blocks
            .reduce(|all, next| format!("{all}, {next}"))
            .map(|all| format!("  Largest: {all}")),
    );
    lines.extend(
        own.largest
            .iter()
            .take(LARGEST)
            .any(|it| it.earlier)
            .then(|| "  * It was there before.".into()),
    );
    lines.push(String::new());
    lines
}

pub fn arithmetic(ranks: &[RankSummary], top: usize) -> Vec<String> {
    let scaled = |number: f64| {
        let power = (number.max(1.0).log10() / 3.0).floor().min(5.0);
        format!(
            "{:.1} {}",
            number / 1e3f64.powf(power),
            [" ", "k", "M", "G", "T", "P"][power as usize]
        )
    };
    let row = |name: &str, [count, flops, rate]: [&str; 3]| {
        format!("{}{count:>8}{flops:>11}{rate:>11}", padded(name, 48))
    };
    let line = |(name, it): &(Name, Arithmetic)| {
        let rate = it.flops_per_second().map_or("unknown".into(), scaled);
        row(
            &shorten(&printable(name), 47),
            [&it.count.to_string(), &scaled(it.flops), &rate],
        )
    };
    let rows: Vec<String> = Arithmetic::by_operator(ranks)
        .iter()
        .take(top)
        .map(line)
        .collect();
    if rows.is_empty() {
        rows
    } else {
        [
            vec![row("arithmetic", ["count", "FLOP", "FLOP/s"])],
            rows,
            vec![String::new()],
        ]
        .concat()
    }
}

pub fn arithmetic_json(ranks: &[RankSummary]) -> Value {
    let row = |(name, it): (Name, Arithmetic)| json!({ "name": name, "count": it.count, "flops": it.flops, "flops_per_s": it.flops_per_second() });
    Arithmetic::by_operator(ranks).into_iter().map(row).collect()
}
