//! `npu-trace attach`.

use anyhow::{Result, bail};
use tracer_analysis::model::{CaptureOutcome, Usage};

use super::capture::CaptureArgs;
use super::destination::DestinationArgs;
use super::job_selection::JobSelectionArgs;
use super::progress::Progress;
use super::root::require_root;
use super::status::Status;
use super::summary;
use crate::capture::CaptureOptions;
use crate::commands::attach::{self, Attach};
use crate::commands::finish::finish_trace;
use crate::target::{Process, Scope};

const EXAMPLES: &str = "\
Examples:
  sudo npu-trace attach --pid 1234
  sudo npu-trace attach --pid 1234 --start-step 10 --iterations 2
  sudo npu-trace attach --all --ranks 0,4-7 --duration 5s -o serve.pftrace
  npu-trace attach --hosts 'node[01-64]' --iterations 2
  npu-trace attach --slurm-job 4711 --iterations 2

Exit status: 0 complete, 1 failed, 2 wrong usage, 3 written but incomplete.";

/// The arguments of `attach`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    selectors: JobSelectionArgs,

    #[command(flatten)]
    capture: CaptureArgs,

    #[command(flatten)]
    destination: DestinationArgs,
}

pub fn run(args: Args) -> Result<Status> {
    let mut options = check(&args)?;
    let provenance = args.capture.provenance();
    let found = args.selectors.find()?;
    let mut outcome = CaptureOutcome {
        notices: found.all_notices(),
        ..CaptureOutcome::default()
    };
    let mut progress = Progress::new(&options);
    progress.warnings.add_all(&outcome.notices);
    progress.warnings.flush();
    let trainers = found.one_job()?.to_vec();
    if found.hosts.is_local() && !options.no_agent {
        options.allow_old_mspti = args.capture.target.allows_old_mspti(&trainers);
    }

    progress.catch_interruptions()?;
    let writer = args.destination.open(&trainers[0].rank.host, &provenance)?;
    let request = Attach {
        trainers: &trainers,
        options,
        provenance,
    };
    let attached = match attach::run(request, found.hosts, writer, &mut progress) {
        Ok(attached) => attached,
        Err(error) => {
            progress.warnings.flush();
            return Err(error);
        }
    };
    outcome.merge(attached.outcome);
    let trace = finish_trace(attached.writer, outcome, args.destination.export_request())?;
    let status = summary::show(&trace, &mut progress.warnings, args.destination.json);
    attached.probe_removal.wait();
    Ok(status)
}

/// Finds what is wrong with the command line before any host is contacted, and returns the capture's options.
fn check(args: &Args) -> Result<CaptureOptions> {
    // msMonitor's commands, which have --log-file, name no process and mean all.
    if !args.selectors.names_any() && args.destination.log_file.is_none() {
        bail!(Usage::new(
            "which job?",
            "Name it with --pid, --all, --hosts, --slurm-job or --kube. `npu-trace list` shows what is running."
        ));
    }
    args.destination.check()?;
    let mut options = args.capture.options()?;
    args.destination.set_profiler_directory(&mut options);
    if !args.selectors.is_remote() {
        let example = match args.selectors.scope() {
            Scope::Processes(pids) => format!("attach --pid {}", Process::open(pids[0])?.pid()),
            _ => "attach --all".into(),
        };
        require_root(&example)?;
    }
    Ok(options)
}
