//! A device whose records come early, late, under a wrong name, or never.

use harness::{Comparison, Job, MILLISECOND, Tracer, require, wait_until};

use crate::support::{Capture, capture, light_trainer};

#[test]
fn a_kernel_that_seems_to_start_before_its_launch_keeps_its_arrow() {
    require!(Root);
    let capture = capture(light_trainer("").env("STAND_IN_DEVICE_SKEW_US", "40"), "--iterations 3", 0);

    capture.compare().assert_everything();
    let shifted: Vec<_> =
        capture.trace.arrows().filter(|(_, to)| to.number("shifted_ns").is_some()).collect();
    assert!(!shifted.is_empty());
    assert!(shifted.iter().all(|(from, to)| to.measured_start() <= from.start && from.start < to.start));
    capture.assert_notice("kernels_early");
}

#[test]
fn launches_that_the_queue_makes_after_a_steps_end_stay_in_that_step() {
    require!(Root);
    for (level, lag_us) in [(0, "20000"), (1, "20000"), (0, "400000")] {
        let job = light_trainer("").env("STAND_IN_QUEUE_LAG_US", lag_us);
        let capture = capture(job, &format!("--iterations 4 --level {level}"), 0);

        let comparison = capture.compare();
        comparison.assert_everything();
        let is_late = |kernel: &&harness::Slice| {
            let (step, _) =
                comparison.steps().iter().find(|(it, _)| it.number("step") == kernel.number("step")).unwrap();
            capture.trace.cause_of(kernel).unwrap().start > step.end
        };
        assert!(capture.trace.in_category("kernel").iter().any(is_late), "the queue never lagged");
    }
}

#[test]
fn records_that_the_driver_holds_back_until_the_end_are_all_there() {
    require!(Root);
    let capture = capture(light_trainer("").env("STAND_IN_HOLD_DEVICE_LOG", "1"), "--iterations 3", 0);

    assert_eq!(capture.trace.step_numbers(), [1, 2, 3]);
    capture.compare().assert_everything();
}

#[track_caller]
fn assert_idle_is_unknown(capture: &Capture) {
    let json = capture.outcome.json();
    assert_eq!(json["complete"], false);
    let steps = json["ranks"][0]["steps"].as_array().unwrap();
    assert_eq!(steps.len(), 2);
    assert!(steps.iter().all(|step| step["idle_us"].is_null() && step["free_us"].is_null()), "{steps:#?}");
    capture.assert_health_slice("no device record");
}

fn reported_missing(capture: &Capture) -> usize {
    let steps = capture.trace.whole_steps();
    steps.iter().map(|step| step.number("missing_device_records").unwrap() as usize).sum()
}

#[test]
fn lost_kernels_are_counted_as_missing_and_never_as_idle_time() {
    require!(Root);
    let capture =
        capture(light_trainer("").env("STAND_IN_LOSE_KERNEL_EVERY", "7"), "--iterations 2 --json", 3);

    let comparison = capture.compare();
    comparison.assert_everything();
    assert_eq!(reported_missing(&capture), comparison.true_kernels().iter().filter(|it| it.lost).count());
    capture.assert_notice("device_records_missing");
    assert_idle_is_unknown(&capture);
}

#[test]
fn a_lost_collective_does_not_shift_the_others_sequence_numbers() {
    require!(Root);
    let job = light_trainer("").env("STAND_IN_LOSE_COLLECTIVE_EVERY", "3");
    let capture = capture(job, "--iterations 2 --json", 3);

    let comparison = capture.compare();
    comparison.assert_everything();
    assert_eq!(reported_missing(&capture), comparison.true_collectives().iter().filter(|it| it.lost).count());
    capture.assert_notice("device_records_missing");
    assert_idle_is_unknown(&capture);
}

#[test]
fn a_channel_that_another_profiler_holds_is_missing_data_and_not_an_idle_device() {
    require!(Root);
    let capture = capture(light_trainer("").env("STAND_IN_BUSY_CHANNEL", "1"), "--iterations 2 --json", 3);

    capture.compare().assert_host_side();
    assert!(capture.trace.in_category("kernel").is_empty());
    capture.assert_notice("no_device_data");
    assert_idle_is_unknown(&capture);
}

/// Whether libmspti was stopped between a kernel's launch and its end, and so still waits for it.
fn has_stale_kernel(job: &Job) -> bool {
    job.wait_for_steps(2);
    let truth = job.truth();
    let stop = truth.profiling.last().filter(|switch| !switch.on).expect("profiling has stopped").time;
    let is_before_stop =
        |id| truth.launches.iter().any(|it| it.launch == id && it.end < stop - 20 * MILLISECOND);
    truth.kernels.iter().any(|kernel| kernel.start > stop + 20 * MILLISECOND && is_before_stop(kernel.launch))
}

#[test]
fn kernels_left_over_from_one_capture_never_lend_their_names_to_the_next() {
    require!(Root);
    // Task ids come round every fourth step or so.
    let job = Job::trainer("--step-ms 300 --kernels 55").env("STAND_IN_TASK_ID_BITS", "8").start();
    wait_until("a capture leaves a kernel behind", || {
        Tracer::attach(&job, "--duration 100ms").run().trace();
        has_stale_kernel(&job).then_some(())
    });
    let outcome = Tracer::attach(&job, "--iterations 6").run().expect_status(3);
    let Capture { trace, truth, .. } = Capture::of(outcome, job);

    let (mut drawn, real) = (trace.in_category("kernel"), Comparison::new(&trace, &truth).true_kernels());
    drawn.sort_by_key(|slice| slice.measured_start());
    assert_eq!(drawn.len(), real.len());
    for (slice, kernel) in drawn.iter().zip(real) {
        assert!((slice.measured_start() - kernel.start).abs() < MILLISECOND, "{slice:?} is not {kernel:?}");
        assert!(
            [&kernel.name, "(unidentified kernel)"].contains(&&*slice.name),
            "{slice:?} is not {kernel:?}"
        );
    }
    assert!(!trace.named("(unidentified kernel)").is_empty(), "no task id came round");
    assert!(trace.notice_kinds().contains(&"kernels_unidentified"));
}
