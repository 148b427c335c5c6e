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
            .filter(|it| it.0 == kind && it.4 == column)
            .map(|it| it.1)
            .collect::<Vec<_>>()
    };
    let (norms, largest, weights) = (
        steps("grad_reduced", "norm"),
        steps("grad_reduced", "max"),
        steps("param_origin", "norm"),
    );
    assert!(
        norms.len() >= 10 * 20 && norms.last() < largest.first() && largest.last().unwrap() + 5 < weights[0]
    );
    assert_eq!(weights.len(), 2 * 20);
    tensors(&job, "--config c.json")
        .with_file("c.json", "{")
        .run()
        .expect_status(1)
        .expect_message("no JSON object");
    job.stop();
}
