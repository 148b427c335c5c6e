//! `hang`. Each job hangs first, and is looked at second.

mod batches;
mod native;
mod python;
mod torch;

use harness::{Job, Outcome, Stream, Tracer};
use serde_json::Value;

/// Waits until so many ranks have ended step 2, after which the jobs hang.
fn await_hang(job: &Job, ranks: usize) {
    let count = |lines: &[String]| {
        lines
            .iter()
            .filter(|it| it.starts_with("step 2 "))
            .nth(ranks - 1)
            .map(drop)
    };
    job.process().wait_for(Stream::Stdout, "step 2", count);
}

fn look(job: &Job, arguments: &str) -> Outcome {
    Tracer::new(&format!("hang --pid {} {arguments}", job.pid()))
        .run()
        .expect_status(0)
}

/// The other ranks go on for a moment after one has hung, and give no sign when they stand.
fn answer_once_still(look: impl Fn() -> Outcome) -> Value {
    let is_still = |it: &Value| {
        it["ranks"]
            .as_array()
            .unwrap()
            .iter()
            .all(|it| it["advanced"] != true)
    };
    std::thread::sleep(std::time::Duration::from_millis(300));
    harness::wait_until("the job stands still", || Some(look().json()).filter(is_still))
}

fn answer(job: &Job, arguments: &str) -> Value {
    answer_once_still(|| look(job, &format!("--json {arguments}")))
}

/// Such as `hung held_up [2]`.
fn verdict(answer: &Value) -> String {
    format!(
        "{} {} {}",
        answer["verdict"], answer["reason"], answer["culprits"]
    )
    .replace('"', "")
}

#[track_caller]
fn assert_has(value: &Value, text: &str) {
    assert!(value.to_string().contains(text), "{text:?} is not in {value}");
}
