//! Traces that a release wrote give the same report in every later release. The files in `tests/formats/` are never rewritten.

use std::fs;

use harness::{Tracer, settings};
use serde_json::Value;

/// Asserts that `actual` has all that `expected` has. Keys may be added, and sentences reworded.
///
/// What was measured must stay the same. A finding's cost is an estimate, which a better method may change a little.
fn assert_compatible(actual: &Value, expected: &Value, path: &str) {
    match (actual, expected) {
        (_, Value::Object(members)) => {
            for (key, value) in members {
                let is_sentence = ["text", "advice", "evidence"].contains(&key.as_str());
                if !is_sentence {
                    assert_compatible(&actual[key], value, &format!("{path}/{key}"));
                }
            }
        }
        (Value::Array(actual), Value::Array(expected)) => {
            assert_eq!(actual.len(), expected.len(), "{path}");
            for (actual, expected) in actual.iter().zip(expected) {
                assert_compatible(actual, expected, path);
            }
        }
        (Value::Number(actual), Value::Number(expected))
            if ["/findings/cost_us", "/findings/share"].contains(&path) =>
        {
            let ratio = actual.as_f64().unwrap() / expected.as_f64().unwrap();
            assert!(
                (0.95..1.05).contains(&ratio),
                "{path}: {actual} against {expected}"
            );
        }
        _ => assert_eq!(actual, expected, "{path}"),
    }
}

#[test]
fn a_trace_of_format_1_gives_the_report_that_it_gave() {
    let folder = settings::repository().join("tests/formats");
    let expected: Value = serde_json::from_slice(&fs::read(folder.join("1.json")).unwrap()).unwrap();
    assert_eq!(expected["ranks"].as_array().unwrap().len(), 4);
    let report = Tracer::new("report --json")
        .arg(folder.join("1.pftrace"))
        .run()
        .expect_status(0)
        .json();
    assert_compatible(&report, &expected, "");
}
