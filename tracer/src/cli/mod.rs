//! The command line: a file for each command, and what they share.

mod allocator;
mod attach;
mod compare;
mod convert;
mod destination;
mod doctor;
mod export;
mod hang;
mod inside;
mod list;
mod manifest;
mod monitor;
mod options;
mod outputs;
mod progress;
mod quantities;
mod report;
mod run;
mod sampling;
mod selection;
mod selectors;
mod summary;
mod target;
mod tensors;
mod terminal;
mod warnings;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{ArgAction, CommandFactory, FromArgMatches, Parser, Subcommand};
use tracer_analysis::model::{Diagnostic, Usage};

pub use self::allocator::Allocator;
use crate::commands;
use crate::os::{signals, threads};
use crate::worker::{protocol, server};

const EXAMPLES: &str = "\
Examples:
  sudo npu-trace list
  sudo npu-trace attach --pid 1234 --iterations 2
  npu-trace report job.pftrace

Each command has its own --help.";

#[derive(Parser)]
#[command(name = "npu-trace", version, about, max_term_width = 100, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Say what is being done; twice, also every probe and every hit
    #[arg(short, long, action = ArgAction::Count, global = true)]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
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
    /// Say where the time went, which rank is slow and why, in a trace or another profiler's capture
    Report(report::Args),
    /// Say what changed between two runs, two ranks or two steps
    Compare(Box<compare::Args>),
    /// Merge traces or cut them, import other profilers' captures, and export to their formats
    Convert(convert::Args),
    /// Print the Kubernetes DaemonSet that --kube needs
    Manifest(manifest::Args),
    /// Print the script that completes commands and options in a shell
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a directory
    #[command(hide = true)]
    ManPages { directory: PathBuf },
    /// What npu-trace runs on another host
    #[command(hide = true)]
    Serve {
        #[arg(long)]
        identify: bool,
    },
    /// What clears up after a `run` that is killed
    #[command(hide = true)]
    Sweep { directory: PathBuf },
}

/// How a command went.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Status {
    Complete = 0,
    Failed = 1,
    WrongUsage = 2,
    Incomplete = 3,
    /// A regression or a finding, where the user asked for this status.
    Finding = 4,
}

impl Status {
    fn of(is_complete: bool) -> Self {
        if is_complete {
            Self::Complete
        } else {
            Self::Incomplete
        }
    }

    fn or_finding(self, fails: bool) -> Self {
        if fails { Self::Finding } else { self }
    }
}

pub fn main() -> ExitCode {
    threads::log_panics(terminal::line);
    threads::catch_panic(|| Ok(run_command())).unwrap_or_else(|error| ExitCode::from(conclude(Err(error))))
}

fn run_command() -> ExitCode {
    let cli = match parse() {
        Ok(cli) => cli,
        Err(outcome) => return ExitCode::from(conclude(outcome)),
    };
    terminal::start_logging(cli.verbose);
    let print = |text: &str| {
        terminal::result(text);
        Ok(Status::Complete)
    };
    ExitCode::from(conclude(match cli.command {
        Command::Attach(args) => attach::run(*args),
        Command::Run(args) => return ExitCode::from(run::run(*args)),
        Command::List(args) => list::run(*args),
        Command::Doctor(args) => doctor::run(*args),
        Command::Hang(args) => hang::run(*args),
        Command::Monitor(args) => monitor::run(*args),
        Command::Tensors(args) => tensors::run(*args),
        Command::Report(args) => report::run(args),
        Command::Compare(args) => compare::run(*args),
        Command::Convert(args) => convert::run(args),
        Command::Manifest(args) => print(&args.manifest()),
        Command::Completions { shell } => print(&completions(shell)),
        Command::ManPages { directory } => clap_mangen::generate_to(command(), &directory)
            .map(|()| Status::Complete)
            .with_context(|| format!("cannot write into {}", directory.display())),
        Command::Sweep { directory } => commands::run::sweep(&directory).map(|()| Status::Complete),
        Command::Serve { identify: true } => print(&format!("{}\n", protocol::identity())),
        Command::Serve { identify: false } => server::serve().map(|()| Status::Complete),
    }))
}

/// If there is no command to run, the error is how it ends.
fn parse() -> Result<Cli, Result<Status>> {
    let matches = command().try_get_matches().map_err(|error| {
        if error.use_stderr() {
            error.exit()
        }
        terminal::note_outcome(error.print());
        Ok(Status::Complete)
    })?;
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    if let Some((name, arguments)) = matches.subcommand() {
        outputs::prepare(name, arguments).map_err(|error| Err(error.into()))?;
    }
    // A job that is started must inherit the signals as they are.
    if !matches!(cli.command, Command::Run(_)) {
        // A merge holds a file open for each of up to a thousand ranks.
        crate::os::limits::allow_many_files();
        signals::survive_size_limit().map_err(|error| Err(error.into()))?;
    }
    Ok(cli)
}

/// The help lists groups in the order of their first options. msMonitor's are moved to the end.
fn command() -> clap::Command {
    Cli::command().mut_subcommands(|command| {
        let borrowed = command
            .get_arguments()
            .filter(|it| it.get_help_heading() == Some(selectors::MSMONITOR));
        let ids: Vec<_> = borrowed.map(|it| it.get_id().clone()).collect();
        ids.iter()
            .fold(command, |command, id| command.mut_arg(id, |it| it))
    })
}

fn completions(shell: clap_complete::Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command(), "npu-trace", &mut script);
    String::from_utf8_lossy(&script).into()
}

/// Shows the error, if there is one, and gives the exit status.
fn conclude(outcome: Result<Status>) -> u8 {
    outcome
        .and_then(|status| terminal::check_results().map(|()| status))
        .unwrap_or_else(|error| {
            terminal::error(&Diagnostic::of(&error));
            if Usage::is_cause_of(&error) {
                Status::WrongUsage
            } else {
                Status::Failed
            }
        }) as u8
}

fn require_root(example: &str) -> Result<()> {
    anyhow::ensure!(
        nix::unistd::geteuid().is_root(),
        Diagnostic::new("npu-trace must run as root to probe another process")
            .with_advice(format!("Try: sudo npu-trace {example}"))
    );
    Ok(())
}
