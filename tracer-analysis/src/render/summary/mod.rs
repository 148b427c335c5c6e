//! The result of a capture, for people and for programs.

pub mod inside;
mod ranks;
mod steps;

use std::path::Path;

use serde_json::{Value, json};

pub use self::steps::further_parts_of;
use super::findings;
use crate::analysis::{Listing, RankSummary, Report, Row};
use crate::merge::WrittenTrace;
use crate::model::Time;
use crate::model::quantity::{size, time};
use crate::model::text::{padded, printable, quoted, shorten};

pub const IDLE_LINES: &str = "Python lines, while the device is idle";
pub const MODULES: &str = "top modules, by their own kernels in forward";
const TOP_KERNELS: usize = 5;
const TOP_FINDINGS: usize = 3;
/// Of more rows than this, a table shows the first and the last ones.
const MAX_ROWS: usize = 16;

pub fn rank_json(it @ RankSummary { rank, summary }: &RankSummary, top: usize) -> Value {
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
        "steps": summary.steps,
        "counters": summary.counters,
        "memory": summary.memory.peak_allocated.map(|_| &summary.memory),
        "idle_lines": Listing::IdleLines.top(std::slice::from_ref(it), top),
        "top_kernels": Listing::Kernels.top(std::slice::from_ref(it), top),
    })
}

pub fn json(
    WrittenTrace {
        path,
        bytes,
        ranks,
        outcome: ending,
        exports,
        is_removed,
    }: &WrittenTrace,
    report: &Report,
) -> String {
    let result = json!({
        "file": (!is_removed).then(|| path.to_string_lossy()),
        "bytes": bytes,
        "exports": exports.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>(),
        "complete": ending.is_complete(),
        "ranks": ranks.iter().map(|it| rank_json(it, 20)).collect::<Vec<_>>(),
        "verdict": report.verdict,
        "findings": report.findings,
        "collectives": ending.collectives,
        "clocks": ending.clocks,
        "lost": ending.lost,
        "notices": ending.notices,
        "overhead": ending.overhead,
    });
    format!("{result:#}\n")
}

/// Whose capture it is, and how much it holds.
pub fn headline(ranks: &[RankSummary]) -> String {
    let title = if let [only] = ranks {
        only.rank.title()
    } else {
        ranks::title(ranks)
    };
    let (kernels, collectives) = ranks.iter().fold((0, 0), |sum, it| {
        (sum.0 + it.summary.kernels, sum.1 + it.summary.collectives)
    });
    match ranks
        .iter()
        .flat_map(|it| &it.summary.steps)
        .any(|unit| unit.computing.is_some())
    {
        true => format!(
            "{}: {kernels} kernels, {collectives} collectives",
            printable(&title)
        ),
        false => format!("{}: host side only", printable(&title)),
    }
}

/// Of the mean rank's typical step.
pub fn phases(ranks: &[RankSummary]) -> Option<String> {
    let steps: Vec<_> = ranks
        .iter()
        .filter_map(|it| it.summary.typical())
        .map(|it| it.phases)
        .collect();
    let sums = [
        (
            "data loading",
            steps.iter().map(|it| it.data_loading).sum::<Option<Time>>(),
        ),
        ("backward", steps.iter().map(|it| it.backward).sum()),
        ("optimizer", steps.iter().map(|it| it.optimizer).sum()),
    ];
    let told = sums.into_iter().filter_map(|(name, sum)| {
        Some(format!(
            "{name} {}",
            time(sum.filter(|it| *it > 0)? / steps.len() as Time)
        ))
    });
    told.reduce(|all, next| format!("{all}, {next}"))
        .map(|all| format!("On the host: {all}."))
}

/// A table and an empty line, or nothing if there are no rows.
pub fn listing(title: &str, rows: &[Row]) -> Vec<String> {
    let line = |it: &Row| {
        let (name, total) = (padded(&shorten(&printable(&it.name), 50), 51), time(it.total));
        format!("{name}{:>8}{total:>12}{:>6.0}%", it.count, 100.0 * it.share)
    };
    let head = format!("{title:<51}{:>8}{:>12}{:>7}", "count", "total", "share");
    [head]
        .into_iter()
        .chain(rows.iter().map(line))
        .chain([String::new()])
        .filter(|_| !rows.is_empty())
        .collect()
}

