//! `tensors` on jobs that do not train.

use std::fs;

use harness::{Host, Job, Server, Tracer, require};
use serde_json::Value;

/// The first NaN without its step, after `plant` has made one.
#[track_caller]
fn first_nan(tracer: Tracer, plant: impl FnOnce()) -> String {
    let running = tracer.start();
    running.wait_for("sampled step");
    plant();
    let result: Value = running.wait().expect_status(4).json();
    let first = result["first"]["NaN"].as_str().unwrap();
    let parts = first.split(", ").filter(|part| !part.starts_with("step "));
    parts.collect::<Vec<_>>().join(", ")
}

const UNTIL_ALERT: &str = "--json --until-alert --fail-on-finding";

#[test]
fn a_script_that_generates_has_a_step_for_each_token_or_for_each_call_of_a_function() {
    require!(Root, Stacks);
    let host = Host::boot("node");
    let job = Job::stack("", "hf_generate.py").inside(&host).start();
    let tensors =
        |arguments: &str| Tracer::new(&format!("tensors --pid {} {arguments}", job.process().child()));
    let rows_of = |arguments: &str| {
        let result = tensors(&format!("--json {arguments}"))
            .run()
            .expect_status(0)
            .json();
        (
            result["rows"]["actv"].as_u64().unwrap(),
            result["rows"]["param_origin"].as_u64(),
        )
    };

    // The input and the output of one module, in each of five tokens.
    assert_eq!(rows_of("--targets lm_head --iterations 5"), (10, None));
    assert_eq!(
        rows_of("--targets lm_head --activations --weights --step-marker py:answer"),
        (8, Some(1))
    );
    tensors("--optimizer --activations")
        .run()
        .expect_status(3)
        .expect_message("no optimizer");

    let plant = || fs::write(job.directory().join("faults"), "nan 0").unwrap();
    assert_eq!(
        first_nan(tensors(UNTIL_ALERT), plant),
        "first NaN: rank 0, model.layers.1.mlp, forward (its output)"
    );
}

#[test]
#[ignore = "slow tier"]
fn a_nan_in_real_vllm_is_traced_to_its_rank_and_module_and_answers_do_not_change() {
    require!(Root, Vllm);
    let server = Server::vllm("-tp 2");
    let answers = server.answers(3);

    let watching = server.tracer("tensors", "--json --iterations 20").start();
    watching.wait_for("no step has ended");
    assert_eq!(server.answers(3), answers);
    let result = watching.wait().expect_status(0).json();
    assert_eq!(result["anomaly_count"], 0);
    assert!(result["rows"]["actv"].as_u64().unwrap() > 2 * 20 * 20, "{result}");

    let _client = server.client("");
    let first = first_nan(server.tracer("tensors", UNTIL_ALERT), || server.plant("nan 1"));
    assert_eq!(
        first,
        "first NaN: rank 1, model.layers.1.mlp, forward (its output)"
    );
}

#[test]
#[ignore = "slow tier"]
fn modules_that_a_server_replays_from_a_graph_are_reported_as_not_seen() {
    require!(Root, Torch, Setproctitle);
    let server = Server::with_graphs("");

    let outcome = server.tracer("tensors", "--iterations 40").run();

    outcome.expect_status(3).expect_message("replayed from a graph");
}
