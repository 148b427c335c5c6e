//! A monitor's metrics as text: a line for a log, or a table for a terminal.

use std::collections::{BTreeMap, BTreeSet};

use super::{Column, Table, serving};
use crate::model::metrics::{ActivityTotal, RankMemory, RankMetrics};
use crate::model::quantity::{percent, size, time};
use crate::model::text::{counted, printable, wrap};
use crate::model::{ActivityKind, SECOND, Time};

/// The word that ends the row of a rank for which the others wait.
pub const STRAGGLER: &str = "STRAGGLER";
/// The word that ends the row of a rank whose memory grows steadily.
pub const MEMORY_GROWS: &str = "MEMORY";

/// A rank counts as quiet once no step has ended for this many median steps, and for at least [`MIN_QUIET_TIME`].
const MIN_QUIET_STEPS: f64 = 3.0;
const MIN_QUIET_TIME: Time = 3 * SECOND;
/// Fused kernels and copies are mentioned only from this share of the time on.
const MIN_MENTIONED_SHARE: f64 = 0.01;
/// How many stragglers are explained below the table.
const MAX_EXPLAINED_STRAGGLERS: usize = 2;
const TABLE_WIDTH: usize = 80;
const HOST_WIDTH: usize = 9;
const UNKNOWN: &str = "unknown";

/// A time as the local date and time of day.
pub fn clock_time(time: Time) -> String {
    let timestamp = jiff::Timestamp::from_nanosecond(time.into()).unwrap_or_default();
    timestamp
        .to_zoned(jiff::tz::TimeZone::system())
        .strftime("%Y-%m-%d %H:%M:%S")
        .to_string()
}

/// One rank's metrics of the interval that ended at `now`, on one line.
pub fn log_line(rank: &RankMetrics, now: Time) -> String {
    let mut parts = vec![steps_text(rank, now)];
    parts.extend(rank.serving.iter().flat_map(serving::monitor::log_parts));
    if rank.skipped_steps > 0 {
        parts.push(format!("{} SKIPPED for overflow", rank.skipped_steps));
    }
    for (phase, microseconds) in [
        ("evaluation", rank.evaluation_us),
        ("checkpoint", rank.checkpoint_us),
    ] {
        if microseconds > 0.0 {
            parts.push(format!("{phase} {}", time_text(Some(microseconds))));
        }
    }
    if rank.computing.is_some() {
        parts.push(format!(
            "computing {}, exposed comm. {}, idle {}",
            share_text(rank.computing),
            share_text(rank.exposed_communication),
            share_text(rank.idle)
        ));
    }
    parts.extend(other_shares(rank));
    for (kind, total) in &rank.kinds {
        let mut part = format!("{kind} {} in {}", total.count, time(total.time_ns));
        if kind.has_bytes() {
            part += &format!(", {}", size(total.bytes));
        }
        parts.push(part);
    }
    if rank.missing_records > 0 {
        parts.push(format!("{} records missing", rank.missing_records));
    }
    if let Some(reason) = &rank.straggler {
        parts.push(format!("{STRAGGLER}: {reason}"));
    }
    parts.extend(memory_text(&rank.memory).map(|text| format!("memory {text}")));
    for growth in &rank.memory.growth {
        parts.push(format!("{MEMORY_GROWS}: {}", growth.text));
    }
    let label = &rank.label;
    let prefix = format!(
        "{} {} {} rank {}",
        clock_time(now),
        label.host,
        label.job,
        label.rank
    );
    printable(&format!("{prefix}: {}", parts.join("; ")))
}

/// The lines of a table of at most `max_ranks` ranks, followed by the activities of all ranks by kind.
///
/// If not all ranks fit, ranks whose memory grows, stragglers and quiet ranks are chosen first.
pub fn table(ranks: &[&RankMetrics], now: Time, max_ranks: usize) -> Vec<String> {
    let mut shown = ranks.to_vec();
    shown.sort_by_key(|rank| {
        (
            rank.memory.growth.is_empty(),
            rank.straggler.is_none(),
            quiet_seconds(rank, now).is_none(),
        )
    });
    shown.truncate(max_ranks.max(1));
    shown.sort_by_key(|rank| &rank.label);
    let jobs: BTreeSet<&String> = ranks.iter().map(|rank| &rank.label.job).collect();

    let mut table = Table::new(rank_columns());
    for job in shown.chunk_by(|a, b| a.label.job == b.label.job) {
        if jobs.len() > 1 {
            table.push_line(format!("job {}", job[0].label.job));
        }
        for rank in job {
            table.push(rank_cells(rank, now));
        }
    }
    if shown.len() < ranks.len() {
        table.push_line(format!("({} more ranks)", ranks.len() - shown.len()));
    }
    let reasons = shown.iter().filter_map(|rank| rank.straggler.as_ref());
    for reason in reasons.take(MAX_EXPLAINED_STRAGGLERS) {
        table.push_line(reason);
    }

    let mut lines = table.lines();
    lines.extend(memory_lines(ranks));
    let servers = ranks.iter().filter_map(|rank| rank.serving.as_ref());
    for totals in [serving::monitor::table(servers), kinds_table(ranks)] {
        if !totals.is_empty() {
            lines.push(String::new());
            lines.extend(totals.lines());
        }
    }
    lines
}

/// The widths are fixed, so that the columns stay where they are when the table is redrawn.
fn rank_columns() -> [Column; 9] {
    [
        Column::left("rank").width(5),
        Column::left("host").width(HOST_WIDTH).shorten_to(HOST_WIDTH),
        Column::right("step").width(8),
        Column::right("median").width(10),
        Column::right("p99").width(10),
        Column::right("computing").width(10),
        Column::right("comm.").width(8),
        Column::right("idle").width(8),
        Column::left("").gap(2),
    ]
}

