//! Compares the report on a case with the truth, and sums that up over many cases.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use serde::Serialize;
use tracer_analysis::analysis::{Finding, Report};
use tracer_analysis::model::RangeSet;

use crate::case::Case;
use crate::fault::Fault;

const COST_TOLERANCE: f64 = 0.15;
/// The findings that blame a rank, a stage or a link.
const BLAMING_KINDS: [&str; 5] = [
    "slow_rank",
    "uneven_stages",
    "moving_straggler",
    "slow_collective",
    "slow_link",
];

/// How the report on one case did.
pub struct Score {
    pub seed: u64,
    pub fault: Option<Fault>,
    /// The verdict and the first finding's kind, cause and ranks are right. For a healthy job, nobody is blamed.
    pub is_right: bool,
    /// It is right, and so is its cost.
    pub has_right_cost: bool,
    /// The job, the truth and the answer, in one line.
    pub text: String,
}

/// The counts of some scores.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub jobs: usize,
    pub right: usize,
    pub right_costs: usize,
}

impl Score {
    pub fn of(seed: u64, case: &Case, report: &Report) -> Self {
        let verdict = report.verdict.kind.to_string();
        let first = report.findings.first();
        let is_right = match case.fault {
            Some(fault) => {
                verdict == fault.verdict() && first.is_some_and(|first| names_fault(first, fault, case))
            }
            None => blames_nobody(case, report),
        };
        let is_near = |cost: i64| (cost as f64 / 1e3 / case.cost - 1.0).abs() <= COST_TOLERANCE;
        let has_cost = case.fault.is_none() || first.and_then(|first| first.cost).is_some_and(is_near);
        let answer = first.map_or("no finding".into(), describe_finding);
        Self {
            seed,
            fault: case.fault,
            is_right,
            has_right_cost: is_right && has_cost,
            text: format!("{} | got {verdict}: {answer}", describe_case(case)),
        }
    }
}

fn names_fault(finding: &Finding, fault: Fault, case: &Case) -> bool {
    let ranks: BTreeSet<usize> = finding.ranks.iter().map(|&rank| rank as usize).collect();
    let has_ranks = match fault {
        Fault::UnevenSequences => ranks.len() > 1,
        Fault::RoamingCollections => ranks.len() > 1 && ranks.is_subset(&case.culprits),
        _ => ranks == case.culprits,
    };
    let expected_cause = fault.cause(case.job.recording.has_host);
    has_ranks
        && finding.kind.to_string() == fault.finding()
        && expected_cause.is_none_or(|cause| json_name(finding.cause) == cause)
}

fn blames_nobody(case: &Case, report: &Report) -> bool {
    let is_apt = match report.verdict.kind.to_string().as_str() {
        "nobody" => true,
        "host_bound" => case.is_host_bound,
        "not_enough_data" => !case.is_whole(),
        _ => false,
    };
    let blames = |finding: &Finding| BLAMING_KINDS.contains(&finding.kind.to_string().as_str());
    is_apt && !report.findings.iter().any(blames)
}

/// The name that a value has in JSON, or `-` for none.
fn json_name(value: impl Serialize) -> String {
    let json = serde_json::to_value(value).unwrap();
    json.as_str().unwrap_or("-").into()
}

fn rank_set(ranks: &BTreeSet<usize>) -> RangeSet {
    ranks.iter().map(|&rank| rank as u64).collect()
}

fn describe_case(case: &Case) -> String {
    let mut text = case.job.to_string();
    if !case.is_whole() {
        write!(text, ", only ranks {} captured", rank_set(&case.captured)).unwrap();
    }
    let truth = match case.fault {
        Some(fault) => format!(
            "{fault}: {} {} [{}] {:.1} ms",
            fault.finding(),
            fault.cause(case.job.recording.has_host).unwrap_or("-"),
            rank_set(&case.culprits),
            case.cost / 1e3,
        ),
        None if case.is_host_bound => "healthy and host-bound".into(),
        None => "healthy".into(),
    };
    format!(
        "{text}, step {:.1} ms | truth {truth}",
        case.run.mean_step() / 1e3
    )
}

/// A finding's kind, cause, ranks and cost.
pub fn describe_finding(finding: &Finding) -> String {
    let ranks: RangeSet = finding.ranks.iter().copied().map(u64::from).collect();
    let cost = finding
        .cost
        .map_or("no cost".into(), |cost| format!("{:.1} ms", cost as f64 / 1e6));
    format!("{} {} [{ranks}] {cost}", finding.kind, json_name(finding.cause))
}

impl Tally {
    pub fn of<'a>(scores: impl IntoIterator<Item = &'a Score>) -> Self {
        let mut tally = Self::default();
        for score in scores {
            tally.jobs += 1;
            tally.right += usize::from(score.is_right);
            tally.right_costs += usize::from(score.has_right_cost);
        }
        tally
    }
}

/// A line for each miss, and then a table by kind of fault.
pub fn table(scores: &[Score]) -> String {
    let mut text = String::new();
    let mut by_fault: BTreeMap<Option<Fault>, Vec<&Score>> = BTreeMap::new();
    for score in scores {
        by_fault.entry(score.fault).or_default().push(score);
    }
    for miss in by_fault.values().flatten().filter(|score| !score.has_right_cost) {
        let what = if miss.is_right { "COST " } else { "WRONG" };
        writeln!(text, "{what} seed {}: {}", miss.seed, miss.text).unwrap();
    }

    writeln!(
        text,
        "\n{:<22}{:>6}{:>7}{:>12}",
        "fault", "jobs", "right", "right cost"
    )
    .unwrap();
    let mut add_row = |label: &str, tally: Tally| {
        writeln!(
            text,
            "{label:<22}{:>6}{:>7}{:>12}",
            tally.jobs, tally.right, tally.right_costs
        )
        .unwrap();
    };
    for (fault, scores) in by_fault {
        add_row(
            &fault.map_or("healthy".into(), |fault| fault.to_string()),
            Tally::of(scores),
        );
    }
    add_row(
        "all faults",
        Tally::of(scores.iter().filter(|score| score.fault.is_some())),
    );
    text
}
