//! On the native trainer.

use harness::{Cluster, require};
use serde_json::json;

use super::*;
use crate::support::{LIGHT, light_trainer};

fn hung_job(how: &str) -> Job {
    let job = light_trainer(&format!("--ranks 4 --hang-rank 2 --hang-how {how}")).start();
    await_hang(&job, 4);
    job
}

#[test]
fn a_rank_that_never_entered_is_told_from_its_victims_and_nothing_is_touched() {
    require!(Root);
    let job = hung_job("sleep");
    let result = hang_result(&job, "");

    assert_eq!(verdict(&result), "hung held_up [2]");
    assert_eq!(result["alike"], json!([[2], [0, 1, 3]]));
    assert_has(&result["text"], "has not entered all_reduce #13 of group 0");
    let culprit = &result["ranks"][2];
    let victim = &result["ranks"][0];
    assert_eq!(
        culprit["last_collective"],
        json!({ "group": "0", "operation": "all_reduce", "sequence": 12 })
    );
    assert_eq!(victim["role"], "victim");
    assert_eq!(victim["last_collective"]["sequence"], 16);
    assert_has(&culprit["native_stack"], "hang_forever");
    assert_has(&victim["native_stack"], "NPUStream::synchronize");
    let threads = victim["threads"].as_array().unwrap();
    assert!(
        threads
            .iter()
            .any(|thread| thread["name"] == "acl_thread" && thread["blocked"]["call"] == "futex")
    );

    let text = run_hang(&job, "").stdout;
    assert!(text.starts_with("HUNG. Culprit: rank 2.\n"), "{text}");
    assert!(text.contains("\nranks 0-1,3 (victim)\n"), "{text}");
    assert!(job.truth().mspti_loads.is_empty());
}

#[test]
fn each_kind_of_culprit_is_named_with_what_it_does() {
    require!(Root);
    for (how, reason, text) in [
        ("lock", "held_up", "waits on a lock"),
        ("io", "held_up", "read of pipe:"),
        ("stop", "held_up", "is stopped"),
        ("exit", "dead", "it is dead"),
        ("mismatch", "mismatch", "Rank 2 is in broadcast"),
        ("group", "deadlock", "Rank 2 is in broadcast #1 of group 1"),
    ] {
        let result = hang_result(&hung_job(how), "");
        assert_eq!(
            verdict(&result),
            format!("hung {reason} [2]"),
            "{how}: {}",
            result["text"]
        );
        assert_has(&result["text"], text);
    }
}

#[test]
fn a_rank_that_computes_is_only_suspected_and_its_stack_is_still_read() {
    require!(Root);
    let result = hang_result(&hung_job("spin"), "");
    assert_eq!(verdict(&result), "undecided held_up []");
    assert_eq!(result["suspects"], json!([2]));
    assert_has(&result["ranks"][2]["native_stack"], "hang_forever");
}

#[test]
fn nobody_is_blamed_when_the_culprit_is_not_inspected() {
    require!(Root);
    let result = hang_result(&hung_job("sleep"), "--ranks 0,1");
    assert_eq!(verdict(&result), "undecided elsewhere []");
    assert_has(&result["text"], "on another host, in ranks 2-3");
}

#[test]
fn a_slow_job_is_progressing_and_a_very_slow_one_undecided_until_it_is_waited_for() {
    require!(Root);
    let slow = Job::trainer("--ranks 3 --step-ms 900 --slow-rank 1").start();
    assert_eq!(
        verdict(&run_hang(&slow, "--json").json()),
        "progressing advancing []"
    );
    slow.finish();

    // Each step begins with 9 s in the data loader.
    let very_slow = Job::trainer("--ranks 2 --step-ms 75000").spawn();
    very_slow.pid_of_rank(1);
    very_slow.pid_of_rank(0);
    assert_eq!(
        verdict(&run_hang(&very_slow, "--json").json()),
        "undecided host []"
    );
    assert_eq!(
        verdict(&run_hang(&very_slow, "--json --wait 1m").json()),
        "progressing advancing []"
    );
}

#[test]
fn attach_points_to_hang_when_no_step_comes() {
    require!(Root);
    Tracer::attach(&hung_job("sleep"), "--timeout 1")
        .run()
        .expect_status(1)
        .expect_message("`npu-trace hang`");
}

#[test]
fn a_culprit_on_another_host_is_found_over_ssh() {
    require!(Root, Cluster);
    let cluster = Cluster::boot(2).with_ssh();
    let ranks = cluster.start_job(2, &format!("{LIGHT} --hang-rank 3 --hang-how io"));
    for rank in &ranks {
        await_hang(rank, 1);
    }
    let run_hang = |hosts: &str| {
        result_once_stalled(|| {
            cluster
                .tracer(&format!("hang --json --hosts {hosts}"))
                .run()
                .expect_status(0)
        })
    };

    let result = run_hang("node[1-2]");
    assert_eq!(verdict(&result), "hung held_up [3]");
    assert_eq!(result["ranks"][3]["host"], "node2");
    assert_eq!(verdict(&run_hang("node1")), "undecided elsewhere []");
}
