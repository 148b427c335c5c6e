//! msprobe's file.

use super::*;

#[test]
fn edits_are_followed_a_wrong_one_changes_nothing_and_what_is_not_honoured_is_named() {
    require!(Root, Torch);
    let job = Job::tensors(1, "").start();
    let first = json!({ "wg_distribution": true, "dynamic_on": true, "cc_distribution": { "colour": true }, "step_count_per_record": 1000 });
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
    running.wait_for("not honoured: cc_distribution.colour");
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

#[test]
fn chosen_tensors_json_lines_collective_sites_and_appending_work_on_two_ranks() {
    require!(Root, Torch);
    let job = Job::tensors(2, "--like ddp").start();
    let mut config = json!({
        "targets": { "module.layers.1.mlp": { "output": "tensor", "input_grad": "tuple[1]:0" } },
        "xy_distribution": true, "wg_distribution": true, "print_struct": true, "collect_times": 1, "format": "api",
        "cc_distribution": { "enable": true, "cc_log_only": true },
    });
    let first = tensors(&job, "--config c.json --skip-duplicates")
        .with_file("c.json", &config.to_string())
        .run()
        .expect_status(0);
    let root = first.directory().join("monitor_output");

    let names = |rank, kind: &str| -> Vec<String> {
        table_of(&first, rank)
            .into_keys()
            .filter(|key| key.kind == kind)
            .map(|key| key.name)
            .collect()
    };
    assert_eq!(names(0, "actv"), ["layers.1.mlp.output"]);
    assert_eq!(names(0, "actv_grad"), ["layers.1.mlp.input"]);
    assert_eq!([0, 1].map(|rank| names(rank, "grad_reduced").len()), [4, 0]);
    assert_eq!([0, 1].map(|rank| names(rank, "grad_unreduced").len()), [4, 4]);
    let lines = fs::read_to_string(root.join("tensors.jsonl")).unwrap();
    assert_eq!(lines.matches(r#""tensor_kind":"grad_unreduced""#).count(), 8);
    let site = &first.json()["collective_sites"]["1"][0];
    assert_eq!(
        (&site["function"], &site["ranks"]),
        (&json!("all_reduce"), &json!([0, 1])),
        "{site}"
    );
    assert!(
        site["stack"][0].as_str().unwrap().contains("tensor_job.py["),
        "{site}"
    );
    let structure = fs::read(root.join("module_struct/rank0/module_struct.json")).unwrap();
    let stem = &serde_json::from_slice::<Value>(&structure).unwrap()["0:stem"];
    assert_eq!(
        stem["output_grad"],
        json!({ "config": "tuple[1]", "0": "size=(2, 16, 16), dtype=torch.float32" })
    );
    assert_eq!(stem["input_grad"]["0"], "<class 'NoneType'>");

    let folder_count = || {
        fs::read_dir(&root)
            .unwrap()
            .flatten()
            .filter(|entry| entry.path().is_dir())
            .count()
    };
    let folders_before = folder_count();
    config["append_output"] = json!(["Jan01_00-00-00", "Dec31_23-59-59"]);
    let arguments = format!("--config c.json -o {}", root.display());
    tensors(&job, &arguments)
        .with_file("c.json", &config.to_string())
        .run()
        .expect_status(0);
    assert_eq!(folder_count(), folders_before);
    assert_eq!(names(0, "actv").len(), 2);
}
