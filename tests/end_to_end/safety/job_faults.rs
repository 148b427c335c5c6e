//! What a job may do, or have done to it, before or during a capture.

use std::os::unix::process::ExitStatusExt;
use std::sync::mpsc;
use std::thread;

use harness::{Comparison, Job, Stream, Tracer, require, wait_until};

use super::support::{
    AGENT, ANY_OVERHEAD, ENDLESS, expect_notice, finish_with_a_correct_capture, has_agent_thread, is_ptraced,
    proc_entries, small_trainer, start_recording, status_field, wait_until_halted,
};

/// Late enough for a tracer to be recording by then, even on a busy machine.
const LATER_STEP: usize = 100;

#[test]
fn a_job_that_is_killed_leaves_a_finished_trace() {
    require!(Root);
    let job = small_trainer("").start();
    let tracer = start_recording(&job, ENDLESS);
    job.wait_for_steps(4);
    job.process().signal(libc::SIGKILL);
    assert_eq!(job.process().wait().signal(), Some(libc::SIGKILL));

    let trace = expect_notice(tracer.wait(), "job_ended").trace();
    assert!(trace.whole_steps().len() >= 2, "{:?}", trace.step_numbers());
}

#[test]
fn a_job_that_exits_while_two_tracers_record_ends_well() {
    require!(Root);
    let job = small_trainer("--signals").start();
    let tracers = [(); 2].map(|()| start_recording(&job, ENDLESS));
    job.wait_for_steps(2);
    let truth = job.stop();

    for tracer in tracers {
        Comparison::new(&expect_notice(tracer.wait(), "job_ended").trace(), &truth).assert_kernels();
    }
}

#[test]
fn a_job_that_exits_at_any_moment_of_an_attach_ends_well() {
    require!(Root);
    for log_line in [
        "catalogue",
        "borrowed ",
        "Attached to pid",
        "armed",
        "recording",
        "last records",
        "writing",
    ] {
        let job = Job::trainer("--step-ms 5 --kernels 8").start();
        let tracer = Tracer::attach(&job, "-v --iterations 3").start();
        tracer.wait_for(log_line);
        job.stop();
        let status = tracer.wait().status;
        assert!(
            matches!(status.code(), Some(0 | 1 | 3)),
            "after {log_line:?}, the tracer ended with {status}"
        );
    }
}

#[test]
fn children_forked_during_and_after_a_capture_end_as_they_should() {
    require!(Root);
    let job = small_trainer("--fork-every 1").start();
    let trace = Tracer::attach(&job, &format!("--iterations 5 --level 1 {ANY_OVERHEAD}"))
        .run()
        .expect_status(0)
        .trace();
    job.wait_for_steps(5);
    Comparison::new(&trace, &job.truth()).assert_everything();
    finish_with_a_correct_capture(job);
}

#[test]
fn a_change_of_credentials_does_not_wait_for_the_agent() {
    require!(Root);
    let job = small_trainer("--setuid-every 1").start();
    let trace = Tracer::attach(&job, "--iterations 5")
        .run()
        .expect_status(0)
        .trace();
    assert_eq!(trace.whole_steps().len(), 5);
    finish_with_a_correct_capture(job);
}

#[test]
fn a_job_that_execs_ends_the_capture_and_can_be_traced_anew() {
    require!(Root);
    let job = small_trainer(&format!("--exec-at-step {LATER_STEP}")).start();
    let trace = expect_notice(start_recording(&job, ENDLESS).wait(), "job_ended").trace();
    assert!(!trace.whole_steps().is_empty());

    job.wait_for_steps(2);
    assert!(job.step_lines().len() > LATER_STEP);
    assert!(!job.has_mapped(AGENT));
    finish_with_a_correct_capture(job);
}

