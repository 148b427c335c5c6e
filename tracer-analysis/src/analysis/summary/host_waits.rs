//! Finds when a rank's host waits for its device or for other ranks. It is used where the device was not recorded.

use borsh::{BorshDeserialize, BorshSerialize};

use crate::analysis::host_activity::is_synchronisation;
use crate::model::{Category, Slice, Spans, StepData, key};

/// A thread in one of these Python files only starts collectives and waits for them.
const WAITING_FILES: [&str; 7] = [
    "/torch/distributed/distributed_c10d.py",
    "/torch/distributed/_functional_collectives.py",
    "/torch/distributed/pipelining/schedules.py",
    "/_fsdp_collectives.py",
    "/deepspeed/comm/",
    "/pipeline_parallel/p2p_communication.py",
    "/distributed/param_and_grad_buffer.py",
];
const PIPELINE_FILES: [&str; 3] = [
    "/torch/distributed/pipelining/schedules.py",
    "/pipeline_parallel/p2p_communication.py",
    "/deepspeed/runtime/pipe/p2p.py",
];
const DDP_FILE: &str = "/torch/nn/parallel/distributed.py";

/// What the steps so far have shown about how a rank's host waits.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Default)]
pub(in crate::analysis) struct HostWaits {
    /// The rank has been seen in a collective, so other ranks can delay it.
    pub uses_collectives: bool,
    /// The rank has been seen to send to, or receive from, another stage of a pipeline.
    pub is_pipeline_stage: bool,
    /// The rank uses DDP. DDP waits at the end of the backward pass, and no frame shows that wait.
    uses_ddp: bool,
}

impl HostWaits {
    /// Adds a step, and returns the times at which its host waited.
    pub fn add(&mut self, step: &StepData) -> Spans {
        self.uses_ddp |= step.slices.iter().any(is_ddp);
        self.uses_collectives |= self.uses_ddp || step.slices.iter().any(is_collective);
        self.is_pipeline_stage |= step.slices.iter().any(is_between_stages);
        let is_wait = |slice: &&Slice| {
            is_collective(slice) || is_synchronisation(slice) || (self.uses_ddp && is_backward(slice))
        };
        step.slices.iter().filter(is_wait).map(Slice::span).collect()
    }
}

fn is_in_file(frame: &Slice, file: &str) -> bool {
    frame.text(key::FILE).is_some_and(|path| path.contains(file))
}

fn is_between_stages(slice: &Slice) -> bool {
    PIPELINE_FILES.iter().any(|file| is_in_file(slice, file))
}

fn is_ddp(slice: &Slice) -> bool {
    is_in_file(slice, DDP_FILE) || slice.name.starts_with("DistributedDataParallel.")
}

fn is_collective(slice: &Slice) -> bool {
    match slice.category {
        Category::Api => slice.name.starts_with("Hccl"),
        Category::Python => {
            WAITING_FILES.iter().any(|file| is_in_file(slice, file)) && !runs_pipeline_stage(slice)
        }
        _ => false,
    }
}

/// In the file of torch's pipeline schedules, only the functions named `*_p2p` wait. The others call the model.
fn runs_pipeline_stage(frame: &Slice) -> bool {
    frame.name.contains("schedules.py") && !frame.name.contains("_p2p ")
}

fn is_backward(slice: &Slice) -> bool {
    match slice.category {
        Category::Framework => slice.name.as_str() == "backward",
        Category::Python => slice.name.starts_with("_engine_run_backward "),
        _ => false,
    }
}
