//! Where steps end, and when the window opens and closes.

use harness::{Job, MILLISECOND, Slice, Time, Tracer, require, settings};

use crate::support::{Capture, capture, light_trainer};

const OPTIMIZER: &str = "Optimizer.step#AdamW.step";

#[test]
fn steps_of_a_millisecond_are_recorded_exactly() {
    require!(Root);
    let job = Job::trainer("--step-ms 1 --kernels 5 --collectives 1");
    let capture = capture(job, "--start-step 10 --iterations 50 --overhead-budget 100%", 0);

    assert_eq!(capture.trace.step_numbers(), Vec::from_iter(10..60));
    capture.compare().assert_everything();
}

#[test]
fn a_default_window_slides_when_arming_is_slow() {
    require!(Root, StandInMspti);
    let capture = capture(
        light_trainer("").env("STAND_IN_SUBSCRIBE_MS", "1000"),
        "--iterations 2",
        0,
    );

    assert_eq!(capture.trace.whole_steps().len(), 2);
    capture.compare().assert_everything();
}

#[test]
fn an_explicit_window_that_opens_before_arming_is_done_is_incomplete() {
    require!(Root, StandInMspti);
    let job = Job::trainer("--step-ms 200 --kernels 20").env("STAND_IN_SUBSCRIBE_MS", "5000");
    let capture = capture(job, "--start-step 8 --iterations 2 --json", 3);

    capture.assert_notice("armed_late");
    capture.assert_health_slice("before everything was armed");
    let json = capture.outcome.json();
    assert_eq!(json["ranks"][0]["steps"][0]["step"], 8);
    assert!(json["ranks"][0]["steps"][0]["idle_us"].is_null());
}

#[track_caller]
fn assert_one_step_holds(trainer_options: &str, backward_passes: usize, optimizer_ranges: usize) {
    let capture = capture(light_trainer(trainer_options), "--start-step 3 --iterations 2", 0);
    assert_eq!(capture.trace.step_numbers(), [3, 4]);
    capture.compare().assert_everything();
    assert_eq!(capture.count_per_step("backward"), [backward_passes; 2]);
    assert_eq!(capture.count_per_step(OPTIMIZER), [optimizer_ranges; 2]);
}

#[test]
fn accumulated_gradients_make_one_step() {
    require!(Root);
    assert_one_step_holds("--accumulate 3", 3, 1);
}

#[test]
fn chained_optimizers_make_one_step() {
    require!(Root);
    assert_one_step_holds("--optimizers 3", 1, 3);
}

#[test]
fn nested_optimizers_make_one_step() {
    require!(Root);
    assert_one_step_holds("--nested-optimizer", 1, 2);
}

#[test]
fn accumulation_with_chained_and_nested_optimizers_makes_one_step() {
    require!(Root);
    assert_one_step_holds("--accumulate 2 --optimizers 2 --nested-optimizer", 2, 4);
}

#[test]
fn a_duration_records_that_long_and_keeps_the_steps_within_it() {
    require!(Root);
    let milliseconds = 800 * i64::from(settings::time_scale());
    let capture = capture(light_trainer(""), &format!("--duration {milliseconds}ms"), 0);

    capture.compare().assert_everything();
    let spans: Vec<_> = capture
        .trace
        .slices
        .iter()
        .filter(|slice| ["step", "window"].contains(&&*slice.category))
        .collect();
    assert!(spans.windows(2).all(|pair| pair[0].end == pair[1].start));
    assert_eq!(
        spans.last().unwrap().end - spans[0].start,
        milliseconds * MILLISECOND
    );
}

