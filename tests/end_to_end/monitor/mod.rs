//! `monitor`.

mod exporters;
pub mod flight;
mod memory;
mod metrics;
pub mod prometheus;
mod running;

use harness::{Job, Outcome, RunningTracer, Stream, Tracer, require};
use serde_json::{Value, json};

use crate::support::light_trainer;

const ALL_KINDS: &str = "--mspti-activity-kind Marker,Kernel,API,Hccl,Memory,MemSet,MemCpy,Communication";

pub fn monitor(job: &Job, arguments: &str) -> Tracer {
    Tracer::on(
        job.pid(),
        "monitor",
        &format!("--json --report-interval-s 0.5 {arguments}"),
    )
}

/// The events of one kind among the JSON lines that a monitor printed.
pub fn events(text: &str, event: &str) -> Vec<Value> {
    text.lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .filter(|parsed| parsed["event"] == event)
        .collect()
}

/// One rank's metrics in each interval in which it made a step.
fn rank_metrics(text: &str, rank: u32) -> Vec<Value> {
    let ranks = events(text, "interval")
        .into_iter()
        .flat_map(|interval| interval["ranks"].as_array().unwrap().clone());
    ranks
        .filter(|metrics| metrics["rank"] == rank && metrics["steps"] != 0)
        .collect()
}

/// Adds up the number at a JSON pointer over the intervals. A missing number counts as 0.
fn sum(intervals: &[Value], pointer: &str) -> i64 {
    intervals
        .iter()
        .map(|interval| interval.pointer(pointer).and_then(Value::as_i64).unwrap_or(0))
        .sum()
}

/// Waits until `find` finds something in what the monitor has printed.
#[track_caller]
pub fn await_output<T>(monitor: &RunningTracer, find: impl Fn(&str) -> Option<T>) -> T {
    monitor
        .process()
        .wait_for(Stream::Stdout, "what was expected", |lines| {
            find(&lines.join("\n"))
        })
}

/// Waits for this many further intervals in which rank 0 made steps.
#[track_caller]
pub fn await_intervals(monitor: &RunningTracer, count: usize) -> Value {
    let known = rank_metrics(&monitor.process().text(Stream::Stdout), 0).len();
    await_output(monitor, |text| {
        rank_metrics(text, 0).into_iter().nth(known + count - 1)
    })
}

#[track_caller]
fn stop(monitor: RunningTracer, status: i32) -> Outcome {
    monitor.signal(libc::SIGTERM);
    monitor.wait().expect_status(status)
}
