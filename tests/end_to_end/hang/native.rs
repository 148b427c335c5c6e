//! On the native trainer.

use harness::{Cluster, require};
use serde_json::json;

use super::*;
use crate::support::{LIGHT, light_trainer};

fn hung(how: &str) -> Job {
    let job = light_trainer(&format!("--ranks 4 --hang-rank 2 --hang-how {how}")).start();
    await_hang(&job, 4);
    job
}

#[test]
fn a_rank_that_never_entered_is_told_from_its_victims_and_nothing_is_touched() {
    require!(Root);
    let job = hung("sleep");
    let answer = answer(&job, "");

    assert_eq!(verdict(&answer), "hung held_up [2]");
    assert_eq!(answer["alike"], json!([[2], [0, 1, 3]]));
    assert_has(&answer["text"], "has not entered all_reduce #13 of group 0");
    let (culprit, victim) = (&answer["ranks"][2], &answer["ranks"][0]);
    assert_eq!(
        culprit["last_collective"],
        json!({ "group": "0", "operation": "all_reduce", "sequence": 12 })
    );
    assert_eq!(
        (&victim["role"], &victim["last_collective"]["sequence"]),
        (&json!("victim"), &json!(16))
    );
    assert_has(&culprit["native_stack"], "hang_forever");
    assert_has(&victim["native_stack"], "NPUStream::synchronize");
    assert!(
        victim["threads"]
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it["name"] == "acl_thread" && it["blocked"]["call"] == "futex")
    );

    let text = look(&job, "").stdout;
    assert!(
        text.starts_with("HUNG. Culprit: rank 2.\n") && text.contains("\nranks 0-1,3 (victim)\n"),
        "{text}"
    );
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
        let answer = answer(&hung(how), "");
        assert_eq!(
            verdict(&answer),
            format!("hung {reason} [2]"),
            "{how}: {}",
            answer["text"]
        );
        assert_has(&answer["text"], text);
    }
}

#[test]
fn a_rank_that_computes_is_only_suspected_and_its_stack_is_still_read() {
    require!(Root);
    let answer = answer(&hung("spin"), "");
    assert_eq!(
        (verdict(&answer), &answer["suspects"]),
        ("undecided held_up []".into(), &json!([2]))
    );
    assert_has(&answer["ranks"][2]["native_stack"], "hang_forever");
}

#[test]
fn with_the_culprit_out_of_sight_nobody_is_blamed() {
    require!(Root);
    let answer = answer(&hung("sleep"), "--ranks 0,1");
    assert_eq!(verdict(&answer), "undecided elsewhere []");
    assert_has(&answer["text"], "off this node, in ranks 2-3");
}

#[test]
fn a_slow_job_is_progressing_and_a_very_slow_one_undecided_until_it_is_waited_for() {
    require!(Root);
    let slow = Job::trainer("--ranks 3 --step-ms 900 --slow-rank 1").start();
    assert_eq!(verdict(&look(&slow, "--json").json()), "progressing advancing []");
    slow.finish();

    // Each step begins with 9 s in the data loader.
    let very_slow = Job::trainer("--ranks 2 --step-ms 75000").spawn();
    very_slow.pid_of_rank(1);
    very_slow.pid_of_rank(0);
    assert_eq!(verdict(&look(&very_slow, "--json").json()), "undecided host []");
    assert_eq!(
        verdict(&look(&very_slow, "--json --wait 1m").json()),
        "progressing advancing []"
    );
}

#[test]
fn attach_points_to_hang_when_no_step_comes() {
    require!(Root);
    Tracer::attach(&hung("sleep"), "--timeout 1")
        .run()
        .expect_status(1)
        .expect_message("`npu-trace hang`");
}

#[test]
fn a_culprit_on_another_host_is_found_over_ssh() {
    require!(Root, Cluster);
    let cluster = Cluster::boot(2).with_ssh();
    let ranks = cluster.start_job(2, &format!("{LIGHT} --hang-rank 3 --hang-how io"));
    ranks.iter().for_each(|rank| await_hang(rank, 1));
    let look = |hosts: &str| {
        answer_once_still(|| {
            cluster
                .tracer(&format!("hang --json --hosts {hosts}"))
                .run()
                .expect_status(0)
        })
    };

    let answer = look("node[1-2]");
    assert_eq!(
        (verdict(&answer), &answer["ranks"][3]["host"]),
        ("hung held_up [3]".into(), &json!("node2"))
    );
    assert_eq!(verdict(&look("node1")), "undecided elsewhere []");
}
