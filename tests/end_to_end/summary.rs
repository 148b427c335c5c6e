//! The summary's metrics, against the same metrics computed from the truth log.

use std::collections::BTreeMap;

use harness::{Job, MICROSECOND, Time, Truth, require, settings};
use serde_json::Value;

use crate::support::capture;

/// A metric adds up the errors of a step's ends and of its kernels' times.
const TOLERANCE: Time = 50 * MICROSECOND;

/// A kernel or a collective on the device.
struct DeviceWork {
    start: Time,
    end: Time,
    step: u64,
    is_communication: bool,
}

fn work_of(truth: &Truth) -> Vec<DeviceWork> {
    let kernels = truth.kernels.iter().map(|kernel| DeviceWork {
        start: kernel.start,
        end: kernel.end,
        step: kernel.step.unwrap(),
        is_communication: kernel.collective,
    });
    let collectives = truth.collectives.iter().map(|collective| DeviceWork {
        start: collective.start,
        end: collective.end,
        step: collective.step.unwrap(),
        is_communication: true,
    });
    kernels.chain(collectives).collect()
}

/// The time between `from` and `to` in which `holds(is_computing, is_communicating)` is true.
fn time_in_which(work: &[&DeviceWork], from: Time, to: Time, holds: fn(bool, bool) -> bool) -> Time {
    let edges = work
        .iter()
        .flat_map(|item| [item.start, item.end])
        .chain([from, to]);
    let mut edges: Vec<Time> = edges.map(|time| time.clamp(from, to)).collect();
    edges.sort_unstable();
    let runs = |time, kind| {
        work.iter()
            .any(|item| item.is_communication == kind && (item.start..item.end).contains(&time))
    };
    edges
        .windows(2)
        .filter(|span| holds(runs(span[0], false), runs(span[0], true)))
        .map(|span| span[1] - span[0])
        .sum()
}

/// A step's metrics, computed from the truth log, with their keys in the summary.
fn true_metrics(truth: &Truth, step: u64) -> [(&'static str, Time); 8] {
    let [start, end] = [step - 1, step].map(|number| {
        truth
            .steps
            .iter()
            .find(|candidate| candidate.step == number)
            .unwrap()
            .end
    });
    let all = work_of(truth);
    let own: Vec<&DeviceWork> = all.iter().filter(|work| work.step == step).collect();
    let first = own.iter().map(|work| work.start).min().unwrap();
    let last = own.iter().map(|work| work.end).max().unwrap();
    let earlier_work_ends = all
        .iter()
        .filter(|work| work.step < step)
        .map(|work| work.end)
        .max()
        .unwrap();
    let during_work = |holds| time_in_which(&own, first, last, holds);
    [
        ("duration_us", end - start),
        ("preparing_us", first - start),
        ("computing_us", during_work(|computes, _| computes)),
        ("communication_us", during_work(|_, communicates| communicates)),
        (
            "overlapped_us",
            during_work(|computes, communicates| computes && communicates),
        ),
        (
            "communication_not_overlapped_us",
            during_work(|computes, communicates| communicates && !computes),
        ),
        (
            "free_us",
            during_work(|computes, communicates| !computes && !communicates),
        ),
        (
            "idle_us",
            time_in_which(&own, start.max(earlier_work_ends), end.max(last), |a, b| !a && !b),
        ),
    ]
}

#[track_caller]
fn assert_close(what: &str, microseconds: &Value, expected: Time, tolerance: Time) {
    let reported = (microseconds
        .as_f64()
        .unwrap_or_else(|| panic!("{what} is unknown"))
        * 1e3) as Time;
    let tolerance = tolerance * Time::from(settings::time_scale());
    assert!(
        (reported - expected).abs() <= tolerance,
        "{what} is {reported} ns, and should be {expected}"
    );
}

#[test]
fn each_steps_metrics_are_those_of_the_truth() {
    require!(Root);
    let capture = capture(Job::trainer("--collective-kernels"), "--iterations 3 --json", 0);
    let comparison = capture.compare();
    let json = capture.outcome.json();
    let rank = &json["ranks"][0];

    assert_eq!(json["complete"], true);
    assert_eq!(rank["kernels"], comparison.true_kernels().len());
    assert_eq!(rank["collectives"], comparison.true_collectives().len());
    assert_eq!(rank["steps"].as_array().unwrap().len(), 3);
    for (reported, step) in rank["steps"].as_array().unwrap().iter().zip(comparison.steps()) {
        assert_eq!(reported["step"].as_i64(), step.slice.number("step"));
        for (name, expected) in true_metrics(&capture.truth, step.truth.step) {
            assert_close(name, &reported[name], expected, TOLERANCE);
        }
    }
}

#[test]
fn the_top_kernels_are_those_that_computed_longest() {
    require!(Root);
    let capture = capture(Job::trainer("--collective-kernels"), "--iterations 2 --json", 0);
    let mut totals: BTreeMap<&str, (u64, Time)> = BTreeMap::new();
    for kernel in capture
        .compare()
        .true_kernels()
        .into_iter()
        .filter(|kernel| !kernel.collective)
    {
        let (count, total) = totals.entry(&kernel.name).or_default();
        *count += 1;
        *total += kernel.end - kernel.start;
    }
    let mut longest: Vec<Time> = totals.values().map(|(_, total)| *total).collect();
    longest.sort_unstable_by(|a, b| b.cmp(a));

    let json = capture.outcome.json();
    let top = json["ranks"][0]["top_kernels"].as_array().unwrap();
    assert!(top.len() >= 5);
    for (kernel, total_at_this_position) in top.iter().zip(longest) {
        let name = kernel["name"].as_str().unwrap();
        let (count, total) = totals[name];
        assert_eq!(kernel["count"], count, "{name}");
        for expected in [total, total_at_this_position] {
            assert_close(name, &kernel["total_us"], expected, 5 * MICROSECOND);
        }
    }
}
