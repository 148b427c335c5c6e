//! The stacks of every CPython.

use std::{fs, thread};

use harness::{require, settings};

use super::*;

/// Each frame as `function file:line`, without those of the `threading` module.
fn frames(stack: &Value) -> Vec<String> {
    let frame = |frame: &Value| {
        let function = frame["function"].as_str().unwrap();
        let file = frame["file"].as_str().unwrap();
        format!(
            "{} {}:{}",
            function.rsplit('.').next().unwrap(),
            file.rsplit('/').next().unwrap(),
            frame["line"]
        )
    };
    stack
        .as_array()
        .unwrap()
        .iter()
        .map(frame)
        .filter(|frame| !frame.contains("threading.py"))
        .collect()
}

fn assert_stacks(interpreter: &str) {
    let source = fs::read_to_string(settings::repository().join("tests/stand-in/python_job.py")).unwrap();
    let frame_at = |function: &str, text: &str| {
        let index = source
            .lines()
            .position(|line| line.trim().starts_with(text))
            .unwrap();
        format!("{function} python_job.py:{}", index + 1)
    };
    let job = Job::script(interpreter, "python_job.py", "").start();
    let result = run_hang(&job, "--json").json();

    assert_eq!(verdict(&result), "hung host [0]", "{interpreter}");
    let threads = &result["ranks"][0]["threads"];
    let main = [
        "<module> far.py:301".into(),
        frame_at("far_below", "exec("),
        frame_at("<module>", "far_below()"),
    ];
    assert_eq!(frames(&threads[0]["python_stack"]), main, "{interpreter}");
    let other = [
        frame_at("wait_in_générateur", "yield"),
        frame_at("侧线程", "list(wait"),
    ];
    assert_eq!(frames(&threads[1]["python_stack"]), other, "{interpreter}");
}

#[test]
fn every_version_static_and_shared_gives_its_functions_files_and_lines() {
    require!(Root, Pythons);
    thread::scope(|scope| {
        for (minor, kind) in (8..=13).flat_map(|minor| [(minor, "python"), (minor, "shared")]) {
            scope.spawn(move || assert_stacks(&format!("pythons/3.{minor}/bin/{kind}")));
        }
    });
}
