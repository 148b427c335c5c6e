//! A comparison, for people and for programs.

use std::path::Path;

use serde_json::{Value, json};

use super::summary;
use crate::analysis::{Change, Comparison, RankSummary, Report, Section};
use crate::model::quantity::{percent, size, time};
use crate::model::text::{padded, printable, shorten, wrap};
use crate::model::{CaptureOutcome, Time};

#[derive(Clone, Copy)]
pub struct Gate {
    pub limit: f64,
    pub has_failed: bool,
}

fn title(section: Section) -> &'static str {
    match section {
        Section::Breakdown => "a step of the mean rank",
        Section::KernelClasses => "kinds of kernel",
        Section::Kernels => "kernels",
        Section::Operators => "operators, on the device",
        Section::Communication => "collectives, with their waiting",
        Section::HostOperators => "operators and ranges, on the host",
        Section::ApiCalls => "API calls",
        Section::Memory => "memory",
    }
}

/// A difference too small to show has no sign.
fn signed(difference: f64, show: impl Fn(f64) -> String) -> String {
    let size = show(difference.abs());
    if size == show(0.0) {
        size
    } else {
        format!("{}{size}", if difference < 0.0 { '-' } else { '+' })
    }
}

fn nanoseconds(value: f64) -> String {
    time(value.round() as Time)
}

/// The others' time in collectives is then its doing.
/// One of the two captures that are compared.
pub struct Side<'a> {
    pub path: &'a Path,
    pub ranks: Vec<RankSummary>,
    pub outcome: CaptureOutcome,
}

fn slow_ranks(sides: &[Side; 2]) -> String {
    let findings = sides.each_ref().map(|it| Report::of(&it.ranks).findings);
    let told = ["A", "B"]
        .into_iter()
        .zip(&findings)
        .filter_map(|(side, findings)| {
            findings
                .iter()
                .find(|it| it.cause.is_some())
                .map(|it| format!(" In {side}, {}.", it.text))
        });
    told.collect()
}

fn headline(comparison: &Comparison) -> String {
    let Some((difference, ratio)) = comparison.step.difference().zip(comparison.step.ratio()) else {
        return "The step time of one side is not known.".into();
    };
    if difference.abs() < 1.0 {
        return "B takes as long as A.".into();
    }
    let word = if difference > 0.0 { "longer" } else { "less" };
    let mut text = format!(
        "B takes {} {word} than A: {}.",
        percent(ratio.abs()),
        signed(difference, nanoseconds)
    );
    if let Some((part, moved)) = comparison
        .explanation()
        .and_then(|part| Some((part, part.difference()?)))
    {
        text += &format!(
            " The largest part is {}, {}",
            part.name,
            signed(moved, nanoseconds)
        );
        let details: &[Section] = match &*part.name {
            "computing" => &[Section::Kernels, Section::KernelClasses],
            "idle" => &[Section::HostOperators],
            _ => &[Section::Communication],
        };
        let changes = details
            .iter()
            .filter_map(|wanted| comparison.sections.iter().find(|(section, _)| section == wanted));
        let led = changes
            .flat_map(|(_, changes)| changes)
            .find_map(|it| Some((it, it.difference().filter(|own| own / moved > 0.2)?)));
        text += &led.map_or(".".into(), |(it, own)| {
            format!(
                ", led by {}, {}.",
                shorten(&it.name, 70),
                signed(own, nanoseconds)
            )
        });
    }
    text
}

