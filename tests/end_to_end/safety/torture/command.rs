//! Every command and option that touches a running job.

use harness::{Job, Random, Tracer};

use super::job_kind::JobKind;
use crate::safety::support::CONFINE;

const WITHOUT_BPF: &str = "(without BPF) ";
const SYMBOLS: &str = "[[probe]]\nlibrary = \"libc.so\"\nsymbol = \"getpid\"\n";

const FOR_ANY_JOB: [&str; 24] = [
    "attach --iterations 3",
    "attach --iterations 3",
    "attach --iterations 3",
    "attach --iterations 3 --level 1",
    "attach --iterations 3 --level 2",
    "attach --start-step 4 --iterations 2",
    "attach --duration 60ms",
    "attach --iterations 3 --with-stack --with-native-stack --sample-rate 500",
    "attach --iterations 3 --host-sys cpu,mem,disk,network,osrt --npu-sys --sys-io --sys-interconnection",
    "attach --iterations 3 --step-marker backward",
    "attach --iterations 3 --step-marker libruntime.so:rtStreamSynchronize --timeout 1s",
    "attach --iterations 3 --symbols symbols.toml --overhead-budget 0.01%",
    "attach --iterations 3 --activities CPU --msprof-tx",
    "attach --iterations 3 --mstx-domain-include communication",
    "attach --iterations 3 --no-agent --level 1",
    "(without BPF) attach --iterations 3",
    "monitor --duration 400ms",
    "monitor --duration 400ms --mspti-activity-kind Marker,Kernel,API,Hccl,Memory,MemSet,MemCpy,Communication",
    "monitor --duration 400ms --on-slow-step 1ms --on-hang 1s --dump-dir dumps",
    "monitor --duration 400ms --no-agent",
    "(without BPF) monitor --duration 400ms",
    "hang --threads",
    "doctor",
    "doctor --capture",
];
const FOR_PYTHON: [&str; 12] = [
    "attach --iterations 3 --with-flops --with-modules",
    "attach --iterations 3 --profile-memory --record-shapes",
    "attach --iterations 3 --step-marker py:Job.train",
    "attach --iterations 3 --l2-cache",
    "attach --iterations 3 --aic-metrics PipeUtilization --op-attr",
    "attach --at-step 1000000 --timeout 1s",
    "attach --iterations 3 --with-stack --gc-detect-threshold 1",
    "tensors --iterations 3",
    "tensors --iterations 3 --grads --micro-batches --weights --optimizer",
    "tensors --iterations 3 --activations --linear --save-inputs inputs",
    "tensors --iterations 3 --collectives --stack-info --print-struct",
    "tensors --duration 1s --interval 2 --alert turbulence=0.5",
];

/// A server's steps are found by our Python in it, whatever the command.
const FOR_SERVER: [&str; 6] = [
    "attach",
    "attach --iterations 30",
    "attach --iterations 3 --with-flops --with-modules --profile-memory",
    "attach --iterations 3 --l2-cache",
    "monitor --duration 1500ms",
    "monitor --duration 1500ms --on-slow-step 1.1x --on-hang 1s --dump-dir dumps",
];

/// One command line of npu-trace, without the job's pid.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct TracerCommand {
    line: &'static str,
}

impl TracerCommand {
    pub fn all() -> impl Iterator<Item = Self> {
        FOR_ANY_JOB
            .into_iter()
            .chain(FOR_PYTHON)
            .map(|line| Self { line })
    }

    /// The commands that only a server gets.
    pub fn for_server() -> impl Iterator<Item = Self> {
        FOR_SERVER.into_iter().map(|line| Self { line })
    }

    /// Chooses a random command that suits this kind of job.
    pub fn choose(random: &mut Random, kind: JobKind) -> Self {
        let needs_python = kind.has_python() && random.below(3) > 0;
        let line = if needs_python && kind == JobKind::Server {
            random.pick(&FOR_SERVER)
        } else if needs_python {
            random.pick(&FOR_PYTHON)
        } else {
            random.pick(&FOR_ANY_JOB)
        };
        // A server has no backward pass, so the capture would rightly wait for one.
        let line = if kind == JobKind::Server {
            line.trim_end_matches(" --step-marker backward")
        } else {
            line
        };
        // The capability that BPF takes is also the one that reads a filter, and without it such a job is refused.
        let line = if kind.has_seccomp_filter() {
            line.trim_start_matches(WITHOUT_BPF)
        } else {
            line
        };
        Self { line }
    }

    /// Whether status 1 can be its right answer: it may time out before its window, or find fault with the device.
    pub fn may_fail(self) -> bool {
        self.line.contains("--timeout") || self.line == "doctor --capture"
    }

    fn name_and_arguments(self) -> (&'static str, &'static str) {
        let line = self.line.trim_start_matches(WITHOUT_BPF);
        line.split_once(' ').unwrap_or((line, ""))
    }

    pub fn name(self) -> &'static str {
        let (name, _) = self.name_and_arguments();
        name
    }

    /// Whether it goes through every phase of a capture, and prints each.
    pub fn has_phases(self) -> bool {
        self.line.starts_with("attach --iterations")
            && !["--no-agent", "--timeout"]
                .iter()
                .any(|option| self.line.contains(option))
    }

    pub fn tracer(self, job: &Job) -> Tracer {
        let (name, arguments) = self.name_and_arguments();
        let arguments = format!("-v {arguments}");
        let tracer = match name {
            "attach" | "monitor" => Tracer::on(job.pid(), name, &arguments),
            _ => Tracer::new(&format!("{name} --pid {} {arguments}", job.pid())),
        };
        let tracer = tracer.with_file("symbols.toml", SYMBOLS);
        if self.line.starts_with(WITHOUT_BPF) {
            tracer.under(&[CONFINE, "without-bpf"])
        } else {
            tracer
        }
    }
}
