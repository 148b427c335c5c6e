//! Real `torch.distributed.pipelining` with an uneven split.

use super::*;

#[track_caller]
fn assert_last_stage_is_heavy(result: &Value) {
    assert_eq!(result["verdict"]["kind"], "imbalance", "{}", result["findings"]);
    let first = &result["findings"][0];
    assert_eq!(first["kind"], "uneven_stages", "{first}");
    assert_eq!(first["ranks"], json!([1]), "{first}");
}

#[test]
fn the_heavy_stage_is_named_from_its_kernels_by_attach_and_by_the_monitor() {
    require!(Root, Stacks);
    let stack = Stack::start(2, "torch_parallel.py pipeline --npu --split 2 22");
    let result = stack
        .tracer("attach", "--start-step 3 --iterations 6")
        .run()
        .expect_status(0)
        .json();
    assert_last_stage_is_heavy(&result);
    assert!(result["findings"][0]["cost_us"].as_f64() > Some(0.0));

    let monitor = stack.tracer("monitor", "--report-interval-s 2").start();
    await_event(&monitor, |event| {
        let straggler = event["ranks"][1]["straggler"].as_str();
        straggler.is_some_and(|text| text.contains("more work than the pipeline's other stages"))
    });
    stop(monitor);
}

#[test]
#[ignore = "slow tier"]
fn without_a_device_the_heavy_stage_is_named_from_the_stacks() {
    require!(Root, Stacks);
    let stack = Stack::start(2, "torch_parallel.py pipeline --split 12 120");
    let result = stack
        .tracer("attach", "--iterations 8 --with-stack")
        .run()
        .expect_status(3)
        .json();
    assert_last_stage_is_heavy(&result);
}
