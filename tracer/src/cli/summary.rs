//! The result of a capture, for people and for programs.

use serde_json::json;

use super::quantities::{size, time};
use super::terminal::{printable, shorten};
use crate::analysis::Breakdown;
use crate::capture::Recorded;
use crate::timeline::Time;

const TOP_KERNELS: usize = 5;
/// Of more steps than this, the table shows the first and the last ones.
const MOST_ROWS: usize = 16;

pub fn json(recorded: &Recorded) -> String {
    let Recorded { path, bytes, rank, summary, ending } = recorded;
    let rank = json!({
        "rank": rank.rank,
        "host": rank.host,
        "pid": rank.pid,
        "device": rank.device,
        "versions": rank.versions,
        "kernels": summary.kernels,
        "collectives": summary.collectives,
        "slices": summary.slices,
        "steps": summary.units,
        "top_kernels": summary.top_kernels(20),
    });
    let (file, complete) = (path.to_string_lossy(), ending.is_complete());
    let result = json!({
        "file": file, "bytes": bytes, "complete": complete, "ranks": [rank], "lost": ending.lost, "notices": ending.notices,
        "overhead": ending.overhead,
    });
    format!("{result:#}\n")
}

pub fn text(recorded: &Recorded) -> String {
    let Recorded { path, bytes, rank, summary, ending } = recorded;
    let mut lines = vec![String::new()];
    if !summary.units.is_empty() {
        let counts = match summary.units.iter().any(|unit| unit.computing.is_some()) {
            true => format!("{} kernels, {} collectives", summary.kernels, summary.collectives),
            false => "host side only".into(),
        };
        lines.extend([format!("{}: {counts}", printable(&rank.title())), String::new()]);
        lines.extend(step_table(&summary.units));
        lines.push(String::new());
    }

    let top = summary.top_kernels(TOP_KERNELS);
    if !top.is_empty() {
        lines.push(format!("{:<51}{:>8}{:>12}{:>7}", "top kernels", "count", "total", "share"));
        for kernel in top {
            let (name, total) = (shorten(&printable(&kernel.name), 50), time(kernel.total));
            lines.push(format!("{name:<51}{:>8}{total:>12}{:>6.0}%", kernel.count, 100.0 * kernel.share));
        }
        lines.push(String::new());
    }

    if !summary.units.is_empty() {
        let share = 100.0 * ending.overhead.busiest_thread_share;
        let share = if share < 0.01 { "under 0.01%".into() } else { format!("about {share:.2}%") };
        let rest = if summary.kernels > 0 { ", and MSPTI's own" } else { "" };
        lines.push(format!("Overhead: {share} of the busiest thread for probes{rest}."));
    }
    lines.push(format!("Trace: {} ({})", printable(&path.to_string_lossy()), size(*bytes)));
    if !ending.is_complete() {
        lines.push("It is incomplete: see the warnings.".into());
    }
    lines.push("Open it at https://ui.perfetto.dev, which reads it inside your browser.".into());
    lines.join("\n") + "\n"
}

fn step_table(units: &[Breakdown]) -> Vec<String> {
    let label = |unit: &Breakdown| {
        let mark = if unit.partial { " (part)" } else { "" };
        unit.step.map_or_else(|| "no step".into(), |step| format!("{step}{mark}"))
    };
    let mut lines = vec![format!(
        "{:<11}{:>11}{:>18}{:>20}{:>18}",
        "step", "duration", "computing", "exposed comm.", "idle"
    )];
    lines.extend(units.iter().map(|unit| row(&label(unit), unit)));
    if units.len() > MOST_ROWS {
        let hidden = format!("({} more: see --json)", units.len() - MOST_ROWS);
        lines.splice(1 + MOST_ROWS / 2..lines.len() - MOST_ROWS / 2, [hidden]);
    }

    let steps: Vec<&Breakdown> = units.iter().filter(|unit| unit.step.is_some() && !unit.partial).collect();
    if steps.len() > 2 {
        lines.push(row("mean", &combine(&steps, steps.len())));
    } else if steps.is_empty() && units.len() > 1 {
        lines.push(row("total", &combine(&units.iter().collect::<Vec<_>>(), 1)));
    }
    lines
}

/// The sum of each figure over `divisor`, unknown if any part is.
fn combine(units: &[&Breakdown], divisor: usize) -> Breakdown {
    let over = |figure: fn(&Breakdown) -> Option<Time>| {
        units.iter().map(|unit| figure(unit)).sum::<Option<Time>>().map(|sum| sum / divisor as Time)
    };
    Breakdown {
        duration: over(|unit| Some(unit.duration)).unwrap_or(0),
        computing: over(|unit| unit.computing),
        exposed_communication: over(|unit| unit.exposed_communication),
        idle: over(|unit| unit.idle),
        missing_device_records: units.iter().map(|unit| unit.missing_device_records).sum(),
        ..Breakdown::default()
    }
}

/// Shares are of the device's time, which the three figures add up to. With records missing, there are none.
fn row(label: &str, unit: &Breakdown) -> String {
    let figures = [unit.computing, unit.exposed_communication, unit.idle];
    let whole = figures.into_iter().sum::<Option<Time>>().filter(|whole| *whole > 0);
    let [computing, communication, idle] = figures.map(|figure| match (figure, whole) {
        (None, _) => "unknown".into(),
        (Some(figure), Some(whole)) => {
            format!("{} {:>3.0}%", time(figure), 100.0 * figure as f64 / whole as f64)
        }
        (Some(figure), None) if unit.missing_device_records > 0 => format!("about {}", time(figure)),
        (Some(figure), None) => format!("{}     ", time(figure)),
    });
    format!("{label:<11}{:>11}{computing:>18}{communication:>20}{idle:>18}", time(unit.duration))
}
