//! `npu-trace attach`.

use anyhow::{Result, bail};
use tracer_analysis::model::{CaptureOutcome, Usage};

use super::destination::DestinationArgs;
use super::options::CaptureArgs;
use super::progress::Progress;
use super::selectors::Selectors;
use super::{Status, require_root, summary};
use crate::capture::group::CaptureObserver;
use crate::commands::attach::{self, Attach};
use crate::target::{Process, Scope};

const EXAMPLES: &str = "\
Examples:
  sudo npu-trace attach --pid 1234
  sudo npu-trace attach --pid 1234 --start-step 10 --iterations 2
  sudo npu-trace attach --all --ranks 0,4-7 --duration 5s -o serve.pftrace
  npu-trace attach --hosts 'node[01-64]' --iterations 2
  npu-trace attach --slurm-job 4711 --iterations 2

Exit status: 0 complete, 1 failed, 2 wrong usage, 3 written but incomplete.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    selectors: Selectors,

    #[command(flatten)]
    capture: CaptureArgs,

    #[command(flatten)]
    destination: DestinationArgs,
}

pub fn run(
    Args {
        selectors,
        capture,
        destination,
    }: Args,
) -> Result<Status> {
    // msMonitor's commands name no process, and mean all.
    if !selectors.names_any() && destination.log_file.is_none() {
        let ways = "Name it with --pid, --all, --hosts, --slurm-job or --kube. `npu-trace list` shows what is running.";
        bail!(Usage::new("which job?", ways));
    }
    destination.check()?;
    let (mut options, provenance) = (capture.options()?, capture.provenance());
    destination.complete(&mut options);
    if !selectors.is_remote() {
        require_root(&match selectors.scope() {
            Scope::Processes(pids) => format!("attach --pid {}", Process::open(pids[0])?.pid()),
            _ => "attach --all".into(),
        })?;
    }
    let found = selectors.find()?;
    let mut outcome = CaptureOutcome {
        notices: found.all_notices(),
        ..CaptureOutcome::default()
    };
    let mut progress = Progress::new(&options);
    for notice in &outcome.notices {
        progress.notice(notice);
    }
    progress.warnings.flush();
    let trainers = &found.one_job()?.to_vec();
    if found.hosts.is_local() && !options.no_agent {
        options.allow_old_mspti = capture.target.allows_old_mspti(trainers);
    }

    progress.catch_interruptions()?;
    let writer = destination.open(&trainers[0].rank.host, &provenance)?;
    let result = attach::run(
        Attach {
            trainers,
            options,
            provenance,
        },
        found.hosts,
        writer,
        &mut progress,
    );
    let attached = result.inspect_err(|_| _ = progress.warnings.flush())?;
    outcome.merge(attached.outcome);
    let trace = destination.finish(attached.writer, outcome)?;
    let status = summary::show(&trace, &mut progress.warnings, destination.json);
    attached.probe_removal.wait();
    Ok(status)
}
