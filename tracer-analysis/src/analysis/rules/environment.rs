//! The rule for environment variables that slow a job down. It checks only the variables that the capture recorded.

use super::rank_view::{IdleReason, RankView, Rule};
use crate::analysis::finding::{Finding, FindingKind};
use crate::model::language::{phrase, tr};

pub(super) const RULES: &[Rule] = &[environment];

const MIN_ACLNN_CACHE_LIMIT: u64 = 10_000;
/// A job that reserves no more than this has few segments, which are mostly empty at no cost.
const MAX_SMALL_JOB_BYTES: u64 = 1 << 30;

fn environment(view: &RankView) -> Option<Finding> {
    let mut settings = Vec::new();
    let mut remedies = Vec::new();
    for (name, value) in &view.rank.settings {
        if let Some(remedy) = remedy_for(view, name, value) {
            settings.push(if value.is_empty() {
                tr!("{name} is not set", name)
            } else {
                format!("{name}={value}")
            });
            remedies.push(remedy);
        }
    }
    if settings.is_empty() {
        return None;
    }
    remedies.dedup();
    Some(
        Finding::new(
            FindingKind::Environment,
            phrase("the job's variables may slow it down"),
        )
        .with_evidence(settings.join(", ") + ".")
        .with_advice(remedies.join(" ")),
    )
}

/// What to do about a variable, if its value may slow the job down. An empty value means that it is not set.
fn remedy_for(view: &RankView, name: &str, value: &str) -> Option<&'static str> {
    let needs_host_cache =
        view.idle_reason() == Some(IdleReason::LateLaunches) && view.summary.patterns.has_dynamic_kernels;
    let remedy = match name {
        "ASCEND_LAUNCH_BLOCKING" if value == "1" => {
            phrase("Unset ASCEND_LAUNCH_BLOCKING, which waits for every kernel.")
        }
        "ASCEND_GLOBAL_LOG_LEVEL" if matches!(value, "0" | "1" | "2") => {
            phrase("Set ASCEND_GLOBAL_LOG_LEVEL=3, to log only errors.")
        }
        "ACLNN_CACHE_LIMIT"
            if value
                .parse()
                .is_ok_and(|limit: u64| limit < MIN_ACLNN_CACHE_LIMIT) =>
        {
            phrase("Raise ACLNN_CACHE_LIMIT to 10000 or more.")
        }
        "HOST_CACHE_CAPACITY" if matches!(value, "" | "0") && needs_host_cache => {
            phrase("Set HOST_CACHE_CAPACITY=20, which caches the host's work for dynamic shapes.")
        }
        "PYTORCH_NPU_ALLOC_CONF" if !value.contains("expandable_segments:True") && is_fragmented(view) => {
            phrase(
                "Add expandable_segments:True to PYTORCH_NPU_ALLOC_CONF: a fifth of the reserved memory is never used.",
            )
        }
        "HCCL_ALGO" | "HCCL_RDMA_TC" | "HCCL_RDMA_SL" if !value.is_empty() => {
            phrase("Keep HCCL's own defaults, unless these suit the network.")
        }
        _ => return None,
    };
    Some(remedy)
}

/// Whether more than a fifth of the reserved memory is never allocated.
fn is_fragmented(view: &RankView) -> bool {
    let imported_peaks = view
        .rank
        .imported
        .as_ref()
        .and_then(|imported| imported.peak_allocated_bytes.zip(imported.peak_reserved_bytes));
    let memory = &view.summary.memory;
    let live_peaks = memory.job_peak.zip(
        memory
            .peak_reserved
            .filter(|&reserved| reserved > MAX_SMALL_JOB_BYTES),
    );
    imported_peaks
        .or(live_peaks)
        .is_some_and(|(allocated, reserved)| allocated < reserved / 5 * 4)
}
