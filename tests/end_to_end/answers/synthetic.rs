//! Captures in the vendor's text layout, of jobs whose every time is chosen. Times are in milliseconds.

use std::fs;

use harness::scratch_directory;
use serde_json::{Value, json};
use tempfile::TempDir;

const STEPS: u64 = 3;
const TRANSFER: f64 = 2.0;

/// A rank's step: a wait, its kernels, and an all-reduce with the ranks of its stage.
#[derive(Clone, Copy)]
pub struct RankPlan {
    pub idle: f64,
    /// The process and the name of a host slice that fills the wait.
    pub during: Option<(u32, &'static str)>,
    pub kernel: &'static str,
    pub kernels: u32,
    pub kernel_time: f64,
    pub core: &'static str,
    pub stage: Option<u32>,
}

const PYTHON: u32 = 1;
const HARDWARE: u32 = 4;
const HCCL: u32 = 5;

pub const USUAL: RankPlan = RankPlan {
    idle: 2.0,
    during: None,
    kernel: "MatMul",
    kernels: 8,
    kernel_time: 12.0,
    core: "AI_CORE",
    stage: None,
};

impl RankPlan {
    fn own_time(&self) -> f64 {
        self.idle + f64::from(self.kernels) * self.kernel_time
    }
}

/// A job in which one rank differs.
pub fn with_one(size: usize, rank: usize, plan: RankPlan) -> TempDir {
    let mut plans = vec![USUAL; size];
    plans[rank] = plan;
    job(&plans)
}

/// Writes a `*_ascend_pt` folder for each rank.
pub fn job(plans: &[RankPlan]) -> TempDir {
    let directory = scratch_directory();
    let period = last_arrival(plans.iter()) + TRANSFER;
    for (rank, plan) in plans.iter().enumerate() {
        let root = directory.path().join(format!("rank{rank}_ascend_pt"));
        fs::create_dir_all(root.join(super::OUTPUT)).unwrap();
        let write = |name: &str, content: Value| fs::write(root.join(name), content.to_string()).unwrap();

        let groups = plan
            .stage
            .map(|stage| json!({ "pp0": { "group_name": "pp", "group_rank": stage } }));
        let transfer_start = last_arrival(plans.iter().filter(|peer| peer.stage == plan.stage));
        write(&format!("profiler_info_{rank}.json"), json!({}));
        write("profiler_metadata.json", json!({ "parallel_group_info": groups }));
        write(
            &format!("{}/trace_view.json", super::OUTPUT),
            timeline(plan, transfer_start, period),
        );
    }
    directory
}

/// When the last of these ranks enters the all-reduce.
fn last_arrival<'a>(plans: impl Iterator<Item = &'a RankPlan>) -> f64 {
    plans.map(RankPlan::own_time).fold(0.0, f64::max)
}

fn timeline(plan: &RankPlan, transfer_start: f64, period: f64) -> Value {
    let label =
        |(pid, name)| json!({ "ph": "M", "name": "process_name", "pid": pid, "args": { "name": name } });
    let processes = (1..).zip(["Python", "CANN", "Python GC", "Ascend Hardware", "HCCL"]);
    let mut events: Vec<Value> = processes.map(label).collect();
    for step in 1..=STEPS {
        let mut add = |pid: u32, name: &str, start: f64, length: f64| {
            events.push(json!({
                "ph": "X",
                "name": name,
                "pid": pid,
                "tid": 1,
                "ts": 1e3 * (step as f64 * period + start),
                "dur": 1e3 * length,
                "args": { "Task Type": plan.core },
            }));
        };
        add(PYTHON, &format!("ProfilerStep#{step}"), 0.0, period);
        if let Some((pid, name)) = plan.during {
            add(pid, name, 0.0, plan.idle);
        }
        for nth in 0..plan.kernels {
            let start = plan.idle + f64::from(nth) * plan.kernel_time;
            add(HARDWARE, plan.kernel, start, plan.kernel_time);
        }
        let name = format!("hcom_allReduce__{:03}_{step}_1", plan.stage.unwrap_or(0));
        add(
            HCCL,
            &name,
            plan.own_time(),
            transfer_start - plan.own_time() + TRANSFER,
        );
    }
    events.into()
}
