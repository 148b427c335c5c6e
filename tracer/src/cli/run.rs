//! `npu-trace run`.

use std::ffi::OsString;

use anyhow::{Result, bail};
use tracer_analysis::merge::TraceWriter;
use tracer_analysis::model::{RangeSet, Usage};

use super::capture::CaptureArgs;
use super::destination::DestinationArgs;
use super::headings::JOB;
use super::progress::Progress;
use super::root::require_root;
use super::status::{Status, conclude};
use super::{summary, terminal};
use crate::capture::CaptureOptions;
use crate::commands::finish::finish_trace;
use crate::commands::run::{self, ExitStatuses, Gate, ParentSignals, Run};
use crate::os::{signals, threads};
use crate::target::identity;

const EXAMPLES: &str = "\
With no window, the whole job is recorded. Step 0 is its first.

Examples:
  sudo npu-trace run -- python train.py
  sudo npu-trace run --iterations 2 -- torchrun --nproc-per-node 8 train.py

Exit status: the job's, unless that is 0; then 0 complete, 1 failed, 3 written but incomplete.";

/// The arguments of `run`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Only these ranks, such as 0,4-7
    #[arg(long, visible_alias = "rank-list", help_heading = JOB, value_name = "LIST")]
    ranks: Option<RangeSet>,

    #[command(flatten)]
    capture: CaptureArgs,

    #[command(flatten)]
    destination: DestinationArgs,

    /// The job's command, which runs as the user who called sudo
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// Returns the exit status, which may be the job's.
pub fn run(args: Args) -> u8 {
    launch(&args).unwrap_or_else(|error| conclude(Err(error)))
}

/// An error is one from before the job is started.
fn launch(args: &Args) -> Result<u8> {
    let options = check(args)?;
    let writer = args
        .destination
        .open(&identity::host_name(), &args.capture.provenance())?;
    // The forked tracer takes its copy of the writer. The parent's copy is used only to remove the file.
    let mut writer = Some(writer);
    let launched = run::launch(&args.command, |gate, parent| {
        let Some(writer) = writer.take() else {
            return Status::Failed as u8;
        };
        // The parent's hook is silent in a forked child. This child had only one thread at the fork, so it may print.
        threads::log_panics(terminal::line);
        conclude(threads::catch_panic(|| {
            trace(args, &options, writer, gate, parent)
        }))
    });
    match launched {
        Ok(statuses) => Ok(exit_status(statuses)),
        Err(failure) => {
            if let Some(writer) = writer {
                writer.discard();
            }
            conclude(Err(failure.error));
            Ok(failure.status)
        }
    }
}

/// Finds what is wrong with the command line, and returns the capture's options.
fn check(args: &Args) -> Result<CaptureOptions> {
    args.destination.check()?;
    let mut options = args.capture.options()?;
    args.destination.set_profiler_directory(&mut options);
    if options.start_time.is_some() || options.python.counts_by_job {
        bail!(Usage::new(
            "run counts steps from the job's start",
            "Use --start-step, or attach."
        ));
    }
    if options.marking_function().is_some() {
        bail!(Usage::new(
            "a job that is starting may not have defined the function yet",
            "Use attach for a py: marker."
        ));
    }
    require_root("run -- COMMAND")?;
    Ok(options)
}

/// Traces the job and shows the summary. This runs in the forked tracer.
fn trace(
    args: &Args,
    options: &CaptureOptions,
    writer: TraceWriter,
    gate: Gate,
    parent: ParentSignals,
) -> Result<Status> {
    let mut progress = Progress::beside_job(options);
    progress.catch_interruptions()?;
    signals::survive_size_limit()?;
    let request = Run {
        options,
        ranks: args.ranks.as_ref(),
    };
    let traced = request.trace(writer, gate, parent, &mut progress);
    progress.warnings.flush();

    let traced = traced?;
    let trace = finish_trace(traced.writer, traced.outcome, args.destination.export_request())?;
    let status = summary::show(&trace, &mut progress.warnings, args.destination.json);
    traced.threads.join();
    Ok(status)
}

/// A job that failed decides the status. Otherwise the tracer does, and however it failed, that is status 1.
fn exit_status(ExitStatuses { job, tracer }: ExitStatuses) -> u8 {
    let has_trace = tracer == Status::Complete as u8 || tracer == Status::Incomplete as u8;
    if job != 0 {
        job
    } else if has_trace {
        tracer
    } else {
        Status::Failed as u8
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_status_is_the_jobs_unless_that_is_0() {
        let status = |job, tracer| exit_status(ExitStatuses { job, tracer });
        assert_eq!(status(7, 1), 7);
        assert_eq!(status(0, 0), 0);
        assert_eq!(status(0, 3), 3);
        assert_eq!(status(0, 137), 1);
    }
}
