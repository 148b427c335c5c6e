//! When a rank's host waits for its device or for other ranks. It stands in for the device's data where there is none.

use super::Activity;
use crate::model::{Category, Slice, Spans, StepData, key};

/// A thread that is in one of these does nothing but start and await collectives.
const WAITING_FILES: [&str; 7] = [
    "/torch/distributed/distributed_c10d.py",
    "/torch/distributed/_functional_collectives.py",
    "/torch/distributed/pipelining/schedules.py",
    "/_fsdp_collectives.py",
    "/deepspeed/comm/",
    "/pipeline_parallel/p2p_communication.py",
    "/distributed/param_and_grad_buffer.py",
];
const DDP_FILE: &str = "/torch/nn/parallel/distributed.py";

#[derive(Debug, Default)]
pub struct HostWaits {
    /// It has been seen in a collective, so other ranks can hold it up.
    pub is_coupled: bool,
    /// DDP waits at the end of the backward pass, which no frame shows.
    has_ddp: bool,
}

impl HostWaits {
    pub fn add(&mut self, unit: &StepData) -> Spans {
        let is_in = |frame: &Slice, file: &str| frame.text(key::FILE).is_some_and(|it| it.contains(file));
        let frames = || unit.slices.iter().filter(|it| it.category == Category::Python);
        let is_ddps = |it: &Slice| is_in(it, DDP_FILE) || it.name.starts_with("DistributedDataParallel.");
        self.has_ddp |= unit.slices.iter().any(is_ddps);
        let is_collective = |it: &Slice| match it.category {
            Category::Api => it.name.starts_with("Hccl"),
            Category::Python => WAITING_FILES.iter().any(|file| is_in(it, file)) && !is_schedule(it),
            _ => false,
        };
        self.is_coupled |= self.has_ddp || unit.slices.iter().any(is_collective);
        let is_wait = |it: &&Slice| {
            is_collective(it)
                || Activity::of(it.category, &it.name) == Some(Activity::Synchronising)
                || (self.has_ddp && it.category == Category::Framework && &*it.name == "backward")
        };
        let in_backward = frames().filter(|it| self.has_ddp && it.name.starts_with("_engine_run_backward "));
        unit.slices
            .iter()
            .filter(is_wait)
            .chain(in_backward)
            .map(|it| (it.start, it.end))
            .collect()
    }
}

/// The schedule's other functions call the model.
fn is_schedule(frame: &Slice) -> bool {
    frame.name.contains("schedules.py") && !frame.name.contains("_p2p ")
}
