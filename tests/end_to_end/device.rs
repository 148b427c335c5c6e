//! A device whose records come early, late, under a wrong name, or never.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use harness::{Comparison, Job, MILLISECOND, Tracer, require, wait_until};

use crate::support::{Capture, capture, light_trainer};

#[test]
fn a_kernel_that_seems_to_start_before_its_launch_keeps_its_arrow() {
    require!(Root);
    let capture = capture(
        light_trainer("").env("STAND_IN_DEVICE_SKEW_US", "40"),
        "--iterations 3",
        0,
    );

    capture.compare().assert_everything();
    let shifted: Vec<_> = capture
        .trace
        .arrows()
        .filter(|(_, to)| to.number("shifted_ns").is_some())
        .collect();
    assert!(!shifted.is_empty());
    assert!(
        shifted
            .iter()
            .all(|(from, to)| to.measured_start() <= from.start && from.start < to.start)
    );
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
            let step = comparison
                .steps()
                .iter()
                .find(|step| step.slice.number("step") == kernel.number("step"))
                .unwrap();
            capture.trace.cause_of(kernel).unwrap().start > step.slice.end
        };
        assert!(
            capture.trace.in_category("kernel").iter().any(is_late),
            "the queue never lagged"
        );
    }
}

#[test]
fn records_that_the_driver_holds_back_until_the_end_are_all_there() {
    require!(Root);
    let capture = capture(
        light_trainer("").env("STAND_IN_HOLD_DEVICE_LOG", "1"),
        "--iterations 3",
        0,
    );

    assert_eq!(capture.trace.step_numbers(), [1, 2, 3]);
    capture.compare().assert_everything();
}

#[track_caller]
fn assert_idle_is_unknown(capture: &Capture) {
    let json = capture.outcome.json();
    assert_eq!(json["complete"], false);
    let steps = json["ranks"][0]["steps"].as_array().unwrap();
    assert_eq!(steps.len(), 2);
    assert!(
        steps
            .iter()
            .all(|step| step["idle_us"].is_null() && step["free_us"].is_null()),
        "{steps:#?}"
    );
    capture.assert_health_slice("no device record");
}

fn reported_missing(capture: &Capture) -> usize {
    let steps = capture.trace.whole_steps();
    steps
        .iter()
        .map(|step| step.number("missing_device_records").unwrap() as usize)
        .sum()
}

#[test]
fn lost_kernels_are_counted_as_missing_and_never_as_idle_time() {
    require!(Root);
    let capture = capture(
        light_trainer("").env("STAND_IN_LOSE_KERNEL_EVERY", "7"),
        "--iterations 2 --json",
        3,
    );

    let comparison = capture.compare();
    comparison.assert_everything();
    let lost = comparison
        .true_kernels()
        .iter()
        .filter(|kernel| kernel.lost)
        .count();
    assert_eq!(reported_missing(&capture), lost);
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
    let lost = comparison
        .true_collectives()
        .iter()
        .filter(|collective| collective.lost)
        .count();
    assert_eq!(reported_missing(&capture), lost);
    capture.assert_notice("device_records_missing");
    assert_idle_is_unknown(&capture);
}

#[test]
fn a_channel_that_another_profiler_holds_is_missing_data_and_not_an_idle_device() {
    require!(Root);
    let capture = capture(
        light_trainer("").env("STAND_IN_BUSY_CHANNEL", "1"),
        "--iterations 2 --json",
        3,
    );

    capture.compare().assert_host_side();
    assert!(capture.trace.in_category("kernel").is_empty());
    capture.assert_notice("no_device_data");
    assert_idle_is_unknown(&capture);
}

/// A job whose task ids wrap around about every fourth step.
fn job_with_few_task_ids() -> Job {
    Job::trainer("--step-ms 300 --kernels 55")
        .env("STAND_IN_TASK_ID_BITS", "8")
        .start()
}

/// Whether the last capture ended between a kernel's launch and its run.
fn was_stopped_with_queued_kernels(job: &Job, window_end: i64) -> bool {
    job.wait_for_steps(2);
    let truth = job.truth();
    let is_before_end = |id| {
        truth
            .launches
            .iter()
            .any(|launch| launch.launch == id && launch.end < window_end)
    };
    truth
        .kernels
        .iter()
        .any(|kernel| kernel.start > window_end + 20 * MILLISECOND && is_before_end(kernel.launch))
}

#[test]
fn captures_leave_no_launch_behind_for_the_next() {
    require!(Root);
    let job = job_with_few_task_ids();
    for window in [
        "--iterations 1",
        "--iterations 1",
        "--duration 100ms",
        "--iterations 6",
    ] {
        Tracer::attach(&job, window).run().expect_status(0);
    }
    let mut delays = [120, 160, 200, 80].into_iter().cycle().map(Duration::from_millis);
    wait_until("a tracer has died with kernels in the device's queue", || {
        let tracer = Tracer::attach(&job, "--iterations 1000").start();
        tracer.wait_for("recording");
        std::thread::sleep(delays.next().unwrap());
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_nanos() as i64;
        tracer.signal(libc::SIGKILL);
        tracer.wait();
        was_stopped_with_queued_kernels(&job, now).then_some(())
    });
    let outcome = Tracer::attach(&job, "--iterations 6").run().expect_status(0);
    Capture::of(outcome, job).compare().assert_everything();
}

#[test]
fn launches_made_while_the_devices_channel_opens_lend_no_names() {
    require!(Root);
    let job = Job::trainer("--step-ms 40 --kernels 55 --graph").env("STAND_IN_TASK_ID_BITS", "8");
    let capture = capture(job.env("STAND_IN_OPEN_CHANNEL_MS", "100"), "--iterations 12", 0);
    assert_eq!(
        capture.trace.in_category("kernel").len(),
        capture.compare().true_kernels().len()
    );
}

#[test]
fn kernels_that_mspti_has_lost_never_lend_their_names_to_later_ones() {
    require!(Root);
    let job = Job::trainer("--step-ms 100 --kernels 55")
        .env("STAND_IN_TASK_ID_BITS", "8")
        .env("STAND_IN_LOSE_KERNEL_EVERY", "97")
        .start();
    Tracer::attach(&job, "--iterations 6").run().expect_status(3);
    let outcome = Tracer::attach(&job, "--iterations 6").run().expect_status(3);
    let Capture { trace, truth, .. } = Capture::of(outcome, job);

    let mut traced = trace.in_category("kernel");
    let real = Comparison::new(&trace, &truth).true_kernels();
    let real: Vec<_> = real.into_iter().filter(|kernel| !kernel.lost).collect();
    traced.sort_by_key(|slice| slice.measured_start());
    assert_eq!(traced.len(), real.len());
    for (slice, kernel) in traced.iter().zip(real) {
        assert!(
            (slice.measured_start() - kernel.start).abs() < MILLISECOND,
            "{slice:?} is not {kernel:?}"
        );
        assert!(
            [&kernel.name, "(unidentified kernel)"].contains(&&*slice.name),
            "{slice:?} is not {kernel:?}"
        );
    }
    assert!(
        !trace.named("(unidentified kernel)").is_empty(),
        "no task id wrapped around"
    );
    assert!(trace.notice_kinds().contains(&"kernels_unidentified"));
}
