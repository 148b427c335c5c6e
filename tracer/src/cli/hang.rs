//! `npu-trace hang`.

use std::time::Duration;

use anyhow::{Result, ensure};
use tracer_analysis::analysis::hang::HangVerdict;
use tracer_analysis::model::{CaptureOutcome, Diagnostic, Time};
use tracer_analysis::render;

use super::quantities::parse_time;
use super::selectors::Selectors;
use super::warnings::Warnings;
use super::{Status, require_root, terminal};
use crate::commands::hang;
use crate::os::signals::Interruptions;

const EXAMPLES: &str = "\
Examples:
  sudo npu-trace hang                  the job on this host
  sudo npu-trace hang --pid 1234 --wait 5m
  npu-trace hang --slurm-job 4711

It only reads: nothing is loaded into the job, and no thread is stopped.
Exit status: 0 whatever the verdict, 1 failed, 2 wrong usage, 3 a host or a rank could not be looked at,
4 the job is hung, with --fail-on-finding.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    selectors: Selectors,

    /// Look for this long, unless the job is seen to advance; Ctrl-C gives the verdict so far [default: 3s]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    wait: Option<Time>,

    /// Show every thread's whole stack
    #[arg(long)]
    threads: bool,

    /// Exit with status 4 if the job is hung
    #[arg(long)]
    fail_on_finding: bool,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(
    Args {
        selectors,
        wait,
        threads,
        fail_on_finding,
        json,
    }: Args,
) -> Result<Status> {
    if !selectors.is_remote() {
        require_root("hang")?;
    }
    let found = selectors.find()?;
    let mut ending = CaptureOutcome {
        notices: found.all_notices(),
        ..CaptureOutcome::default()
    };
    let trainers = found
        .one_job()
        .inspect_err(|_| Warnings::show_all(&ending, true))?;
    let interruptions = Interruptions::default();
    interruptions.catch_first_ctrl_c()?;

    let (mut look, answer) = hang::run(
        &found.hosts,
        trainers,
        wait.map(|it| Duration::from_nanos(it as u64)),
        |answer, time| {
            if terminal::is_live() {
                terminal::progress(
                    &format!("looked for {} s: {:?} so far", time.as_secs(), answer.verdict).to_lowercase(),
                );
            }
            interruptions.count() == 0
        },
    );
    ending.merge(CaptureOutcome {
        notices: std::mem::take(&mut look.notices),
        ..CaptureOutcome::default()
    });
    Warnings::show_all(&ending, trainers.len() > 1);
    ensure!(
        !look.ranks.is_empty(),
        Diagnostic::new("no rank could be looked at").with_advice(if look.dead.is_empty() {
            "See the warnings."
        } else {
            "The job has ended."
        })
    );
    terminal::result(&if json {
        format!("{:#}\n", render::hang::json(&look, &answer, &ending))
    } else {
        render::hang::text(&look, &answer, threads, terminal::result_width())
    });
    Ok(Status::of(ending.is_complete()).or_finding(fail_on_finding && answer.verdict == HangVerdict::Hung))
}
