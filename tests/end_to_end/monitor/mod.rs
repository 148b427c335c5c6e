//! `monitor`.

mod figures;
mod flight;
mod running;
mod sinks;

use harness::{Job, Outcome, RunningTracer, Stream, Tracer, require};
use serde_json::{Value, json};

use crate::support::light_trainer;

const ALL_KINDS: &str = "--mspti-activity-kind Marker,Kernel,API,Hccl,Memory,MemSet,MemCpy,Communication";

fn monitor(job: &Job, arguments: &str) -> Tracer {
    Tracer::on(
        job.pid(),
        "monitor",
        &format!("--json --report-interval-s 0.5 {arguments}"),
    )
}

fn events(text: &str, event: &str) -> Vec<Value> {
    text.lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .filter(|it| it["event"] == event)
        .collect()
}

/// One rank's figures in each interval in which it made a step.
fn figures(text: &str, rank: u32) -> Vec<Value> {
    let all = events(text, "interval")
        .into_iter()
        .flat_map(|it| it["ranks"].as_array().unwrap().clone());
    all.filter(|it| it["rank"] == rank && it["steps"] != 0).collect()
}

fn sum(figures: &[Value], pointer: &str) -> i64 {
    figures
        .iter()
        .map(|it| it.pointer(pointer).and_then(Value::as_i64).unwrap_or(0))
        .sum()
}

#[track_caller]
fn await_output<T>(monitor: &RunningTracer, find: impl Fn(&str) -> Option<T>) -> T {
    monitor
        .process()
        .wait_for(Stream::Stdout, "what was expected", |lines| {
            find(&lines.join("\n"))
        })
}

/// Waits for this many further intervals in which rank 0 made steps.
#[track_caller]
fn await_intervals(monitor: &RunningTracer, count: usize) -> Value {
    let known = figures(&monitor.process().text(Stream::Stdout), 0).len();
    await_output(monitor, |text| {
        figures(text, 0).into_iter().nth(known + count - 1)
    })
}

#[track_caller]
fn stop(monitor: RunningTracer, status: i32) -> Outcome {
    monitor.signal(libc::SIGTERM);
    monitor.wait().expect_status(status)
}
