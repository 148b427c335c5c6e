//! What a test needs of the machine. A test that lacks something says so and skips; under `CI=true` it fails.
//!
//! A machine that is meant to lack something, such as a VM, lists it in `NPU_TRACE_TEST_WITHOUT`.

use std::io::{self, Write};
use std::{env, fs, thread};

use crate::settings;

/// Something that a test needs and that a machine may lack.
#[derive(Clone, Copy, Debug)]
pub enum Prerequisite {
    Root,
    TraceProcessor,
    /// Real torch and torch_npu, and the stand-in's libraries for them.
    Torch,
    /// The Perfetto UI, Node.js with playwright-core, and Chromium.
    Browser,
    /// sshd, sudo and Slurm, unpacked for the hosts that tests boot.
    Cluster,
    /// The control plane, the kubelet, containerd and the tests' images.
    Kubernetes,
    /// The captures from real Ascend machines.
    RealData,
    MsprofAnalyze,
    /// CPython 3.8 to 3.13.
    Pythons,
    MindSpore,
    Msprobe,
    /// transformers, DeepSpeed and megatron-core.
    Stacks,
    Ray,
    Verl,
    Setproctitle,
    /// vLLM for the CPU.
    Vllm,
    TensorBoard,
    Prometheus,
    PySpy,
    /// New control groups can limit their CPU time.
    CpuController,
    /// A program on `PATH`.
    Program(&'static str),
    /// The stand-in's own libmspti, for a switch that only it has.
    StandInMspti,
}

/// Returns from the test unless all of these [`Prerequisite`]s are there: `require!(Root, Program("nm"))`.
#[macro_export]
macro_rules! require {
    ($($prerequisite:expr),+) => {{
        use $crate::prerequisites::Prerequisite::*;
        if !($($prerequisite.is_met())&&+) {
            return;
        }
    }};
}

impl Prerequisite {
    /// Whether the test can run. If not, this prints that the test is skipped, or panics under `CI=true`.
    pub fn is_met(self) -> bool {
        let is_waived = env::var("NPU_TRACE_TEST_WITHOUT")
            .is_ok_and(|names| names.split(',').any(|name| name == self.name()));
        if !is_waived && self.is_present() {
            return true;
        }
        let is_optional = is_waived || matches!(self, Self::StandInMspti);
        assert!(
            is_optional || !env::var("CI").is_ok_and(|value| value == "true"),
            "{} is missing; tests/README.md says where it comes from",
            self.name()
        );
        let what = if matches!(self, Self::TraceProcessor) {
            "a check of "
        } else {
            ""
        };
        let test = thread::current().name().unwrap_or("a test").to_owned();
        // Unlike `eprintln!`, this is not swallowed when the test passes.
        let _ = writeln!(io::stderr(), "SKIPPED {what}{test}: it needs {}", self.name());
        false
    }

    fn name(self) -> &'static str {
        match self {
            Self::Root => "root",
            Self::TraceProcessor => "trace-processor",
            Self::Torch => "torch",
            Self::Browser => "browser",
            Self::Cluster => "cluster",
            Self::Kubernetes => "kubernetes",
            Self::RealData => "real-data",
            Self::MsprofAnalyze => "msprof-analyze",
            Self::Pythons => "pythons",
            Self::MindSpore => "mindspore",
            Self::Msprobe => "msprobe",
            Self::Stacks => "stacks",
            Self::Ray => "ray",
            Self::Verl => "verl",
            Self::Setproctitle => "setproctitle",
            Self::Vllm => "vllm",
            Self::TensorBoard => "tensorboard",
            Self::Prometheus => "prometheus",
            Self::PySpy => "py-spy",
            Self::CpuController => "cpu-controller",
            Self::Program(name) => name,
            Self::StandInMspti => "stand-in-mspti",
        }
    }

    fn is_present(self) -> bool {
        match self {
            // SAFETY: `geteuid` has no preconditions.
            Self::Root => (unsafe { libc::geteuid() }) == 0,
            Self::TraceProcessor => settings::tool("trace_processor_shell").exists(),
            Self::Torch => {
                settings::python().exists()
                    && settings::stand_in()
                        .join("Ascend/cann/lib64/libacl_op_compiler.so")
                        .exists()
            }
            Self::Browser => {
                ["perfetto-ui", "node_modules"]
                    .iter()
                    .all(|name| settings::tool(name).exists())
                    && ["node", "chromium"]
                        .into_iter()
                        .all(|name| Self::Program(name).is_present())
            }
            Self::Cluster
            | Self::MsprofAnalyze
            | Self::Pythons
            | Self::MindSpore
            | Self::Msprobe
            | Self::Stacks
            | Self::Ray
            | Self::Verl
            | Self::Setproctitle
            | Self::Vllm
            | Self::TensorBoard
            | Self::PySpy
            | Self::Prometheus => settings::tool(self.name()).exists(),
            Self::Kubernetes => [
                settings::tool("kubernetes/bin/kubelet"),
                settings::tool("containerd"),
                settings::image("stand-in"),
            ]
            .iter()
            .all(|path| path.exists()),
            Self::CpuController => {
                fs::read_to_string("/sys/fs/cgroup/cgroup.subtree_control")
                    .is_ok_and(|controllers| controllers.split_whitespace().any(|name| name == "cpu"))
                    || fs::exists("/sys/fs/cgroup/cpu/cpu.cfs_quota_us").unwrap_or(false)
            }
            Self::RealData => settings::real_data().is_some_and(|path| path.is_dir()),
            Self::Program(name) => env::split_paths(&env::var_os("PATH").unwrap_or_default())
                .any(|directory| fs::metadata(directory.join(name)).is_ok()),
            Self::StandInMspti => settings::libmspti().is_none(),
        }
    }
}
