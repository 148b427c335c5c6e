//! The logs of a job that runs: `monitor` reads them when a rank dies, and `hang` when all ranks wait.

use std::fs;
use std::io::Write;

use harness::{Job, Trace, Tracer, require};
use serde_json::{Value, json};

use super::{cann_line, set_up_line, verdict};
use crate::hang::{await_hang, hang_result};
use crate::monitor::flight::{dump_file, read_json};
use crate::monitor::{await_intervals, events, monitor};
use crate::support::LIGHT;

fn job_with_logs(arguments: &str) -> Job {
    let job = Job::trainer(&format!("--ranks 4 {LIGHT} {arguments}"))
        .env("ASCEND_PROCESS_LOG_PATH", "logs")
        .start();
    fs::create_dir_all(job.directory().join("logs/run/plog")).unwrap();
    for rank in 0..4 {
        append(&job, rank, &set_up_line(rank, 4, job.pid_of_rank(rank)));
    }
    job
}

fn append(job: &Job, rank: u32, line: &str) {
    let path = format!(
        "logs/run/plog/plog-{}_20260101000000000.log",
        job.pid_of_rank(rank)
    );
    let file = fs::File::options()
        .create(true)
        .append(true)
        .open(job.directory().join(path));
    file.unwrap().write_all(line.as_bytes()).unwrap();
}

fn log(job: &Job, rank: u32, level: &str, message: &str) {
    append(job, rank, &cann_line(level, job.pid_of_rank(rank), message));
}

/// Kills rank 2 under a monitor with no options, after it has logged this error. Returns what the dump says.
fn postmortem_in_dump(error: Option<&str>) -> Value {
    let job = job_with_logs("");
    let running = monitor(&job, "").start();
    await_intervals(&running, 2);
    if let Some(error) = error {
        log(&job, 2, "ERROR", error);
    }
    // SAFETY: kill takes no pointers, and the pid is that of a rank of our own job.
    unsafe { libc::kill(job.pid_of_rank(2) as i32, libc::SIGKILL) };

    let dump = crate::monitor::await_output(&running, |text| events(text, "dump").pop());
    assert_eq!(dump["reason"], "death");
    assert!(
        !Trace::load(&dump_file(&running, &dump, ".pftrace"))
            .whole_steps()
            .is_empty()
    );
    let postmortem = read_json(dump_file(&running, &dump, ".json"))["postmortem"].clone();
    assert_eq!(events(&running.wait().stdout, "dump").len(), 1);
    postmortem
}

#[test]
fn a_monitor_writes_the_last_steps_and_the_verdict_when_a_rank_dies() {
    require!(Root);
    assert_eq!(verdict(&postmortem_in_dump(None)), "found signal [2]");
    let with_error = postmortem_in_dump(Some("ErrCode=507054, desc=[x]"));
    assert_eq!(verdict(&with_error), "found device_memory_error [2]");
    assert_eq!(with_error["evidence"][0]["line"], 2);
}

#[test]
fn a_monitor_writes_nothing_when_a_job_ends_well() {
    require!(Root);
    let job = job_with_logs("");
    let running = Tracer::on(job.pid(), "monitor", "--json --report-interval-s 0.5").start();
    await_intervals(&running, 1);
    log(&job, 1, "ERROR", "an error that every job has");
    job.stop();

    assert_eq!(running.wait().expect_status(0).files().len(), 0);
}

#[test]
fn hang_names_the_rank_elsewhere_whose_heartbeat_is_lost() {
    require!(Root);
    let job = job_with_logs("--hang-rank 3");
    await_hang(&job, 4);
    assert_eq!(hang_result(&job, "--ranks 0,1")["reason"], "elsewhere");

    let lost =
        "local rank [10.77.0.1/0]: crimer rank [10.77.0.2/1] status[LOST] by informer rank [10.77.0.2/0]";
    log(&job, 0, "INFO", lost);
    let result = hang_result(&job, "--ranks 0,1");

    assert_eq!(
        (&result["verdict"], &result["reason"]),
        (&json!("hung"), &json!("logged_fault")),
        "{result}"
    );
    assert_eq!(result["culprits"], json!([3]));
}
