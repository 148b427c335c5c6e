//! A job that is ending ends cleanly, whatever npu-trace is doing.

use std::thread;
use std::time::Duration;

use harness::{Job, Random, Stream, Tracer, require, settings};

use super::support::{AGENT, small_trainer};

#[test]
fn a_job_that_is_already_exiting_is_left_alone() {
    require!(Root);
    let job = small_trainer("--steps 2")
        .env("STAND_IN_SLOW_EXIT_MS", "3000")
        .start();
    job.process().wait_for(Stream::Stdout, "its exit", |lines| {
        lines.iter().find(|line| *line == "exiting").cloned()
    });

    let outcome = Tracer::attach(&job, "--duration 200ms")
        .run()
        .expect_message("the job is exiting");
    assert!(!outcome.status.success());
    assert!(!job.has_mapped(AGENT));
    job.wait();
}

#[test]
fn a_job_that_exits_while_mspti_first_starts_ends_well() {
    require!(Root);
    let mut random = Random::new(1, 0);
    for _ in 0..12 {
        let job = Job::trainer("--step-ms 2 --kernels 8")
            .env("STAND_IN_SUBSCRIBE_MS", "20")
            .start();
        let tracer = Tracer::attach(&job, "-v --iterations 1000").start();
        tracer.wait_for("arming");
        thread::sleep(Duration::from_millis(random.below(30).into()) * settings::time_scale());
        job.stop();
        assert!(matches!(tracer.wait().status.code(), Some(1 | 3)));
    }
}

#[test]
fn a_child_whose_fork_began_before_the_agent_came_ends_well() {
    require!(Root);
    let job = small_trainer("--fork-every 1")
        .env("STAND_IN_SLOW_FORK_MS", "1000")
        .start();
    let status = Tracer::attach(&job, "--duration 1500ms").run().status;
    assert!(matches!(status.code(), Some(0 | 3)));
    assert!(job.has_mapped(AGENT));
    job.stop();
}
