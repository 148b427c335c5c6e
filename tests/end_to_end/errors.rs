//! What the user is told when nothing can be traced or written, and whose the file is when it can.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use harness::{Comparison, Job, Outcome, Process, Trace, Tracer, require, scratch_directory, settings};

use crate::support::light_trainer;

/// A pid above the highest that Linux can give.
const UNUSED_PID: u32 = 5_000_000;

#[test]
fn wrong_usage_has_status_2() {
    Tracer::new("attach")
        .run()
        .expect_status(2)
        .expect_message("--pid");
    for arguments in [
        "--iterations 2 --duration 1s",
        "--iterations 0",
        "--level 3",
        "--duration soon",
    ] {
        let option = arguments.split(' ').next().unwrap();
        Tracer::attach_to(UNUSED_PID, arguments)
            .run()
            .expect_status(2)
            .expect_message(option);
    }
}

#[test]
fn a_pid_that_does_not_exist_is_named() {
    let outcome = Tracer::attach_to(UNUSED_PID, "").run().expect_status(1);
    let outcome = outcome.expect_message(&format!("there is no process {UNUSED_PID}"));
    assert!(outcome.files().is_empty());
}

#[test]
fn a_user_who_is_not_root_is_told_to_use_sudo() {
    require!(Root, Program("setpriv"));
    let job = light_trainer("").start();
    let directory = scratch_directory();
    let readable = directory.path().join("npu-trace");
    Process::output_of(Command::new("cp").arg(settings::tracer()).arg(&readable));
    let tracer = Tracer::new(&format!("attach --pid {}", job.pid())).with_binary(readable);
    let outcome = tracer
        .under(&["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"])
        .run();

    outcome
        .expect_status(1)
        .expect_message(&format!("sudo npu-trace attach --pid {}", job.pid()));
    job.finish();
}

#[test]
fn a_process_with_nothing_to_trace_is_left_alone() {
    require!(Root);
    let bystander = Process::spawn(Command::new("sleep").arg("1000"));
    let outcome = Tracer::attach_to(bystander.pid(), "").run().expect_status(1);

    let outcome = outcome
        .expect_message("nothing to trace")
        .expect_message("(sleep)");
    assert!(outcome.files().is_empty());
    assert!(bystander.status().is_none());
}

#[test]
fn a_shell_that_started_the_trainer_stands_for_it() {
    require!(Root);
    let job = light_trainer("")
        .under(&["sh", "-c", "trap : USR1; \"$@\"; exit", "sh"])
        .start();
    let trainer = job.pid_of_rank(0);
    let outcome = Tracer::attach(&job, "").run();
    Process::output_of(Command::new("sh").arg("-c").arg(format!("kill -USR1 {trainer}")));
    job.wait();

    let outcome = outcome
        .expect_status(0)
        .expect_message(&format!("Attached to pid {trainer}"));
    assert_eq!(outcome.trace().step_numbers(), [1]);
}

#[test]
fn an_output_that_cannot_be_written_is_found_before_the_job_is_touched() {
    require!(Root);
    let job = light_trainer("").start();
    for path in ["absent/trace.pftrace", "/proc/trace.pftrace"] {
        let outcome = Tracer::attach(&job, &format!("--output {path}"))
            .run()
            .expect_status(1);
        let outcome = outcome
            .expect_message(&format!("cannot write {path}"))
            .expect_message("-o");
        assert!(!outcome.stderr.contains("Attached"));
    }

    assert!(!job.has_agent());
    assert!(job.finish().profiling.is_empty());
}

/// Traces onto a disk of 32 KiB that only the tracer sees, and copies the traces from it afterwards.
fn attach_with_small_disk(job: &Job, bytes_taken: u32) -> Outcome {
    let script = format!(
        "mkdir disk && mount -t tmpfs -o size=32k tmpfs disk && head -c {bytes_taken} /dev/zero > disk/other || exit 99
         \"$@\"; status=$?; cp -R disk/. .; exit $status"
    );
    let tracer = Tracer::attach(job, "--iterations 100000 --output disk/job.pftrace");
    tracer
        .under(&["unshare", "--mount", "sh", "-c", &script, "sh"])
        .run()
}

#[test]
fn a_disk_that_is_full_is_found_before_the_job_is_touched() {
    require!(Root, Program("unshare"));
    let job = light_trainer("").start();
    let outcome = attach_with_small_disk(&job, 32 << 10)
        .expect_status(1)
        .expect_message("the disk is full");

    assert!(outcome.files().is_empty());
    assert!(!job.has_agent());
    job.finish();
}

#[test]
fn a_disk_that_fills_up_keeps_the_steps_that_reached_it() {
    require!(Root, Program("unshare"));
    let job = light_trainer("").start();
    let outcome = attach_with_small_disk(&job, 0)
        .expect_status(3)
        .expect_message("the disk is full");
    let truth = job.finish();

    assert!(outcome.stdout.contains("job.pftrace.partial"));
    let trace = Trace::load(&outcome.directory().join("job.pftrace.partial"));
    assert!(!trace.is_complete());
    Comparison::new(&trace, &truth).assert_kernels();
}

#[test]
fn under_sudo_the_trace_belongs_to_the_calling_user() {
    require!(Root);
    let job = light_trainer("").start();
    let outcome = Tracer::attach(&job, "")
        .env("SUDO_UID", "1234")
        .env("SUDO_GID", "567")
        .run()
        .expect_status(0);
    job.finish();

    let metadata = fs::metadata(outcome.file()).unwrap();
    assert_eq!(metadata.uid(), 1234);
    assert_eq!(metadata.gid(), 567);
}
