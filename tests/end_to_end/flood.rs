//! A job that launches as fast as it can, whose records wait on disk until the window has closed.

use std::fs;

use harness::{Job, RunningTracer, Tracer, require};
use serde_json::Value;

use crate::support::Capture;

const KERNELS: u64 = 500;
const OPTIONS: &str = "--verbose --overhead-budget 100%";
const DEFERRING: &str = "deferring records";

fn host_bound_arguments() -> String {
    format!("--host-bound --kernels {KERNELS}")
}

fn job_without_truth() -> Job {
    Job::trainer(&host_bound_arguments())
        .env("STAND_IN_TRUTH", "/dev/null")
        .start()
}

/// Returns once some steps of an endless window have been deferred.
fn deferring(job: &Job) -> RunningTracer {
    let tracer = Tracer::attach(job, &format!("{OPTIONS} --iterations 100000 -o job.pftrace")).start();
    tracer.wait_for(DEFERRING);
    job.wait_for_steps(30);
    tracer
}

#[track_caller]
fn assert_has_every_kernel(summary: &Value, steps: u64) {
    let rank = &summary["ranks"][0];
    assert_eq!(rank["steps"].as_array().unwrap().len() as u64, steps);
    assert_eq!(rank["kernels"], steps * KERNELS);
}

#[test]
fn deferred_kernels_are_in_their_true_steps_after_ctrl_c() {
    require!(Root);
    let job = Job::trainer(&host_bound_arguments()).start();
    let tracer = deferring(&job);
    tracer.signal(libc::SIGINT);
    let capture = Capture::of(tracer.wait().expect_status(3), job);

    assert!(capture.trace.whole_steps().len() > 30);
    capture.compare().assert_kernels();
}

#[test]
fn a_window_of_steps_ends_where_it_should_with_or_without_room_for_the_records() {
    require!(Root);
    const STEPS: u64 = 900;
    for (directory, exists) in [("/var/tmp", true), ("/no/such/directory", false)] {
        let job = job_without_truth();
        let tracer = Tracer::attach(&job, &format!("{OPTIONS} --json --iterations {STEPS}"));
        let mut outcome = tracer
            .env("TMPDIR", directory)
            .run()
            .expect_status(0)
            .expect_message(DEFERRING);
        if !exists {
            outcome = outcome.expect_message("cannot spool records");
        }

        assert_has_every_kernel(&outcome.json(), STEPS);
        job.stop();
    }
}

#[test]
fn a_kill_while_records_wait_leaves_a_trace_that_opens() {
    require!(Root);
    let job = job_without_truth();
    let tracer = deferring(&job);
    let partial = tracer.directory().join("job.pftrace.partial");
    harness::wait_until("steps are written", || {
        (fs::metadata(&partial).unwrap().len() > 100_000).then_some(())
    });
    tracer.signal(libc::SIGKILL);
    let _outcome = tracer.wait();

    // The file may end within a step, which the report leaves out.
    let report = Tracer::new("report --json")
        .arg(&partial)
        .run()
        .expect_status(3)
        .json();
    let step_count = report["ranks"][0]["steps"].as_array().unwrap().len() as u64;
    assert!(step_count > 0);
    assert_has_every_kernel(&report, step_count);
    job.wait_for_steps(2);
    job.stop();
}

#[test]
fn the_tracer_keeps_off_the_core_that_the_job_is_pinned_to() {
    require!(Root);
    let job = crate::support::light_trainer("")
        .under(&["taskset", "-c", "1"])
        .start();
    let tracer = Tracer::attach(&job, "--iterations 100000")
        .under(&["taskset", "-c", "0,1"])
        .start();
    tracer.wait_for("recording");

    let threads = fs::read_dir(format!("/proc/{}/task", tracer.process().pid())).unwrap();
    let statuses: Vec<String> = threads
        .filter_map(|thread| fs::read_to_string(thread.unwrap().path().join("status")).ok())
        .collect();
    assert!(statuses.len() > 2);
    for status in statuses {
        assert!(status.contains("Cpus_allowed_list:\t0\n"), "{status}");
    }
    tracer.signal(libc::SIGINT);
    tracer.wait().expect_status(3);
    job.finish();
}
