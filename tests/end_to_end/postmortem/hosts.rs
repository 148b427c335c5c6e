//! Logs that lie on other hosts.

use harness::{Cluster, require, scratch_directory, settings};
use serde_json::{Value, json};

use super::{verdict, write_logs};
use crate::hosts::slurm;

#[test]
fn each_host_reduces_its_own_logs_without_root_and_a_shared_home_counts_once() {
    require!(Root, Cluster);
    let cluster = Cluster::boot(2).with_ssh();
    for (node, first_rank) in cluster.nodes.iter().zip([0, 2]) {
        node.run("rm /etc/sudoers.d/tester");
        write_logs(node, "/run/home/ascend/log", first_rank..first_rank + 2);
        write_logs(node, "/run/shared", 0..4);
    }
    let postmortem = |arguments: &str| {
        cluster
            .tracer(&format!("postmortem --json --hosts {arguments}"))
            .run()
    };

    for arguments in ["node[1-2]", "node[1-2] /run/shared"] {
        let result = postmortem(arguments).expect_status(0).json();
        assert_eq!(verdict(&result), "found never_arrived [3]", "{result}");
        assert_eq!(result["culprits"][0]["host"], "node2");
        assert_eq!((&result["victims"], &result["run"]), (&json!(3), &json!(1)));
    }
    let partial = postmortem("node1,nowhere --connect-timeout 10s")
        .expect_status(3)
        .json();
    assert_eq!(verdict(&partial), "undecided timeout []");
    assert_eq!(partial["suspects"][0]["rank"], 2);
    postmortem("node1 /absent")
        .expect_status(1)
        .expect_message("no host has /absent");
}

/// Runs real torch in Slurm to its end, and examines the job by its id. `launch` starts what follows on both nodes.
fn examine_slurm_jobs(jobs: &[(&str, &str)]) -> Vec<Value> {
    let cluster = Cluster::boot(2).with_ssh();
    let directory = scratch_directory();
    let _daemons = slurm::start_slurm(&cluster);
    let python = settings::python().display().to_string();
    let program = settings::repository().join("tests/stacks/dying_job.py");
    let output = directory.path().display();
    let examine = |(number, (launch, fault)): (usize, &(&str, &str))| {
        let script = format!(
            "#!/bin/sh\nexport MASTER_ADDR=node1 MASTER_PORT=2950{number} GLOO_SOCKET_IFNAME=eth0 OMP_NUM_THREADS=1 \
             TORCH_DEVICE_BACKEND_AUTOLOAD=0 KMP_DUPLICATE_LIB_OK=TRUE PYTHON={python}\n{launch} {} {fault} --rank 3'\n",
            program.display()
        );
        cluster.front.write("/run/job", &script);
        cluster
            .front
            .run(&format!("cd {output}; chmod 755 .; sbatch -N2 -n4 /run/job"));
        harness::wait_until("the job has ended", || {
            cluster
                .front
                .run("squeue --noheader")
                .trim()
                .is_empty()
                .then_some(())
        });
        cluster
            .tracer(&format!("postmortem --json --slurm-job {}", number + 1))
            .run()
            .expect_status(0)
            .json()
    };
    jobs.iter().enumerate().map(examine).collect()
}

const AS_TASKS: &str = "srun --label sh -c 'RANK=$SLURM_PROCID WORLD_SIZE=4 exec $PYTHON";
const UNDER_TORCHRUN: &str = "srun -n2 --ntasks-per-node 1 sh -c 'exec $PYTHON -m torch.distributed.run --nnodes 2 --nproc-per-node 2 \
                              --node-rank $SLURM_NODEID --master-addr node1 --master-port $MASTER_PORT";

#[test]
fn a_slurm_job_that_has_ended_is_found_by_its_id() {
    require!(Root, Cluster, Torch);
    let results = examine_slurm_jobs(&[(AS_TASKS, "kill")]);

    assert_eq!(verdict(&results[0]), "found signal [3]", "{}", results[0]);
    assert_eq!(results[0]["culprits"][0]["host"], "node2");
}

#[test]
#[ignore = "slow tier"]
fn each_fault_is_found_in_slurm_with_and_without_torchrun() {
    require!(Root, Cluster, Torch);
    let faults = [
        ("raise", "python_exception"),
        ("kill", "signal"),
        ("memory", "host_out_of_memory"),
        ("skip", "collective_mismatch"),
    ];
    for launch in [AS_TASKS, UNDER_TORCHRUN] {
        for ((_, cause), result) in faults
            .iter()
            .zip(examine_slurm_jobs(&faults.map(|(fault, _)| (launch, fault))))
        {
            assert_eq!(
                verdict(&result),
                format!("found {cause} [3]"),
                "{launch}: {result}"
            );
        }
    }
}
