//! On real torchrun jobs.

use std::fs;

use harness::{Host, require, settings};
use serde_json::json;

use super::*;

fn result_for_hung_job(options: &str) -> Value {
    let host = Host::boot("node");
    let job = Job::torchrun(3, &format!("--all-reduce --faulty-rank 1 {options}"))
        .env("STAND_IN_SILENT_DEATH", "1");
    let job = job.inside(&host).start();
    await_hang(&job, 3);
    hang_result(&job, "")
}

fn line_of(text: &str) -> usize {
    let source = fs::read_to_string(settings::repository().join("tests/stand-in/torch_faults.py")).unwrap();
    source.lines().position(|line| line.contains(text)).unwrap() + 1
}

#[test]
fn a_rank_that_holds_the_gil_for_ever_is_found_with_its_line_and_its_last_collective() {
    require!(Root, Torch);
    let result = result_for_hung_job("--hang gil");

    assert_eq!(verdict(&result), "hung held_up [1]");
    assert_eq!(result["alike"], json!([[1], [0, 2]]));
    let culprit = &result["ranks"][1];
    let victim = &result["ranks"][0];
    assert_eq!(culprit["location"]["function"], "gil");
    assert_eq!(culprit["location"]["line"], json!(line_of("PyDLL")));
    assert_eq!(
        culprit["last_collective"],
        json!({ "group": "0", "operation": "all_reduce", "sequence": 3 })
    );
    let pending = &victim["process_groups"][0]["pending"][0];
    assert_eq!(pending["operation"], "all_reduce");
    assert_eq!(pending["sequence"], 4);
    assert!(
        (1e9..60e9).contains(&pending["age_ns"].as_f64().unwrap()),
        "{pending}"
    );
    assert_has(&victim["source"], "loss.item()");
}

#[test]
fn a_data_loaders_stuck_worker_is_found_behind_its_rank_with_gloo_too() {
    require!(Root, Torch);
    let result = result_for_hung_job("--hang loader --device cpu");

    assert_eq!(verdict(&result), "hung held_up [1]", "{}", result["text"]);
    assert_has(
        &result["text"],
        &format!("torch_faults.py:{}", line_of("return len(os.read")),
    );
    assert_has(&result["text"], "has not entered all_reduce #4 of group 0");
}

#[test]
#[ignore = "slow tier"]
fn every_other_way_of_hanging_is_blamed_on_its_rank() {
    require!(Root, Torch);
    for (how, reason, text) in [
        ("sleep", "held_up", "sleeps in"),
        ("lock", "held_up", "waits on a lock"),
        ("io", "held_up", "read of pipe:"),
        ("loop", "held_up", "endless loop"),
        ("poll", "held_up", "at poll"),
        ("loader", "held_up", "data loader"),
        ("backward", "held_up", "at lock"),
        ("stop", "held_up", "is stopped"),
        ("leave", "dead", "it is dead"),
        ("mismatch", "mismatch", "Rank 1 is in broadcast"),
    ] {
        let result = result_for_hung_job(&format!("--hang {how}"));
        assert_eq!(
            verdict(&result),
            format!("hung {reason} [1]"),
            "{how}: {}",
            result["text"]
        );
        assert_has(&result["text"], text);
    }
}

#[test]
fn a_lone_process_that_sleeps_through_most_of_each_step_is_not_hung() {
    require!(Root, Torch);
    let job = Job::torch("--device cpu --step-ms 400")
        .env("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
        .start();
    assert_eq!(
        verdict(&run_hang(&job, "--json").json()),
        "progressing working []"
    );
    job.finish();
}
