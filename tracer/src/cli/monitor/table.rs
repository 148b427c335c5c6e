//! A monitor's figures as text.

use std::collections::{BTreeMap, BTreeSet};

use tracer_analysis::model::metrics::{ActivityTotal, RankMetrics};
use tracer_analysis::model::quantity::{percent, size, time};
use tracer_analysis::model::text::{counted, padded, printable, shorten};
use tracer_analysis::model::{ActivityKind, SECOND, Time};

pub fn clock_time(at: Time) -> String {
    let at = jiff::Timestamp::from_nanosecond(at.into()).unwrap_or_default();
    at.to_zoned(jiff::tz::TimeZone::system())
        .strftime("%Y-%m-%d %H:%M:%S")
        .to_string()
}

fn cells(it: &RankMetrics) -> [String; 5] {
    let step = |microseconds: Option<f64>| microseconds.map(|it| time((it * 1e3) as Time));
    let [computing, exposed, idle] =
        [it.computing, it.exposed_communication, it.idle].map(|it| it.map(percent));
    [
        step(it.step_median_us),
        step(it.step_p99_us),
        computing,
        exposed,
        idle,
    ]
    .map(|it| it.unwrap_or("unknown".into()))
}

/// For how many seconds no step has ended, if that is unusual.
fn silence(it: &RankMetrics, now: Time) -> Option<Time> {
    let usual = it.step_median_us.map_or(0, |it| (3e3 * it) as Time);
    Some(now - it.last_step_end_ns?)
        .filter(|quiet| *quiet > usual.max(3 * SECOND))
        .map(|quiet| quiet / SECOND)
}

/// The shares that have no column, where they matter.
fn further_shares(it: &RankMetrics) -> Vec<String> {
    let shares = [("fused", it.fused), ("copies", it.copying)];
    let tell = |(name, share): (&str, Option<f64>)| {
        Some(format!("{name} {}", percent(share.filter(|it| *it >= 0.01)?)))
    };
    shares.into_iter().filter_map(tell).collect()
}

/// One rank's interval, for a log.
pub fn line(it: &RankMetrics, now: Time) -> String {
    let [median, p99, computing, exposed, idle] = cells(it);
    let mut parts = vec![match it.step.filter(|_| it.steps > 0) {
        Some(step) => {
            format!(
                "{} to step {step}, median {median}, p99 {p99}",
                counted(it.steps as usize, "step")
            )
        }
        None => silence(it, now).map_or("no step".into(), |seconds| format!("no step for {seconds} s")),
    }];
    parts.extend((it.skipped_steps > 0).then(|| format!("{} SKIPPED for overflow", it.skipped_steps)));
    for (name, length) in [("evaluation", it.evaluation_us), ("checkpoint", it.checkpoint_us)] {
        parts.extend((length > 0.0).then(|| format!("{name} {}", time((length * 1e3) as Time))));
    }
    parts.extend(
        it.computing
            .map(|_| format!("computing {computing}, exposed comm. {exposed}, idle {idle}")),
    );
    parts.extend(further_shares(it));
    for (kind, total) in &it.kinds {
        let bytes = if kind.has_bytes() {
            format!(", {}", size(total.bytes))
        } else {
            String::new()
        };
        parts.push(format!(
            "{kind} {} in {}{bytes}",
            total.count,
            time(total.time_ns)
        ));
    }
    parts.extend((it.missing_records > 0).then(|| format!("{} records missing", it.missing_records)));
    parts.extend(it.straggler.as_ref().map(|why| format!("STRAGGLER: {why}")));
    printable(&format!(
        "{} {} {} rank {}: {}",
        clock_time(now),
        it.label.host,
        it.label.job,
        it.label.rank,
        parts.join("; ")
    ))
}

/// The ranks, with the remarkable ones among the `most` that are shown, and then all their activities by kind.
pub fn table(all: &[&RankMetrics], now: Time, most: usize) -> Vec<String> {
    let row = |rank: &str, host: &str, step: &str, cells: [String; 5], mark: &str| {
        let [median, p99, computing, exposed, idle] = cells;
        let host = padded(&shorten(&printable(host), 9), 9);
        format!("{rank:<5}{host}{step:>8}{median:>10}{p99:>10}{computing:>10}{exposed:>8}{idle:>8}  {mark}")
            .trim_end()
            .to_owned()
    };
    let mut shown = all.to_vec();
    shown.sort_by_key(|it| (it.straggler.is_none(), silence(it, now).is_none()));
    shown.truncate(most.max(1));
    shown.sort_by_key(|it| &it.label);
    let has_jobs = all.iter().map(|it| &it.label.job).collect::<BTreeSet<_>>().len() > 1;
    let mut lines = vec![row(
        "rank",
        "host",
        "step",
        ["median", "p99", "computing", "comm.", "idle"].map(Into::into),
        "",
    )];
    for job in shown.chunk_by(|a, b| a.label.job == b.label.job) {
        lines.extend(has_jobs.then(|| printable(&format!("job {}", job[0].label.job))));
        for it in job {
            let quiet = silence(it, now).map(|seconds| format!("quiet {seconds}s"));
            let mark = quiet.or(it.straggler.as_ref().map(|_| "STRAGGLER".into()));
            let mark = mark.or((it.skipped_steps > 0).then(|| format!("{} skipped", it.skipped_steps)));
            let mark = mark.or((it.missing_records > 0).then(|| "lost data".into()));
            let mark = mark.unwrap_or_else(|| further_shares(it).join(", "));
            let step = it.step.map_or("-".into(), |it| it.to_string());
            lines.push(row(
                &it.label.rank.to_string(),
                &it.label.host,
                &step,
                cells(it),
                &mark,
            ));
        }
    }
    lines.extend((shown.len() < all.len()).then(|| format!("({} more ranks)", all.len() - shown.len())));
    lines.extend(
        shown
            .iter()
            .filter_map(|it| it.straggler.as_deref())
            .take(2)
            .map(printable),
    );

    let mut kinds: BTreeMap<ActivityKind, ActivityTotal> = BTreeMap::new();
    all.iter()
        .flat_map(|it| &it.kinds)
        .for_each(|(kind, total)| kinds.entry(*kind).or_default().add(*total));
    if !kinds.is_empty() {
        lines.extend([
            String::new(),
            format!(
                "{:<22}{:>10}{:>12}{:>12}",
                "all ranks, by kind", "count", "time", "bytes"
            ),
        ]);
    }
    for (kind, total) in kinds {
        let bytes = if kind.has_bytes() {
            size(total.bytes)
        } else {
            String::new()
        };
        lines.push(
            format!(
                "{kind:<22}{:>10}{:>12}{bytes:>12}",
                total.count,
                time(total.time_ns)
            )
            .trim_end()
            .into(),
        );
    }
    lines
}
