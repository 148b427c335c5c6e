//! The steps of inference servers, under `attach`, `report` and `monitor`.

mod graphs;
mod real;

use std::collections::BTreeMap;

use harness::{RunningTracer, Slice, Stream, Trace};
use serde_json::Value;

/// A whole step of an engine, as a trace has it.
struct TracedStep<'a> {
    slice: &'a Slice,
    batch: &'a Slice,
    /// How often each kernel ran.
    kernels: BTreeMap<&'a str, usize>,
}

impl TracedStep<'_> {
    /// Such as `decode 4 4`: the kind, the requests and the tokens.
    fn describe(&self) -> String {
        let size = |name| self.batch.number(name).unwrap();
        format!("{} {} {}", self.batch.name, size("requests"), size("tokens"))
    }
}

/// The whole steps of a trace that has one rank.
fn traced_steps(trace: &Trace) -> Vec<TracedStep<'_>> {
    let batches: Vec<&Slice> = trace
        .slices
        .iter()
        .filter(|slice| slice.args.contains_key("tokens"))
        .collect();
    let kernels = trace.in_category("kernel");
    let traced = |slice: &'_ Slice| {
        let mut counts = BTreeMap::new();
        for kernel in kernels
            .iter()
            .filter(|kernel| kernel.number("step") == slice.number("step"))
        {
            *counts.entry(kernel.name.as_str()).or_default() += 1;
        }
        let batch = batches.iter().find(|batch| slice.encloses(batch));
        (*batch.expect("a step has no batch"), counts)
    };
    let steps = trace.whole_steps().into_iter().map(|slice| {
        let (batch, kernels) = traced(slice);
        TracedStep {
            slice,
            batch,
            kernels,
        }
    });
    steps.collect()
}

/// The entry of one kind of step in a report's `serving`.
#[track_caller]
fn steps_of_kind<'a>(result: &'a Value, kind: &str) -> &'a Value {
    let mut kinds = result["serving"]["kinds"].as_array().unwrap().iter();
    kinds
        .find(|group| group["kind"] == kind)
        .unwrap_or_else(|| panic!("no {kind} step: {}", result["serving"]))
}

fn finding_kinds(result: &Value) -> Vec<&str> {
    let findings = result["findings"].as_array().unwrap().iter();
    findings
        .map(|finding| finding["kind"].as_str().unwrap())
        .collect()
}

/// Waits until a monitor prints a JSON line, after those that it has printed so far, for which `is_wanted` holds.
#[track_caller]
fn await_event(monitor: &RunningTracer, is_wanted: impl Fn(&Value) -> bool) -> Value {
    let known = monitor.process().text(Stream::Stdout).lines().count();
    monitor.process().wait_for(Stream::Stdout, "the event", |lines| {
        let mut events = lines
            .iter()
            .skip(known)
            .map(|line| serde_json::from_str(line).unwrap());
        events.find(&is_wanted)
    })
}

/// The dumps that a monitor has announced.
fn dumps(monitor: &RunningTracer) -> Vec<Value> {
    let text = monitor.process().text(Stream::Stdout);
    let events = text
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    events.filter(|event| event["event"] == "dump").collect()
}

/// Whether an event is an interval in which both ranks of the server are idle.
fn is_idle(event: &Value) -> bool {
    (0..2).all(|index| event["ranks"][index]["serving"]["idle"] == true)
}
