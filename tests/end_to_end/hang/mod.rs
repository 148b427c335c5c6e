//! `hang`. Each job hangs first, and is inspected afterwards.

mod batches;
mod native;
mod python;
mod torch;

use harness::{Job, Outcome, Stream, Tracer};
use serde_json::Value;

/// Waits until so many ranks have ended step 2, after which the jobs hang.
pub fn await_hang(job: &Job, ranks: usize) {
    let count = |lines: &[String]| {
        lines
            .iter()
            .filter(|line| line.starts_with("step 2 "))
            .nth(ranks - 1)
            .map(drop)
    };
    job.process().wait_for(Stream::Stdout, "step 2", count);
}

/// Runs `npu-trace hang` on the job.
fn run_hang(job: &Job, arguments: &str) -> Outcome {
    Tracer::new(&format!("hang --pid {} {arguments}", job.pid()))
        .run()
        .expect_status(0)
}

/// Repeats `run_hang` until no rank advances. The other ranks go on for a moment after one has hung, and print
/// nothing when they stall.
fn result_once_stalled(run_hang: impl Fn() -> Outcome) -> Value {
    let is_stalled = |result: &Value| {
        result["ranks"]
            .as_array()
            .unwrap()
            .iter()
            .all(|rank| rank["advanced"] != true)
    };
    std::thread::sleep(std::time::Duration::from_millis(300));
    harness::wait_until("the job stands still", || {
        Some(run_hang().json()).filter(is_stalled)
    })
}

/// The JSON result of `npu-trace hang`, once every rank has stalled.
pub fn hang_result(job: &Job, arguments: &str) -> Value {
    result_once_stalled(|| run_hang(job, &format!("--json {arguments}")))
}

/// The verdict, reason and culprits in one line, such as `hung held_up [2]`.
fn verdict(result: &Value) -> String {
    format!(
        "{} {} {}",
        result["verdict"], result["reason"], result["culprits"]
    )
    .replace('"', "")
}

#[track_caller]
fn assert_has(value: &Value, text: &str) {
    assert!(value.to_string().contains(text), "{text:?} is not in {value}");
}
