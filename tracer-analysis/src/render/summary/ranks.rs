//! The part of a summary that is about several ranks.

use std::collections::BTreeSet;

use crate::model::text::{printable, quoted};

use super::steps;
use crate::analysis::RankSummary;
use crate::merge::WrittenTrace;
use crate::model::quantity::time;
use crate::model::text::counted;
use crate::model::{CaptureOutcome, ClockBasis, CollectiveMatching, RangeSet};

/// A rule of thumb: the Perfetto UI holds a whole trace in the memory of one browser tab.
const BROWSER_SLICES: u64 = 2_000_000;

fn step_numbers(ranks: &[RankSummary]) -> RangeSet {
    let units = ranks
        .iter()
        .filter(|it| !it.rank.has_own_steps)
        .flat_map(|it| &it.summary.steps);
    units
        .filter(|unit| !unit.partial)
        .filter_map(|unit| unit.step)
        .collect()
}

pub fn title(ranks: &[RankSummary]) -> String {
    let hosts = BTreeSet::from_iter(
        ranks
            .iter()
            .map(|it| &it.rank.host)
            .filter(|host| !host.is_empty()),
    );
    let place = match &Vec::from_iter(hosts)[..] {
        [] => String::new(),
        [host] => format!(" · {host}"),
        hosts => format!(" · {} hosts", hosts.len()),
    };
    let steps = step_numbers(ranks);
    let steps = if steps.is_empty() {
        String::new()
    } else {
        format!(" · {}", steps.labelled("step"))
    };
    format!("{}{place}{steps}", counted(ranks.len(), "rank"))
}

/// A row for each rank, with the mean of its whole steps, or else all that it has.
pub fn table(ranks: &[RankSummary]) -> Vec<String> {
    let row = |RankSummary { rank, summary }: &RankSummary| {
        let label = format!(
            "{}{}",
            rank.rank,
            if rank.has_own_steps && summary.steps.iter().any(|it| it.step.is_some()) {
                " (apart)"
            } else {
                ""
            }
        );
        summary.mean().map_or_else(
            || format!("{label:<11}nothing recorded"),
            |it| steps::row(&label, &it),
        )
    };
    let mut rows: Vec<String> = ranks.iter().map(row).collect();
    super::elide(&mut rows);
    rows.insert(
        0,
        steps::head(
            "rank",
            if step_numbers(ranks).count() > 1 {
                "mean step"
            } else {
                "duration"
            },
        ),
    );
    rows.extend(steps::further_parts_of(ranks));
    rows
}

/// How well collectives and clocks tie the ranks together.
pub fn ties(ending: &CaptureOutcome) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(CollectiveMatching {
        matched,
        unmatched,
        alone,
        ..
    }) = ending
        .collectives
        .as_ref()
        .filter(|it| it.matched + it.unmatched + it.alone > 0)
    {
        let others = [(unmatched, "not"), (alone, "with no traced partner")];
        let others: String = others
            .iter()
            .filter(|(count, _)| **count > 0)
            .map(|(count, what)| format!(", {count} {what}"))
            .collect();
        lines.push(format!("Collectives: {matched} matched across ranks{others}."));
    }
    let reference = ending
        .clocks
        .iter()
        .find(|clock| clock.basis == ClockBasis::Reference)
        .map_or("", |it| &it.host);
    for (basis, means) in [
        (ClockBasis::Collectives, "collectives"),
        (ClockBasis::Connection, "round trips"),
    ] {
        let clocks = || ending.clocks.iter().filter(|clock| clock.basis == basis);
        let moved = clocks().map(|clock| clock.offset_ns.saturating_abs()).max();
        if let Some((moved, error)) = moved.zip(clocks().filter_map(|clock| clock.error_ns).max()) {
            let (count, [moved, error]) = (clocks().count(), [moved, error].map(time));
            lines.push(printable(&format!(
                "Clocks: {count} moved by up to {moved} to {reference}'s, within {error}, by {means}."
            )));
        }
    }
    lines
}

pub fn way_to_open(WrittenTrace { path, ranks, .. }: &WrittenTrace) -> Vec<String> {
    let slices = |ranks: &[&RankSummary]| ranks.iter().map(|it| it.summary.slices).sum::<u64>();
    let mut by_waiting: Vec<&RankSummary> = ranks.iter().collect();
    if slices(&by_waiting) <= BROWSER_SLICES {
        return vec!["Open it at https://ui.perfetto.dev, which reads it inside your browser.".into()];
    }

    // The rank that waits least for the others is the one that they wait for.
    by_waiting.sort_by_key(|it| {
        it.summary
            .mean()
            .and_then(|step| step.in_exchanges())
            .unwrap_or(i64::MAX)
    });
    let places = BTreeSet::from([0, ranks.len() / 2, ranks.len() - 1]);
    let chosen: Vec<&RankSummary> = places.into_iter().map(|place| by_waiting[place]).collect();
    let mut command = format!("  npu-trace convert {}", quoted(&path.to_string_lossy()));
    let mut what = "its first steps";
    if chosen.len() < ranks.len() {
        command += &format!(
            " --ranks {}",
            chosen.iter().map(|it| it.rank.rank.into()).collect::<RangeSet>()
        );
        what = "the ranks that wait least, typically and most";
    }
    let steps: Vec<u64> = chosen[0]
        .summary
        .steps
        .iter()
        .filter_map(|unit| unit.step)
        .collect();
    let fitting = (steps.len() as u64 * BROWSER_SLICES / slices(&chosen).max(1)).max(1) as usize;
    if fitting < steps.len() {
        command += &format!(
            " --steps {}",
            steps[..fitting].iter().copied().collect::<RangeSet>()
        );
    } else if chosen.len() == ranks.len() {
        return vec![
            "It may be too big for a browser. Open it with Perfetto's trace_processor --httpd.".into(),
        ];
    }
    vec![
        format!("It is too big for a browser. To open {what}:"),
        command + " -o part.pftrace",
    ]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::{Breakdown, Summary};
    use crate::model::Rank;

    fn advice(ranks: u32, slices: u64) -> String {
        let rank = |rank: u32| {
            let mut summary = Summary::default();
            let exposed_communication = Some(if rank == 17 { 1 } else { 100 + i64::from(rank) });
            summary.steps = (10..14)
                .map(|step| Breakdown {
                    step: Some(step),
                    exposed_communication,
                    fused: Some(0),
                    ..Breakdown::default()
                })
                .collect();
            summary.slices = slices;
            RankSummary {
                rank: Rank {
                    rank,
                    ..Rank::default()
                },
                summary,
            }
        };
        let (path, ranks) = ("my job's.pftrace".into(), (0..ranks).map(rank).collect());
        way_to_open(&WrittenTrace {
            path,
            ranks,
            ..WrittenTrace::default()
        })
        .pop()
        .unwrap()
    }

    #[test]
    fn a_trace_that_is_too_big_comes_with_the_command_that_cuts_it() {
        assert!(advice(64, 1000).starts_with("Open it"));
        assert_eq!(
            advice(64, 100_000),
            r"  npu-trace convert 'my job'\''s.pftrace' --ranks 17,32,63 -o part.pftrace"
        );
        assert!(advice(1, 4_000_000).ends_with("' --steps 10-11 -o part.pftrace"));
    }
}
