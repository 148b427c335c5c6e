//! All the ranks of one host, with one command.

use harness::{Host, Job, JobBuilder, Tracer, Truth, now, require};
use serde_json::{Value, json};

use crate::support::{Capture, LIGHT, assert_same_steps, capture, light_trainer};

/// Starts the ranks of one job by hand, each as `adjust` makes it.
fn start_ranks(size: usize, arguments: &str, adjust: impl Fn(usize, JobBuilder) -> JobBuilder) -> Vec<Job> {
    let run = now().to_string();
    let spawn = |rank| adjust(rank, Job::trainer(arguments).as_rank(rank, size, &run)).spawn();
    let ranks: Vec<Job> = (0..size).map(spawn).collect();
    for rank in &ranks {
        rank.wait_until_steps(1);
    }
    ranks
}

fn attach_to(ranks: &[Job], arguments: &str) -> Tracer {
    let pids: Vec<String> = ranks.iter().map(|rank| rank.pid().to_string()).collect();
    Tracer::new(&format!("attach --pid {} {arguments}", pids.join(",")))
}

fn column(rows: &Value, key: &str) -> Value {
    rows.as_array()
        .unwrap()
        .iter()
        .map(|row| row[key].clone())
        .collect()
}

#[test]
fn a_launcher_stands_for_its_ranks_and_every_collective_is_matched() {
    require!(Root);
    let job = light_trainer("--ranks 4 --all-collectives --pipeline --fork-every 1");
    let Capture {
        outcome,
        trace,
        truth,
    } = capture(job, "--start-step 2 --iterations 2 --json", 0);

    assert_eq!(assert_same_steps(&trace, &truth, &[0, 1, 2, 3]), [2, 3]);
    // Each step has 8 of all ranks, one in each of two stages, and two transfers in each of two pairs.
    let matched = json!({ "matched": 2 * (8 + 2 + 4), "unmatched": 0, "alone": 0, "example": null });
    assert_eq!(outcome.json()["collectives"], matched);
}

#[test]
fn a_rank_that_is_armed_a_hundred_short_steps_after_the_others_records_the_same_ones() {
    require!(Root);
    let slow_to_arm = |rank, job: JobBuilder| job.env("STAND_IN_SUBSCRIBE_MS", ["0", "600"][rank]);
    let ranks = start_ranks(2, "--step-ms 5 --kernels 12", slow_to_arm);
    let trace = attach_to(&ranks, "--iterations 3").run().expect_status(0).trace();

    assert_eq!(
        assert_same_steps(&trace, &Job::finish_all(ranks), &[0, 1]),
        [1, 2, 3]
    );
}

#[test]
fn steps_are_the_same_without_the_agent_and_in_a_timed_window() {
    require!(Root);
    let job = light_trainer("--ranks 3").start();
    let [host_side, timed] = ["--no-agent --iterations 2", "--duration 400ms"]
        .map(|arguments| Tracer::attach(&job, arguments).run().expect_status(0).trace());
    let truth = job.finish();

    assert_eq!(assert_same_steps(&host_side, &truth, &[0, 1, 2]), [1, 2]);
    let true_step_0 = |rank| {
        let trace = timed.of_rank(rank);
        let comparison = harness::Comparison::of_rank(&trace, &truth, rank);
        comparison.steps()[0].truth.step as i64 - trace.step_numbers()[0]
    };
    assert_eq!([true_step_0(1), true_step_0(2)], [true_step_0(0); 2]);
}

#[test]
fn chosen_ranks_are_traced_and_the_others_are_not_touched() {
    require!(Root);
    let job = light_trainer("--ranks 4").start();
    let outcome = Tracer::attach(&job, "--ranks 0,2-2,9")
        .run()
        .expect_status(3)
        .expect_message("no rank 9");
    let none = Tracer::attach(&job, "--ranks 7")
        .run()
        .expect_status(1)
        .expect_message("ranks 0-3");
    let pids = [0, 2].map(|rank| job.pid_of_rank(rank));
    let Capture { trace, truth, .. } = Capture::of(outcome, job);

    assert_same_steps(&trace, &truth, &[0, 2]);
    assert!(truth.mspti_loads.iter().all(|load| pids.contains(&load.pid)));
    assert!(none.files().is_empty());
}

#[test]
fn a_lost_collective_is_said_not_to_be_matched() {
    require!(Root);
    let lossy = |rank, job: JobBuilder| job.env("STAND_IN_LOSE_COLLECTIVE_EVERY", ["0", "4"][rank]);
    let ranks = start_ranks(2, LIGHT, lossy);
    let outcome = attach_to(&ranks, "--iterations 2 --json").run().expect_status(3);
    Job::finish_all(ranks);

    let collectives = &outcome.json()["collectives"];
    assert_eq!(collectives["matched"], 6);
    assert_eq!(collectives["unmatched"], 2);
    outcome
        .expect_message("is on 1 of 2 ranks")
        .expect_message("warning: rank 1: of ");
}

#[test]
fn a_rank_that_dies_or_is_stopped_does_not_spoil_the_others() {
    require!(Root);
    // With no collectives, the ranks do not need each other.
    let mut ranks = start_ranks(4, "--step-ms 100 --kernels 20 --collectives 0", |_, job| job);
    ranks[3].process().signal(libc::SIGSTOP);
    let tracer = attach_to(&ranks, "--iterations 3").start();
    tracer.wait_for("Attached");
    ranks[2].process().signal(libc::SIGKILL);
    let outcome = tracer
        .wait()
        .expect_status(3)
        .expect_message("rank 2: the job ended");
    let trace = outcome.expect_message("rank 3: it made no step").trace();
    ranks.truncate(2);
    let truth = Job::finish_all(ranks);

    for rank in [0, 1] {
        let trace = trace.of_rank(rank);
        harness::Comparison::of_rank(&trace, &truth, rank).assert_kernels();
        assert_eq!(trace.step_numbers(), [1, 2, 3]);
    }
}

