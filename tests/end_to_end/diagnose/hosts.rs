//! On several hosts, some of which fail.

use harness::{Cluster, Job, Process, StandIn, require, scratch_directory, settings, wait_until};

use super::*;
use crate::hosts::slurm::start_slurm;

const SLOW_JOB: &str = "--step-ms 100 --kernels 20 --slow-cause device --slow-percent 100";

#[test]
fn only_the_slow_rank_and_a_peer_are_fetched_from_the_hosts() {
    require!(Root, Cluster);
    let cluster = Cluster::boot(2).with_ssh();
    let ranks = cluster.start_job(2, &format!("{SLOW_JOB} --slow-rank 2"));

    let outcome = cluster
        .tracer("diagnose --json --hosts node[1-2]")
        .run()
        .expect_status(0);

    assert_eq!(answer(&outcome), "slow [2] device");
    assert_eq!(traced_ranks(&trace_of(&outcome)), [1, 2]);
    Job::finish_all(ranks);
}

#[test]
#[ignore = "slow tier"]
fn a_slurm_job_gets_one_step_and_is_diagnosed_while_it_runs_and_after_a_rank_was_killed() {
    require!(Root, Cluster);
    let cluster = Cluster::boot(2);
    let stand_in = StandIn::private();
    let directory = scratch_directory();
    let _daemons = start_slurm(&cluster);
    submit(&cluster, &stand_in, directory.path());

    let running = cluster.tracer("diagnose --json --slurm-job 1").start();
    running.wait_for("recording some steps");
    let steps = cluster.front.run("squeue --steps --noheader --format %j/%N");
    let outcome = running.wait().expect_status(0);
    assert_eq!(
        steps
            .lines()
            .filter(|step| step.starts_with("npu-trace"))
            .collect::<Vec<_>>(),
        ["npu-trace/node[1-2]"]
    );
    assert_eq!(answer(&outcome), "slow [1] device");
    assert_eq!(traced_ranks(&trace_of(&outcome)), [0, 1]);

    cluster.nodes[1].run(&format!("kill -9 $(cat {}/pid1)", directory.path().display()));
    wait_until("the job has ended", || {
        cluster.front.run("squeue --noheader").is_empty().then_some(())
    });
    let outcome = cluster.tracer("diagnose --json --slurm-job 1").run();
    assert_eq!(answer(&outcome), "dead [1] signal");
    assert_eq!(outcome.json()["next"], "npu-trace postmortem --slurm-job 1");
}

/// Starts job 1, with a rank on each node, of which rank 1 is slow.
fn submit(cluster: &Cluster, stand_in: &StandIn, directory: &std::path::Path) {
    let variables = format!(
        "WORLD_SIZE=2 MASTER_ADDR=node1 MASTER_PORT=29500 TORCHELASTIC_RUN_ID={}",
        harness::now()
    );
    let trainer = stand_in.trainer();
    let task = format!(
        "echo $$ >pid$SLURM_PROCID; RANK=$SLURM_PROCID {variables} exec {} {SLOW_JOB} --slow-rank 1",
        trainer.display()
    );
    let script = format!("#!/bin/sh\nSTAND_IN_SILENT_DEATH=1 srun --kill-on-bad-exit sh -c '{task}'\n");
    cluster.front.write("/run/job", &script);
    let path = directory.display();
    cluster.front.run(&format!(
        "chown tester {path}; cd {path}; sudo -u tester sbatch --nodes 2 /run/job"
    ));
    wait_until("the job makes steps", || {
        let console = std::fs::read_to_string(directory.join("slurm-1.out")).ok()?;
        (console.lines().count() > 4).then_some(())
    });
}

#[test]
#[ignore = "slow tier"]
fn a_node_whose_slurmd_is_silent_or_gone_is_named_and_the_other_is_reached() {
    require!(Root, Cluster);
    let cluster = Cluster::boot(2);
    let stand_in = StandIn::private();
    let directory = scratch_directory();
    let daemons = start_slurm(&cluster);
    submit(&cluster, &stand_in, directory.path());

    for signal in [libc::SIGSTOP, libc::SIGKILL] {
        Process::signal_child(&daemons[2], signal);
        let result = cluster
            .tracer("list --json --slurm-job 1 --connect-timeout 8s")
            .run()
            .expect_status(3)
            .json();

        assert_eq!(result["trainers"].as_array().unwrap().len(), 1, "{result}");
        assert!(warnings(&result).starts_with("\"node2: "), "{result}");
    }
}

#[test]
#[ignore = "slow tier"]
fn thirty_two_hosts_behind_a_slow_jump_host_give_the_culprit_although_a_link_is_cut() {
    require!(Root, Cluster);
    let cluster = Cluster::boot(32).with_ssh();
    let ranks = cluster.start_job(
        1,
        "--step-ms 400 --kernels 20 --slow-cause device --slow-percent 100 --slow-rank 20",
    );
    // All connections pass node1, whose sshd drops some while more than ten have yet to log in.
    let delay = format!(
        "/usr/bin/python3 -S {}/tests/cluster/delay.py 0.025",
        settings::repository().display()
    );
    cluster.front.run(&format!(
        "printf 'Host !node1 *\\nProxyCommand {delay} ssh -W %%h:%%p node1\\n' >>/run/home/.ssh/config"
    ));
    for node in &cluster.nodes {
        node.run(&format!(
            "mount -t tmpfs host /usr/local/bin; ln -s {} /usr/local/bin",
            cluster.binary().display()
        ));
    }

    let running = cluster
        .tracer("diagnose --json --hosts node[1-32],nowhere")
        .start();
    running.wait_for("recording some steps");
    cluster.front.run("ip link set to7 down");
    let outcome = running.wait().expect_status(3);

    assert_eq!(answer(&outcome), "slow [20] device");
    let warnings = warnings(&outcome.json());
    assert!(
        warnings.contains("nowhere") && warnings.contains("lost node7"),
        "{warnings}"
    );
    assert_eq!(outcome.json()["rank_count"], 31);
    assert_eq!(traced_ranks(&trace_of(&outcome)), [19, 20]);
    Job::finish_all(ranks);
}
