//! The jobs of the torture run.

use harness::{Job, JobBuilder, settings};

/// A job of the torture run.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum JobKind {
    /// The native trainer, with these arguments.
    Native(&'static str),
    /// The native trainer, with the name and value of a variable that makes the device's records fail.
    BadDevice(&'static str, &'static str),
    /// Real torch, with these arguments.
    Torch(&'static str),
    /// A server of one process on real torch, which replays graphs.
    Server,
}

pub const NATIVE: [JobKind; 10] = [
    JobKind::Native("--signals --busy-threads 1"),
    JobKind::Native("--signals --fork-every 1 --throw"),
    JobKind::Native("--signals --poll --busy-threads 1"),
    JobKind::Native("--fork-every 2 --setuid-every 1 --markers"),
    JobKind::Native("--signals --no-idle-thread --all-collectives"),
    JobKind::Native("--signals --fork-every 3 --setuid-every 2 --throw --seccomp allow"),
    JobKind::Native("--graph --collective-kernels --fork-every 2"),
    JobKind::Native("--accumulate 2 --optimizers 2 --markers --variable-all-to-all --all-collectives"),
    JobKind::BadDevice("STAND_IN_BUSY_CHANNEL", "1"),
    JobKind::BadDevice("STAND_IN_LOSE_KERNEL_EVERY", "7"),
];
/// Under emulation, the storm of signals leaves a job hardly any time to make steps.
pub const EMULATED: [JobKind; 2] = [NATIVE[3], JobKind::Native("--no-idle-thread --throw")];
pub const TORCH: [JobKind; 4] = [
    JobKind::Torch("--all-reduce --throw"),
    JobKind::Torch("--workers 1"),
    JobKind::Torch("--ddp --accumulate 2"),
    JobKind::Torch("--compile model"),
];

impl JobKind {
    pub fn job(self) -> JobBuilder {
        let step_ms = 10 * settings::time_scale().pow(2);
        let trainer = |arguments: &str| Job::trainer(&format!("--step-ms {step_ms} --kernels 8 {arguments}"));
        let job = match self {
            Self::Native(arguments) => trainer(arguments),
            Self::BadDevice(switch, value) => trainer("--fork-every 2").env(switch, value),
            Self::Torch(arguments) => Job::torch(&format!("--step-ms 5 {arguments}")).with_cann_environment(),
            Self::Server => Job::titled("serving_graphs.py", "--layers 4")
                .env("STEP_SLEEP", "0.005")
                .with_cann_environment(),
        };
        // One of its oldest exit handlers then prints a line.
        job.env("STAND_IN_SLOW_EXIT_MS", "1")
    }

    pub fn has_python(self) -> bool {
        matches!(self, Self::Torch(_) | Self::Server)
    }

    pub fn has_seccomp_filter(self) -> bool {
        matches!(self, Self::Native(arguments) if arguments.contains("--seccomp"))
    }

    pub fn has_good_device(self) -> bool {
        !matches!(self, Self::BadDevice(..))
    }
}
