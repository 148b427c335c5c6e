//! The tools that people turn to after npu-trace work on the job as they did before it.

use std::fs;
use std::process::Command;

use harness::{Job, Process, Stream, Tracer, require, settings};

use super::support::{ANY_OVERHEAD, ENDLESS, small_trainer};

/// Ends within the harness's patience, or fails the test. Returns what it printed, and its warnings.
#[track_caller]
fn run(command: &mut Command) -> (String, String) {
    let tool = Process::spawn(command);
    assert!(tool.wait().success(), "{}", tool.text(Stream::Stderr));
    (tool.text(Stream::Stdout), tool.text(Stream::Stderr))
}

fn gdb() -> Command {
    let mut gdb = Command::new("gdb");
    gdb.args(["-q", "-nx", "-batch", "-iex", "set debuginfod enabled off"]);
    gdb
}

/// The functions of the main thread's stack, the innermost first, and gdb's complaints about libraries.
#[track_caller]
pub fn backtrace(pid: u32) -> (Vec<String>, Vec<String>) {
    let (text, warnings) = run(gdb().args(["-p", &pid.to_string(), "-ex", "bt"]));
    let warnings = warnings
        .lines()
        .filter(|line| line.to_lowercase().contains("librar"));
    (functions_in(&text), warnings.map(Into::into).collect())
}

fn functions_in(backtrace: &str) -> Vec<String> {
    let function = |frame: &str| Some(frame.split_once(" (")?.0.rsplit(' ').next()?.to_owned());
    backtrace
        .lines()
        .filter(|line| line.starts_with('#'))
        .filter_map(function)
        .collect()
}

#[test]
fn gdb_perf_and_a_core_dump_work_after_a_capture() {
    require!(Root, Program("gdb"), Program("perf"));
    let job = small_trainer("--busy-threads 1").start();
    let (pid, core, profile) = (
        job.pid().to_string(),
        job.directory().join("core"),
        job.directory().join("perf"),
    );
    let (_, warnings_before) = backtrace(job.pid());
    Tracer::attach(&job, "").run().expect_status(0);

    let (functions, warnings) = backtrace(job.pid());
    assert_eq!(
        (functions.last().map(String::as_str), warnings),
        (Some("main"), warnings_before)
    );

    run(gdb().args(["-p", &pid, "-ex", &format!("gcore {}", core.display())]));
    let (text, _) = run(gdb().args(["-ex", "bt"]).arg(job.stand_in().trainer()).arg(&core));
    assert_eq!(
        functions_in(&text).last().map(String::as_str),
        Some("main"),
        "{text}"
    );
    fs::remove_file(core).unwrap();

    let record = [
        "record",
        "--no-buildid-cache",
        "--event",
        "cpu-clock",
        "--pid",
        &pid,
        "--output",
    ];
    run(Command::new("perf")
        .args(record)
        .arg(&profile)
        .args(["sleep", "0.3"]));
    let (report, _) = run(Command::new("perf")
        .args(["report", "--stdio", "--input"])
        .arg(&profile));
    assert!(report.contains("trainer"), "{report}");
    job.finish();
}

#[test]
fn gdb_sees_the_whole_stack_of_a_job_that_hung_while_it_was_traced() {
    require!(Root, Program("gdb"));
    let job = small_trainer("--ranks 2 --hang-rank 1 --hang-at-step 100").start();
    let waiting_rank = job.pid_of_rank(0);
    let tracers = [0, 2]
        .map(|level| Tracer::attach(&job, &format!("{ENDLESS} --level {level} {ANY_OVERHEAD}")).start());
    tracers.iter().for_each(|tracer| tracer.wait_for("recording"));
    job.wait_until_steps(2 * 100);
    for tracer in tracers {
        tracer.signal(libc::SIGINT);
        tracer.wait().expect_status(3);
    }

    let (functions, _) = backtrace(waiting_rank);
    assert!(
        functions.iter().any(|it| it.starts_with("aclrtSynchronize")),
        "{functions:?}"
    );
    assert_eq!(
        functions.last().map(String::as_str),
        Some("main"),
        "{functions:?}"
    );
}

#[test]
fn py_spy_and_gdb_work_on_real_torch_after_python_has_run_in_it() {
    require!(Root, Torch, PySpy, Program("gdb"));
    let job = Job::torch("--step-ms 20").start();
    Tracer::attach(&job, "--record-shapes").run().expect_status(0);

    let py_spy = settings::tool("py-spy/bin/py-spy");
    let (stacks, _) = run(Command::new(py_spy).args(["dump", "--pid", &job.pid().to_string()]));
    assert!(stacks.contains("main (torch_job.py"), "{stacks}");
    let (functions, _) = backtrace(job.pid());
    assert!(functions.iter().any(|it| it == "Py_BytesMain"), "{functions:?}");
    job.finish();
}