fn rank_cells(rank: &RankMetrics, now: Time) -> [String; 9] {
    [
        rank.label.rank.to_string(),
        rank.label.host.clone(),
        rank.step.map_or("-".into(), |step| step.to_string()),
        time_text(rank.step_median_us),
        time_text(rank.step_p99_us),
        share_text(rank.computing),
        share_text(rank.exposed_communication),
        share_text(rank.idle),
        remark(rank, now),
    ]
}

/// The one most important thing about a rank that has no column.
fn remark(rank: &RankMetrics, now: Time) -> String {
    if is_idle(rank) && rank.steps == 0 {
        "no requests".into()
    } else if let Some(seconds) = quiet_seconds(rank, now) {
        format!("quiet {seconds}s")
    } else if !rank.memory.growth.is_empty() {
        MEMORY_GROWS.into()
    } else if rank.straggler.is_some() {
        STRAGGLER.into()
    } else if rank.skipped_steps > 0 {
        format!("{} skipped", rank.skipped_steps)
    } else if rank.missing_records > 0 {
        "lost data".into()
    } else {
        other_shares(rank).join(", ")
    }
}

/// The growth that leaves least time, or else the most memory that any rank uses.
fn memory_lines(ranks: &[&RankMetrics]) -> Vec<String> {
    let growing = ranks
        .iter()
        .filter_map(|rank| Some((rank.label.rank, rank.memory.growth.first()?)));
    if let Some((rank, growth)) = growing.min_by_key(|(_, growth)| growth.urgency()) {
        let text = wrap(
            &printable(&format!("rank {rank}: {}", growth.text)),
            0,
            2,
            TABLE_WIDTH,
        );
        return text.lines().map(String::from).collect();
    }
    let most = RankMemory {
        reserved_bytes: ranks.iter().filter_map(|rank| rank.memory.reserved_bytes).max(),
        host_bytes: ranks.iter().filter_map(|rank| rank.memory.host_bytes).max(),
        ..RankMemory::default()
    };
    Vec::from_iter(memory_text(&most).map(|text| format!("memory of a rank: up to {text}")))
}

fn memory_text(memory: &RankMemory) -> Option<String> {
    let on_host = format!("{} on the host", size(memory.host_bytes?));
    Some(match memory.reserved_bytes {
        Some(reserved) => format!("{} on the device, {on_host}", size(reserved)),
        None => on_host,
    })
}

/// Whether the rank is a server's, and has no request.
fn is_idle(rank: &RankMetrics) -> bool {
    rank.serving.as_ref().is_some_and(|serving| serving.idle)
}

fn kinds_table(ranks: &[&RankMetrics]) -> Table {
    let mut totals: BTreeMap<ActivityKind, ActivityTotal> = BTreeMap::new();
    for (kind, total) in ranks.iter().flat_map(|rank| &rank.kinds) {
        totals.entry(*kind).or_default().add(*total);
    }
    let mut table = Table::new([
        Column::left("all ranks, by kind").width(22),
        Column::right("count").width(10),
        Column::right("time").width(12),
        Column::right("bytes").width(12),
    ]);
    for (kind, total) in totals {
        let bytes = if kind.has_bytes() {
            size(total.bytes)
        } else {
            String::new()
        };
        table.push([
            kind.to_string(),
            total.count.to_string(),
            time(total.time_ns),
            bytes,
        ]);
    }
    table
}

fn steps_text(rank: &RankMetrics, now: Time) -> String {
    if let Some(newest) = rank.step.filter(|_| rank.steps > 0) {
        let steps = counted(rank.steps as usize, "step");
        if rank.serving.is_some() {
            return format!("{steps} to step {newest}");
        }
        let median = time_text(rank.step_median_us);
        let p99 = time_text(rank.step_p99_us);
        format!("{steps} to step {newest}, median {median}, p99 {p99}")
    } else if is_idle(rank) {
        "idle, with no request".into()
    } else if let Some(seconds) = quiet_seconds(rank, now) {
        format!("no step for {seconds} s")
    } else {
        "no step".into()
    }
}

/// For how many seconds no step has ended, if that is unusually long for this rank.
fn quiet_seconds(rank: &RankMetrics, now: Time) -> Option<Time> {
    let quiet_time = now - rank.last_step_end_ns.filter(|_| !is_idle(rank))?;
    let time_of_usual_steps = (MIN_QUIET_STEPS * 1e3 * rank.step_median_us.unwrap_or(0.0)) as Time;
    (quiet_time > time_of_usual_steps.max(MIN_QUIET_TIME)).then_some(quiet_time / SECOND)
}

/// The shares of the time that have no column, where they are large enough to matter.
fn other_shares(rank: &RankMetrics) -> Vec<String> {
    let mut texts = Vec::new();
    for (name, share) in [("fused", rank.fused), ("copies", rank.copying)] {
        if let Some(share) = share.filter(|share| *share >= MIN_MENTIONED_SHARE) {
            texts.push(format!("{name} {}", percent(share)));
        }
    }
    texts
}

fn time_text(microseconds: Option<f64>) -> String {
    microseconds.map_or(UNKNOWN.into(), |microseconds| time((microseconds * 1e3) as Time))
}

fn share_text(share: Option<f64>) -> String {
    share.map_or(UNKNOWN.into(), percent)
}
