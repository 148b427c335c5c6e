//! `npu-trace postmortem`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use tracer_analysis::analysis::postmortem::Verdict;
use tracer_analysis::model::language::in_chosen_language;
use tracer_analysis::model::{CaptureOutcome, Usage};
use tracer_analysis::render;

#[cfg(target_os = "linux")]
use super::host_selection::HostSelectionArgs;
use super::status::Status;
use super::terminal;
use super::warnings::Warnings;
use crate::commands::postmortem::{self, Examined};

const EXAMPLES: &str = "\
Examples:
  npu-trace postmortem ~/ascend/log slurm-4711.out
  npu-trace postmortem logs.tar.gz               a folder for each host
  npu-trace postmortem --slurm-job 4711          finds the logs by itself; also --hosts and --kube
  kubectl logs --prefix --tail=-1 -l job-name=llama | npu-trace postmortem -

It needs no root and no NPU.
Exit status: 0 whatever the verdict, 1 failed, 2 wrong usage, 3 a host or a file could not be read,
4 the job failed, with --fail-on-finding.";

/// The arguments of `postmortem`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// CANN's logs, consoles and dmesg: files, folders, tar, gzip or zip; - is standard input. With other hosts, paths there
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,

    /// Which run, if the logs hold several; the oldest is 1 [default: the last that failed]
    #[arg(long, value_name = "N")]
    run: Option<NonZeroUsize>,

    /// Exit with status 4 if the job failed
    #[arg(long)]
    fail_on_finding: bool,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,

    #[cfg(target_os = "linux")]
    #[command(flatten)]
    hosts: HostSelectionArgs,
}

pub fn run(args: Args) -> Result<Status> {
    let Examined {
        runs,
        chosen,
        notices,
    } = examine(&args)?;
    let mut outcome = CaptureOutcome::default();
    outcome.merge(CaptureOutcome {
        notices,
        ..CaptureOutcome::default()
    });
    Warnings::show_all(&outcome, false);
    if args.json {
        terminal::result(&format!(
            "{:#}\n",
            render::postmortem::json(&runs, chosen, &outcome.notices)
        ));
    } else {
        terminal::result(&in_chosen_language(|| {
            render::postmortem::text(&runs, chosen, terminal::result_width())
        }));
    }
    let fails = args.fail_on_finding && runs[chosen].postmortem.verdict != Verdict::NoFailure;
    Ok(Status::of(outcome.is_complete()).or_finding(fails))
}

fn examine(args: &Args) -> Result<Examined> {
    let run = args.run.map(NonZeroUsize::get);
    #[cfg(target_os = "linux")]
    if let Some(transport) = args.hosts.transport(None, crate::target::Scope::Host)? {
        let is_slurm = matches!(transport, crate::hosts::Transport::Slurm { .. });
        let options = args.hosts.options().without_root();
        let summary = postmortem::hosts::collect(transport, &args.paths, None, options, |host| {
            terminal::progress(&format!("host {} of {}, {}", host.done, host.total, host.name));
        })?;
        return postmortem::examine(summary, run, is_slurm);
    }
    ensure!(
        !args.paths.is_empty(),
        Usage::new(
            "no logs are named",
            "Give their files or folders, such as ~/ascend/log, or the job's hosts."
        )
    );
    postmortem::examine(postmortem::read(&args.paths)?, run, false)
}