#[test]
fn a_duration_records_every_kernel_launched_by_a_job_with_no_steps() {
    require!(Root);
    let Capture { trace, truth, .. } = capture(light_trainer("--no-optimizer"), "--duration 1", 0);

    assert!(trace.in_category("step").is_empty());
    let spans = trace.in_category("window");
    let window = spans[0].start..spans.last().unwrap().end;
    assert_eq!(window.end - window.start, 1000 * MILLISECOND);
    let launched_within = |margin| {
        let launches = truth
            .launches
            .iter()
            .filter(|launch| (window.start + margin..window.end - margin).contains(&launch.start));
        launches
            .map(|launch| {
                truth
                    .kernels
                    .iter()
                    .filter(|kernel| kernel.launch == launch.launch)
                    .count()
            })
            .sum::<usize>()
    };
    let min_kernels = launched_within(MILLISECOND);
    let max_kernels = launched_within(-MILLISECOND);
    let kernels = trace.in_category("kernel");
    assert!(
        min_kernels > 0,
        "{} of {min_kernels} to {max_kernels}",
        kernels.len()
    );
    assert!(
        (min_kernels..=max_kernels).contains(&kernels.len()),
        "{} of {min_kernels} to {max_kernels}",
        kernels.len()
    );
    assert!(kernels.iter().all(|kernel| trace.cause_of(kernel).is_some()));
}

#[test]
fn a_named_range_can_end_the_steps() {
    require!(Root);
    let capture = capture(
        light_trainer("--no-optimizer"),
        "--step-marker serve --start-step 3 --iterations 2",
        0,
    );

    assert_eq!(capture.trace.step_numbers(), [3, 4]);
    capture.compare().assert_everything();
}

/// For markers that end a step elsewhere than the truth does. Each step is still one round of the job's loop.
#[track_caller]
fn assert_steps_follow(capture: &Capture, marker: &str, edge: fn(&Slice) -> Time) {
    assert_eq!(capture.trace.step_numbers(), [1, 2, 3]);
    let markers = capture
        .trace
        .named(marker)
        .into_iter()
        .filter(|slice| slice.thread().is_some());
    let edges: Vec<Time> = markers.map(edge).collect();
    let kernels = capture.trace.in_category("kernel");
    for step in capture.trace.whole_steps() {
        let is_at_edge =
            |time: &Time| (time - edge(step)).abs() < MILLISECOND * Time::from(settings::time_scale());
        assert!(
            edges.iter().any(is_at_edge),
            "no {marker} is in line with {step:?}"
        );
        let kernels_in_step = kernels
            .iter()
            .filter(|kernel| kernel.number("step") == step.number("step"))
            .count();
        assert_eq!(kernels_in_step, 40);
    }
}

#[test]
fn an_mstx_range_can_end_the_steps() {
    require!(Root);
    let job = light_trainer("--markers").start();
    let outcome = Tracer::attach(&job, "--iterations 3 --step-marker")
        .arg("forward pass")
        .run()
        .expect_status(0);
    assert_steps_follow(&Capture::of(outcome, job), "forward pass", |slice| slice.end);
}

#[test]
fn each_call_of_a_function_can_end_a_step() {
    require!(Root);
    let capture = capture(
        light_trainer("--no-optimizer"),
        "--iterations 3 --step-marker trainer:serve_request",
        0,
    );
    assert_steps_follow(&capture, "serve_request", |slice| slice.start);
}

#[test]
fn a_step_marker_that_is_not_in_its_library_is_refused() {
    require!(Root);
    let job = light_trainer("").start();
    let outcome = Tracer::attach(&job, "--step-marker trainer:no_such_function").run();

    let outcome = outcome.expect_status(1).expect_message("no_such_function");
    assert!(outcome.files().is_empty());
    job.finish();
}

#[test]
fn when_no_step_comes_the_hint_names_the_ranges_that_do() {
    require!(Root);
    let job = light_trainer("--no-optimizer").start();
    let tracer = Tracer::attach(&job, "").start();
    for hint in ["no step has ended", "serve", "--step-marker", "--duration"] {
        tracer.wait_for(hint);
    }
    assert!(tracer.process().status().is_none(), "it should keep waiting");
    tracer.signal(libc::SIGINT);

    tracer
        .wait()
        .expect_status(3)
        .expect_message("before any step had ended");
    job.finish();
}

#[test]
fn a_timeout_with_no_step_fails_and_leaves_no_file() {
    require!(Root);
    let job = light_trainer("--no-optimizer").start();
    let outcome = Tracer::attach(&job, "--timeout 1s").run().expect_status(1);

    let outcome = outcome
        .expect_message("--step-marker")
        .expect_message("--timeout");
    assert!(outcome.files().is_empty());
    job.finish();
}
