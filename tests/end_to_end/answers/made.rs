//! Captures in the vendor's text layout, of jobs whose every time is chosen. Times are in milliseconds.

use std::fs;

use harness::scratch_directory;
use serde_json::{Value, json};
use tempfile::TempDir;

const STEPS: u64 = 3;
const TRANSFER: f64 = 2.0;

/// A rank's step: a wait, its kernels, and an all-reduce with the ranks of its stage.
#[derive(Clone, Copy)]
pub struct Plan {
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

pub const USUAL: Plan = Plan {
    idle: 2.0,
    during: None,
    kernel: "MatMul",
    kernels: 8,
    kernel_time: 12.0,
    core: "AI_CORE",
    stage: None,
};

impl Plan {
    fn own_time(&self) -> f64 {
        self.idle + f64::from(self.kernels) * self.kernel_time
    }
}

/// A job in which one rank differs.
pub fn with_one(size: usize, rank: usize, plan: Plan) -> TempDir {
    job(&(0..size)
        .map(|it| if it == rank { plan } else { USUAL })
        .collect::<Vec<_>>())
}

pub fn job(plans: &[Plan]) -> TempDir {
    let directory = scratch_directory();
    let latest = |plans: &mut dyn Iterator<Item = &Plan>| plans.map(Plan::own_time).fold(0.0, f64::max);
    let period = latest(&mut plans.iter()) + TRANSFER;
    for (rank, plan) in plans.iter().enumerate() {
        let root = directory.path().join(format!("rank{rank}_ascend_pt"));
        let meeting = latest(&mut plans.iter().filter(|it| it.stage == plan.stage));
        let groups = plan
            .stage
            .map(|stage| json!({ "pp0": { "group_name": "pp", "group_rank": stage } }));
        fs::create_dir_all(root.join(super::OUTPUT)).unwrap();
        for (name, content) in [
            (format!("profiler_info_{rank}.json"), json!({})),
            (
                "profiler_metadata.json".into(),
                json!({ "parallel_group_info": groups }),
            ),
            (
                format!("{}/trace_view.json", super::OUTPUT),
                timeline(plan, meeting, period),
            ),
        ] {
            fs::write(root.join(name), content.to_string()).unwrap();
        }
    }
    directory
}

fn timeline(plan: &Plan, meeting: f64, period: f64) -> Value {
    let label =
        |(pid, name)| json!({ "ph": "M", "name": "process_name", "pid": pid, "args": { "name": name } });
    let processes = (1..).zip(["Python", "CANN", "Python GC", "Ascend Hardware", "HCCL"]);
    let mut events: Vec<Value> = processes.map(label).collect();
    for step in 1..=STEPS {
        let mut add = |pid: u32, name: &str, start: f64, length: f64| {
            let (ts, args) = (
                1e3 * (step as f64 * period + start),
                json!({ "Task Type": plan.core }),
            );
            events.push(json!({ "ph": "X", "name": name, "pid": pid, "tid": 1, "ts": ts, "dur": 1e3 * length, "args": args }));
        };
        add(PYTHON, &format!("ProfilerStep#{step}"), 0.0, period);
        plan.during
            .into_iter()
            .for_each(|(pid, name)| add(pid, name, 0.0, plan.idle));
        for nth in 0..plan.kernels {
            add(
                HARDWARE,
                plan.kernel,
                plan.idle + f64::from(nth) * plan.kernel_time,
                plan.kernel_time,
            );
        }
        let name = format!("hcom_allReduce__{:03}_{step}_1", plan.stage.unwrap_or(0));
        add(HCCL, &name, plan.own_time(), meeting - plan.own_time() + TRANSFER);
    }
    events.into()
}
