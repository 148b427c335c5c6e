//! What a report says first about a capture that has only one rank.

use std::cmp::Reverse;

use super::breakdown::Breakdown;
use super::finding::{Finding, FindingKind};
use super::statistics::share;
use super::summary::RankSummary;
use crate::model::Time;
use crate::model::language::{phrase, tr};
use crate::model::quantity::{percent, time};

/// A smaller part of a step is not mentioned.
const MIN_PART_SHARE: f64 = 0.01;
/// A finding that costs less of a step is not the rank's main problem.
const MIN_PROBLEM_SHARE: f64 = 0.05;

/// What is known of the only rank of a capture.
pub(super) struct LoneRank {
    pub is_host_bound: bool,
    /// Where the rank's time goes, its main problem, and then that nothing could be compared.
    pub text: String,
}

impl LoneRank {
    /// `waited` is the time in a step for which the rank seems to wait for ranks that were not captured.
    pub fn of(captured: &RankSummary, findings: &[Finding], waited: Option<Time>) -> Self {
        let mut sentences = vec![time_use(captured)];
        sentences.extend(main_problem(findings));
        sentences.push(match waited {
            Some(waited) => tr!(
                "It spends {time} in collectives with no data moving. \
             To see whom it waits for, capture more ranks.",
                time = time(waited)
            ),
            None => phrase("Comparing ranks needs more of them.").into(),
        });
        Self {
            is_host_bound: findings
                .iter()
                .any(|finding| finding.kind == FindingKind::HostBound),
            text: sentences.join(" "),
        }
    }
}

fn time_use(RankSummary { rank, summary }: &RankSummary) -> String {
    let rank = rank.rank;
    let Some(step) = summary.typical() else {
        return tr!("Nothing was recorded of rank {rank}.", rank);
    };
    let length = time(step.period());
    let opening = if summary.has_whole_steps() {
        tr!("A step of rank {rank} takes {length}", rank, length)
    } else {
        tr!("Rank {rank} was recorded for {length}", rank, length)
    };
    if step.computing.is_none() {
        tr!(
            "{opening}, and the capture does not show what its device does.",
            opening
        )
    } else if step.idle.is_none() {
        tr!(
            "{opening}: at least {parts}. Some of its device's records are missing.",
            opening,
            parts = parts(&step).join(", ")
        )
    } else if summary.kernels == 0 && summary.collectives == 0 {
        tr!("{opening}, and its device runs nothing.", opening)
    } else {
        tr!("{opening}: {parts}.", opening, parts = parts(&step).join(", "))
    }
}

/// The parts of a step on the device, with the largest first. Computing is always among them.
fn parts(step: &Breakdown) -> Vec<String> {
    let others = [
        (step.exposed_communication, phrase("in exposed communication")),
        (step.fused, phrase("in kernels that compute and communicate")),
        (step.copying, phrase("copying")),
        (step.idle, phrase("idle")),
    ];
    let mut parts: Vec<(Time, &str)> = others
        .into_iter()
        .filter_map(|(part, words)| Some((part?, words)))
        .filter(|&(part, _)| share(part, step.period()) >= MIN_PART_SHARE)
        .chain([(step.computing.unwrap_or(0), phrase("computing"))])
        .collect();
    parts.sort_by_key(|&(part, _)| Reverse(part));
    parts
        .into_iter()
        .map(|(part, words)| format!("{} {words}", time(part)))
        .collect()
}

/// The costliest finding, or else the first that is about particular steps.
fn main_problem(findings: &[Finding]) -> Option<String> {
    let costliest = findings
        .iter()
        .filter_map(|finding| Some((finding, finding.share?)))
        .filter(|&(_, share)| share >= MIN_PROBLEM_SHARE)
        .min_by_key(|(finding, _)| Reverse(finding.cost));
    if let Some((finding, share)) = costliest {
        let text = finding
            .text
            .replace(phrase("host-bound: "), phrase("it is host-bound, so "));
        return Some(tr!(
            "Its main problem costs {percent} of that time: {text}.",
            percent = percent(share),
            text
        ));
    }
    let unusual = findings
        .iter()
        .find(|finding| finding.kind.is_about_single_steps())?;
    let mut characters = unusual.text.chars();
    let first = characters.next()?.to_uppercase();
    Some(tr!("{first}{rest}.", first, rest = characters.as_str()))
}
