//! The trace in the real Perfetto UI.

use std::process::Command;

use harness::{Job, Outcome, Process, require, settings};
use serde_json::Value;

use crate::support::capture;

fn names(tracks: &Value) -> Vec<&str> {
    tracks
        .as_array()
        .unwrap()
        .iter()
        .map(|track| track["name"].as_str().unwrap())
        .collect()
}

/// Opens the trace in the Perfetto UI, and returns what tests/ui/open.mjs finds there.
fn open(outcome: &Outcome) -> Value {
    let mut node = Command::new("node");
    node.arg(settings::repository().join("tests/ui/open.mjs"))
        .arg(settings::tool(""))
        .arg(outcome.file());
    serde_json::from_str(&Process::output_of(&mut node)).unwrap()
}

#[test]
fn ranks_are_shown_in_the_order_of_their_numbers() {
    require!(Root, Browser);
    let capture = capture(Job::trainer("--ranks 11 --kernels 8"), "--ranks 0,2,10", 0);
    let page = open(&capture.outcome);

    let groups = names(&page["tracks"]);
    let ranks = groups
        .iter()
        .filter_map(|name| name.strip_prefix("rank")?.split_whitespace().next());
    assert_eq!(ranks.collect::<Vec<_>>(), ["0", "2", "10"]);
}

#[test]
fn the_ui_shows_a_group_with_steps_then_threads_then_streams_then_communicators() {
    require!(Root, Browser);
    let capture = capture(
        Job::trainer("--all-collectives --markers"),
        "--iterations 2 --level 1",
        0,
    );
    let page = open(&capture.outcome);

    assert_eq!(page["errors"], 0);
    assert_eq!(page["dialogs"], Value::Array(Vec::new()));
    assert_eq!(
        page["slices"],
        capture.trace.slices.len() + capture.trace.overlay.len()
    );
    assert_eq!(page["arrows"], capture.trace.arrows().count());
    let groups = names(&page["tracks"]);
    let index = groups
        .iter()
        .position(|name| name.starts_with(&capture.trace.titles[0]));
    let group = &page["tracks"][index.unwrap_or_else(|| panic!("the rank is not among {groups:?}"))];

    let kind_of = |track: &&str| {
        let slice = capture
            .trace
            .slices
            .iter()
            .find(|slice| slice.track == *track)
            .expect("the track has slices");
        match (&*slice.category, slice.thread(), slice.stream()) {
            (_, Some(_), _) => "thread",
            (_, _, Some(_)) => "stream",
            (category, ..) => category,
        }
    };
    let tracks = names(&group["children"]);
    let kinds: Vec<&str> = tracks.iter().map(kind_of).collect();
    assert_eq!(
        kinds,
        [
            "step",
            "thread",
            "thread",
            "thread",
            "stream",
            "collective",
            "collective"
        ],
        "{tracks:?}"
    );
}
