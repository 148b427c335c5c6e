//! The stacks of every CPython.

use std::{fs, thread};

use harness::{require, settings};

use super::*;

fn frames(stack: &Value) -> Vec<String> {
    let frame = |it: &Value| {
        let (function, file) = (it["function"].as_str().unwrap(), it["file"].as_str().unwrap());
        format!(
            "{} {}:{}",
            function.rsplit('.').next().unwrap(),
            file.rsplit('/').next().unwrap(),
            it["line"]
        )
    };
    stack
        .as_array()
        .unwrap()
        .iter()
        .map(frame)
        .filter(|it| !it.contains("threading.py"))
        .collect()
}

fn assert_stacks(interpreter: &str) {
    let source = fs::read_to_string(settings::repository().join("tests/stand-in/python_job.py")).unwrap();
    let at = |function: &str, text: &str| {
        format!(
            "{function} python_job.py:{}",
            source
                .lines()
                .position(|line| line.trim().starts_with(text))
                .unwrap()
                + 1
        )
    };
    let job = Job::script(interpreter, "python_job.py", "").start();
    let answer = look(&job, "--json").json();

    assert_eq!(verdict(&answer), "hung host [0]", "{interpreter}");
    let threads = &answer["ranks"][0]["threads"];
    let main = [
        "<module> far.py:301".into(),
        at("far_below", "exec("),
        at("<module>", "far_below()"),
    ];
    assert_eq!(frames(&threads[0]["python_stack"]), main, "{interpreter}");
    let other = [at("wait_in_générateur", "yield"), at("侧线程", "list(wait")];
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
