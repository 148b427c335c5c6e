//! `npu-trace run`.

use std::ffi::OsString;

use anyhow::{Result, bail};
use tracer_analysis::merge::TraceWriter;
use tracer_analysis::model::{RangeSet, Usage};

use super::destination::DestinationArgs;
use super::options::CaptureArgs;
use super::progress::Progress;
use super::{Status, conclude, require_root, summary};
use crate::capture::{CaptureOptions, Recorder};
use crate::commands::run::{self, Follower, Gate, ParentSignals};
use crate::os::signals;
use crate::target::identity;

const EXAMPLES: &str = "\
With no window, the whole job is recorded. Step 0 is its first.

Examples:
  sudo npu-trace run -- python train.py
  sudo npu-trace run --iterations 2 -- torchrun --nproc-per-node 8 train.py

Exit status: the job's, unless that is 0; then 0 complete, 1 failed, 3 written but incomplete.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Only these ranks, such as 0,4-7
    #[arg(long, visible_alias = "rank-list", help_heading = "Job", value_name = "LIST")]
    ranks: Option<RangeSet>,

    #[command(flatten)]
    capture: CaptureArgs,

    #[command(flatten)]
    destination: DestinationArgs,

    /// The job's command, which runs as the user who called sudo
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> u8 {
    let (options, desk) = match prepare(&args) {
        Ok(prepared) => prepared,
        Err(error) => return conclude(Err(error)),
    };
    let mut desk = Some(desk);
    let outcome = run::run(&args.command, |gate, news| {
        desk.take().map_or(Status::Failed as u8, |desk| {
            conclude(trace(&args, &options, desk, gate, news))
        })
    });
    match outcome {
        Ok((0, tracer)) if [Status::Complete as u8, Status::Incomplete as u8].contains(&tracer) => tracer,
        Ok((0, _)) => Status::Failed as u8,
        Ok((job, _)) => job,
        Err((status, error)) => {
            desk.into_iter().for_each(TraceWriter::discard);
            conclude(Err(error));
            status
        }
    }
}

fn prepare(args: &Args) -> Result<(CaptureOptions, TraceWriter)> {
    args.destination.check()?;
    let mut options = args.capture.options()?;
    args.destination.complete(&mut options);
    if options.start_time.is_some() || options.python.counts_by_job {
        bail!(Usage::new(
            "run counts steps from the job's start",
            "Use --start-step, or attach."
        ));
    } else if options.marking_function().is_some() {
        bail!(Usage(
            "a job that is starting may not have defined the function yet\nUse attach for a py: marker."
                .into()
        ));
    }
    require_root("run -- COMMAND")?;
    Ok((
        options,
        args.destination
            .open(&identity::host_name(), &args.capture.provenance())?,
    ))
}

fn trace(
    args: &Args,
    options: &CaptureOptions,
    desk: TraceWriter,
    gate: Gate,
    mut news: ParentSignals,
) -> Result<Status> {
    let (mut recorder, mut progress) = (Recorder::start(desk)?, Progress::beside_job(options));
    progress.catch_interruptions()?;
    signals::survive_size_limit()?;
    let followed =
        Follower::new(gate, options, args.ranks.as_ref(), &mut recorder).run(&mut news, &mut progress);
    let desk = recorder.stop()?;
    let ending =
        followed.and_then(|(team, threads)| Ok((run::ending(&team, options, args.ranks.as_ref())?, threads)));
    progress.warnings.flush();
    let (ending, threads) = match ending {
        Ok(ending) => ending,
        Err(error) => {
            desk.discard();
            return Err(error);
        }
    };
    let status = summary::show(
        &args.destination.finish(desk, ending)?,
        &mut progress.warnings,
        args.destination.json,
    );
    threads.into_iter().for_each(|thread| drop(thread.join()));
    Ok(status)
}