#[test]
fn two_jobs_on_a_host_are_listed_apart_and_never_traced_as_one() {
    require!(Root, Cluster);
    let host = Host::boot("node");
    let jobs = [2, 3].map(|size| light_trainer(&format!("--ranks {size}")).inside(&host).start());
    let run = |arguments: &str| Tracer::new(arguments).under(&host.command_prefix()).run();

    let listed = run("list --json").expect_status(0).json()["trainers"].clone();
    assert_eq!(column(&listed, "rank"), json!([0, 1, 0, 1, 2]));
    assert_eq!(listed[4]["pid"], jobs[1].pid_of_rank(2));
    assert!(run("list").stdout.contains(": 3 ranks, started by pid "));
    let name = listed[2]["job"].as_str().unwrap();
    run("attach --all")
        .expect_status(1)
        .expect_message("2 different jobs")
        .expect_message(&format!("--job {name}"));
    let trace = run(&format!("attach --job {name}")).expect_status(0).trace();

    let [other, traced] = jobs.map(Job::finish);
    assert_same_steps(&trace, &traced, &[0, 1, 2]);
    assert!(other.mspti_loads.is_empty());
}

#[test]
fn a_containers_first_process_stands_for_its_ranks() {
    require!(Root);
    let container = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"];
    let job = light_trainer("--ranks 2").under(&container).start();
    let trace = Tracer::attach_to(job.process().child(), "")
        .run()
        .expect_status(0)
        .trace();
    job.wait_for_steps(4);

    assert_same_steps(&trace, &job.truth(), &[0, 1]);
}

#[test]
fn ranks_come_from_the_variables_of_msrun_mpi_and_slurm_and_from_rank_tables() {
    require!(Root);
    let directory = harness::scratch_directory();
    let table = directory.path().join("table.json");
    let devices = json!([{ "device_id": "0", "rank_id": "8" }, { "device_id": "1", "rank_id": "9" }]);
    std::fs::write(
        &table,
        json!({ "server_list": [{ "device": devices }] }).to_string(),
    )
    .unwrap();
    let cases = [
        (vec![("MS_NODE_ID", "5")], json!(5)),
        (vec![("OMPI_COMM_WORLD_RANK", "6")], json!(6)),
        (vec![("SLURM_PROCID", "7")], json!(7)),
        (
            vec![
                ("RANK_TABLE_FILE", table.to_str().unwrap()),
                ("ASCEND_DEVICE_ID", "1"),
            ],
            json!(9),
        ),
        (vec![], Value::Null),
    ];
    for (variables, rank) in cases {
        let job = variables
            .iter()
            .fold(light_trainer(""), |job, (name, value)| job.env(name, value))
            .start();
        let listed = Tracer::new(&format!("list --json --pid {}", job.pid()))
            .run()
            .expect_status(0)
            .json();
        assert_eq!(
            column(&listed["trainers"], "rank"),
            json!([rank]),
            "{variables:?}"
        );
        job.stop();
    }
}

#[test]
fn real_torchrun_stands_for_its_ddp_ranks_and_not_for_their_data_loaders() {
    require!(Root, Torch, Cluster);
    let host = Host::boot("node");
    let job = Job::torchrun(2, "--ddp --workers 1 --step-ms 20")
        .inside(&host)
        .start();
    job.wait_for_steps(6);
    let outcome = Tracer::attach_to(job.process().child(), "--iterations 3 --json")
        .run()
        .expect_status(0);
    job.wait_for_steps(4);
    let (trace, truth): (_, Truth) = (outcome.trace(), job.truth());

    assert_eq!(column(&outcome.json()["ranks"], "rank"), json!([0, 1]));
    assert_eq!(
        outcome.json()["collectives"],
        json!({ "matched": 3, "unmatched": 0, "alone": 0, "example": null })
    );
    let positions = [0, 1].map(|rank| {
        let trace = trace.of_rank(rank);
        let real = truth
            .collectives
            .iter()
            .filter(|collective| collective.rank == rank);
        let position = |slice: &&harness::Slice| {
            let nth = real
                .clone()
                .position(|collective| (collective.end - slice.end).abs() < 50 * harness::MICROSECOND);
            (
                slice.number("step").unwrap(),
                nth.expect("the job made this collective"),
            )
        };
        trace
            .in_category("collective")
            .iter()
            .map(position)
            .collect::<Vec<_>>()
    });
    assert_eq!(positions[0], positions[1]);
    assert!(!truth.is_profiling());
}

#[test]
fn ranks_that_no_variable_names_are_numbered_by_their_communicators() {
    require!(Root, Torch, Cluster);
    let host = Host::boot("node");
    let job = Job::torchrun(2, "--all-reduce --forget-rank --step-ms 20")
        .inside(&host)
        .start();
    job.wait_for_steps(4);
    let attach = |arguments| Tracer::attach_to(job.process().child(), arguments).run();

    attach("--ranks 1")
        .expect_status(1)
        .expect_message("name no rank");
    let outcome = attach("--json")
        .expect_status(0)
        .expect_message("the highest in its communicators");
    assert_eq!(column(&outcome.json()["ranks"], "rank"), json!([0, 1]));
    assert_eq!(column(&outcome.json()["ranks"], "device"), json!([0, 1]));
}