pub fn text(recorded: &WrittenTrace, report: &Report, width: usize) -> String {
    let WrittenTrace {
        path,
        bytes,
        ranks,
        outcome: ending,
        exports,
        is_removed,
    } = recorded;
    let has_units = ranks.iter().any(|it| !it.summary.steps.is_empty());
    let has_kernels = ranks.iter().any(|it| it.summary.kernels > 0);
    let mut lines = vec![String::new()];
    if has_units {
        lines.extend([headline(ranks), String::new()]);
        lines.extend(if let [only] = &ranks[..] {
            steps::table(&only.summary.steps)
        } else {
            ranks::table(ranks)
        });
        lines.extend(phases(ranks));
        lines.push(String::new());
    }
    lines.extend(listing(IDLE_LINES, &Listing::IdleLines.top(ranks, TOP_FINDINGS)));
    lines.extend(listing("top kernels", &Listing::Kernels.top(ranks, TOP_KERNELS)));
    lines.extend(listing(
        MODULES,
        &Listing::ModulesOnDevice.top(ranks, TOP_FINDINGS),
    ));
    lines.extend(inside::arithmetic(ranks, TOP_FINDINGS));
    lines.extend(inside::memory(ranks));
    if has_kernels || !report.findings.is_empty() {
        // That one rank has no slow one among it goes without saying.
        let verdict = usize::from(ranks.len() == 1);
        lines.extend(
            findings::lines(report, ranks.len(), TOP_FINDINGS, false, width)
                .into_iter()
                .skip(verdict),
        );
        let kept = exports
            .first()
            .filter(|_| *is_removed)
            .and_then(|folder| folder.parent())
            .unwrap_or(path);
        let kept = if kept.as_os_str().is_empty() {
            ".".into()
        } else {
            quoted(&kept.to_string_lossy())
        };
        lines.extend([
            format!("For all findings, with evidence and advice: npu-trace report {kept}"),
            String::new(),
        ]);
    }

    lines.extend(ranks::ties(ending));
    if has_units && ranks.iter().any(|it| it.rank.imported.is_none()) {
        let share = 100.0 * ending.overhead.busiest_thread_share;
        let share = if share < 0.01 {
            "under 0.01%".into()
        } else {
            format!("about {share:.2}%")
        };
        let rest = if has_kernels { ", and MSPTI's own" } else { "" };
        lines.push(format!(
            "Overhead: {share} of the busiest thread for probes{rest}."
        ));
    }
    if let Some(place) = exports.first().and_then(|folder| folder.parent()) {
        lines.push(describe_export(
            &exports.iter().map(|it| it.to_string_lossy()).collect::<Vec<_>>(),
            place,
        ));
    }
    lines.extend(
        (!is_removed).then(|| format!("Trace: {} ({})", printable(&path.to_string_lossy()), size(*bytes))),
    );
    if !ending.is_complete() {
        lines.push("It is incomplete: see the warnings.".into());
    }
    lines.extend(ranks::way_to_open(recorded).into_iter().filter(|_| !is_removed));
    lines.join("\n") + "\n"
}

/// Takes out the middle of a table's rows if they are too many.
fn elide(rows: &mut Vec<String>) {
    if rows.len() > MAX_ROWS {
        let hidden = format!("({} more: see --json)", rows.len() - MAX_ROWS);
        rows.splice(MAX_ROWS / 2..rows.len() - MAX_ROWS / 2, [hidden]);
    }
}

pub fn describe_export(files: &[impl AsRef<str>], place: &Path) -> String {
    match files {
        [only] => format!("Export: {}", printable(only.as_ref())),
        _ => format!(
            "Export: {} ranks' folders in {}",
            files.len(),
            printable(&Path::new(".").join(place).to_string_lossy())
        ),
    }
}
