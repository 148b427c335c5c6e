//! What these tests share: a small job, views of it through `/proc`, and the proof that it came to no harm.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use harness::{Comparison, Job, JobBuilder, Outcome, RunningTracer, StandIn, Tracer, settings, wait_until};

/// The program that puts a job into a container, or takes BPF from a tracer.
pub const CONFINE: &str = env!("CARGO_BIN_EXE_confine");
/// How the agent shows in a job's maps.
pub const AGENT: &str = "npu-trace-agent";
/// For dense jobs and deep levels, where no probe is to be dropped for what it costs.
pub const ANY_OVERHEAD: &str = "--overhead-budget 100%";
/// A window that is longer than any test.
pub const ENDLESS: &str = "--iterations 100000";

/// A native trainer with short steps.
pub fn small_trainer(arguments: &str) -> JobBuilder {
    Job::trainer(&format!(
        "--step-ms {} --kernels 20 {arguments}",
        50 * settings::time_scale()
    ))
}

/// One of the further builds of the stand-in, such as `generation-A`.
#[track_caller]
pub fn variant(name: &str) -> StandIn {
    let root = settings::stand_in().join("variants").join(name);
    assert!(
        root.exists(),
        "there is no {}: `cargo xtask test` builds it",
        root.display()
    );
    StandIn::at(root)
}

/// Attaches to the job, and returns once the tracer records.
#[track_caller]
pub fn start_recording(job: &Job, arguments: &str) -> RunningTracer {
    let tracer = Tracer::attach(job, arguments).start();
    tracer.wait_for("recording");
    tracer
}

/// Asserts that a further capture is complete and correct, and that the job then ends well.
#[track_caller]
pub fn finish_with_a_correct_capture(job: Job) {
    let trace = Tracer::attach(&job, "").run().expect_status(0).trace();
    Comparison::new(&trace, &job.finish()).assert_everything();
}

/// Asserts that the trace is written but incomplete, with a notice of this kind.
#[track_caller]
pub fn expect_notice(outcome: Outcome, kind: &str) -> Outcome {
    let outcome = outcome.expect_status(3);
    let trace = outcome.trace();
    assert!(
        trace.notice_kinds().contains(&kind),
        "no {kind} in {:?}:\n{}",
        trace.notice_kinds(),
        outcome.stderr
    );
    outcome
}

/// A field of a task's `status` file, unless the task is gone.
pub fn status_field(task: u32, name: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{task}/status")).ok()?;
    let value = |line: &str| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned());
    String::from_utf8_lossy(&status).lines().find_map(value)
}

/// The resident memory of a process that is not backed by a file.
pub fn memory_kib(pid: u32) -> usize {
    let kib = |name| {
        status_field(pid, name)
            .unwrap()
            .trim_end_matches(" kB")
            .parse::<usize>()
            .unwrap()
    };
    kib("RssAnon") + kib("RssShmem")
}

/// The numbered entries of one of a process's folders: `task` or `fd`.
pub fn proc_entries(pid: u32, folder: &str) -> Vec<u32> {
    let entries = fs::read_dir(format!("/proc/{pid}/{folder}")).expect("the process is running");
    entries
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .collect()
}

/// The text of a process's `maps` file.
pub fn maps(pid: u32) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/maps")).expect("the process is running")).into()
}

/// Whether any thread of the process is under ptrace.
pub fn is_ptraced(pid: u32) -> bool {
    proc_entries(pid, "task")
        .into_iter()
        .any(|tid| status_field(tid, "TracerPid").is_some_and(|tracer_pid| tracer_pid != "0"))
}

/// Waits until the process has stopped or ended.
#[track_caller]
pub fn wait_until_halted(pid: u32) {
    let is_halted = || status_field(pid, "State").is_none_or(|state| state.starts_with(['T', 'Z']));
    wait_until("the process has stopped", || is_halted().then_some(()));
}

/// Whether profiling is on in the job. This finds only the last switch in the truth log, which is far cheaper
/// than parsing it all.
pub fn is_profiling(job: &Job) -> bool {
    let log = fs::read_to_string(format!("/proc/{}/cwd/truth.jsonl", job.pid())).expect("the job is running");
    log.rfind(r#""on":"#)
        .is_some_and(|offset| log[offset..].starts_with(r#""on":true"#))
}

/// Whether a thread of the agent runs in the job.
pub fn has_agent_thread(job: &Job) -> bool {
    let is_agent = |tid| status_field(tid, "Name").is_some_and(|name| name == "npu-trace");
    proc_entries(job.pid(), "task").into_iter().any(is_agent)
}

/// Waits until the agent has no thread, and profiling is off.
#[track_caller]
pub fn wait_until_agent_is_idle(job: &Job) {
    wait_until("the agent's threads have ended and profiling is off", || {
        (!has_agent_thread(job) && !is_profiling(job)).then_some(())
    });
}

/// Replaces every `old` in a file with `new`, which is as long.
#[track_caller]
pub fn patch(file: &Path, old: &str, new: &str) {
    let mut bytes = fs::read(file).unwrap();
    let offsets: Vec<usize> = (0..bytes.len())
        .filter(|&offset| bytes[offset..].starts_with(old.as_bytes()))
        .collect();
    assert!(!offsets.is_empty(), "{} does not contain {old:?}", file.display());
    for offset in offsets {
        bytes[offset..offset + old.len()].copy_from_slice(new.as_bytes());
    }
    fs::write(file, bytes).unwrap();
}

/// Prints measurements even when the test passes.
pub fn print_always(text: &str) {
    let _ = writeln!(io::stderr(), "\n{text}");
}
