//! `npu-trace diagnose`.

mod args;
mod next;

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use tracer_analysis::analysis::diagnosis::NextStep;
use tracer_analysis::model::language::{in_chosen_language, phrase};
use tracer_analysis::model::{CaptureOutcome, Diagnose, Diagnostic, NotRunning, Notice, NoticeKind};
use tracer_analysis::render::diagnosis::{self as render, ExaminedJob};

pub use self::args::Args;
use super::root::require_root;
use super::status::Status;
use super::tensors::TensorProgress;
use super::terminal;
use super::warnings::Warnings;
use crate::commands::diagnose::folder::{self, Folder};
use crate::commands::diagnose::running::RunningJob;
use crate::commands::diagnose::{files, gone, layer};
use crate::commands::job::FoundJobs;
use crate::hosts::{SlurmRecord, Transport};
use crate::os::signals::Interruptions;
use crate::target::Scope;

pub fn run(args: &Args) -> Result<Status> {
    let started_at = Instant::now();
    args.check()?;
    for path in &args.paths {
        path.metadata()
            .diagnose(|| Diagnostic::new(format!("cannot read {}", path.display())))?;
    }
    if !args.reads_only_files() && !args.selectors.is_remote() {
        require_root("diagnose")?;
    }
    let folder = Folder::create(args.output.as_deref())?;
    let mut job = if args.reads_only_files() {
        files::examine(&args.paths, &folder.path)?
    } else {
        examine_job(args, &folder.path, started_at)?
    };
    job.remove_secrets();

    let next = next::command(args, &job);
    let result = format!("{:#}\n", render::json(&job, &next, &folder.path));
    Warnings::show_all(&job.outcome, job.ranks.len() > 1);
    if args.json {
        terminal::result(&result);
    } else {
        terminal::result(&in_chosen_language(|| {
            render::text(&job, &next, &folder.path, terminal::result_width())
        }));
    }
    folder.save(folder::RESULT, &result)?;
    folder.save(folder::PAGE, &in_chosen_language(|| render::page(&job, &next)))?;
    let fails = args.fail_on_finding && job.diagnosis.state.is_problem();
    Ok(Status::of(job.outcome.is_complete()).or_finding(fails))
}

fn examine_job(args: &Args, directory: &Path, started_at: Instant) -> Result<ExaminedJob> {
    let absence = match args.selectors.find() {
        Ok(found) if found.jobs.is_empty() => {
            found.check_hosts().inspect_err(|_| show_notices(&found))?;
            found.one_job().err()
        }
        Ok(found) => return examine_running(args, found, directory, started_at),
        Err(error) if error.chain().any(|cause| cause.is::<NotRunning>()) => Some(error),
        Err(error) => return Err(error),
    };

    terminal::progress("no rank is running; reading the logs");
    let transport = args.selectors.transport()?;
    let is_slurm = matches!(transport, Some(Transport::Slurm { .. }));
    let logs = gone::collect_logs(transport, args.selectors.hosts.options(), &args.paths)?;
    let has_no_logs = logs.processes.is_empty() && args.paths.is_empty() && !is_slurm;
    if let Some(error) = absence.filter(|_| has_no_logs) {
        let advice = "No log of the last day shows a job either. If the job has died, give its console output as a path.";
        return Err(Diagnostic::of(&error).with_advice(advice).into());
    }
    let mut job = gone::of_logs(logs, is_slurm || !args.paths.is_empty())?;
    if matches!(args.selectors.scope(), Scope::Processes(_)) && args.paths.is_empty() {
        job.diagnosis.update(|diagnosis| {
            diagnosis.text.insert_str(
                0,
                phrase("That process is gone, so this is about the last job in the host's logs. "),
            )
        });
    }
    Ok(job)
}

fn examine_running(
    args: &Args,
    found: FoundJobs,
    directory: &Path,
    started_at: Instant,
) -> Result<ExaminedJob> {
    let trainers = found.one_job().inspect_err(|_| show_notices(&found))?;
    let mut options = args.capture_options();
    if found.hosts.is_local() && !options.no_agent {
        options.allow_old_mspti = args.tracing.allows_old_mspti(trainers);
    }
    let mut consoles = args.paths.clone();
    let hosts = &args.selectors.hosts;
    if let Some(record) = hosts
        .slurm_job()
        .and_then(|job| SlurmRecord::of(job, hosts.options().timeout).ok())
    {
        consoles.extend(record.consoles);
    }
    let interruptions = Interruptions::default();
    interruptions.catch()?;
    let running = RunningJob {
        hosts: &found.hosts,
        trainers,
        consoles,
        options,
        provenance: args.provenance(),
        wait: args.wait,
        started_at,
        directory,
        outcome: outcome_of(found.all_notices()),
        on_stage: &show_stage,
        interruptions: &|| interruptions.count(),
    };
    let mut job = running.examine()?;

    let is_about_loss = matches!(job.diagnosis.next, NextStep::FindLayer | NextStep::FollowTensors);
    if args.tensors && is_about_loss {
        show_stage("looking for the layer");
        if let Err(error) = layer::find(
            found,
            &mut job,
            directory,
            &mut TensorProgress::new(interruptions),
        ) {
            let cause = Diagnostic::of(&error).prefixed("the layer was not found");
            job.outcome
                .notices
                .push(Notice::warning(NoticeKind::NoTensors, cause));
        }
    } else if args.tensors {
        terminal::note("--tensors was not needed, because the loss does not diverge");
    }
    Ok(job)
}

fn show_stage(text: &str) {
    log::info!("{text}");
    terminal::progress(text);
}

fn show_notices(found: &FoundJobs) {
    Warnings::show_all(&outcome_of(found.all_notices()), true);
}

fn outcome_of(notices: Vec<Notice>) -> CaptureOutcome {
    CaptureOutcome {
        notices,
        ..CaptureOutcome::default()
    }
}
