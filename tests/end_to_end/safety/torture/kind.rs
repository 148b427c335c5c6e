//! The jobs of the torture run, and what can be seen of one at its end.

use std::fs;

use harness::{Job, JobBuilder, Stream, settings};

use crate::safety::debuggers::backtrace;
use crate::safety::support::memory_kib;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Kind {
    Native(&'static str),
    /// With a switch of the stand-in's that makes the device's records fail.
    BadDevice(&'static str, &'static str),
    Torch(&'static str),
}

pub const NATIVE: [Kind; 10] = [
    Kind::Native("--signals --busy-threads 1"),
    Kind::Native("--signals --fork-every 1 --throw"),
    Kind::Native("--signals --poll --busy-threads 1"),
    Kind::Native("--fork-every 2 --setuid-every 1 --markers"),
    Kind::Native("--signals --no-idle-thread --all-collectives"),
    Kind::Native("--signals --fork-every 3 --setuid-every 2 --throw --seccomp allow"),
    Kind::Native("--graph --collective-kernels --fork-every 2"),
    Kind::Native("--accumulate 2 --optimizers 2 --markers --variable-all-to-all --all-collectives"),
    Kind::BadDevice("STAND_IN_BUSY_CHANNEL", "1"),
    Kind::BadDevice("STAND_IN_LOSE_KERNEL_EVERY", "7"),
];
/// Under emulation, the storm of signals leaves a job hardly any time to make steps.
pub const EMULATED: [Kind; 2] = [NATIVE[3], Kind::Native("--no-idle-thread --throw")];
pub const TORCH: [Kind; 4] = [
    Kind::Torch("--all-reduce --throw"),
    Kind::Torch("--workers 1"),
    Kind::Torch("--ddp --accumulate 2"),
    Kind::Torch("--compile model"),
];

/// What is left of the agent, of libmspti and of the C library's caches of stacks and arenas.
const SPARE_NATIVE_KIB: usize = 3 << 10;
/// Python also keeps what it has used to compile our code, and torch_npu's profiler its imports.
const SPARE_TORCH_KIB: usize = 48 << 10;

impl Kind {
    pub fn job(self) -> JobBuilder {
        let step_ms = 10 * settings::time_scale().pow(2);
        let trainer = |arguments: &str| Job::trainer(&format!("--step-ms {step_ms} --kernels 8 {arguments}"));
        let job = match self {
            Self::Native(arguments) => trainer(arguments),
            Self::BadDevice(switch, value) => trainer("--fork-every 2").env(switch, value),
            Self::Torch(arguments) => Job::torch(&format!("--step-ms 5 {arguments}")).with_cann_environment(),
        };
        // One of its oldest exit handlers then prints a line.
        job.env("STAND_IN_SLOW_EXIT_MS", "1")
    }

    pub fn has_python(self) -> bool {
        matches!(self, Self::Torch(_))
    }

    pub fn has_seccomp_filter(self) -> bool {
        matches!(self, Self::Native(arguments) if arguments.contains("--seccomp"))
    }

    pub fn has_good_device(self) -> bool {
        !matches!(self, Self::BadDevice(..))
    }
}

/// How a job looks to those who come after npu-trace.
#[derive(Debug)]
pub struct Checkup {
    memory_kib: usize,
    /// Whether gdb unwinds the main thread up to its start, and what it says against the libraries.
    debugger: Option<(bool, Vec<String>)>,
}

impl Checkup {
    pub fn of(job: &Job, has_gdb: bool) -> Self {
        let is_start = |function: &String| ["main", "Py_BytesMain"].contains(&function.as_str());
        // The trainer's checks of registers are assembly, which has no tables for unwinding.
        let unwinds = || {
            (0..5)
                .map(|_| backtrace(job.pid()))
                .find(|(functions, _)| functions.iter().any(is_start))
        };
        let debugger =
            has_gdb.then(|| unwinds().map_or((false, Vec::new()), |(_, warnings)| (true, warnings)));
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
    let figure = totals
        .lines()
        .find_map(|line| line.strip_prefix("AnonHugePages:"))
        .unwrap();
    figure.trim_end_matches("kB").trim().parse().unwrap()
}

/// A job from its start to its end.
#[derive(Debug)]
pub struct Record {
    pub results: Vec<String>,
    checkup: Checkup,
    status: Option<i32>,
    log: String,
    has_run_exit_handlers: bool,
}

impl Record {
    /// Asks the job to end, and waits for that.
    pub fn at_end_of(job: &Job, checkup: Checkup) -> Self {
        job.process().signal(libc::SIGUSR1);
        let status = job.process().wait().code();
        let has_run_exit_handlers = job.process().text(Stream::Stdout).trim_end().ends_with("exiting");
        Self {
            results: results_of(job),
            checkup,
            status,
            log: job.process().text(Stream::Stderr),
            has_run_exit_handlers,
        }
    }

    pub fn extra_memory_kib(&self, untraced: &Self) -> usize {
        self.checkup
            .memory_kib
            .saturating_sub(untraced.checkup.memory_kib)
    }

    pub fn differences(&self, untraced: &Self, kind: Kind) -> Vec<String> {
        assert!(
            untraced.status == Some(0) && untraced.has_run_exit_handlers,
            "{kind:?} fails by itself"
        );
        assert!(
            untraced.checkup.debugger.as_ref().is_none_or(|it| it.0),
            "gdb cannot unwind {kind:?}"
        );
        let spare_kib = if kind.has_python() {
            SPARE_TORCH_KIB
        } else {
            SPARE_NATIVE_KIB
        };
        let extra_kib = self.extra_memory_kib(untraced);
        let checks = [
            (
                untraced.results.starts_with(&self.results),
                "computed other results".into(),
            ),
            (
                self.status == untraced.status,
                format!("ended with {:?}: {}", self.status, self.log),
            ),
            (self.has_run_exit_handlers, "did not run its exit handlers".into()),
            (extra_kib <= spare_kib, format!("holds {extra_kib} KiB more")),
            (
                self.checkup.debugger == untraced.checkup.debugger,
                format!("gives gdb {:?}", self.checkup.debugger),
            ),
        ];
        checks
            .into_iter()
            .filter(|(holds, _)| !holds)
            .map(|(_, what)| format!("{kind:?} {what}"))
            .collect()
    }
}
