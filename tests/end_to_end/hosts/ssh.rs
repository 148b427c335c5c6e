//! Over a real sshd, by a user who is not root and has sudo on the nodes.

use std::fs;
use std::os::unix::fs::MetadataExt;

use harness::host::USER_ID;
use harness::{Cluster, Job, MICROSECOND, MILLISECOND, Time, Tracer, require, wait_until};

use crate::support::{LIGHT, assert_same_steps};

const SECOND: Time = 1000 * MILLISECOND;

fn is_profiling(ranks: &[Job]) -> Vec<bool> {
    ranks.iter().map(|rank| rank.truth().is_profiling()).collect()
}

#[test]
fn hosts_whose_clocks_are_seconds_apart_give_one_trace_of_the_same_steps() {
    require!(Root, Cluster);
    let cluster = Cluster::boot(3);
    let skews = [0, 7, -3];
    for (node, seconds) in cluster.nodes.iter().zip(skews) {
        node.set_clock_ahead(seconds);
    }
    let cluster = cluster.with_ssh();
    let ranks = cluster.start_job(2, "--step-ms 60 --kernels 20 --pipeline");
    let tracer = cluster.tracer("attach --hosts hostfile --iterations 2 --json");
    let outcome = tracer
        .with_file("hostfile", "node[1-2] slots=8\r\n# spare\r\nnode3:8")
        .run()
        .expect_status(0);
    let mut truth = Job::finish_all(ranks);

    let summary = outcome.json();
    let trace = outcome.trace();
    assert_eq!(summary["collectives"]["matched"], 24);
    assert_eq!(summary["collectives"]["unmatched"], 0);
    for (node, skew) in skews.into_iter().enumerate() {
        let clock = &summary["clocks"][node];
        let offset = clock["offset_ns"].as_i64().unwrap();
        let stated = clock["error_ns"].as_i64().unwrap();
        let error = (offset + skew * SECOND).abs();
        assert!(error <= stated, "{clock}");
        assert!(stated <= 100 * MICROSECOND, "{clock}");
        for rank in 2 * node..2 * node + 2 {
            truth.shift(rank as u32, offset);
        }
    }
    assert_eq!(assert_same_steps(&trace, &truth, &[0, 1, 2, 3, 4, 5]), [1, 2]);
    assert_eq!(summary["ranks"][5]["host"].as_str(), Some("node3"));
    assert_eq!(fs::metadata(outcome.file()).unwrap().uid(), USER_ID);
}

#[test]
fn separate_captures_of_hosts_with_equal_pids_and_different_clocks_are_merged() {
    require!(Root, Cluster);
    let cluster = Cluster::boot(2);
    cluster.nodes[1].set_clock_ahead(5);
    for node in &cluster.nodes {
        node.run("echo 500 >/proc/sys/kernel/ns_last_pid");
    }
    let ranks = cluster.start_job(1, LIGHT);
    let tracers: Vec<_> = cluster
        .nodes
        .iter()
        .map(|node| {
            Tracer::new("attach --all --iterations 40")
                .under(&node.command_prefix())
                .start()
        })
        .collect();
    let parts: Vec<_> = tracers
        .into_iter()
        .map(|tracer| tracer.wait().expect_status(0))
        .collect();
    Job::finish_all(ranks);
    let all = Tracer::new("convert --json -o all.pftrace")
        .arg(parts[0].file())
        .arg(parts[1].file())
        .run()
        .expect_status(0);

    let summary = all.json();
    let trace = all.trace();
    assert_eq!(summary["ranks"][0]["pid"], summary["ranks"][1]["pid"]);
    assert_ne!(trace.displayed_pids[0], trace.displayed_pids[1]);
    assert_eq!(summary["clocks"][1]["basis"], "collectives");
    assert!((summary["clocks"][1]["offset_ns"].as_i64().unwrap() + 5 * SECOND).abs() < 100 * MICROSECOND);
    assert!(summary["collectives"]["matched"].as_u64() > Some(0));
    assert!(summary["collectives"]["unmatched"] == 0);
}

