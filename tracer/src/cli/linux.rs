//! The commands that need Linux. `other_systems.rs` has the same items for macOS and Windows.

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;

use super::status::{Status, conclude, print_result};
use super::{attach, diagnose, doctor, hang, list, manifest, monitor, run, tensors, terminal};
use crate::commands;
use crate::os::{limits, signals, threads};
use crate::worker::{protocol, server};

pub const EXAMPLES: &str = "\
Examples:
  sudo npu-trace diagnose              start here: is the job slow, hung, diverging or dead?
  npu-trace diagnose --slurm-job 4711
  sudo npu-trace attach --pid 1234 --iterations 2
  npu-trace report job.pftrace

Each command has its own --help.";

/// The commands that work on a running job.
#[derive(Subcommand)]
pub enum JobCommand {
    /// Say whether a job is healthy, slow, hung, diverging or dead, which ranks cause that, and why
    Diagnose(Box<diagnose::Args>),
    /// Trace a running job for a window of steps or time: one rank, a host's, or all
    Attach(Box<attach::Args>),
    /// Start a job and trace it from its first step
    Run(Box<run::Args>),
    /// Show the trainers that are running
    List(Box<list::Args>),
    /// Check what works on a host and for a job, and say how to mend what does not
    Doctor(Box<doctor::Args>),
    /// Say whether a job is stuck, which rank holds the others up, and where
    Hang(Box<hang::Args>),
    /// Keep watching a job: step times, the straggler, metrics, and a trace when a step goes wrong
    Monitor(Box<monitor::Args>),
    /// Take statistics of weights, gradients and activations, and find the first NaN
    Tensors(Box<tensors::Args>),
}

/// The commands that exist only so that a [`JobCommand`] can work.
#[derive(Subcommand)]
pub enum SupportCommand {
    /// Print the Kubernetes DaemonSet that --kube needs
    Manifest(manifest::Args),
    /// What npu-trace runs on another host
    #[command(hide = true)]
    Serve {
        #[arg(long)]
        identify: bool,
        /// Its number in a Slurm step, whose streams it shares
        #[arg(long)]
        task: Option<u32>,
    },
    /// What clears up after a `run` that is killed
    #[command(hide = true)]
    Sweep { directory: PathBuf },
}

impl JobCommand {
    pub fn starts_job(&self) -> bool {
        matches!(self, Self::Run(_))
    }

    /// Returns the exit status. That is not a [`Status`], because `run` passes on that of its job.
    pub fn run(self) -> u8 {
        match self {
            Self::Diagnose(args) => conclude(diagnose::run(&args)),
            Self::Attach(args) => conclude(attach::run(*args)),
            Self::Run(args) => run::run(*args),
            Self::List(args) => conclude(list::run(*args)),
            Self::Doctor(args) => conclude(doctor::run(*args)),
            Self::Hang(args) => conclude(hang::run(*args)),
            Self::Monitor(args) => conclude(monitor::run(*args)),
            Self::Tensors(args) => conclude(tensors::run(*args)),
        }
    }
}

impl SupportCommand {
    pub fn run(self) -> Result<Status> {
        match self {
            Self::Manifest(args) => print_result(&args.manifest()),
            Self::Serve { identify: true, .. } => print_result(&format!("{}\n", protocol::identity())),
            Self::Serve { task, .. } => server::serve(task).map(|()| Status::Complete),
            Self::Sweep { directory } => commands::run::sweep(&directory).map(|()| Status::Complete),
        }
    }
}

/// Runs the program, and returns its exit status. A panic becomes an error like any other.
pub fn report_panics(program: fn() -> u8) -> u8 {
    threads::log_panics(terminal::line);
    threads::catch_panic(|| Ok(program())).unwrap_or_else(|error| conclude(Err(error)))
}

/// Keeps the limits on open files and on a file's size from ending a command.
pub fn adjust_limits() -> Result<()> {
    // A merge holds a file open for each of up to a thousand ranks.
    limits::allow_many_files();
    Ok(signals::survive_size_limit()?)
}
