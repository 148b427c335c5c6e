//! `diagnose`. stacks/diagnose.rs has the planted faults on real training stacks.

mod command;
mod hosts;

use harness::{Outcome, Trace};
use serde_json::Value;

/// The state, the culprits and the cause in one line, such as `slow [1] device`.
pub fn answer(outcome: &Outcome) -> String {
    assert!(matches!(outcome.status.code(), Some(0 | 3)), "{}", outcome.stderr);
    let result = outcome.json();
    println!("{}\n{}", outcome.stderr, result["text"]);
    format!("{} {} {}", result["state"], result["culprits"], result["cause"]).replace('"', "")
}

/// The trace in the folder that the command has left.
fn trace_of(outcome: &Outcome) -> Trace {
    Trace::load(
        &outcome
            .directory()
            .join(outcome.json()["trace"].as_str().unwrap()),
    )
}

/// The ranks that a trace has, each of which must have a whole step.
fn traced_ranks(trace: &Trace) -> Vec<u32> {
    let described = trace
        .metadata
        .iter()
        .filter(|(name, _)| name.starts_with("npu-trace.rank."));
    let mut ranks: Vec<u32> = described
        .map(|(_, rank)| rank["rank"].as_u64().unwrap() as u32)
        .collect();
    assert!(
        ranks
            .iter()
            .all(|rank| !trace.of_rank(*rank).whole_steps().is_empty())
    );
    ranks.sort_unstable();
    ranks
}

/// The texts of a result's warnings.
fn warnings(result: &Value) -> String {
    let notices = result["notices"].as_array().unwrap().iter();
    let incomplete = notices.filter(|notice| notice["incomplete"] == true);
    incomplete.map(|notice| format!("{}\n", notice["text"])).collect()
}
