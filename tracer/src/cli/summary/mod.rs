//! The result of a capture, for people and for programs.

mod ranks;
mod steps;

use serde_json::json;

use super::Status;
use super::quantities::{size, time};
use super::terminal::{self, printable, shorten};
use super::warnings::Warnings;
use crate::analysis::Summary;
use crate::recording::{Recorded, RecordedRank};

const TOP_KERNELS: usize = 5;
/// Of more rows than this, a table shows the first and the last ones.
const MOST_ROWS: usize = 16;

/// Shows the notices that have not been shown, and then the summary.
pub fn show(recorded: &Recorded, warnings: &mut Warnings, as_json: bool) -> Status {
    warnings.names_ranks |= recorded.ranks.len() > 1;
    recorded.ending.notices.iter().for_each(|notice| warnings.add(notice));
    warnings.finish();
    terminal::result(&if as_json { json(recorded) } else { text(recorded) });
    Status::of(recorded.ending.is_complete())
}

fn json(Recorded { path, bytes, ranks, ending }: &Recorded) -> String {
    let rank = |RecordedRank { rank, summary }: &RecordedRank| {
        json!({
            "rank": rank.rank,
            "host": rank.host,
            "pid": rank.pid,
            "device": rank.device,
            "versions": rank.versions,
            "has_own_steps": rank.has_own_steps,
            "kernels": summary.kernels,
            "collectives": summary.collectives,
            "slices": summary.slices,
            "steps": summary.units,
            "top_kernels": summary.top_kernels(20),
        })
    };
    let result = json!({
        "file": path.to_string_lossy(),
        "bytes": bytes,
        "complete": ending.is_complete(),
        "ranks": ranks.iter().map(rank).collect::<Vec<_>>(),
        "collectives": ending.collectives,
        "clocks": ending.clocks,
        "lost": ending.lost,
        "notices": ending.notices,
        "overhead": ending.overhead,
    });
    format!("{result:#}\n")
}

fn text(recorded: &Recorded) -> String {
    let Recorded { path, bytes, ranks, ending } = recorded;
    let all = Summary::of_all(ranks.iter().map(|it| &it.summary));
    let units = || ranks.iter().flat_map(|it| &it.summary.units);
    let counts = match units().any(|unit| unit.computing.is_some()) {
        true => format!("{} kernels, {} collectives", all.kernels, all.collectives),
        false => "host side only".into(),
    };
    let mut lines = vec![String::new()];
    if units().next().is_some() {
        let (title, table) = match &ranks[..] {
            [only] => (only.rank.title(), steps::table(&only.summary.units)),
            _ => (ranks::title(ranks), ranks::table(ranks)),
        };
        lines.extend([format!("{}: {counts}", printable(&title)), String::new()]);
        lines.extend(table);
        lines.push(String::new());
    }

    let top = all.top_kernels(TOP_KERNELS);
    if !top.is_empty() {
        lines.push(format!("{:<51}{:>8}{:>12}{:>7}", "top kernels", "count", "total", "share"));
        for kernel in top {
            let (name, total) = (shorten(&printable(&kernel.name), 50), time(kernel.total));
            lines.push(format!("{name:<51}{:>8}{total:>12}{:>6.0}%", kernel.count, 100.0 * kernel.share));
        }
        lines.push(String::new());
    }

    lines.extend(ranks::ties(ending));
    if units().next().is_some() {
        let share = 100.0 * ending.overhead.busiest_thread_share;
        let share = if share < 0.01 { "under 0.01%".into() } else { format!("about {share:.2}%") };
        let rest = if all.kernels > 0 { ", and MSPTI's own" } else { "" };
        lines.push(format!("Overhead: {share} of the busiest thread for probes{rest}."));
    }
    lines.push(format!("Trace: {} ({})", printable(&path.to_string_lossy()), size(*bytes)));
    if !ending.is_complete() {
        lines.push("It is incomplete: see the warnings.".into());
    }
    lines.extend(ranks::way_to_open(recorded));
    lines.join("\n") + "\n"
}

/// Takes out the middle of a table's rows if they are too many.
fn elide(rows: &mut Vec<String>) {
    if rows.len() > MOST_ROWS {
        let hidden = format!("({} more: see --json)", rows.len() - MOST_ROWS);
        rows.splice(MOST_ROWS / 2..rows.len() - MOST_ROWS / 2, [hidden]);
    }
}
