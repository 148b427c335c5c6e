//! In an allocation of a real Slurm.

use harness::{Cluster, Process, StandIn, Truth, require, scratch_directory, wait_until};

use crate::support::{LIGHT, assert_same_steps};

const CONFIGURATION: &str = "\
ClusterName=test
SlurmctldHost=front
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
SchedulerParameters=bf_interval=1
SlurmdParameters=config_overrides
StateSaveLocation=/run
SlurmdSpoolDir=/run/slurmd
NodeName=node[1-2] CPUs=4 RealMemory=1000
PartitionName=all Nodes=ALL Default=YES
";

pub fn start_slurm(cluster: &Cluster) -> Vec<Process> {
    let start = |(host, daemon): (&harness::Host, &str)| {
        host.write("/etc/slurm/slurm.conf", CONFIGURATION);
        host.spawn(&format!("mkdir /run/slurmd; exec /usr/sbin/{daemon} -D"))
    };
    let hosts = [(&cluster.front, "slurmctld")]
        .into_iter()
        .chain(cluster.nodes.iter().map(|node| (node, "slurmd")));
    let daemons = hosts.map(start).collect();
    wait_until("both nodes are idle", || {
        cluster
            .front
            .run("sinfo -h -o %D%t || true")
            .contains("2idle\n")
            .then_some(())
    });
    daemons
}

#[test]
fn a_heterogeneous_job_is_traced_whole_by_the_id_of_any_component() {
    require!(Root, Cluster);
    let cluster = Cluster::boot(2);
    let stand_in = StandIn::private();
    let directory = scratch_directory();
    let _daemons = start_slurm(&cluster);
    let trainer = stand_in.trainer();
    let output_path = directory.path().display();
    let truth = || Truth::read(&directory.path().join("truth.jsonl"));
    let variables = format!(
        "WORLD_SIZE=2 MASTER_ADDR=node1 MASTER_PORT=29500 TORCHELASTIC_RUN_ID={}",
        harness::now()
    );
    let step = |rank| {
        let task = format!(
            "env RANK={rank} {variables} {} {LIGHT} --truth truth.jsonl",
            trainer.display()
        );
        format!("srun --het-group={rank} {task} &\n")
    };
    cluster
        .front
        .write("/run/job", &format!("#!/bin/sh\n{}{}wait\n", step(0), step(1)));
    cluster.front.run(&format!(
        "chown tester {output_path}; cd {output_path}; sudo -u tester sbatch -w node1 : -w node2 /run/job"
    ));
    wait_until("the job makes steps", || (truth().steps.len() > 2).then_some(()));

    for component in ["1+0", "1+1", "2"] {
        let listed = cluster
            .tracer(&format!("list --json --slurm-job {component}"))
            .run()
            .expect_status(0)
            .json();
        assert_eq!(
            listed["trainers"].as_array().unwrap().len(),
            2,
            "{component}: {listed}"
        );
    }
    let trace = cluster
        .tracer("attach --slurm-job 1 --iterations 2")
        .run()
        .expect_status(0)
        .trace();
    let steps = truth().steps.len();
    let truth = wait_until("the job goes on", || {
        Some(truth()).filter(|truth| truth.steps.len() > steps + 4)
    });

    assert_eq!(assert_same_steps(&trace, &truth, &[0, 1]), [1, 2]);
}

#[test]
fn a_slurm_job_is_traced_in_its_own_allocation_and_its_neighbour_is_not() {
    require!(Root, Cluster);
    let cluster = Cluster::boot(2);
    let stand_in = StandIn::private();
    let directory = scratch_directory();
    let _daemons = start_slurm(&cluster);
    let trainer = stand_in.trainer();
    let output_path = directory.path().display();
    let truth_of = |job| Truth::read(&directory.path().join(format!("{job}.jsonl")));
    for job in [1, 2] {
        let variables = format!(
            "WORLD_SIZE=2 MASTER_ADDR=node1 MASTER_PORT=2950{job} TORCHELASTIC_RUN_ID={}",
            harness::now()
        );
        let task = format!(
            "RANK=$SLURM_PROCID {variables} exec {} {LIGHT} --truth {job}.jsonl",
            trainer.display()
        );
        cluster.front.write(
            format!("/run/job{job}"),
            &format!("#!/bin/sh\nsrun sh -c '{task}'\n"),
        );
        cluster.front.run(&format!(
            "chown tester {output_path}; cd {output_path}; sudo -u tester sbatch --nodes 2 /run/job{job}"
        ));
        wait_until("the job makes steps", || {
            (truth_of(job).steps.len() > 2).then_some(())
        });
    }

    let trace = cluster
        .tracer("attach --slurm-job 2 --iterations 2")
        .run()
        .expect_status(0)
        .trace();
    cluster
        .tracer("attach --slurm-job 77")
        .run()
        .expect_status(1)
        .expect_message("Slurm job 77");
    let steps = truth_of(2).steps.len();
    let truth = wait_until("the job goes on", || {
        Some(truth_of(2)).filter(|truth| truth.steps.len() > steps + 4)
    });

    assert_eq!(assert_same_steps(&trace, &truth, &[0, 1]), [1, 2]);
    assert!(!truth.is_profiling());
    assert!(truth_of(1).mspti_loads.is_empty());
    wait_until("our steps have ended", || {
        (!cluster.front.run("squeue --steps").contains("npu-trac")).then_some(())
    });
}