#[test]
fn hosts_that_cannot_be_used_are_named_with_the_reason_and_the_rest_are_traced() {
    require!(Root, Cluster);
    let mut cluster = Cluster::boot(4).with_ssh();
    let others = cluster.nodes.split_off(2);
    let ranks = cluster.start_job(1, LIGHT);
    others[0].run("rm /etc/sudoers.d/tester");
    let other_arch = if cfg!(target_arch = "x86_64") {
        "aarch64"
    } else {
        "x86_64"
    };
    others[1].run(&format!("printf '#!/bin/sh\\necho {other_arch}' >/run/uname; chmod +x /run/uname; mount --bind /run/uname /usr/bin/uname"));
    let attach = || {
        cluster
            .tracer("attach --hosts node[1-4],nowhere --connect-timeout 10s --parallel 3")
            .run()
    };

    let outcome = attach()
        .expect_status(3)
        .expect_message("warning: nowhere: ")
        .expect_message("allow sudo without a password");
    let trace = outcome
        .expect_message(&format!("node4: it is an {other_arch} host"))
        .trace();
    assert_eq!(trace.notice_kinds(), ["host_failed"; 3]);
    // The host only says that it has that architecture, so this build will do as its own.
    fs::copy(
        cluster.binary(),
        cluster.binary().with_file_name(format!("npu-trace-{other_arch}")),
    )
    .unwrap();
    cluster
        .tracer("list --hosts node4")
        .run()
        .expect_status(0)
        .expect_message("node4: no trainer");
    let unusable = cluster
        .tracer("attach --hosts node3")
        .run()
        .expect_status(1)
        .expect_message("no host could be used");
    assert!(unusable.files().is_empty());
    assert_same_steps(&trace, &Job::finish_all(ranks), &[0, 1]);
}

#[test]
fn list_and_doctor_take_the_same_hosts_and_sudo_uses_the_callers_keys() {
    require!(Root, Cluster);
    let cluster = Cluster::boot(2).with_ssh();
    let ranks = cluster.start_job(1, LIGHT);

    let by_sudo = Tracer::new("list --hosts node1,node2 --json")
        .with_binary(cluster.binary())
        .under(&["sudo"]);
    let listed = by_sudo
        .under(&cluster.front.user_command_prefix())
        .run()
        .expect_status(0)
        .json();
    assert_eq!(listed["trainers"][1]["rank"], 1);
    assert_eq!(listed["trainers"][1]["host"], "node2");
    let copies = || cluster.nodes[0].run("ls -i /var/tmp/.npu-trace-*/npu-trace-*");
    let copied = copies();
    let report = cluster
        .tracer("doctor --hosts node[1-2] --capture")
        .run()
        .expect_status(0)
        .stdout;
    assert!(report.contains("node1, node2: root"), "{report}");
    assert!(report.contains("ranks 0-1: complete"), "{report}");
    assert_eq!(copies(), copied);
    Job::finish_all(ranks);
}

#[test]
fn ctrl_c_fetches_what_was_seen_and_a_kill_stops_the_remote_captures() {
    require!(Root, Cluster);
    let cluster = Cluster::boot(2).with_ssh();
    let ranks = cluster.start_job(1, LIGHT);
    let [interrupted, _] = [libc::SIGINT, libc::SIGKILL].map(|signal| {
        let tracer = cluster
            .tracer("attach --hosts node[1-2] --iterations 100000")
            .start();
        tracer.wait_for("recording step");
        ranks[0].wait_for_steps(3);
        assert_eq!(is_profiling(&ranks), [true, true]);
        tracer.process().signal_child(signal);
        let outcome = tracer.wait();
        wait_until("the captures have stopped", || {
            (is_profiling(&ranks) == [false, false]).then_some(())
        });
        outcome
    });

    let trace = interrupted.expect_status(3).expect_message("interrupted").trace();
    let truth = Job::finish_all(ranks);
    for rank in 0..2 {
        harness::Comparison::of_rank(&trace.of_rank(rank), &truth, rank).assert_host_side();
    }
}

#[test]
#[ignore = "slow tier"]
fn a_host_whose_cable_is_pulled_stops_by_itself_and_keeps_what_it_had_sent() {
    require!(Root, Cluster);
    let cluster = Cluster::boot(2).with_ssh();
    let ranks = cluster.start_job(1, "--step-ms 100 --kernels 20");
    let tracer = cluster.tracer("attach --hosts node[1-2] --duration 1h").start();
    tracer.wait_for("recording");
    ranks[0].wait_for_steps(30);
    cluster.front.run("ip link set to2 down");
    tracer.wait_for("lost node2");
    wait_until("its capture has stopped", || {
        (is_profiling(&ranks) == [true, false]).then_some(())
    });
    tracer.process().signal_child(libc::SIGINT);
    let trace = tracer.wait().expect_status(3).trace();
    Job::finish_all(ranks);

    let [kept, lost] = [0, 1].map(|rank| trace.of_rank(rank).whole_steps().len());
    assert!(0 < lost, "{lost} and {kept} steps");
    assert!(lost < kept, "{lost} and {kept} steps");
}
