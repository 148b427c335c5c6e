//! Writes captures in the vendor's text layout, of jobs whose every time is chosen. Times are in milliseconds.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

const STEP_COUNT: u32 = 3;
/// How long an all-reduce takes once all its ranks have arrived.
const TRANSFER_TIME: f64 = 2.0;

/// The processes in the vendor's timeline. The number is the pid.
#[derive(Clone, Copy)]
pub enum Process {
    Python = 1,
    Cann,
    GarbageCollector,
    Hardware,
    Hccl,
}

/// What a rank does in each step: its device is idle, runs kernels, and joins an all-reduce with the ranks of its stage.
#[derive(Clone, Copy)]
pub struct RankPlan {
    pub idle: f64,
    /// The process and the name of a slice on the host that lasts while the device is idle.
    pub during_idle: Option<(Process, &'static str)>,
    pub kernel: &'static str,
    pub kernel_count: u32,
    pub kernel_time: f64,
    pub core: &'static str,
    pub stage: Option<u32>,
}

/// A rank with no fault, whose step takes 100 ms.
pub const HEALTHY: RankPlan = RankPlan {
    idle: 2.0,
    during_idle: None,
    kernel: "MatMul",
    kernel_count: 8,
    kernel_time: 12.0,
    core: "AI_CORE",
    stage: None,
};

impl RankPlan {
    /// The time in each step at which the rank enters the all-reduce.
    fn arrival(&self) -> f64 {
        self.idle + f64::from(self.kernel_count) * self.kernel_time
    }
}

fn all_reduce_end<'a>(members: impl Iterator<Item = &'a RankPlan>) -> f64 {
    members.map(RankPlan::arrival).fold(0.0, f64::max) + TRANSFER_TIME
}

/// Writes the capture of a job with one rank for each plan.
pub fn write_capture(plans: &[RankPlan]) -> TempDir {
    let directory = TempDir::new().unwrap();
    let step_time = all_reduce_end(plans.iter());
    for (rank, plan) in plans.iter().enumerate() {
        let root = directory.path().join(format!("rank{rank}_ascend_pt"));
        fs::create_dir_all(root.join("ASCEND_PROFILER_OUTPUT")).unwrap();
        let write = |name: &str, content: Value| fs::write(root.join(name), content.to_string()).unwrap();

        let groups = plan
            .stage
            .map(|stage| json!({ "pp0": { "group_name": "pp", "group_rank": stage } }));
        let stage_end = all_reduce_end(plans.iter().filter(|other| other.stage == plan.stage));
        write(&format!("profiler_info_{rank}.json"), json!({}));
        write("profiler_metadata.json", json!({ "parallel_group_info": groups }));
        write(
            "ASCEND_PROFILER_OUTPUT/trace_view.json",
            timeline(plan, stage_end, step_time),
        );
    }
    directory
}

fn timeline(plan: &RankPlan, stage_end: f64, step_time: f64) -> Value {
    let mut events = Vec::new();
    for (pid, name) in (1..).zip(["Python", "CANN", "Python GC", "Ascend Hardware", "HCCL"]) {
        events.push(json!({ "ph": "M", "name": "process_name", "pid": pid, "args": { "name": name } }));
    }
    for step in 1..=STEP_COUNT {
        let mut add = |process: Process, name: &str, start: f64, length: f64| {
            events.push(json!({
                "ph": "X",
                "name": name,
                "pid": process as u32,
                "tid": 1,
                "ts": 1e3 * (f64::from(step) * step_time + start),
                "dur": 1e3 * length,
                // A launch and its kernel start together, so that time can link them.
                "args": { "Task Type": plan.core, "connection_id": (1e3 * (f64::from(step) * step_time + start)) as u64 },
            }));
        };
        add(Process::Python, &format!("ProfilerStep#{step}"), 0.0, step_time);
        if let Some((process, name)) = plan.during_idle {
            add(process, name, 0.0, plan.idle);
        }
        for nth in 0..plan.kernel_count {
            let start = plan.idle + f64::from(nth) * plan.kernel_time;
            add(Process::Cann, "Node@launch", start, 0.0);
            add(Process::Hardware, plan.kernel, start, plan.kernel_time);
        }
        let name = format!("hcom_allReduce__{:03}_{step}_1", plan.stage.unwrap_or(0));
        add(Process::Hccl, &name, plan.arrival(), stage_end - plan.arrival());
    }
    events.into()
}
