//! A tracer that dies, stalls or falls behind costs only data.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use harness::{Comparison, Job, Process, Trace, Tracer, require, scratch_directory, settings, wait_until};

use super::support::{
    AGENT, ANY_OVERHEAD, ENDLESS, expect_notice, finish_with_a_correct_capture, is_profiling, maps, patch,
    small_trainer, start_recording, wait_until_agent_is_idle, wait_until_halted,
};

#[test]
fn the_steps_written_before_a_kill_open_and_are_true() {
    require!(Root);
    let job = small_trainer("").start();
    let tracer = start_recording(&job, &format!("{ENDLESS} -o job.pftrace"));
    let partial = tracer.directory().join("job.pftrace.partial");
    let size = || fs::metadata(&partial).unwrap().len();
    for _ in 0..2 {
        let before = size();
        wait_until("more is written", || (size() > before).then_some(()));
    }
    tracer.signal(libc::SIGKILL);
    let outcome = tracer.wait();
    assert_eq!(outcome.files(), [&*partial]);

    let trace = Trace::load(&partial);
    assert!(!trace.is_complete());
    wait_until_agent_is_idle(&job);
    Comparison::new(&trace, &job.truth()).assert_everything();
    finish_with_a_correct_capture(job);
}

#[test]
fn the_agent_stops_profiling_by_itself_when_its_tracer_stays_stopped() {
    require!(Root);
    let job = small_trainer("").start();
    let tracer = start_recording(&job, ENDLESS);
    assert!(is_profiling(&job));
    tracer.signal(libc::SIGSTOP);
    wait_until("profiling is off", || (!is_profiling(&job)).then_some(()));
    Tracer::attach(&job, "").run().expect_status(0);

    tracer.signal(libc::SIGCONT);
    tracer.wait_for("warning");
    tracer.signal(libc::SIGINT);
    assert!(!tracer.wait().expect_status(3).trace().whole_steps().is_empty());
    job.finish();
}

#[test]
fn a_tracer_that_cannot_keep_up_loses_counted_events_and_the_job_does_not_wait() {
    require!(Root);
    let job = Job::trainer("--host-bound --kernels 2000")
        .env("STAND_IN_TRUTH", "/dev/null")
        .start();
    let tracer = start_recording(&job, &format!("{ENDLESS} --level 2 --json {ANY_OVERHEAD}"));
    tracer.signal(libc::SIGSTOP);
    wait_until_halted(tracer.process().pid());
    // Each kernel gives several hits, so these are more than any buffer holds.
    for _ in 0..10 {
        job.wait_for_steps(6);
    }
    tracer.signal(libc::SIGCONT);
    job.wait_for_steps(2);
    tracer.signal(libc::SIGINT);

    let summary = tracer.wait().expect_status(3).json();
    let notices = summary["notices"].as_array().unwrap();
    assert!(
        notices.iter().any(|notice| notice["kind"] == "events_lost"),
        "{notices:?}"
    );
    let lost = summary["lost"].as_object().unwrap();
    assert!(lost.values().any(|count| count.as_u64() > Some(0)), "{summary}");
    Tracer::attach(&job, ANY_OVERHEAD).run().expect_status(0);
    job.stop();
}

#[test]
fn the_size_limit_is_kept_to_within_a_step() {
    require!(Root);
    const LIMIT: u64 = 32 << 10;
    let job = small_trainer("").start();
    let outcome = Tracer::attach(&job, &format!("{ENDLESS} --max-size {LIMIT}")).run();
    let outcome = expect_notice(outcome, "size_limit");

    let size = fs::metadata(outcome.file()).unwrap().len();
    assert!((LIMIT / 2..LIMIT * 3 / 2).contains(&size), "{size} bytes");
    finish_with_a_correct_capture(job);
}

#[test]
fn an_agent_of_another_build_is_left_alone_and_works_in_turn_with_ours() {
    require!(Root);
    let directory = scratch_directory();
    let other_build = directory.path().join("npu-trace");
    // A process that another test forks meanwhile would inherit a descriptor open for writing, and so forbid `exec`.
    let draft = directory.path().join("draft");
    fs::copy(settings::tracer(), &draft).unwrap();
    patch(&draft, "rustc version", "RUSTC VERSION");
    Process::output_of(Command::new("cp").arg(draft).arg(&other_build));

    let job = small_trainer("").start();
    let other = |arguments| {
        Tracer::new(&format!("attach --pid {} {arguments}", job.pid())).with_binary(other_build.clone())
    };
    let first = other(ENDLESS).start();
    first.wait_for("recording");
    expect_notice(Tracer::attach(&job, "").run(), "no_device_data");
    first.signal(libc::SIGINT);
    let interrupted = first.wait().expect_status(3).trace();
    let device_notices = interrupted
        .notice_kinds()
        .into_iter()
        .filter(|kind| kind.contains("device"))
        .count();
    assert_eq!(device_notices, 0);

    let our_trace = Tracer::attach(&job, "").run().expect_status(0).trace();
    let other_trace = other("").run().expect_status(0).trace();
    let maps = maps(job.pid());
    let agents: BTreeSet<_> = maps.split(' ').filter(|word| word.contains(AGENT)).collect();
    assert_eq!(agents.len(), 2, "{agents:?}");
    let truth = job.finish();
    for trace in [interrupted, our_trace, other_trace] {
        Comparison::new(&trace, &truth).assert_kernels();
    }
}
