//! Variables that slow a job down. One whose value the capture does not hold is not judged.

use super::{Rule, Subject};
use crate::analysis::{Finding, FindingKind};

pub const RULES: [Rule; 1] = [environment];

fn environment(it: &Subject) -> Option<Finding> {
    let is_host_bound = it.step.idle.is_some_and(|idle| it.share(idle) > 0.1);
    let remedy = |name: &str, value: &str| match name {
        "ASCEND_LAUNCH_BLOCKING" if value == "1" => {
            Some("Unset ASCEND_LAUNCH_BLOCKING, which waits for every kernel.")
        }
        "ASCEND_GLOBAL_LOG_LEVEL" if matches!(value, "0" | "1" | "2") => {
            Some("Set ASCEND_GLOBAL_LOG_LEVEL=3, to log only errors.")
        }
        "ACLNN_CACHE_LIMIT" if value.parse().is_ok_and(|limit: u64| limit < 10_000) => {
            Some("Raise ACLNN_CACHE_LIMIT to 10000 or more.")
        }
        "HOST_CACHE_CAPACITY"
            if matches!(value, "" | "0") && is_host_bound && it.summary.patterns.has_dynamic_kernels =>
        {
            Some("Set HOST_CACHE_CAPACITY=20, which caches the host's work for dynamic shapes.")
        }
        "PYTORCH_NPU_ALLOC_CONF" if !value.contains("expandable_segments:True") && is_fragmented(it) => Some(
            "Add expandable_segments:True to PYTORCH_NPU_ALLOC_CONF: a fifth of the reserved memory is never used.",
        ),
        "HCCL_ALGO" | "HCCL_RDMA_TC" | "HCCL_RDMA_SL" if !value.is_empty() => {
            Some("Keep HCCL's own defaults, unless these suit the network.")
        }
        _ => None,
    };
    let flagged = it.rank.settings.iter().filter_map(|(name, value)| {
        let shown = if value.is_empty() {
            format!("{name} is not set")
        } else {
            format!("{name}={value}")
        };
        Some((shown, remedy(name, value)?))
    });
    let (shown, mut remedies): (Vec<String>, Vec<&str>) = flagged.unzip();
    remedies.dedup();
    let text = "the job's variables may slow it down".into();
    (!shown.is_empty()).then(|| {
        Finding::new(
            FindingKind::Environment,
            None,
            text,
            shown.join(", ") + ".",
            &remedies.join(" "),
        )
    })
}

fn is_fragmented(it: &Subject) -> bool {
    let imported = it
        .rank
        .imported
        .as_ref()
        .and_then(|it| it.peak_allocated_bytes.zip(it.peak_reserved_bytes));
    // A small job's few segments are mostly empty, and that costs nothing.
    let own = it
        .summary
        .memory
        .most_ever
        .zip(it.summary.memory.peak_reserved)
        .filter(|it| it.1 > 1 << 30);
    let peaks = imported.or(own);
    peaks.is_some_and(|(allocated, reserved)| allocated < reserved / 5 * 4)
}
