//! `npu-trace hang`.

use std::time::Duration;

use anyhow::{Result, bail};
use tracer_analysis::analysis::hang::{HangDiagnosis, HangVerdict};
use tracer_analysis::model::language::in_chosen_language;
use tracer_analysis::model::{CaptureOutcome, Diagnostic, Time};
use tracer_analysis::render;

use super::job_selection::JobSelectionArgs;
use super::quantities::parse_time;
use super::root::require_root;
use super::status::Status;
use super::terminal;
use super::warnings::Warnings;
use crate::commands::hang;
use crate::os::signals::Interruptions;
use crate::worker::hang::Threads;

const EXAMPLES: &str = "\
Examples:
  sudo npu-trace hang                  the job on this host
  sudo npu-trace hang --pid 1234 --wait 5m
  npu-trace hang --slurm-job 4711

It only reads: nothing is loaded into the job, and no thread is stopped.
Exit status: 0 whatever the verdict, 1 failed, 2 wrong usage, 3 a host or a rank could not be looked at,
4 the job is hung, with --fail-on-finding.";

/// The arguments of `hang`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    selectors: JobSelectionArgs,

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

pub fn run(args: Args) -> Result<Status> {
    if !args.selectors.is_remote() {
        require_root("hang")?;
    }
    let found = args.selectors.find()?;
    let mut outcome = CaptureOutcome {
        notices: found.all_notices(),
        ..CaptureOutcome::default()
    };
    let trainers = found
        .one_job()
        .inspect_err(|_| Warnings::show_all(&outcome, true))?;
    let interruptions = Interruptions::default();
    interruptions.catch_first_ctrl_c()?;

    let wait = args.wait.map(|time| Duration::from_nanos(time as u64));
    let (mut snapshot, diagnosis) = hang::run(
        &found.hosts,
        trainers,
        Threads::All,
        wait,
        |diagnosis, elapsed| {
            show_progress(diagnosis, elapsed);
            interruptions.count() == 0
        },
    );
    outcome.merge(CaptureOutcome {
        notices: std::mem::take(&mut snapshot.notices),
        ..CaptureOutcome::default()
    });
    Warnings::show_all(&outcome, trainers.len() > 1);
    if snapshot.ranks.is_empty() {
        let advice = if snapshot.dead.is_empty() {
            "See the warnings."
        } else {
            "The job has ended."
        };
        bail!(Diagnostic::new("no rank could be looked at").with_advice(advice));
    }

    if args.json {
        terminal::result(&format!(
            "{:#}\n",
            render::hang::json(&snapshot, &diagnosis, &outcome)
        ));
    } else {
        let width = terminal::result_width();
        terminal::result(&in_chosen_language(|| {
            render::hang::text(&snapshot, &diagnosis, args.threads, width)
        }));
    }
    let fails = args.fail_on_finding && diagnosis.verdict == HangVerdict::Hung;
    Ok(Status::of(outcome.is_complete()).or_finding(fails))
}

fn show_progress(diagnosis: &HangDiagnosis, elapsed: Duration) {
    if terminal::is_live() {
        let verdict = format!("{:?}", diagnosis.verdict).to_lowercase();
        terminal::progress(&format!("looked for {} s: {verdict} so far", elapsed.as_secs()));
    }
}
