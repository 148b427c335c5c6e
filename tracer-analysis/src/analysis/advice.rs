//! The advice that depends on the workload, or that more than one finding gives.
//!
//! A setting of a framework is named only if the capture shows that framework.

use super::workload::{Framework, Workload};
use crate::model::language::phrase;

pub(super) const GARBAGE_COLLECTION: &str =
    "Call gc.freeze() after start-up, or turn the collector off and run it on all ranks in the same step.";
pub(super) const CPU_THROTTLING: &str =
    "Raise the container's CPU limit, or start fewer worker processes and OpenMP threads.";
pub(super) const CPU_CONTENTION: &str = "Give each rank cores of its own with taskset, \
    and keep other work away from them. top -H shows what runs on each core.";

pub(super) fn cpu_contention(workload: Workload) -> String {
    let mut advice = String::from(phrase(CPU_CONTENTION));
    if workload.is_torch_npu() {
        advice += phrase(" With CPU_AFFINITY_CONF=1, torch_npu binds the ranks itself.");
    }
    advice
}

pub(super) fn host_bound(workload: Workload) -> String {
    let mut advice = String::from(if workload.uses_graphs {
        phrase(
            "Shorten the host's work between the graphs, do it while the device runs, or move more of it into a graph.",
        )
    } else if workload.framework.is_some() {
        phrase("Launch less often, with larger batches, fused operators or a graph.")
    } else {
        phrase("Give each kernel more work, and launch the next one without waiting for the last.")
    });
    if workload.is_torch_npu() {
        // torch_npu cannot capture a graph with TASK_QUEUE_ENABLE=2.
        advice += if workload.uses_graphs {
            phrase(" Set CPU_AFFINITY_CONF=1.")
        } else {
            phrase(" Set TASK_QUEUE_ENABLE=2 and CPU_AFFINITY_CONF=1.")
        };
    }
    advice
}

/// How to get a capture that has the launches.
pub(super) fn capture_launches(workload: Workload) -> &'static str {
    if workload.is_gpu {
        phrase("Profile with the CPU among the activities, which records the launches.")
    } else {
        phrase(
            "Report on a timeline that has the host's calls, recorded at Level1 or above, or capture with `npu-trace attach`.",
        )
    }
}

pub(super) fn slow_step(workload: Workload) -> &'static str {
    if workload.is_gpu {
        phrase("Open the trace at that step.")
    } else {
        phrase("Open the trace at that step. `npu-trace monitor --on-slow-step 2x` catches the next one.")
    }
}

pub(super) fn data_loading(workload: Workload) -> &'static str {
    match workload.framework {
        Some(Framework::Torch) => phrase(
            "Raise num_workers and prefetch_factor, set pin_memory, and keep the data on a local disk.",
        ),
        Some(Framework::MindSpore) => phrase(
            "Raise the dataset's num_parallel_workers and prefetch size, and keep the data on a local disk.",
        ),
        None => phrase(
            "Read the next input on another thread while the device runs, and keep the data on a local disk.",
        ),
    }
}

pub(super) fn host_pause(workload: Workload) -> &'static str {
    match workload.framework {
        None => {
            phrase("It may be I/O, a lock or computing on the host. Sample the host's stacks to see which.")
        }
        Some(_) if workload.is_gpu => phrase(
            "It may be a garbage collection, I/O or a lock. Profile with with_stack=True to see which.",
        ),
        Some(_) => phrase(
            "It may be a garbage collection, I/O or a lock. \
             Capture with --with-stack --gc-detect-threshold 1 to see which.",
        ),
    }
}

pub(super) fn synchronisation(workload: Workload, follows_most_kernels: bool) -> &'static str {
    match (workload.framework, follows_most_kernels) {
        (Some(Framework::Torch), true) if workload.is_gpu => {
            phrase("Unset CUDA_LAUNCH_BLOCKING, and look for a hook that reads every tensor.")
        }
        (Some(Framework::Torch), true) => {
            phrase("Unset ASCEND_LAUNCH_BLOCKING, and look for a hook that reads every tensor.")
        }
        (Some(Framework::Torch), false) => phrase(
            "Keep .item(), .cpu(), print, nonzero and conditions on tensors out of the step, \
             or do them only every N steps.",
        ),
        _ => phrase(
            "Launch several kernels before each wait, and read results on the host only when they are needed.",
        ),
    }
}

pub(super) fn compilation(workload: Workload) -> &'static str {
    if workload.is_torch_npu() {
        phrase(
            "Set torch_npu.npu.set_compile_mode(jit_compile=False) \
         and torch_npu.npu.config.allow_internal_format = False.",
        )
    } else {
        phrase(
            "Use the precompiled aclnn operators, or keep the shapes the same so that each operator compiles once.",
        )
    }
}

pub(super) fn allocation(workload: Workload) -> &'static str {
    if workload.is_torch_npu() {
        phrase(
            "Set PYTORCH_NPU_ALLOC_CONF=expandable_segments:True, and do not call empty_cache() in the step.",
        )
    } else if workload.is_torch() {
        phrase(
            "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, and do not call empty_cache() in the step.",
        )
    } else {
        phrase("Allocate the buffers once, and use them again.")
    }
}

pub(super) fn copies(workload: Workload, do_most_block: bool) -> &'static str {
    match (do_most_block, workload.is_torch()) {
        (true, true) => phrase("Pin the host's memory and copy with non_blocking=True on a second stream."),
        (true, false) => phrase("Copy from pinned memory, asynchronously and on a second stream."),
        (false, _) => phrase("Copy on a second stream, a step ahead, so that kernels run meanwhile."),
    }
}

pub(super) fn format_conversion(workload: Workload) -> &'static str {
    if workload.is_torch_npu() {
        phrase(
            "Set torch_npu.npu.config.allow_internal_format = False, \
         and keep tensors contiguous in the layout that their operators want.",
        )
    } else {
        phrase("Keep tensors in the layout that their operators want, and convert constant ones only once.")
    }
}

pub(super) fn fusion(workload: Workload) -> &'static str {
    if workload.is_torch() {
        phrase("Replace them with a fused or a foreach operator, or compile that part.")
    } else {
        phrase("Replace them with one fused kernel, or launch them as a graph.")
    }
}

pub(super) fn small_collectives(workload: Workload) -> &'static str {
    if workload.trains {
        phrase(
            "Put tensors together before they are sent: larger buckets, and one all-reduce for all the scalars.",
        )
    } else {
        phrase(
            "Put tensors together before they are sent, use larger batches, or spread the work over fewer ranks.",
        )
    }
}
