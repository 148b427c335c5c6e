//! The tools that people turn to after npu-trace work on the job as they did before it.

use std::fs;
use std::process::Command;

use harness::{Job, Process, Stream, Tracer, require, settings};

use super::support::{ANY_OVERHEAD, ENDLESS, small_trainer};

/// What a tool printed.
struct ToolOutput {
    stdout: String,
    stderr: String,
}

/// What gdb says about a process.
pub struct Backtrace {
    /// The functions of the main thread's stack, the innermost first.
    pub functions: Vec<String>,
    /// gdb's warnings about libraries.
    pub warnings: Vec<String>,
}

/// Runs a tool, which must succeed before the harness's time-out.
#[track_caller]
fn run(command: &mut Command) -> ToolOutput {
    let tool = Process::spawn(command);
    assert!(tool.wait().success(), "{}", tool.text(Stream::Stderr));
    ToolOutput {
        stdout: tool.text(Stream::Stdout),
        stderr: tool.text(Stream::Stderr),
    }
}

fn gdb() -> Command {
    let mut gdb = Command::new("gdb");
    gdb.args(["-q", "-nx", "-batch", "-iex", "set debuginfod enabled off"]);
    gdb
}

/// Attaches gdb to the process, and reads the stack of its main thread.
#[track_caller]
pub fn backtrace(pid: u32) -> Backtrace {
    let output = run(gdb().args(["-p", &pid.to_string(), "-ex", "bt"]));
    let warnings = output
        .stderr
        .lines()
        .filter(|line| line.to_lowercase().contains("librar"));
    Backtrace {
        functions: functions_in(&output.stdout),
        warnings: warnings.map(Into::into).collect(),
    }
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
    let pid = job.pid().to_string();
    let core = job.directory().join("core");
    let profile = job.directory().join("perf");
    let warnings_before = backtrace(job.pid()).warnings;
    Tracer::attach(&job, "").run().expect_status(0);

    let Backtrace { functions, warnings } = backtrace(job.pid());
    assert_eq!(functions.last().map(String::as_str), Some("main"));
    assert_eq!(warnings, warnings_before);

    run(gdb().args(["-p", &pid, "-ex", &format!("gcore {}", core.display())]));
    let text = run(gdb().args(["-ex", "bt"]).arg(job.stand_in().trainer()).arg(&core)).stdout;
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
    let report = run(Command::new("perf")
        .args(["report", "--stdio", "--input"])
        .arg(&profile))
    .stdout;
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
    for tracer in &tracers {
        tracer.wait_for("recording");
    }
    job.wait_until_steps(2 * 100);
    for tracer in tracers {
        tracer.signal(libc::SIGINT);
        tracer.wait().expect_status(3);
    }

    let functions = backtrace(waiting_rank).functions;
    assert!(
        functions
            .iter()
            .any(|function| function.starts_with("aclrtSynchronize")),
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
    let stacks = run(Command::new(py_spy).args(["dump", "--pid", &job.pid().to_string()])).stdout;
    assert!(stacks.contains("main (torch_job.py"), "{stacks}");
    let functions = backtrace(job.pid()).functions;
    assert!(
        functions.iter().any(|function| function == "Py_BytesMain"),
        "{functions:?}"
    );
    job.finish();
}
