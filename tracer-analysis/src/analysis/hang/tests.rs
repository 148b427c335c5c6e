//! A rank is written as what its thread does, and then its process groups.
//!
//! A thread `waits`, `works`, is `stopped`, `locked` or `idle`, waits on a `queue`, or `sleepsN` for N seconds. A group is `NAME/SIZE:ISSUED`, with
//! `+N` for N unfinished collectives, or `+OPERATION` for one. In a group whose name ends in `b`, batches take numbers.

use super::*;
use crate::model::process_group::{PendingWork, ProcessGroup};
use crate::model::snapshot::{
    BlockedCall, DeadRank, EngineState, JobSnapshot, RankSnapshot, ThreadActivity, ThreadSnapshot, WaitKind,
};
use crate::model::{Frame, Rank, Role, SECOND, Time, World};

fn parse_group(text: &str) -> ProcessGroup {
    let parts: Vec<&str> = text.split(['/', ':', '+']).collect();
    let issued: u64 = parts[2].parse().unwrap();
    let unfinished = parts.get(3).copied().unwrap_or("0");
    let count: Option<u64> = unfinished.parse().ok();
    let is_transfer = matches!(unfinished, "recv" | "batch_isend_irecv");
    let work = |before_last| PendingWork {
        sequence: (!is_transfer).then(|| issued - before_last),
        operation: count.is_none().then(|| unfinished.into()),
        age: None,
    };
    ProcessGroup {
        name: Some(parts[0].into()),
        size: parts[1].parse().ok(),
        issued,
        counts_transfers: parts[0].ends_with('b'),
        pending: Some((0..count.unwrap_or(1)).rev().map(work).collect()),
        ..ProcessGroup::default()
    }
}

fn parse_thread(state: &str) -> ThreadSnapshot {
    let function = if state == "waits" {
        "aclrtSynchronizeStream"
    } else {
        "other"
    };
    let timeout = state
        .strip_prefix("sleeps")
        .map(|seconds| seconds.parse::<Time>().unwrap() * SECOND);
    ThreadSnapshot {
        state: if state == "stopped" { 'T' } else { 'S' },
        native: vec![Frame {
            function: function.into(),
            file: "a.so".into(),
            line: None,
        }],
        blocked: Some(BlockedCall {
            kind: WaitKind::Lock,
            call: "futex".into(),
            timeout,
        }),
        activity: if state == "works" {
            ThreadActivity::Moves
        } else {
            ThreadActivity::Stays { wakeups: 0 }
        },
        engine_state: match state {
            "idle" => Some(EngineState::Idle),
            "queue" => Some(EngineState::Waiting),
            _ => None,
        },
        ..ThreadSnapshot::default()
    }
}

fn snapshot(ranks: &[&str]) -> JobSnapshot {
    let mut job = JobSnapshot {
        length: 2 * SECOND,
        ..JobSnapshot::default()
    };
    for (text, rank) in ranks.iter().zip(0..) {
        let mut words = text.split(' ');
        job.ranks.push(RankSnapshot {
            rank: Rank {
                rank,
                world_size: Some(ranks.len() as u32),
                ..Rank::default()
            },
            threads: vec![parse_thread(words.next().unwrap())],
            groups: words.map(parse_group).collect(),
            ..RankSnapshot::default()
        });
    }
    job
}

/// The diagnosis as `VERDICT REASON CULPRITS SUSPECTS`.
fn diagnose(job: &JobSnapshot) -> String {
    let HangDiagnosis {
        verdict,
        reason,
        culprits,
        suspects,
        ..
    } = HangDiagnosis::of(job);
    format!("{verdict:?} {reason} {culprits:?} {suspects:?}")
}

#[test]
fn the_text_says_what_the_culprit_does_and_who_waits_for_it() {
    let job = snapshot(&[
        "waits a/3:9+all_reduce",
        "stopped a/3:8",
        "waits a/3:9+all_reduce",
    ]);
    assert_eq!(
        HangDiagnosis::of(&job).text,
        "Rank 1 is stopped by a signal, at other (a.so). \
         It has not entered all_reduce #9 of group a, in which ranks 0,2 wait."
    );
}

#[test]
fn a_dead_rank_is_a_suspect_until_another_waits() {
    for (survivor, expected) in [("works", "Undecided dead [] [1]"), ("waits", "Hung dead [1] []")] {
        let mut job = snapshot(&[survivor]);
        job.dead.push(DeadRank {
            rank: 1,
            host: "node1".into(),
        });
        assert_eq!(diagnose(&job), expected);
    }
}

#[test]
fn a_chain_of_waits_is_followed_to_its_end_and_a_blocked_bystander_is_not_blamed() {
    let chain = [
        "waits a/2:9+1",
        "waits a/2:8 b/3:5+1",
        "locked b/3:4",
        "locked b/3:5+1",
    ];
    assert_eq!(diagnose(&snapshot(&chain)), "Hung held_up [2] []");
}

#[test]
fn a_rank_that_may_only_be_slow_is_a_suspect_until_the_wait_is_long() {
    for state in ["works", "sleeps20"] {
        let mut job = snapshot(&["waits a/2:9+1", &format!("{state} a/2:8")]);
        assert_eq!(diagnose(&job), "Undecided held_up [] [1]");
        job.ranks[0].groups[0].pending.as_mut().unwrap()[0].age = Some(1200 * SECOND);
        assert_eq!(diagnose(&job), "Hung held_up [1] []");
    }
    assert_eq!(
        diagnose(&snapshot(&["waits a/2:9+1", "sleeps300 a/2:8"])),
        "Hung held_up [1] []"
    );
}

