//! The result of `postmortem`, for people. It fits on one screen.

use super::json::local_time;
use crate::analysis::postmortem::{Party, Postmortem, Run, Verdict};
use crate::model::language::{phrase, tr};
use crate::model::logs::LogLine;
use crate::model::text::{counted, printable, shorten, wrap};

const MAX_PARTIES: usize = 4;
const MAX_CHAIN: usize = 6;
const MAX_OTHER_RUNS: usize = 3;
/// A line of a log is cut to this many lines of the terminal.
const ROWS_OF_A_LINE: usize = 3;
/// Text that is not for a terminal is still laid out for one.
const MAX_WIDTH: usize = 160;

/// The answer for the chosen run, and a line about the newest other runs.
pub fn text(runs: &[Run], chosen: usize, width: usize) -> String {
    let width = width.min(MAX_WIDTH);
    let postmortem = &runs[chosen].postmortem;
    let paragraphs = [
        vec![headline(postmortem), wrap(&postmortem.text, 0, 0, width)],
        parties(postmortem, width),
        postmortem
            .evidence
            .iter()
            .flat_map(|line| evidence(line, width))
            .collect(),
        vec![wrap(&postmortem.advice, 0, 0, width)],
        other_runs(runs, chosen),
    ];
    let paragraphs = paragraphs.iter().filter(|lines| !lines.is_empty());
    paragraphs
        .map(|lines| lines.join("\n") + "\n")
        .collect::<Vec<_>>()
        .join("\n")
}

fn headline(postmortem: &Postmortem) -> String {
    let cause = postmortem
        .cause
        .map(|cause| cause.to_string())
        .unwrap_or_default();
    match (postmortem.verdict, &postmortem.culprits[..]) {
        (Verdict::Found, []) => tr!("FOUND: {cause}.", cause),
        (Verdict::Found, [culprit]) => {
            tr!(
                "FOUND: {cause}. Culprit: {name}.",
                cause,
                name = printable(&culprit.short_name())
            )
        }
        (Verdict::Found, culprits) => tr!("FOUND: {cause}. {count} culprits.", cause, count = culprits.len()),
        (Verdict::Undecided, _) => tr!("UNDECIDED: {cause}.", cause),
        (Verdict::NoFailure, _) => phrase("NO FAILURE.").into(),
    }
}

fn parties(postmortem: &Postmortem, width: usize) -> Vec<String> {
    let mut lines = Vec::new();
    for (role, parties) in [
        (phrase("culprit"), &postmortem.culprits),
        (phrase("suspect"), &postmortem.suspects),
    ] {
        let shown = parties.iter().take(MAX_PARTIES);
        lines.extend(shown.map(|party| format!("{role}  {}", printable(&party.to_string()))));
        if let Some(more @ 1..) = parties.len().checked_sub(MAX_PARTIES) {
            lines.push(tr!("{role}  and {more} more, which --json lists", role, more));
        }
    }
    let mut chain: Vec<String> = postmortem.chain.iter().map(Party::short_name).collect();
    if chain.len() > MAX_CHAIN {
        chain.splice(2..chain.len() - (MAX_CHAIN - 3), ["…".into()]);
    }
    if !chain.is_empty() {
        let text = format!(
            "{} ({})",
            chain.join(" → "),
            counted(postmortem.victims, "victim")
        );
        lines.push(tr!("waiting  {chain}", chain = wrap(&text, 9, 9, width)));
    }
    lines
}

/// The line without CANN's header, its source file and its tags.
fn message(line: &str) -> &str {
    let after_header = line
        .split_once("):")
        .filter(|(header, _)| header.starts_with('[') && header.len() < 60);
    let Some((_time, mut rest)) = after_header.and_then(|(_, rest)| rest.split_once(' ')) else {
        return line;
    };
    while let Some((_tag, after_tag)) = rest
        .trim_start()
        .strip_prefix('[')
        .and_then(|rest| rest.split_once(']'))
    {
        rest = after_tag;
    }
    rest
}

/// The place of a line in a log, and its message.
pub(in crate::render) fn evidence(line: &LogLine, width: usize) -> [String; 2] {
    let message = message(&line.text);
    let words: Vec<&str> = message.split_whitespace().collect();
    let message = shorten(
        &printable(&words.join(" ")),
        ROWS_OF_A_LINE * width.saturating_sub(16),
    );
    [
        format!("{}:{}", printable(&line.file), line.line),
        format!("    {}", wrap(&message, 4, 4, width)),
    ]
}

fn other_runs(runs: &[Run], chosen: usize) -> Vec<String> {
    if runs.len() == 1 {
        return Vec::new();
    }
    let mut lines = vec![tr!(
        "This is run {number} of {count} in these logs. Choose another with --run:",
        number = chosen + 1,
        count = runs.len()
    )];
    let others = runs
        .iter()
        .enumerate()
        .rev()
        .filter(|(position, _)| *position != chosen);
    for (position, run) in others.take(MAX_OTHER_RUNS) {
        let end = run
            .end
            .and_then(local_time)
            .map(|time| tr!(" until {time}", time))
            .unwrap_or_default();
        let outcome = run
            .postmortem
            .cause
            .map_or(phrase("no failure").into(), |cause| cause.to_string());
        let processes = if run.processes == 1 {
            phrase("1 process").into()
        } else {
            tr!("{processes} processes", processes = run.processes)
        };
        lines.push(tr!(
            "  run {number}: {processes}{end}, {outcome}",
            number = position + 1,
            processes,
            end,
            outcome
        ));
    }
    lines
}
