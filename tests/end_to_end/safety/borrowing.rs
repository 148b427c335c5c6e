//! The borrowed thread restores itself, whenever the tracer dies. The trainer checks its own registers, signal
//! state and `errno`, and counts its signals.

use harness::{Job, Tracer, require, wait_until};

use super::intercept::{intercept, signal_group};
use super::support::{AGENT, is_ptraced, small_trainer, wait_until_halted};

/// Even a call on the resident agent seizes, stops, reads, writes a frame and sets registers.
const MIN_CALLS_WHILE_HELD: u32 = 8;

/// Kills one tracer after each system call of the borrowing in turn, until one gets through untouched.
fn kill_after_each_call(job: &Job, kind_of_thread: &str) {
    for nth in 0.. {
        let (tracer, killed) = intercept(job, "-v", nth, |tracer| signal_group(tracer, libc::SIGKILL));
        let outcome = tracer.wait();
        if killed.is_none() {
            outcome
                .expect_status(0)
                .expect_message(&format!("borrowed {kind_of_thread} thread"));
            assert!(
                nth >= MIN_CALLS_WHILE_HELD,
                "only {nth} kills found a thread held"
            );
            return;
        }
        job.wait_for_steps(1);
    }
}

fn kill_at_the_first_load_and_at_a_later_call(arguments: &str, kind_of_thread: &str) {
    let job = small_trainer(arguments).start();
    kill_after_each_call(&job, kind_of_thread);
    assert!(job.has_mapped(AGENT));
    kill_after_each_call(&job, kind_of_thread);
    job.finish();
}

#[test]
fn an_idle_thread_survives_a_kill_after_each_system_call() {
    require!(Root);
    kill_at_the_first_load_and_at_a_later_call("", "idle");
}

#[test]
fn a_running_thread_keeps_its_vector_registers() {
    require!(Root);
    let job = small_trainer("--poll --busy-threads 1").start();
    for _ in 0..2 {
        Tracer::attach(&job, "-v")
            .run()
            .expect_status(0)
            .expect_message("borrowed running thread");
    }
    job.finish();
}

#[test]
fn a_running_thread_survives_a_kill_after_each_system_call() {
    require!(Root);
    kill_at_the_first_load_and_at_a_later_call("--poll --busy-threads 1", "running");
}

#[test]
fn a_tracer_that_is_stopped_while_it_holds_a_thread_lets_go_of_it() {
    require!(Root);
    let job = small_trainer("--signals").start();
    let (tracer, stopped) = intercept(&job, "", 4, |tracer| signal_group(tracer, libc::SIGSTOP));
    assert!(stopped.is_some());
    wait_until_halted(tracer.process().pid());
    wait_until("the thread is released", || {
        (!is_ptraced(job.pid())).then_some(())
    });
    job.wait_for_steps(2);

    signal_group(&tracer, libc::SIGCONT);
    tracer.wait().expect_status(0);
    job.finish();
}
