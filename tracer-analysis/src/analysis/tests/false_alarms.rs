//! Idle time and communication that look like a problem of the typical step, and are not.

use super::builder::{
    StepBuilder, busy_step, finding_kinds, imported, late_step, program, rank, step, twice,
};
use crate::analysis::FindingKind::{
    Copies, DeviceIdle, DeviceWaits, HostBound, PoorOverlap, SlowStep, StartUp,
};
use crate::analysis::{Finding, RankSummary, Report};
use crate::model::{Category, Name, kernels, key};

fn first_finding(ranks: &[RankSummary]) -> Finding {
    Report::of(ranks).findings.remove(0)
}

/// Adds 50 kernels, one in each millisecond from `start` on. Each is launched just as it starts.
fn with_loop(mut step: StepBuilder, start: f64, kernel_time: f64) -> StepBuilder {
    for start in (0..50).map(|nth| start + f64::from(nth)) {
        step = step.launched_kernel("MatMul", start, start + kernel_time);
    }
    step
}

/// A program of 1 s that allocates and copies at its start, and resets its device at its exit.
fn starting_and_exiting() -> StepBuilder {
    step(1000.0)
        .repeat_on_host(Category::Api, "aclrtMalloc", 30.0)
        .on_host(Category::Api, "aclrtMemcpy", 30.0, 130.0)
        .on_host(Category::Api, "opCompile", 130.0, 200.0)
        .on_host(Category::Api, "AscendCL@aclrtResetDevice", 760.0, 1000.0)
}

/// A step that computes for 100 ms, after its host has been late by `delay`.
fn delayed(delay: f64) -> StepBuilder {
    step(100.0 + delay).launched_kernel("MatMul", delay, 100.0 + delay)
}

#[test]
fn a_programs_start_and_exit_are_start_up_and_have_no_cost() {
    let one_kernel = program(starting_and_exiting().launched_kernel("MatMul", 500.0, 500.01));
    let busy_loop = program(with_loop(starting_and_exiting(), 500.0, 0.99));

    for capture in [one_kernel, busy_loop] {
        assert_eq!(finding_kinds(&capture), [StartUp]);
        let finding = first_finding(&capture);
        assert_eq!(finding.cost, None);
        assert!(
            finding.evidence.ends_with("aclrtResetDevice takes 240.0 ms."),
            "{finding:?}"
        );
    }
}

#[test]
fn a_host_bound_loop_is_found_between_a_long_start_and_exit() {
    let capture = program(with_loop(starting_and_exiting(), 500.0, 0.5));
    let findings = Report::of(&capture).findings;

    assert_eq!(finding_kinds(&capture), [StartUp, HostBound]);
    assert_eq!(findings[1].cost, Some(49 * 500_000));
}

#[test]
fn one_long_gap_is_not_host_bound_but_many_are() {
    let with_loops = |count: u32| {
        let starts = (0..count).map(|nth| 150.0 * f64::from(nth));
        let length = 150.0 * f64::from(count) - 100.0;
        program(starts.fold(step(length), |step, start| with_loop(step, start, 1.0)))
    };
    assert_eq!(finding_kinds(&with_loops(2)), [StartUp]);
    assert_eq!(finding_kinds(&with_loops(6)), [HostBound]);
}

#[test]
fn the_gaps_in_which_kernels_are_first_loaded_are_start_up() {
    let mut loading = step(650.0);
    for start in (0..6).map(|nth| 100.0 * f64::from(nth)) {
        loading = loading.launched_kernel(&format!("Kernel{start}"), start, start + 1.0);
    }
    assert_eq!(finding_kinds(&program(with_loop(loading, 600.0, 1.0))), [StartUp]);
}

#[test]
fn a_delay_in_one_of_two_steps_is_not_a_cost_of_each() {
    for delay in [40.0, 400.0] {
        let first_is_slow = || vec![rank(0, [delayed(delay), delayed(0.0)])];
        assert_eq!(finding_kinds(&imported(first_is_slow())), [StartUp]);
        assert_eq!(finding_kinds(&first_is_slow())[0], SlowStep);
    }
    let second_is_slow = imported(vec![rank(0, [delayed(0.0), delayed(150.0)])]);
    assert_eq!(finding_kinds(&second_is_slow), [SlowStep]);
    assert_eq!(finding_kinds(&twice(delayed(150.0))), [HostBound]);
}

