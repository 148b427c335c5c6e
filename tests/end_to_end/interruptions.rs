//! A capture that is cut short still gives a valid trace of what it saw.

use harness::{Job, RunningTracer, Tracer, require};

use crate::support::{Capture, light_trainer};

/// Returns once at least two whole steps of an endless window have passed.
fn recording(job: &Job) -> RunningTracer {
    let tracer = Tracer::attach(job, "--iterations 100000").start();
    tracer.wait_for("recording");
    job.wait_for_steps(4);
    tracer
}

#[track_caller]
fn assert_finishes_on(signal: i32) {
    let job = light_trainer("").start();
    let tracer = recording(&job);
    tracer.signal(signal);
    let capture = Capture::of(tracer.wait().expect_status(3).expect_message("interrupted"), job);

    assert!(capture.trace.whole_steps().len() >= 2);
    capture.compare().assert_everything();
    capture.assert_notice("interrupted");
}

#[test]
fn ctrl_c_finishes_the_trace() {
    require!(Root);
    assert_finishes_on(libc::SIGINT);
}

#[test]
fn sigterm_finishes_the_trace() {
    require!(Root);
    assert_finishes_on(libc::SIGTERM);
}

#[test]
fn sighup_finishes_the_trace() {
    require!(Root);
    assert_finishes_on(libc::SIGHUP);
}

#[test]
fn the_jobs_exit_finishes_the_trace_with_its_last_step() {
    require!(Root);
    let job = light_trainer("").start();
    let tracer = recording(&job);
    let truth = job.stop();
    let outcome = tracer.wait().expect_status(3).expect_message("the job ended");
    let capture = Capture {
        trace: outcome.trace(),
        outcome,
        truth,
    };

    let comparison = capture.compare();
    comparison.assert_everything();
    assert_eq!(
        comparison.steps().last().unwrap().truth.step,
        capture.truth.steps.last().unwrap().step
    );
    capture.assert_notice("job_ended");
}

#[test]
fn the_size_limit_finishes_the_trace() {
    require!(Root);
    let capture = crate::support::capture(light_trainer(""), "--iterations 100000 --max-size 10KiB", 3);

    capture.compare().assert_kernels();
    capture.assert_notice("size_limit");
}
