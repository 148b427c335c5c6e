//! What `tensors` ends with.

use std::path::Path;

use serde_json::json;

use super::Cutoff;
use crate::cli::terminal;
use crate::outlets::Row;
use crate::sources::bridge::{Shape, Structure};
use crate::tensors::{Anomaly, Session};
use crate::text::{printable, shorten, wrap};
use crate::timeline::{Ending, Notice, Numbers};

const LARGEST: usize = 5;

/// A window with no end is not cut short by whatever ends it.
pub fn lacks(session: &Session, cutoff: Cutoff) -> Vec<Notice> {
    let mut notices = session.notices.clone();
    for member in &session.members {
        notices.extend(
            member
                .failure
                .as_ref()
                .map(|it| Notice::of_error("rank_failed", it).concerning([member.who.rank])),
        );
    }
    if let Some((kind, cause)) = cutoff {
        let incomplete =
            session.settings.count.is_some_and(|count| count < 100_000_000) || kind == "timed_out";
        notices.push(Notice {
            incomplete,
            ..Notice::remark(kind, format!("{cause}, with {} steps sampled", session.steps.len()))
        });
    }
    let wanted = &session.settings.measures;
    for kind in wanted.kinds().into_iter().filter(|kind| !session.kinds.contains_key(*kind)) {
        let advice = match kind {
            _ if !wanted.targets.is_empty() && !session.kinds.keys().any(|it| it.starts_with("grad_r")) => {
                "Check the targets' names with --print-struct."
            }
            "grad_unreduced" => "FSDP, ZeRO and torch.compile do not show a rank's own gradients.",
            "exp_avg" | "update" | "mg_direction" => "Only optimizers like Adam have moments.",
            "attention_hook" | "linear_hook" => "Check the names, and their shapes, with --print-struct.",
            "cc_pre" | "cc_post" => "Only calls from Python are seen, and not those of DDP.",
            _ => "Only modules that are training are read.",
        };
        let notice = Notice::missing("no_tensors", format!("no {kind} was seen")).advise(advice);
        notices.push(Notice { incomplete: kind != "grad_unreduced" || wanted.micro_batches, ..notice });
    }
    notices
}

fn shapes(all: &[Shape]) -> String {
    let shape = |(sizes, data_type): &Shape| {
        format!("{}{sizes:?}", data_type.trim_start_matches("torch.")).replace(' ', "")
    };
    all.iter().map(shape).collect::<Vec<_>>().join(" ")
}

/// Of the last step, among those of the first kind that has norms.
fn largest(session: &Session) -> Vec<String> {
    let norm = |row: &Row| row.columns.iter().position(|it| &**it == "norm").map(|at| row.values[at]);
    let all = || {
        session
            .members
            .iter()
            .flat_map(|it| it.rows.iter().filter_map(move |row| Some((it.who.rank, row, norm(row)?))))
    };
    let Some(kind) = all().map(|it| &it.1.kind).min_by_key(|it| &***it != "grad_reduced") else {
        return Vec::new();
    };
    let mut rows: Vec<_> = all().filter(|it| it.1.kind == *kind).collect();
    rows.sort_by(|a, b| b.2.abs().total_cmp(&a.2.abs()));
    let mut seen = foldhash::HashSet::default();
    let line = |(rank, row, norm): (u32, &Row, f64)| {
        format!("{:<60}{rank:>6}{norm:>12.4e}", shorten(&printable(&row.name), 59))
    };
    let head = format!("{:<60}{:>6}{:>12}", format!("largest {kind}, in the last step"), "rank", "norm");
    [String::new(), head]
        .into_iter()
        .chain(rows.into_iter().filter(|it| seen.insert(&it.1.name)).take(LARGEST).map(line))
        .collect()
}

pub fn text(session: &Session, root: &Path) -> String {
    let mut lines = vec![String::new()];
    if let Some(member) =
        session.members.iter().find(|it| session.settings.measures.structure && !it.structure.is_empty())
    {
        let line = |it: &Structure| {
            printable(&format!(
                "{}:{} ({})  {} -> {}",
                it.stage,
                it.name,
                it.r#type,
                shapes(&it.inputs),
                shapes(&it.outputs)
            ))
        };
        lines.extend(
            [format!("The modules of rank {}, as they return:", member.who.rank)]
                .into_iter()
                .chain(member.structure.iter().map(line)),
        );
        lines.push(String::new());
    }
    let ranks: Numbers = session.members.iter().map(|it| u64::from(it.who.rank)).collect();
    let steps = shorten(&session.steps.iter().copied().collect::<Numbers>().labelled("step"), 40);
    let (rows, alerts) = (session.kinds.values().sum::<u64>(), &session.alerts);
    let verdict = match alerts.count {
        _ if rows == 0 => "no statistics".into(),
        0 => format!("{rows} tensors, and no anomaly"),
        count => format!("{rows} tensors, of which {count} are anomalies"),
    };
    lines.push(format!("{}, {steps}: {verdict}.", ranks.labelled("rank")));
    let width = terminal::result_width();
    lines.extend(
        alerts.firsts().iter().map(|it| wrap(&printable(&format!("first {}: {it}", it.rule)), 0, 2, width)),
    );
    if alerts.anomalies.first().is_some_and(|it| Some(&it.step) == session.steps.first()) {
        lines.push("That is in the first step sampled, so it may have begun earlier.".into());
    } else if alerts.count > 0 && !session.settings.measures.forward {
        lines.push("With --activations, it is traced to its module in the forward pass too.".into());
    }
    lines.extend(largest(session));
    lines.extend([String::new(), printable(&format!("Files: {}", root.display()))]);
    lines.join("\n") + "\n"
}

pub fn json(session: &Session, root: &Path, ending: &Ending) -> String {
    let first = |it: &&Anomaly| (it.rule, json!(format!("first {}: {it}", it.rule)));
    let result = json!({
        "directory": root.to_string_lossy(),
        "complete": ending.is_complete(),
        "notices": ending.notices,
        "ranks": session.members.iter().map(|it| &it.who).collect::<Vec<_>>(),
        "steps": session.steps,
        "numbering": session.window.as_ref().map(|it| if it.1.is_some() { "job" } else { "attach" }),
        "rows": session.kinds,
        "anomaly_count": session.alerts.count,
        "anomalies": session.alerts.anomalies,
        "first": session.alerts.firsts().iter().map(first).collect::<serde_json::Value>(),
    });
    format!("{result:#}\n")
}
