//! The report for a terminal: the answers first, then the figures behind them.

use crate::analysis::{Breakdown, Communicator, RankSummary};
use crate::model::Time;
use crate::model::quantity::{size, time};
use crate::model::text::{padded, printable, shorten};
use crate::render::report::{LISTINGS, Subject};
use crate::render::summary;

/// Above this, ranks have a row for their mean step, and above it again, only some ranks have.
const MAX_ROWS: usize = 32;

pub fn render(
    subject @ Subject {
        ranks,
        report,
        outcome: ending,
    }: &Subject,
    top: usize,
    width: usize,
) -> String {
    let mut lines = vec![summary::headline(ranks), String::new()];
    lines.extend(crate::render::findings::lines(
        report,
        ranks.len(),
        usize::MAX,
        true,
        width,
    ));
    if !report.findings.is_empty() {
        let has_steps = ranks.iter().any(|it| it.summary.whole_steps().next().is_some());
        lines.extend([
            String::new(),
            format!(
                "Costs and counts are for {}, and may overlap.",
                if has_steps {
                    "a typical step"
                } else {
                    "the whole capture"
                }
            ),
        ]);
    }
    lines.push(String::new());
    lines.extend(steps(subject));
    lines.extend(communicators(&report.communicators, top));
    for (listing, _, title) in LISTINGS {
        lines.extend(summary::listing(title, &listing.top(ranks, top)));
    }
    lines.extend(summary::inside::arithmetic(ranks, top));
    lines.extend(summary::inside::memory(ranks));
    if !ending.is_complete() {
        lines.push("The capture is incomplete: see the warnings.".into());
    }
    lines.join("\n").trim_end().to_owned() + "\n"
}

fn steps(Subject { ranks, report, .. }: &Subject) -> Vec<String> {
    let row = |rank: &RankSummary, step: String, it: &Breakdown| {
        let figures = [
            Some(it.duration),
            it.computing,
            it.communication,
            it.overlapped,
            it.idle,
            it.stage,
            it.bubble,
        ];
        let cell = |figure: Option<Time>| {
            format!(
                "{:>10}",
                figure.map_or("unknown".into(), |time| format!("{:.2}", time as f64 / 1e6))
            )
        };
        format!("{:<4} {step:<5}{}", rank.rank.rank, figures.map(cell).concat())
    };
    let label = |it: &Breakdown| {
        it.step.map_or("none".into(), |step| {
            format!("{step}{}", if it.partial { "*" } else { "" })
        })
    };
    let units = || {
        ranks
            .iter()
            .flat_map(|rank| rank.summary.steps.iter().map(move |unit| (rank, unit)))
    };
    let mut notes = Vec::from_iter(
        summary::further_parts_of(ranks)
            .into_iter()
            .chain(summary::phases(ranks)),
    );
    let rows: Vec<String> = if units().count() <= MAX_ROWS {
        notes.extend(
            units()
                .any(|(_, it)| it.partial && it.step.is_some())
                .then(|| "* Only a part of it was recorded.".into()),
        );
        units().map(|(rank, unit)| row(rank, label(unit), unit)).collect()
    } else {
        let mut places: Vec<usize> = (0..ranks.len()).collect();
        if places.len() > MAX_ROWS {
            places.sort_by_key(|place| report.lateness[*place].values().sum::<Time>());
            places.drain(4..places.len() - 8);
            places.sort_unstable();
            notes.push("These are the 8 ranks that wait least and the 4 that wait most.".into());
        }
        notes.push("For each step and rank, use --ranks and --steps, --json or --html.".into());
        let typical = |it: &RankSummary| {
            let steps: Vec<_> = it.summary.whole_steps().collect();
            let step = if let [only] = steps[..] {
                label(only)
            } else {
                if steps.is_empty() { "all" } else { "mean" }.into()
            };
            Some(row(it, step, &it.summary.mean()?))
        };
        places
            .into_iter()
            .filter_map(|place| typical(&ranks[place]))
            .collect()
    };
    if units().any(|(_, it)| it.is_inferred) {
        notes
            .push("Where the capture lacks a step's start on the host, its duration is the device's.".into());
    }
    if units().any(|(_, it)| it.missing_device_records > 0) {
        notes.push(
            "Where idle is unknown, records are missing, and the other figures are lower bounds.".into(),
        );
    }
    let head = [
        "duration",
        "computing",
        "comm.",
        "overlap",
        "idle",
        "stage",
        "bubble",
    ]
    .map(|name| format!("{name:>10}"))
    .concat();
    let head = ["steps, in ms".into(), format!("rank step {head}")];
    head.into_iter()
        .chain(rows)
        .chain(notes)
        .chain([String::new()])
        .collect()
}

fn communicators(all: &[Communicator], top: usize) -> Vec<String> {
    let line = |name: &str, cells: [String; 6]| {
        let [ranks, count, bytes, transfer, waiting, bandwidth] = cells;
        let name = padded(name, 26);
        format!("{name}{ranks:>6}{count:>7}{bytes:>11}{transfer:>11}{waiting:>11}{bandwidth:>8}")
    };
    let row = |it: &Communicator| {
        let name = it
            .role
            .as_ref()
            .map_or_else(|| it.name.to_string(), |role| format!("{role}: {}", it.name));
        let [bytes, transfer, waiting, bandwidth] = [
            it.bytes.map(|it| size(it as u64)),
            it.transfer.map(time),
            it.waiting.map(time),
            it.bandwidth_gb_per_s.map(|it| format!("{it:.2}")),
        ]
        .map(|cell| cell.unwrap_or("unknown".into()));
        line(
            &shorten(&printable(&name), 26),
            [
                it.ranks.len().to_string(),
                it.count.to_string(),
                bytes,
                transfer,
                waiting,
                bandwidth,
            ],
        )
    };
    if all.is_empty() || top == 0 {
        return Vec::new();
    }
    let head = line(
        "communicators, mean member",
        ["ranks", "count", "bytes", "transfer", "waiting", "GB/s"].map(String::from),
    );
    let more = (all.len() > top).then(|| format!("({} more: raise --top)", all.len() - top));
    [head]
        .into_iter()
        .chain(all.iter().take(top).map(row))
        .chain(more)
        .chain([String::new()])
        .collect()
}
