//! Several captures of one rank in one folder.

use std::collections::BTreeSet;
use std::ops::Range;

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};
use tracer_analysis::model::{NoticeKind, key};

use super::files::*;
use super::{read, summarize};

const LATER: i64 = 100 * STEP;

/// The files' names sort against the order in which they are given.
fn folder_of(traces: &[Value]) -> TempDir {
    let directory = tempdir().unwrap();
    for (index, trace) in traces.iter().rev().enumerate() {
        write(&directory.path().join(format!("{index}.pt.trace.json")), trace);
    }
    directory
}

fn two_ranks_twice(later_steps: Range<i64>) -> TempDir {
    let first = [0, 1].map(|rank| kineto_trace(rank, 2..4, 0));
    let second = [0, 1].map(|rank| kineto_trace(rank, later_steps.clone(), LATER));
    folder_of(&[first, second].concat())
}

#[test]
fn later_captures_become_later_steps_even_if_their_numbers_restart() {
    for (later_steps, expected) in [(7..9, [2, 3, 7, 8]), (2..4, [2, 3, 4, 5]), (0..2, [2, 3, 4, 5])] {
        let directory = two_ranks_twice(later_steps);
        let joined = summarize(directory.path()).unwrap();
        assert_eq!(joined.ranks.len(), 2);
        assert_eq!(joined.whole_steps(1), expected);
        assert_eq!(joined.notice_kinds(), [NoticeKind::CapturesJoined]);
        assert!(joined.outcome.is_complete());

        let ranks = read(directory.path());
        let collectives = ranks.iter().flat_map(|rank| rank.collectives());
        let sequences: BTreeSet<_> = collectives
            .map(|slice| slice.number(key::SEQUENCE).unwrap())
            .collect();
        assert_eq!(sequences.len(), 4, "the ranks share a number for each step");
    }
}

#[test]
fn a_rank_that_lacks_the_first_capture_is_numbered_like_the_others() {
    let traces = [
        kineto_trace(0, 2..4, 0),
        kineto_trace(0, 2..4, LATER),
        kineto_trace(1, 2..4, LATER),
    ];
    let joined = summarize(folder_of(&traces).path()).unwrap();
    assert_eq!(joined.whole_steps(0), [2, 3, 4, 5]);
    assert_eq!(joined.whole_steps(1), [4, 5]);
}

#[test]
fn captures_of_a_process_without_a_rank_are_joined_too() {
    let traces = [0, LATER].map(|start| json!({"traceEvents": kineto_trace(0, 2..4, start)["traceEvents"]}));
    let joined = summarize(folder_of(&traces).path()).unwrap();
    assert_eq!(joined.ranks.len(), 1);
    assert_eq!(joined.whole_steps(0), [2, 3, 4, 5]);
}

#[test]
fn a_copy_or_another_job_is_refused() {
    let changed = |pointer: &str, value: Value| {
        let mut trace = kineto_trace(0, 7..9, LATER);
        *trace.pointer_mut(pointer).unwrap() = value;
        trace
    };
    for (second, reason) in [
        (kineto_trace(0, 2..4, 0), "probably a copy"),
        (changed("/host_name", json!("node1")), "different processes"),
        (changed("/traceEvents/0/pid", json!(8)), "different processes"),
        (changed("/distributedInfo/world_size", json!(4)), "different jobs"),
    ] {
        let directory = folder_of(&[kineto_trace(0, 2..4, 0), second]);
        let error = summarize(directory.path()).err().unwrap().to_string();
        assert!(
            error.contains("rank 0 is in both") && error.contains(reason),
            "{error}"
        );
    }
}

#[test]
fn the_vendors_two_folders_of_a_rank_are_joined() {
    let directory = tempdir().unwrap();
    for (time, start) in [("20260101120000000", 0), ("20260101120500000", LATER)] {
        let events = vec![
            step_range(1, start),
            event("Add", "", STREAM, start + 10..start + 20, json!({})),
        ];
        write_vendor_folder(
            &directory.path().join(format!("node0_7_{time}_ascend_pt")),
            3,
            events,
        );
    }
    let joined = summarize(directory.path()).unwrap();
    assert_eq!(joined.ranks[0].rank.rank, 3);
    assert_eq!(joined.whole_steps(0), [1, 2]);
}