#[test]
fn one_of_two_steps_may_have_more_work() {
    let prefill = step(400.0).kernel("MatMul", 0.0, 400.0);
    assert_eq!(
        finding_kinds(&imported(vec![rank(0, [prefill, busy_step()])])),
        []
    );
}

#[test]
fn what_only_the_first_step_does_is_no_problem_of_the_others() {
    let first = delayed(400.0)
        .on_host(Category::Api, "opCompile", 100.0, 300.0)
        .repeat_on_host(Category::Api, "aclrtMalloc", 99.0)
        .kernel("RandomNormal", 399.0, 400.0)
        .with(key::KERNEL_TYPE, Name::new(kernels::AI_CPU));
    let capture = imported(vec![rank(0, [first, busy_step(), busy_step()])]);
    assert_eq!(finding_kinds(&capture), [StartUp]);
}

#[test]
fn loading_is_start_up_even_in_the_only_step() {
    let loading = step(450.0).on_host(Category::Derived, "Lazy Function Loading", 0.0, 400.0);
    assert_eq!(
        finding_kinds(&[rank(0, [with_loop(loading, 400.0, 1.0)])]),
        [StartUp]
    );
}

#[test]
fn a_graphs_launch_counts_for_its_kernels() {
    let graph = |call: &str, launch: (f64, f64), first_kernel: f64| {
        let step = step(100.0)
            .on_host(Category::Api, call, launch.0, launch.1)
            .kernel("MatMul", first_kernel, 50.0)
            .kernel("Add", 70.0, 100.0);
        finding_kinds(&twice(step))
    };
    assert_eq!(graph("aclmdlRIExecuteAsync", (0.0, 0.01), 0.02), [DeviceWaits]);
    assert_eq!(graph("aclmdlExecute", (0.0, 100.0), 0.02), [DeviceWaits]);
    assert_eq!(graph("aclmdlRIExecuteAsync", (40.0, 40.01), 40.02), [HostBound]);
    assert_eq!(graph("aclrtGetDevice", (0.0, 0.01), 0.02), [DeviceIdle]);
}

#[test]
fn a_graph_that_waits_for_its_copies_waits_on_the_device() {
    let step = step(100.0)
        .on_host(Category::Api, "aclmdlRIExecuteAsync", 0.0, 0.01)
        .on_host(Category::Task, "MEMCPY_ASYNC", 0.02, 30.0)
        .kernel("MatMul", 30.0, 100.0);
    assert_eq!(finding_kinds(&twice(step)), [DeviceWaits, Copies]);
}

#[test]
fn a_launch_at_the_start_of_a_long_gap_was_in_time() {
    let early = step(100.0)
        .on_host(Category::Api, "Launch", 1.0, 1.01)
        .kernel("MatMul", 40.0, 100.0)
        .launched_by_first_slice();
    assert_eq!(finding_kinds(&twice(early)), [DeviceWaits]);
    assert_eq!(finding_kinds(&twice(late_step(40.0))), [HostBound]);
}

#[test]
fn the_frameworks_request_shows_a_late_launch_that_was_not_recorded() {
    let requested_before = |delay: i64| {
        let step = step(100.0).kernel("MatMul", 40.0, 100.0);
        finding_kinds(&twice(step.with(key::REQUEST_DELAY, delay)))
    };
    assert_eq!(requested_before(100_000), [HostBound]);
    assert_eq!(requested_before(50_000_000), [DeviceIdle]);
}

#[test]
fn waiting_and_one_slow_collective_are_not_poor_overlap() {
    let has_poor_overlap = |bytes: u32, lengths: &[f64]| {
        let mut step = step(100.0).kernel("MatMul", 0.0, 100.0);
        let mut start = 100.0;
        for length in lengths {
            step = step
                .all_reduce("world", start, start + length)
                .with(key::BYTES, bytes);
            start += length;
        }
        finding_kinds(&twice(step)).contains(&PoorOverlap)
    };
    assert!(has_poor_overlap(64 << 20, &[50.0]));
    assert!(!has_poor_overlap(4, &[50.0]));
    assert!(has_poor_overlap(64 << 20, &[12.0, 12.0, 14.0, 12.0]));
    assert!(!has_poor_overlap(64 << 20, &[0.5, 0.5, 48.5, 0.5]));
}