#[test]
fn a_job_under_a_debugger_is_only_probed_and_the_debugger_is_named() {
    require!(Root);
    let job = small_trainer("").start();
    let pid = job.pid();
    let (end_debugger, debugger_ends) = mpsc::channel::<()>();
    let (announce, announced) = mpsc::channel();
    // The end of a thread detaches its tracees.
    let debugger = thread::spawn(move || {
        for tid in proc_entries(pid, "task") {
            // SAFETY: seizing reads and writes none of our memory.
            let result = unsafe { libc::ptrace(libc::PTRACE_SEIZE, tid, 0usize, 0usize) };
            assert_eq!(result, 0);
        }
        announce.send(status_field(pid, "TracerPid").unwrap()).unwrap();
        let _ = debugger_ends.recv();
    });
    let debugger_id = announced.recv().unwrap();

    let outcome = expect_notice(Tracer::attach(&job, "").run(), "no_device_data");
    let trace = outcome
        .expect_message("debugger")
        .expect_message(&debugger_id)
        .trace();
    assert!(!job.has_mapped(AGENT));
    drop(end_debugger);
    debugger.join().unwrap();
    wait_until("the debugger has let go", || (!is_ptraced(pid)).then_some(()));
    job.wait_for_steps(2);
    Comparison::new(&trace, &job.truth()).assert_host_side();
    finish_with_a_correct_capture(job);
}

#[test]
fn a_stopped_job_is_reported_and_stays_stopped() {
    require!(Root);
    let job = small_trainer("").start();
    job.process().signal(libc::SIGSTOP);
    wait_until_halted(job.pid());

    Tracer::attach(&job, "--timeout 1s")
        .run()
        .expect_status(1)
        .expect_message("the job is stopped");
    assert!(status_field(job.pid(), "State").unwrap().starts_with('T'));
    assert!(!job.has_mapped(AGENT));
    job.process().signal(libc::SIGCONT);
    finish_with_a_correct_capture(job);
}

#[test]
fn a_job_that_is_stopped_and_continued_during_a_capture_is_traced_through_it() {
    require!(Root);
    let job = small_trainer("").start();
    let tracer = start_recording(&job, "--iterations 20");
    job.process().signal(libc::SIGSTOP);
    wait_until_halted(job.pid());
    job.process().signal(libc::SIGCONT);

    assert_eq!(tracer.wait().expect_status(0).trace().whole_steps().len(), 20);
    job.finish();
}

#[test]
fn a_seccomp_filter_that_allows_our_calls_is_no_obstacle() {
    require!(Root);
    let job = small_trainer("--seccomp allow").start();
    Tracer::attach(&job, &format!("--level 2 {ANY_OVERHEAD}"))
        .run()
        .expect_status(0);
    finish_with_a_correct_capture(job);
}

fn assert_seccomp_keeps_the_agent_out(mode: &str) {
    let job = small_trainer(&format!("--seccomp {mode}")).start();
    let threads = proc_entries(job.pid(), "task");
    let outcome = expect_notice(Tracer::attach(&job, "").run(), "no_device_data").expect_message("seccomp");
    assert!(!job.has_mapped(AGENT));
    assert_eq!(proc_entries(job.pid(), "task"), threads);
    Comparison::new(&outcome.trace(), &job.finish()).assert_host_side();
}

#[test]
fn a_seccomp_filter_that_refuses_sockets_leaves_the_host_side() {
    require!(Root);
    assert_seccomp_keeps_the_agent_out("errno");
}

#[test]
fn a_seccomp_filter_that_kills_is_never_provoked() {
    require!(Root);
    assert_seccomp_keeps_the_agent_out("kill");
}

#[test]
fn we_give_way_when_the_job_starts_its_own_mspti_client() {
    require!(Root);
    let job = small_trainer(&format!("--own-mspti-at-step {LATER_STEP}")).start();
    let tracer = start_recording(&job, &format!("--iterations {}", LATER_STEP + 10));
    let trace = expect_notice(tracer.wait(), "gave_way").trace();
    assert!(
        !trace.in_category("kernel").is_empty(),
        "the kernels from before are kept"
    );

    job.wait_for_steps(5);
    assert_eq!(job.process().text(Stream::Stderr), "");
    job.stop();
}

#[test]
#[ignore = "slow tier"]
fn a_flush_that_blocks_for_a_minute_holds_up_neither_the_job_nor_the_tracer() {
    require!(Root, StandInMspti);
    let job = small_trainer("").env("STAND_IN_FLUSH_BLOCK_MS", "60000").start();
    let outcome = Tracer::attach(&job, "--iterations 2")
        .run()
        .expect_status(3)
        .expect_message("MSPTI");
    assert!(!outcome.trace().whole_steps().is_empty());

    assert!(has_agent_thread(&job), "the tracer waited for the flush");
    job.wait_for_steps(20);
    // The agent can turn profiling off only after the flush has returned. The job must be able to end before that.
    job.stop();
}
