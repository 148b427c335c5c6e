//! Servers and jobs on Ray: finding their workers, and `hang` and `tensors` on them.

mod finding;

use harness::Tracer;
use serde_json::Value;

/// The result of a command that puts no probe on the job.
#[track_caller]
fn result_of(command: &str, pid: u32) -> Value {
    Tracer::new(&format!("{command} --json --pid {pid}"))
        .run()
        .expect_status(0)
        .json()
}

/// Some fields of each entry of a list, with spaces between them.
fn rows(list: &Value, keys: &[&str]) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    let row = |entry: &Value| {
        keys.iter()
            .map(|key| text(&entry[key]))
            .collect::<Vec<_>>()
            .join(" ")
    };
    list.as_array().unwrap().iter().map(row).collect()
}
