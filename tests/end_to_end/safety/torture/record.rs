//! What is recorded of a job at its end, and how that is compared with an untraced run.

use std::fs;

use harness::{Job, Stream};

use super::job_kind::JobKind;
use crate::safety::debuggers::backtrace;
use crate::safety::support::memory_kib;

/// What is left of the agent, of libmspti and of the C library's caches of stacks and arenas.
const SPARE_NATIVE_KIB: usize = 3 << 10;
/// Python also keeps what it has used to compile our code, and torch_npu's profiler its imports.
const SPARE_TORCH_KIB: usize = 48 << 10;

/// What other tools see of a job after npu-trace has left it.
#[derive(Debug)]
pub struct Inspection {
    memory_kib: usize,
    /// What gdb sees, if it is installed.
    debugger: Option<DebuggerView>,
}

/// What gdb makes of a job.
#[derive(Debug, PartialEq)]
struct DebuggerView {
    /// Whether gdb unwinds the main thread up to its start.
    can_unwind: bool,
    /// gdb's warnings about libraries.
    warnings: Vec<String>,
}

impl DebuggerView {
    fn of(job: &Job) -> Self {
        let is_start = |function: &String| ["main", "Py_BytesMain"].contains(&function.as_str());
        // The trainer's checks of registers are assembly, which has no tables for unwinding. So gdb gets several tries.
        for _ in 0..5 {
            let backtrace = backtrace(job.pid());
            if backtrace.functions.iter().any(is_start) {
                return Self {
                    can_unwind: true,
                    warnings: backtrace.warnings,
                };
            }
        }
        Self {
            can_unwind: false,
            warnings: Vec::new(),
        }
    }
}

impl Inspection {
    pub fn of(job: &Job, has_gdb: bool) -> Self {
        let debugger = has_gdb.then(|| DebuggerView::of(job));
        Self {
            memory_kib: memory_kib(job.pid()).saturating_sub(huge_pages_kib(job.pid())),
            debugger,
        }
    }
}

/// The job's lines so far, without their times.
pub fn results_of(job: &Job) -> Vec<String> {
    job.step_lines()
        .iter()
        .map(|line| line.rsplitn(3, ' ').last().unwrap().to_owned())
        .collect()
}

/// Where the kernel uses them unasked, every thread's stack that the C library has cached takes a whole one.
fn huge_pages_kib(pid: u32) -> usize {
    let totals = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
    let size = totals
        .lines()
        .find_map(|line| line.strip_prefix("AnonHugePages:"))
        .unwrap();
    size.trim_end_matches("kB").trim().parse().unwrap()
}

/// What a job computed, and how it ended.
#[derive(Debug)]
pub struct JobRecord {
    pub results: Vec<String>,
    inspection: Inspection,
    status: Option<i32>,
    log: String,
    has_run_exit_handlers: bool,
}

impl JobRecord {
    /// Asks the job to end, and waits for that.
    pub fn at_end_of(job: &Job, inspection: Inspection) -> Self {
        job.process().signal(libc::SIGUSR1);
        let status = job.process().wait().code();
        let has_run_exit_handlers = job.process().text(Stream::Stdout).trim_end().ends_with("exiting");
        Self {
            results: results_of(job),
            inspection,
            status,
            log: job.process().text(Stream::Stderr),
            has_run_exit_handlers,
        }
    }

    pub fn extra_memory_kib(&self, untraced: &Self) -> usize {
        self.inspection
            .memory_kib
            .saturating_sub(untraced.inspection.memory_kib)
    }

    /// Describes each way in which this job differs from an untraced run of the same kind.
    pub fn differences(&self, untraced: &Self, kind: JobKind) -> Vec<String> {
        assert!(untraced.status == Some(0), "{kind:?} fails by itself");
        assert!(untraced.has_run_exit_handlers, "{kind:?} fails by itself");
        assert!(
            untraced
                .inspection
                .debugger
                .as_ref()
                .is_none_or(|view| view.can_unwind),
            "gdb cannot unwind {kind:?}"
        );
        let spare_kib = if kind.has_python() {
            SPARE_TORCH_KIB
        } else {
            SPARE_NATIVE_KIB
        };
        let extra_kib = self.extra_memory_kib(untraced);
        let mut differences = Vec::new();
        if !untraced.results.starts_with(&self.results) {
            differences.push(format!("{kind:?} computed other results"));
        }
        if self.status != untraced.status {
            differences.push(format!("{kind:?} ended with {:?}: {}", self.status, self.log));
        }
        if !self.has_run_exit_handlers {
            differences.push(format!("{kind:?} did not run its exit handlers"));
        }
        if extra_kib > spare_kib {
            differences.push(format!("{kind:?} holds {extra_kib} KiB more"));
        }
        if self.inspection.debugger != untraced.inspection.debugger {
            differences.push(format!("{kind:?} gives gdb {:?}", self.inspection.debugger));
        }
        differences
    }
}
