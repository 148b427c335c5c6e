//! Advice names only what the workload has.

use super::builder::{StepBuilder, imported, late_step, step, twice};
use crate::analysis::{FindingKind, RankSummary, Report};
use crate::model::{Category, key};

fn advice_for(kind: FindingKind, ranks: &[RankSummary]) -> String {
    let mut findings = Report::of(ranks).findings.into_iter();
    findings.find(|finding| finding.kind == kind).unwrap().advice
}

fn in_torch(step: StepBuilder) -> StepBuilder {
    step.on_host(Category::Framework, "aten::mm", 99.0, 99.5)
}

/// A step that computes for 60 ms, and then spends 40 ms in `count` like collectives.
fn communicating(kernel: &str, collective: &str, count: u32) -> StepBuilder {
    let length = 40.0 / f64::from(count);
    let starts = (0..count).map(|nth| 60.0 + length * f64::from(nth));
    starts.fold(step(100.0).kernel(kernel, 0.0, 60.0), |step, start| {
        step.collective(collective, "group", start, start + length)
            .with(key::BYTES, 64_u32 << 20)
    })
}

#[test]
fn torch_npus_settings_are_only_for_torch_on_an_npu() {
    let busy_host = late_step(60.0)
        .repeat_on_host(Category::Api, "aclrtMalloc", 30.0)
        .repeat_on_host(Category::Api, "aclrtSynchronizeStream", 3.0)
        .repeat_on_host(Category::Api, "opCompile", 30.0)
        .on_host(Category::Marker, "dataloader", 40.0, 60.0)
        .kernel("TransData", 60.0, 70.0);
    let all_advice = |ranks: &[RankSummary]| {
        let findings = Report::of(ranks).findings;
        findings
            .into_iter()
            .map(|finding| finding.advice)
            .collect::<String>()
    };
    let bare = all_advice(&twice(busy_host.clone()));
    let on_npu = all_advice(&twice(in_torch(busy_host.clone())));
    let mut gpu_ranks = imported(twice(in_torch(busy_host)));
    gpu_ranks[0].rank.imported.as_mut().unwrap().is_gpu = true;
    let on_gpu = all_advice(&gpu_ranks);

    for setting in [
        "TASK_QUEUE_ENABLE",
        "PYTORCH_NPU",
        "ASCEND_LAUNCH_BLOCKING",
        "torch_npu",
    ] {
        assert!(on_npu.contains(setting), "{setting}: {on_npu}");
        assert!(!bare.contains(setting), "{setting}: {bare}");
        assert!(!on_gpu.contains(setting), "{setting}: {on_gpu}");
    }
    assert!(on_gpu.contains("num_workers") && !bare.contains("num_workers"));
}

#[test]
fn the_advice_on_overlap_is_for_the_collectives_that_are_exposed() {
    let megatron = "LinearWithGradAccumulationAndAsyncCommunication";
    let gradients = || communicating("Conv2DBackpropInput", "hcom_allReduce_", 1);
    let cases = [
        (in_torch(gradients()), "bucket_cap_mb"),
        (
            gradients().on_host(Category::Framework, megatron, 0.0, 1.0),
            "Megatron",
        ),
        (
            communicating("Gradients/Default/MatMul-op1", "hcom_allReduce_", 1),
            "MindSpore",
        ),
        (
            in_torch(communicating("MatMul", "hcom_allReduce_", 16)),
            "tensor-parallel",
        ),
        (
            in_torch(communicating("MatMul", "hcom_alltoallv_", 16)),
            "all-to-all",
        ),
        (
            in_torch(communicating("GeluGrad", "hcom_allGather_", 16)),
            "a layer ahead",
        ),
        (
            in_torch(communicating("MatMul", "hcom_allReduce_", 1)),
            "second stream",
        ),
    ];
    let keywords = cases.each_ref().map(|&(_, keyword)| keyword);
    for (step, expected) in cases {
        let advice = advice_for(FindingKind::PoorOverlap, &twice(step));
        let found: Vec<&str> = keywords
            .into_iter()
            .filter(|word| advice.contains(word))
            .collect();
        assert_eq!(found, [expected], "{advice}");
    }
}
