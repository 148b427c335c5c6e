//! The work of a replayed graph, which has no launches of its own and repeats its names.

use serde_json::{Value, json};
use tempfile::tempdir;
use tracer_analysis::model::key;

use super::files::*;
use super::{ReadRank, read};

fn read_events(events: Vec<Value>) -> ReadRank {
    let directory = tempdir().unwrap();
    let path = directory.path().join("trace_view.json");
    write(&path, &vendor_timeline(events));
    read(&path).remove(0)
}

fn graph_launch(start: i64) -> Value {
    event(
        "AscendCL@aclmdlRIExecuteAsync",
        "",
        CANN,
        start..start + 5,
        json!({}),
    )
}

/// A kernel and an all-reduce, which take `length` together.
fn replay(start: i64, length: i64, kernel_args: Value) -> [Value; 2] {
    let middle = start + length / 2;
    [
        event("MatMul", "", STREAM, start..middle, kernel_args),
        event(
            "hcom_allReduce__001_0_1",
            "",
            GROUP,
            middle..start + length,
            json!({}),
        ),
    ]
}

fn launched_kernel(launch: i64, start: i64) -> [Value; 2] {
    let link = json!({"connection_id": launch});
    [
        event("Node@launch", "", CANN, launch..launch + 5, link.clone()),
        event("Add", "", STREAM, start..start + 10, link),
    ]
}

#[test]
fn replays_land_in_the_steps_that_launched_them_when_the_host_is_ahead() {
    let mut events = Vec::new();
    for step in 0..4 {
        events.extend([step_range(step, step * STEP), graph_launch(step * STEP + 10)]);
        events.extend(replay(20 + step * 3 * STEP, 3 * STEP, json!({})));
    }
    let rank = read_events(events);
    assert_eq!(rank.work_counts(), [2, 2, 2, 2]);
    let sequences: Vec<_> = rank
        .collectives()
        .iter()
        .map(|slice| slice.number(key::SEQUENCE))
        .collect();
    assert_eq!(
        sequences, [None; 4],
        "the same number in each step identifies nothing"
    );
}

#[test]
fn a_replay_does_not_go_with_the_launched_kernel_of_the_step_before() {
    for shows_graph_launches in [true, false] {
        let mut events = Vec::new();
        for step in 0..3 {
            let start = step * STEP;
            events.push(step_range(step, start));
            events.extend(shows_graph_launches.then(|| graph_launch(start + 10)));
            events.extend(replay(start + 20, 800, json!({})));
            events.extend(launched_kernel(start + 30, start + 830));
        }
        assert_eq!(
            read_events(events).work_counts(),
            [3, 3, 3],
            "{shows_graph_launches}"
        );
    }
}

#[test]
fn replays_do_not_go_with_the_launch_that_recorded_them() {
    let link = json!({"connection_id": 1});
    let mut events = vec![event("Node@launch", "", CANN, 2..4, link.clone())];
    for step in 0..3 {
        events.extend([step_range(step, step * STEP), graph_launch(step * STEP + 10)]);
        events.extend(replay(step * STEP + 20, 800, link.clone()));
    }
    assert_eq!(read_events(events).work_counts(), [2, 2, 2]);
}
