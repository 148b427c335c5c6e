use super::*;
use crate::model::process_group::{PendingWork, ProcessGroup};
use crate::model::snapshot::{
    BlockedCall, JobSnapshot, RankSnapshot, ThreadActivity, ThreadSnapshot, WaitKind,
};
use crate::model::{Frame, Rank, SECOND, Time};

/// Each rank is what its thread does, and then for each group `NAME/SIZE:ISSUED`, with `+N` for N unfinished
/// collectives, or `+OPERATION` for one. A group whose name ends in `b` has batches that take numbers.
fn look(ranks: &[&str]) -> JobSnapshot {
    let group = |text: &str| {
        let parts: Vec<&str> = text.split(['/', ':', '+']).collect();
        let (issued, unfinished): (u64, _) = (parts[2].parse().unwrap(), parts.get(3).unwrap_or(&"0"));
        let operation = Some(unfinished.to_string()).filter(|it| it.parse::<u64>().is_err());
        let is_numbered = !matches!(operation.as_deref(), Some("recv" | "batch_isend_irecv"));
        let pending = |back| PendingWork {
            sequence: is_numbered.then(|| issued - back),
            operation: operation.clone(),
            age: None,
        };
        let pending = Some((0..unfinished.parse().unwrap_or(1)).rev().map(pending).collect());
        ProcessGroup {
            name: Some(parts[0].into()),
            size: parts[1].parse().ok(),
            issued,
            counts_transfers: parts[0].ends_with('b'),
            pending,
            ..ProcessGroup::default()
        }
    };
    let sight = |(text, rank): (&&str, u32)| {
        let mut words = text.split(' ');
        let doing = words.next().unwrap();
        let frame = |name: &str| Frame {
            function: name.into(),
            file: "a.so".into(),
            line: None,
        };
        let timeout = doing
            .strip_prefix("sleeps")
            .map(|it| it.parse::<Time>().unwrap() * SECOND);
        let thread = ThreadSnapshot {
            state: if doing == "stopped" { 'T' } else { 'S' },
            native: vec![frame(if doing == "waits" {
                "aclrtSynchronizeStream"
            } else {
                "other"
            })],
            blocked: Some(BlockedCall {
                kind: WaitKind::Lock,
                call: "futex".into(),
                timeout,
            }),
            activity: if doing == "works" {
                ThreadActivity::Moves
            } else {
                ThreadActivity::Stays { wakeups: 0 }
            },
            ..ThreadSnapshot::default()
        };
        let rank = Rank {
            rank,
            world_size: Some(ranks.len() as u32),
            ..Rank::default()
        };
        RankSnapshot {
            rank,
            threads: vec![thread],
            groups: words.map(group).collect(),
            ..RankSnapshot::default()
        }
    };
    JobSnapshot {
        ranks: ranks.iter().zip(0..).map(sight).collect(),
        length: 2 * SECOND,
        ..JobSnapshot::default()
    }
}

fn answer(look: &JobSnapshot) -> String {
    let it = HangDiagnosis::of(look);
    format!(
        "{:?} {} {:?} {:?}",
        it.verdict, it.reason, it.culprits, it.suspects
    )
}

#[test]
fn a_chain_of_waits_is_followed_to_its_end_and_a_blocked_bystander_is_not_blamed() {
    let chain = [
        "waits a/2:9+1",
        "waits a/2:8 b/3:5+1",
        "locked b/3:4",
        "locked b/3:5+1",
    ];
    assert_eq!(answer(&look(&chain)), "Hung held_up [2] []");
}

#[test]
fn a_rank_that_may_only_be_slow_is_a_suspect_until_the_wait_is_long() {
    for doing in ["works", "sleeps20"] {
        let mut look = look(&["waits a/2:9+1", &format!("{doing} a/2:8")]);
        assert_eq!(answer(&look), "Undecided held_up [] [1]");
        look.ranks[0].groups[0].pending.as_mut().unwrap()[0].age = Some(1200 * SECOND);
        assert_eq!(answer(&look), "Hung held_up [1] []");
    }
    assert_eq!(
        answer(&look(&["waits a/2:9+1", "sleeps300 a/2:8"])),
        "Hung held_up [1] []"
    );
}

#[test]
fn of_ranks_that_disagree_the_minority_is_blamed_and_in_a_tie_nobody() {
    let [usual, odd] = ["waits a/3:9+all_reduce", "waits a/3:9+broadcast"];
    assert_eq!(answer(&look(&[usual, odd, usual])), "Hung mismatch [1] []");
    assert_eq!(answer(&look(&[usual, odd])), "Hung mismatch [] []");
    let [usual, odd] = ["waits a/3:9+1 b/3:4", "waits a/3:8 b/3:5+1"];
    assert_eq!(answer(&look(&[odd, usual, usual])), "Hung deadlock [0] []");
}

#[test]
fn a_receive_waits_for_whoever_is_stuck() {
    assert_eq!(
        answer(&look(&["waits a/2:8+recv", "stopped a/2:8"])),
        "Hung held_up [1] []"
    );
}

#[test]
fn ranks_that_all_wait_or_are_all_stuck_blame_nobody() {
    assert_eq!(answer(&look(&["waits a/2:9+2"; 2])), "Undecided device [] []");
    assert_eq!(answer(&look(&["locked a/2:9"; 2])), "Hung host [] []");
    assert_eq!(
        answer(&look(&["waits a/2:9+1", "waits a/2:8"])),
        "Undecided own_device [] [1]"
    );
    let mut part = look(&["waits a/3:9+1"; 3]);
    part.ranks.pop();
    assert_eq!(answer(&part), "Undecided elsewhere [] []");
}

#[test]
fn a_stage_that_counts_more_batches_than_the_others_is_still_found_to_hold_them_up() {
    let stages = look(&[
        "waits 0b/3:8+all_reduce",
        "sleeps900 0b/3:10",
        "waits 0b/3:7+batch_isend_irecv",
    ]);
    assert_eq!(answer(&stages), "Hung held_up [1] []");
    let all_in_it = look(&[
        "waits 0b/3:8+all_reduce",
        "waits 0b/3:12+all_reduce",
        "waits 0b/3:8+all_reduce",
    ]);
    assert_eq!(answer(&all_in_it), "Undecided device [] []");
}
