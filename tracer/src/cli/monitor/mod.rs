//! `npu-trace monitor`.

mod args;
mod control;
mod screen;
mod table;

use std::collections::BTreeSet;
use std::io::{self, IsTerminal};
use std::sync::mpsc;

use anyhow::{Result, bail, ensure};
use tracer_analysis::model::{ActivityKind, CaptureOutcome, Diagnostic, NameFilter, SECOND, Usage};

pub use self::args::Args;
use self::screen::{Form, Screen};
use super::warnings::Warnings;
use super::{Status, require_root, terminal};
use crate::commands::monitor;
use crate::exporters::Directory;
use crate::worker::monitor::{LiveSettings, MonitorSettings};

pub fn run(args: Args) -> Result<Status> {
    if args.status || args.update || args.dump || args.stop {
        return control::run(&args);
    } else if !args.selectors.names_any() && !args.start.npu_monitor_start {
        let ways = "Name it with --pid, --all, --hosts, --slurm-job or --kube. To change a monitor that is running, add --update.";
        bail!(Usage::new("which job?", ways));
    }
    let Args {
        selectors,
        target,
        tuning,
        start,
        json,
        ..
    } = args;
    start.check()?;
    let form = match () {
        () if json => Form::Json,
        () if io::stdout().is_terminal() && terminal::is_live() => Form::Table,
        () => Form::Lines,
    };
    let kinds = if start.no_agent {
        BTreeSet::new()
    } else {
        [ActivityKind::Kernel, ActivityKind::Communication].into()
    };
    let interval = if form == Form::Table {
        2 * SECOND
    } else {
        60 * SECOND
    };
    let tuning = tuning.over(
        LiveSettings {
            interval,
            kinds,
            filter: NameFilter::default(),
        },
        !start.no_agent,
    )?;
    if !selectors.is_remote() {
        require_root("monitor --all")?;
    }
    let found = selectors.find()?;
    let ending = CaptureOutcome {
        notices: found.all_notices(),
        ..CaptureOutcome::default()
    };
    Warnings::show_all(&ending, true);
    found.check_hosts()?;
    let (choice, flight) = (selectors.choice(&found), start.flight());
    if found.hosts.is_local() && (flight.slow_step.is_some() || flight.hang.is_some()) {
        Directory::open(&flight.directory)?.check_writable()?;
    }
    if choice.trainers.is_empty() {
        terminal::line("No trainer is running yet. Waiting for one.");
    }
    let ((commands, inbox), mut outlets) = (mpsc::channel(), start.open(!found.hosts.is_local())?);
    let wants_records = outlets.want_records();
    outlets.add("the terminal".into(), Screen::new(form, commands.clone()))?;
    let allow_old_mspti = target.allow_old_mspti
        || (found.hosts.is_local() && !start.no_agent && target.allows_old_mspti(&choice.trainers));
    let settings = MonitorSettings {
        filter: choice,
        live: tuning,
        duration: start.duration.filter(|it| *it > 0),
        step_marker: target.step_marker,
        no_agent: start.no_agent,
        allow_old_mspti,
        overhead_budget: start.overhead_budget,
        wants_records,
        flight_recorder: flight,
    };

    let (result, outcome) = monitor::run(&found.hosts, &settings, outlets, (commands, inbox));
    let last = CaptureOutcome {
        notices: result.last_notices,
        ..CaptureOutcome::default()
    };
    Warnings::show_all(&last, true);
    ensure!(
        !result.has_failed,
        Diagnostic::new("no rank could be monitored").with_advice("See the warnings.")
    );
    outcome.map(|()| Status::of(ending.is_complete() && result.was_complete && last.is_complete()))
}