pub fn text(
    sides: &[Side; 2],
    comparison: &Comparison,
    gate: Option<Gate>,
    top: usize,
    width: usize,
) -> String {
    let wrap = |text: &str| wrap(&printable(text), 0, 0, width);
    let describe = |(label, side): (&str, &Side)| {
        format!(
            "{label}: {}\n   {}",
            printable(&side.path.to_string_lossy()),
            summary::headline(&side.ranks)
        )
    };
    let mut lines: Vec<String> = ["A", "B"].into_iter().zip(sides).map(describe).collect();
    lines.extend([String::new(), wrap(&(headline(comparison) + &slow_ranks(sides)))]);
    if comparison.is_device_span {
        lines.push(wrap("A capture lacks its steps' starts on the host, so both are timed from the first kernel to the last."));
    }
    let line = |name: &str, [a, b, change, count]: [&str; 4]| {
        format!("{}{a:>11}{b:>11}{change:>12}  {count}", padded(name, 36))
            .trim_end()
            .to_owned()
    };
    let mut lacking = Vec::new();
    for (section, changes) in &comparison.sections {
        let show = |value: f64| {
            if *section == Section::Memory {
                size(value as u64)
            } else {
                nanoseconds(value)
            }
        };
        let is_whole = matches!(section, Section::Breakdown | Section::Memory);
        let changed = changes
            .iter()
            .filter(|it| is_whole || it.difference().is_some_and(|difference| difference.abs() >= 1.0));
        let step = (*section == Section::Breakdown).then_some(&comparison.step);
        let rows: Vec<&Change> = step
            .into_iter()
            .chain(changed.take(if is_whole { usize::MAX } else { top }))
            .collect();
        lacking.extend(changes.is_empty().then(|| title(*section)));
        lines.extend(
            [String::new(), line(title(*section), ["A", "B", "change", ""])]
                .into_iter()
                .filter(|_| !rows.is_empty()),
        );
        for it in rows {
            let [a, b] = it.values.map(|value| value.map_or("unknown".into(), show));
            let count = it
                .counts
                .map(|it| it.map(f64::round))
                .filter(|[a, b]| a != b)
                .map(|[a, b]| format!("{a} > {b} times"));
            let change = it
                .difference()
                .map(|difference| signed(difference, show))
                .unwrap_or_default();
            lines.push(line(
                &shorten(&printable(&it.name), 36),
                [&a, &b, &change, &count.unwrap_or_default()],
            ));
        }
    }
    if !lacking.is_empty() {
        lines.extend([
            String::new(),
            wrap(&format!(
                "Not in both captures, or not alike in them: {}.",
                lacking.join("; ")
            )),
        ]);
    }
    if let Some(Gate { limit, has_failed }) = gate {
        let (word, verb) = if has_failed {
            ("FAILED", "is")
        } else {
            ("Passed", "is not")
        };
        lines.extend([
            String::new(),
            format!(
                "{word}: B {verb} slower by more than {}%.",
                (limit * 1e8).round() / 1e6
            ),
        ]);
    }
    lines.join("\n") + "\n"
}

pub fn json(sides: &[Side; 2], comparison: &Comparison, gate: Option<Gate>, top: usize) -> String {
    let change = |it: &Change, section: Section| {
        let (unit, divisor) = if section == Section::Memory {
            ("bytes", 1.0)
        } else {
            ("us", 1e3)
        };
        let mut json = json!({ "name": it.name, "ratio": it.ratio() });
        for (key, value) in [
            ("a", it.values[0]),
            ("b", it.values[1]),
            ("change", it.difference()),
        ] {
            json[format!("{key}_{unit}")] = json!(value.map(|value| value.round() / divisor));
        }
        it.counts
            .into_iter()
            .for_each(|[a, b]| (json["a_count"], json["b_count"]) = (json!(a), json!(b)));
        json
    };
    let [a, b] = sides.each_ref().map(|Side { path, ranks, outcome: ending }| {
        let numbers: Vec<u32> = ranks.iter().map(|it| it.rank.rank).collect();
        json!({ "path": path.to_string_lossy(), "ranks": numbers, "complete": ending.is_complete(), "notices": ending.notices })
    });
    let mut result = json!({
        "a": a,
        "b": b,
        "text": headline(comparison) + &slow_ranks(sides),
        "step": change(&comparison.step, Section::Breakdown),
        "timed_on": if comparison.is_device_span { "device" } else { "host" },
        "explanation": comparison.explanation().map(|it| &it.name),
        "regression": gate.map(|gate| gate.has_failed),
    });
    for (section, changes) in &comparison.sections {
        let most = if matches!(section, Section::Breakdown | Section::Memory) {
            usize::MAX
        } else {
            top
        };
        result[json!(section).as_str().unwrap_or_default()] =
            Value::from_iter(changes.iter().take(most).map(|it| change(it, *section)));
    }
    format!("{result:#}\n")
}