#[test]
fn of_ranks_that_disagree_the_minority_is_blamed_and_in_a_tie_nobody() {
    let usual = "waits a/3:9+all_reduce";
    let odd = "waits a/3:9+broadcast";
    assert_eq!(diagnose(&snapshot(&[usual, odd, usual])), "Hung mismatch [1] []");
    assert_eq!(diagnose(&snapshot(&[usual, odd])), "Hung mismatch [] []");
    let usual = "waits a/3:9+1 b/3:4";
    let odd = "waits a/3:8 b/3:5+1";
    assert_eq!(diagnose(&snapshot(&[odd, usual, usual])), "Hung deadlock [0] []");
}

#[test]
fn a_receive_waits_for_whoever_is_stuck() {
    assert_eq!(
        diagnose(&snapshot(&["waits a/2:8+recv", "stopped a/2:8"])),
        "Hung held_up [1] []"
    );
}

#[test]
fn ranks_that_all_wait_or_are_all_stuck_blame_nobody() {
    assert_eq!(
        diagnose(&snapshot(&["waits a/2:9+2"; 2])),
        "Undecided device [] []"
    );
    assert_eq!(diagnose(&snapshot(&["locked a/2:9"; 2])), "Hung host [] []");
    assert_eq!(
        diagnose(&snapshot(&["waits a/2:9+1", "waits a/2:8"])),
        "Undecided own_device [] [1]"
    );
    let mut part = snapshot(&["waits a/3:9+1"; 3]);
    part.ranks.pop();
    assert_eq!(diagnose(&part), "Undecided elsewhere [] []");
}

#[test]
fn a_stage_that_counts_more_batches_than_the_others_is_still_found_to_hold_them_up() {
    let stages = snapshot(&[
        "waits 0b/3:8+all_reduce",
        "sleeps900 0b/3:10",
        "waits 0b/3:7+batch_isend_irecv",
    ]);
    assert_eq!(diagnose(&stages), "Hung held_up [1] []");
    let all_in_it = snapshot(&[
        "waits 0b/3:8+all_reduce",
        "waits 0b/3:12+all_reduce",
        "waits 0b/3:8+all_reduce",
    ]);
    assert_eq!(diagnose(&all_in_it), "Undecided device [] []");
}

/// Ranks of an engine, in worlds of two, and its controllers. A controller that is not idle or waiting has work.
fn engine(is_server: bool, ranks: &[&str], controllers: &[&str]) -> String {
    let mut job = snapshot(ranks);
    for RankSnapshot { rank, .. } in &mut job.ranks {
        let world = World {
            name: (rank.rank / 2).to_string(),
            rank: Some(rank.rank % 2),
            size: Some(2),
        };
        rank.role = Some(Role {
            is_server,
            world,
            ..Role::default()
        });
    }
    job.controllers = snapshot(controllers).ranks;
    for controller in &mut job.controllers {
        let thread = &mut controller.threads[0];
        thread.engine_state.get_or_insert(EngineState::Working);
        thread.python.clone_from(&thread.native);
    }
    diagnose(&job)
}

#[test]
fn idle_ranks_are_as_they_should_be_unless_a_controller_has_a_fault() {
    let server = |controller| engine(true, &["idle", "idle"], &["idle", controller]);
    assert_eq!(server("idle"), "Idle idle [] []");
    assert_eq!(server("stopped"), "Hung controller [] []");
    assert_eq!(server("locked"), "Hung controller [] []");
    assert_eq!(server("works"), "Undecided controller [] []");
    assert_eq!(server("queue"), "Undecided controller [] []");

    let on_ray = |controller| engine(false, &["idle", "idle"], &["queue", controller]);
    assert_eq!(on_ray("works"), "Idle idle [] []");
    assert_eq!(on_ray("locked"), "Undecided controller [] []");
    assert_eq!(on_ray("idle"), "Undecided controller [] []");
}

#[test]
fn a_stuck_worker_is_blamed_however_the_others_wait() {
    for other in ["idle", "idle 0/2:5+1", "queue", "waits"] {
        let diagnosis = engine(true, &[other, "locked 0/2:4"], &["queue"]);
        assert!(
            diagnosis.starts_with("Hung") && diagnosis.ends_with("[1] []"),
            "{other}: {diagnosis}"
        );
    }
    assert_eq!(
        engine(false, &["idle", "works"], &[]),
        "Progressing working [] []"
    );
}

#[test]
fn an_idle_worker_is_blamed_only_for_a_collective_that_it_has_missed() {
    assert_eq!(
        engine(true, &["waits 0/2:5+1", "idle 0/2:4"], &[]),
        "Hung held_up [1] []"
    );
    assert_eq!(engine(true, &["waits", "idle"], &[]), "Undecided held_up [] [1]");
    assert_eq!(
        engine(true, &["waits 0/2:5+1", "idle 0/2:5+1"], &[]),
        "Undecided device [] []"
    );
}

#[test]
fn each_world_is_judged_by_itself() {
    let with = |second: [&str; 2]| engine(false, &["works 0/2:9", "works 0/2:9", second[0], second[1]], &[]);
    assert_eq!(with(["waits 0/2:5+1", "locked 0/2:4"]), "Hung held_up [3] []");
    assert_eq!(
        with(["waits 0/2:5+1", "waits 0/2:5+1"]),
        "Progressing working [] []"
    );
    assert_eq!(with(["locked", "locked"]), "Progressing working [] []");
    assert_eq!(with(["idle", "stopped"]), "Hung host [3] []");
}
