//! `npu-trace monitor`. This file starts a monitor, and [`control`] reaches one that is running.

mod args;
mod control;
mod detach;
mod screen;
mod values;

use std::collections::BTreeSet;
use std::io::{self, IsTerminal};

use anyhow::{Result, bail};
use tracer_analysis::model::{ActivityKind, CaptureOutcome, NameFilter, Notice, SECOND, Time, Usage};

pub use self::args::Args;
use self::screen::{Screen, ScreenFormat};
use super::root::require_root;
use super::status::Status;
use super::terminal;
use super::warnings::Warnings;
use crate::commands::monitor::{self, CommandQueue};
use crate::exporters::Directory;
use crate::worker::monitor::{LiveSettings, MonitorSettings};

const DEFAULT_INTERVAL: Time = 60 * SECOND;
/// Somebody is watching a table, and does not want to wait for it.
const DEFAULT_INTERVAL_FOR_TABLE: Time = 2 * SECOND;

pub fn run(args: Args) -> Result<Status> {
    if args.is_for_running_monitor() {
        return control::run(&args);
    }
    match &args.start.detach {
        Some(_) if detach::is_background_process() => detach::leave_terminal()?,
        Some(directory) => return detach::start(&args, directory),
        None => {}
    }
    start_monitor(args)
}

fn start_monitor(args: Args) -> Result<Status> {
    let Args {
        selectors,
        target,
        live,
        start,
        json,
        ..
    } = args;
    if !selectors.names_any() && !start.npu_monitor_start {
        let advice = "Name it with --pid, --all, --hosts, --slurm-job or --kube. \
                      To change a monitor that is running, add --update.";
        bail!(Usage::new("which job?", advice));
    }
    start.check()?;
    let format = screen_format(json);
    let has_agent = !start.no_agent;
    let live = live.apply_to(default_live_settings(format, has_agent), has_agent)?;
    if !selectors.is_remote() {
        require_root("monitor --all")?;
    }

    let found = selectors.find()?;
    let first_notices = found.all_notices();
    let found_everything = first_notices.iter().all(|notice| !notice.incomplete);
    show_notices(first_notices);
    found.check_hosts()?;
    let is_local = found.hosts.is_local();
    let filter = selectors.trainer_filter(&found);
    let flight_recorder = start.flight_recorder();
    let has_dump_trigger = flight_recorder.slow_step.is_some() || flight_recorder.no_step_timeout.is_some();
    if is_local && has_dump_trigger {
        Directory::open(&flight_recorder.directory)?.check_writable()?;
    }
    if filter.trainers.is_empty() {
        terminal::line("No trainer is running yet. Waiting for one.");
    }

    let commands = CommandQueue::default();
    let mut exporters = start.open_exporters(!is_local)?;
    exporters.add("the terminal".into(), Screen::new(format, commands.sender()))?;
    let allow_old_mspti =
        target.allow_old_mspti || (is_local && has_agent && target.allows_old_mspti(&filter.trainers));
    let settings = MonitorSettings {
        filter,
        live,
        duration: start.duration.filter(|duration| *duration > 0),
        step_marker: target.step_marker,
        no_agent: start.no_agent,
        allow_old_mspti,
        overhead_budget: start.overhead_budget,
        wants_records: exporters.want_records(),
        flight_recorder,
    };

    let msmonitor_hosts = start.npu_monitor_start.then(|| selectors.words_for_hosts());
    let result = monitor::run(&found.hosts, &settings, msmonitor_hosts, exporters, commands);
    show_notices(result.last_notices);
    match result.error {
        Some(error) => Err(error),
        None => Ok(Status::of(found_everything && result.is_complete)),
    }
}

fn screen_format(wants_json: bool) -> ScreenFormat {
    if wants_json {
        ScreenFormat::Json
    } else if io::stdout().is_terminal() && terminal::is_live() {
        ScreenFormat::Table
    } else {
        ScreenFormat::Lines
    }
}

fn default_live_settings(format: ScreenFormat, has_agent: bool) -> LiveSettings {
    let interval = match format {
        ScreenFormat::Table => DEFAULT_INTERVAL_FOR_TABLE,
        ScreenFormat::Lines | ScreenFormat::Json => DEFAULT_INTERVAL,
    };
    let kinds = if has_agent {
        [ActivityKind::Kernel, ActivityKind::Communication].into()
    } else {
        BTreeSet::new()
    };
    LiveSettings {
        interval,
        kinds,
        filter: NameFilter::default(),
    }
}

fn show_notices(notices: Vec<Notice>) {
    let outcome = CaptureOutcome {
        notices,
        ..CaptureOutcome::default()
    };
    Warnings::show_all(&outcome, true);
}
