//! Traces that a release wrote give the same report for good. The files in `tests/formats/` are never rewritten.

use std::fs;

use harness::{Tracer, settings};
use serde_json::Value;

/// Keys may be added, and sentences reworded.
fn assert_holds(now: &Value, then: &Value, path: &str) {
    match (now, then) {
        (_, Value::Object(members)) => members
            .iter()
            .filter(|(key, _)| !["text", "advice", "evidence"].contains(&key.as_str()))
            .for_each(|(key, value)| assert_holds(&now[key], value, &format!("{path}/{key}"))),
        (Value::Array(now), Value::Array(then)) => {
            assert_eq!(now.len(), then.len(), "{path}");
            now.iter()
                .zip(then)
                .for_each(|(now, then)| assert_holds(now, then, path));
        }
        _ => assert_eq!(now, then, "{path}"),
    }
}

#[test]
fn a_trace_of_format_1_gives_the_report_that_it_gave() {
    let folder = settings::repository().join("tests/formats");
    let then: Value = serde_json::from_slice(&fs::read(folder.join("1.json")).unwrap()).unwrap();
    assert_eq!(then["ranks"].as_array().unwrap().len(), 4);
    assert_holds(
        &Tracer::new("report --json")
            .arg(folder.join("1.pftrace"))
            .run()
            .expect_status(0)
            .json(),
        &then,
        "",
    );
}
