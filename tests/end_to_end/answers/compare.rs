//! `compare`.

use std::fs;

use harness::require;
use serde_json::json;

use super::synthetic::{self, RankPlan, USUAL};
use super::*;

#[test]
fn two_runs_are_ordered_by_what_explains_the_difference_and_can_fail_a_build() {
    let [before, after] = [
        USUAL,
        RankPlan {
            kernel_time: 13.0,
            idle: 4.0,
            ..USUAL
        },
    ]
    .map(|plan| synthetic::job(&[plan; 2]));
    let compare = |options: &str| run(&format!("compare {options}"), &[before.path(), after.path()]);

    let result = compare("--json --fail-above 5%").expect_status(4).json();
    assert_eq!(result["step"]["change_us"], json!(10_000.0));
    assert_eq!(result["explanation"], "computing");
    assert_eq!(result["kernels"][0]["name"], "MatMul");
    assert_eq!(result["kernels"][0]["change_us"], json!(8000.0));
    let within_limit = compare("--fail-above 10%").expect_status(0);
    assert!(within_limit.stdout.contains("B takes 10% longer"));
    run("compare --fail-above 0", &[after.path(), before.path()]).expect_status(0);
    compare("--fail-above soon")
        .expect_status(2)
        .expect_message("such as 5%");
}

#[test]
fn two_ranks_or_two_steps_of_one_capture_are_compared() {
    let job = synthetic::with_one(4, 2, RankPlan { idle: 30.0, ..USUAL });
    let compare = |options: &str| run(&format!("compare --json {options}"), &[job.path()]);
    let change = |result: &Value, name: &str| {
        items(&result["breakdown"])
            .iter()
            .find(|row| row["name"] == name)
            .unwrap()["change_us"]
            .as_f64()
            .unwrap()
    };

    let ranks = compare("--rank-a 0 --rank-b 2").expect_status(0).json();
    assert_eq!(
        [change(&ranks, "idle"), change(&ranks, "exposed communication")],
        [28_000.0, -28_000.0]
    );
    let steps = compare("--step-a 1 --step-b 3").expect_status(0).json();
    assert_eq!(change(&steps, "idle"), 0.0);
    compare("--step-a 1 --step-b 9")
        .expect_status(1)
        .expect_message("step 9");
    compare("")
        .expect_status(2)
        .expect_message("nothing to hold A against");
}

#[test]
fn a_gpus_trace_is_compared_with_an_npus_by_operator_and_kind_of_kernel() {
    require!(RealData);
    let event = |category: &str, name: &str, (pid, tid), ts: u32, dur: u32, id: u32| json!({ "ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": { "correlation": id } });
    let events = [
        event("user_annotation", "ProfilerStep#4", (90, 90), 1000, 9000, 0),
        event("cpu_op", "aten::mm", (90, 90), 1100, 50, 0),
        event("cuda_runtime", "cudaLaunchKernel", (90, 90), 1110, 5, 1),
        event("kernel", "ampere_sgemm_128x64_nn", (0, 7), 1200, 400, 1),
        event(
            "kernel",
            "ncclDevKernel_AllReduce_Sum_f32_RING_LL",
            (0, 20),
            1500,
            2000,
            2,
        ),
    ];
    let directory = scratch_directory();
    let gpu = directory.path().join("worker0.pt.trace.json");
    fs::write(
        &gpu,
        json!({ "schemaVersion": 1, "traceEvents": events }).to_string(),
    )
    .unwrap();

    let result = run("compare --json --top 99", &[&gpu, &real(TEXT)])
        .expect_status(0)
        .json();
    let sides = |section: &str, name: &str| {
        let row = items(&result[section])
            .iter()
            .find(|row| row["name"] == name)
            .unwrap();
        (row["a_us"].as_f64().unwrap(), row["b_us"].as_f64().unwrap() > 0.0)
    };
    assert_eq!(sides("operators", "aten::mm"), (400.0, true));
    assert_eq!(sides("kernel_classes", "matrix product"), (400.0, true));
    assert_eq!(sides("communication", "allReduce"), (2000.0, true));
    assert_eq!(sides("breakdown", "exposed communication"), (1900.0, true));
}
