//! Failures of four ranks on one host that the simulation does not plant.

use crate::simulation::Files;
use crate::wording::{self, Identity, Place, cann};
use crate::{examine_files, outline};

const WORLD: &str = "192.0.2.10%eth0_60000_0_1780000000000000";

fn identity(rank: u32) -> Identity {
    Identity {
        rank,
        host: 0,
        device: rank,
        pid: 100 + rank,
    }
}

/// `errors` gives a rank's errors and their times, or `None` for a rank without a log.
fn verdict(errors: impl Fn(u32) -> Option<Vec<(i64, String)>>) -> String {
    let mut files = Files::new();
    for rank in 0..4 {
        let Some(errors) = errors(rank) else { continue };
        let who = identity(rank);
        let place = Place {
            group: WORLD,
            rank,
            size: 4,
        };
        let mut text = cann(
            "INFO",
            "HCCL",
            who.pid,
            0,
            &wording::set_up(false, &who, &place)[0],
        );
        for (time, message) in errors {
            let is_event =
                message.contains("informer") || message.contains("Resume") || message.contains("TLS");
            text += &cann(
                if is_event { "INFO" } else { "ERROR" },
                "HCCL",
                who.pid,
                time,
                &message,
            );
        }
        files.insert(format!("node/plog/plog-{}_1.log", who.pid), text);
    }
    outline(&examine_files(&files))
}

fn at(time: i64, messages: impl IntoIterator<Item = impl Into<String>>) -> Vec<(i64, String)> {
    messages
        .into_iter()
        .map(|message| (time, message.into()))
        .collect()
}

fn ring_timeout(time: i64, rank: u32) -> Vec<(i64, String)> {
    let place = Place {
        group: WORLD,
        rank,
        size: 4,
    };
    at(
        time,
        wording::notify_timeout(true, &place, Some((rank + 1) % 4), "AllReduce", 5),
    )
}

fn link_timeout(rank: u32) -> Vec<(i64, String)> {
    at(
        130,
        wording::link_timeout(&identity(rank), &identity((rank + 1) % 4)),
    )
}

#[test]
fn the_root_of_a_communicator_names_the_rank_that_never_connected() {
    let root = [
        "topo exchange server get socket timeout! timeout[120 s]",
        "connected rankinfo[LINE 0]: [0000],[0001],[0003];",
    ];
    let member = ["receive msg length from fdhandle failed, ret[9]"];
    for absent in [
        None,
        Some(Vec::new()),
        Some(at(
            500,
            ["topo exchange agent get socket timeout! timeout[120 s]"],
        )),
    ] {
        let found = verdict(|rank| match rank {
            0 => Some([at(120, root), at(123, member)].concat()),
            2 => absent.clone(),
            _ => Some(at(123, member)),
        });
        assert_eq!(found, "Found never_arrived: rank 2");
    }
}

#[test]
fn the_one_rank_without_a_log_is_the_cause_if_all_others_waited() {
    assert_eq!(
        verdict(|rank| (rank != 2).then(|| ring_timeout(1900, rank))),
        "Found never_arrived: rank 2"
    );
}

#[test]
fn a_ring_in_which_all_did_the_same_blames_nobody() {
    assert_eq!(
        verdict(|rank| Some(ring_timeout(1900, rank))),
        "Undecided wait_cycle: rank 0?, rank 1?, rank 2?, rank 3?"
    );
}

#[test]
fn a_rank_that_arrives_after_the_others_gave_up_is_the_cause() {
    let found = verdict(|rank| Some(ring_timeout(if rank == 3 { 4000 } else { 1900 }, rank)));
    assert_eq!(found, "Found never_arrived: rank 3");
}

#[test]
fn a_rank_whose_heartbeat_is_lost_while_it_lives_was_cut_off() {
    let lost = |device| {
        format!("local rank [x]: crimer rank [192.0.2.10/{device}] status[LOST] by informer rank [y]")
    };
    let with_report_at = |time| {
        verdict(|rank| {
            Some(
                [
                    at(time, [lost(if rank == 1 { 0 } else { 1 })]),
                    ring_timeout(1900, rank),
                ]
                .concat(),
            )
        })
    };

    assert_eq!(with_report_at(100), "Found link_error: rank 1");
    assert!(
        with_report_at(1950).starts_with("Undecided"),
        "it had exited after its own time-out"
    );
}

#[test]
fn a_rank_with_a_taken_port_or_another_tls_switch_explains_failed_links() {
    let with_line = |odd: &str, usual: &str| {
        verdict(|rank| Some([at(9, [if rank == 2 { odd } else { usual }]), link_timeout(rank)].concat()))
    };

    assert_eq!(
        with_line("Failed to bind the IP port", "call trace"),
        "Found set_up_error: rank 2"
    );
    assert_eq!(
        with_line("TLS SWITCH (1)", "TLS SWITCH (0)"),
        "Found set_up_error: rank 2"
    );
}

#[test]
fn the_minority_of_those_that_report_other_arguments_is_the_cause() {
    let report = |own, other| {
        at(
            9,
            [format!(
                "CMD information count check fail. local[{own}], remote[{other}]"
            )],
        )
    };
    let found = verdict(|rank| Some(if rank == 1 { report(7, 8) } else { report(8, 7) }));
    assert_eq!(found, "Found collective_mismatch: rank 1");
}

#[test]
fn errors_before_a_recovery_do_not_count() {
    let found = verdict(|rank| {
        Some(
            [
                ring_timeout(1900, rank),
                at(2000, ["HcclCommResume:success, take time:[9]us"]),
            ]
            .concat(),
        )
    });
    assert_eq!(found, "NoFailure :");
}

#[test]
fn an_rdma_error_that_was_retried_hours_before_does_not_decide() {
    let found = verdict(|rank| match rank {
        0 => Some(
            [
                at(100, [wording::cqe_error(true, &identity(0), &identity(1))]),
                ring_timeout(90_000, 0),
            ]
            .concat(),
        ),
        3 => Some(Vec::new()),
        _ => Some(ring_timeout(90_000, rank)),
    });
    assert_eq!(found, "Found never_arrived: rank 3");
}

#[test]
fn kernels_that_time_out_on_several_ranks_are_waits() {
    let found = verdict(|rank| {
        Some(if rank == 1 {
            Vec::new()
        } else {
            at(900, ["ErrCode=507034, desc=[vector core timeout]"])
        })
    });
    assert_eq!(found, "Found never_arrived: rank 1");
}
