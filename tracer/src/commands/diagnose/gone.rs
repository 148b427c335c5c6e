//! Examines a job of which no process is left, from its logs.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use tracer_analysis::analysis::diagnosis::{Diagnosis, NextStep};
use tracer_analysis::analysis::postmortem::Run;
use tracer_analysis::model::language::{Bilingual, tr};
use tracer_analysis::model::logs::LogSummary;
use tracer_analysis::render::diagnosis::ExaminedJob;
use tracer_analysis::render::postmortem::local_time;

use crate::commands::postmortem::{self, Examined, hosts};
use crate::hosts::{ConnectOptions, Hosts, Transport};
use crate::target::Scope;
use crate::worker::logs::ReadHostLogs;

/// A host's older logs are taken for those of other jobs.
const MAX_LOG_AGE: Duration = Duration::from_hours(24);

/// The job's logs on its hosts, or without a transport on this one. `consoles` are further files of this host.
pub fn collect_logs(
    transport: Option<Transport>,
    options: ConnectOptions,
    consoles: &[PathBuf],
) -> Result<LogSummary> {
    let modified_since = SystemTime::now().checked_sub(MAX_LOG_AGE);
    let mut logs = match transport {
        Some(transport) => hosts::collect(transport, &[], modified_since, options.without_root(), |_| {})?,
        None => hosts::read_hosts(&Hosts::local(Scope::Host)?, |_| ReadHostLogs {
            modified_since,
            ..ReadHostLogs::default()
        })?,
    };
    logs.merge(postmortem::read(consoles)?);
    Ok(logs)
}

/// With `prefers_console`, a run without a console is probably another job's.
pub fn of_logs(logs: LogSummary, prefers_console: bool) -> Result<ExaminedJob> {
    let Examined {
        runs,
        chosen,
        notices,
    } = postmortem::examine(logs, None, prefers_console)?;
    let has_run_again = |later: &Run| {
        2 * later.processes > runs[chosen].processes && (later.has_console || !runs[chosen].has_console)
    };
    let newest = (chosen + 1..runs.len()).rfind(|position| has_run_again(&runs[*position]));
    let run = Bilingual::of(|| runs[newest.unwrap_or(chosen)].clone());
    let mut job = match Bilingual::of(|| Diagnosis::of_postmortem(&run.postmortem)).transpose() {
        Some(mut diagnosis) => {
            if let Some(end) = run.end.and_then(local_time) {
                diagnosis
                    .update(|diagnosis| diagnosis.text += &tr!(" The logs of this run end at {end}.", end));
            }
            ExaminedJob {
                run: Some(run),
                ..ExaminedJob::new(diagnosis)
            }
        }
        None => {
            let text = "The logs of the last run show no failure. The job may have finished, or not have opened its devices yet.";
            ExaminedJob::new(Diagnosis::undecided(text, NextStep::ReadLogs))
        }
    };
    job.outcome.notices = notices;
    Ok(job)
}
