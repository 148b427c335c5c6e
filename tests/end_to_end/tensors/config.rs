//! msprobe's file.

use super::*;

#[test]
fn edits_are_followed_a_wrong_one_changes_nothing_and_what_is_not_honoured_is_named() {
    require!(Root, Torch);
    let job = Job::tensors(1, "").start();
    let first = json!({ "wg_distribution": true, "dynamic_on": true, "cc_distribution": { "cc_log_only": true }, "step_count_per_record": 1000 });
    let running = tensors(&job, "--config c.json")
        .with_file("c.json", &first.to_string())
        .start();
    let edit = |key: &str, value: Value, answer: &str| {
        let path = running.directory().join("c.json");
        let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        config[key] = value;
        fs::write(path, config.to_string()).unwrap();
        running.wait_for(answer);
        job.wait_for_steps(10);
    };
    running.wait_for("not honoured: cc_distribution.cc_log_only");
    running.wait_for("sampled step");
    edit("ops", json!("max"), "the edit changes nothing: ops is wrong");
    edit("ops", json!(["max"]), "the edit holds");
    edit("dynamic_on", json!(false), "paused");
    let config = json!({ "param_distribution": true, "dynamic_on": true, "collect_times": 2, "step_count_per_record": 1000 });
    fs::write(running.directory().join("c.json"), config.to_string()).unwrap();
    let outcome = running.wait().expect_status(0);

    let table = table_of(&outcome, 0);
    let steps = |kind: &str, column: &str| {
        table
            .keys()
            .filter(|key| key.kind == kind && key.statistic == column)
            .map(|key| key.step)
            .collect::<Vec<_>>()
    };
    let norms = steps("grad_reduced", "norm");
    let largest = steps("grad_reduced", "max");
    let weights = steps("param_origin", "norm");
    assert!(norms.len() >= 10 * 20);
    assert!(norms.last() < largest.first());
    assert!(largest.last().unwrap() + 5 < weights[0]);
    assert_eq!(weights.len(), 2 * 20);
    tensors(&job, "--config c.json")
        .with_file("c.json", "{")
        .run()
        .expect_status(1)
        .expect_message("no JSON object");
    job.stop();
}
