//! `npu-trace monitor`.

mod args;
mod errands;
mod screen;
mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, IsTerminal};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use anyhow::{Result, bail, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;

pub use self::args::Args;
use self::screen::{Form, Screen};
use super::warnings::Warnings;
use super::{Status, require_root, terminal};
use crate::analysis::{Kind, NameFilter};
use crate::error::Usage;
use crate::monitor::{self, Command, Settings, Tuning, control};
use crate::outlets::{Directory, Figures, Message, Outlets, Who};
use crate::signals::is_hang_up_ignored;
use crate::sources::Clock;
use crate::target::Scope;
use crate::timeline::{Ending, SECOND};

/// Where the monitor's messages, the user's signals and later commands meet.
struct Hub {
    outlets: Outlets,
    commands: Sender<Command>,
    status: control::Status,
    figures: BTreeMap<Who, Figures>,
    has_joined: bool,
    has_failed: bool,
    is_complete: bool,
}

fn lock(hub: &Mutex<Hub>) -> MutexGuard<'_, Hub> {
    hub.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn run(args: Args) -> Result<Status> {
    if args.status || args.update || args.dump || args.stop {
        return errands::run(&args);
    } else if !args.selectors.names_any() && !args.start.npu_monitor_start {
        let ways = "Name it with --pid, --all, --hosts, --slurm-job or --kube. To change a monitor that is running, add --update.";
        bail!(Usage(format!("which job?\n{ways}")));
    }
    let Args { selectors, target, tuning, start, json, .. } = args;
    start.check()?;
    let form = match () {
        () if json => Form::Json,
        () if io::stdout().is_terminal() && terminal::is_live() => Form::Table,
        () => Form::Lines,
    };
    let kinds = if start.no_agent { BTreeSet::new() } else { [Kind::Kernel, Kind::Communication].into() };
    let interval = if form == Form::Table { 2 * SECOND } else { 60 * SECOND };
    let tuning = tuning.over(Tuning { interval, kinds, filter: NameFilter::default() }, !start.no_agent)?;
    if !selectors.is_remote() {
        require_root("monitor --all")?;
    }
    let mut found = selectors.find()?;
    let ending = Ending { notices: found.all_notices(), ..Ending::default() };
    Warnings::show_all(&ending, true);
    ensure!(found.fleet.as_ref().is_none_or(|fleet| !fleet.is_empty()), "no host could be used");
    let (choice, flight) = (selectors.choice(&found), start.flight());
    if found.fleet.is_none() && (flight.slow_step.is_some() || flight.hang.is_some()) {
        Directory::open(&flight.directory)?.check_writable()?;
    }
    if choice.trainers.is_empty() {
        terminal::line("No trainer is running yet. Waiting for one.");
    }
    let ((commands, inbox), mut outlets) = (mpsc::channel(), start.open(found.fleet.is_some())?);
    let wants_records = outlets.want_records();
    outlets.add("the terminal".into(), Screen::new(form, commands.clone()))?;
    let allow_old_mspti = target.allow_old_mspti
        || (found.fleet.is_none() && !start.no_agent && target.allows_old_mspti(&choice.trainers));
    let is_for_named = matches!(choice.scope, Scope::Processes(_));
    let settings = Settings {
        choice,
        tuning,
        duration: start.duration.filter(|it| *it > 0),
        step_marker: target.step_marker,
        no_agent: start.no_agent,
        allow_old_mspti,
        overhead_budget: start.overhead_budget,
        wants_records,
        flight,
    };

    let hub = Arc::new(Mutex::new(Hub::new(&settings, outlets, commands, ending.is_complete())));
    obey_signals(hub.clone())?;
    let theirs = hub.clone();
    control::listen(move |command| Some(lock(&theirs).obey(command)))?;
    let emit = |message| lock(&hub).pass_on(message, is_for_named);
    let outcome = match found.fleet.take() {
        Some(fleet) => fleet.monitor(&settings, inbox, &emit),
        None => monitor::run(settings, &inbox, &mut { emit }),
    };
    let outlets = std::mem::take(&mut lock(&hub).outlets);
    let last = Ending { notices: outlets.finish(), ..Ending::default() };
    Warnings::show_all(&last, true);
    let hub = lock(&hub);
    ensure!(hub.has_joined || !hub.has_failed, "no rank could be monitored\nSee the warnings.");
    outcome.map(|()| Status::of(hub.is_complete && last.is_complete()))
}

/// A second Ctrl-C ends it at once, which the job does not notice.
fn obey_signals(hub: Arc<Mutex<Hub>>) -> Result<()> {
    let is_stopping = Arc::new(AtomicBool::new(false));
    // Actions run in this order. After the next, it could find the flag set by the very signal that it handles.
    signal_hook::flag::register_conditional_default(SIGINT, is_stopping.clone())?;
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGUSR1])?;
    if !is_hang_up_ignored() {
        signals.add_signal(SIGHUP)?;
    }
    thread::Builder::new().name("signals".into()).spawn(move || {
        for signal in &mut signals {
            is_stopping.fetch_or(signal != SIGUSR1, Ordering::Relaxed);
            lock(&hub).obey(Some(if signal == SIGUSR1 { Command::Dump } else { Command::Stop }));
        }
    })?;
    Ok(())
}

impl Hub {
    fn new(settings: &Settings, outlets: Outlets, commands: Sender<Command>, is_complete: bool) -> Self {
        let (sinks, ranks, figures, dumps, last_dump) = Default::default();
        let status = control::Status {
            pid: std::process::id(),
            started_ns: Clock::start().now(),
            tuning: settings.tuning.clone(),
            has_agent: !settings.no_agent,
            flight: settings.flight.clone(),
            sinks,
            ranks,
            figures,
            dumps,
            last_dump,
        };
        Self {
            outlets,
            commands,
            status,
            figures: BTreeMap::new(),
            has_joined: false,
            has_failed: false,
            is_complete,
        }
    }

    fn obey(&mut self, command: Option<Command>) -> control::Status {
        if let Some(Command::Tune(tuning)) = &command {
            self.status.tuning = tuning.clone();
        }
        command.map(|command| self.commands.send(command));
        control::Status {
            sinks: self.outlets.health(),
            figures: self.figures.values().cloned().collect(),
            ..self.status.clone()
        }
    }

    /// Where the user named processes and none can be monitored, there is nothing to wait for.
    fn pass_on(&mut self, message: Message, is_for_named: bool) {
        match &message {
            Message::Joined(who) => self.has_joined |= self.status.ranks.insert(who.clone()),
            Message::Left(who) => _ = (self.status.ranks.remove(who), self.figures.remove(who)),
            Message::Interval(interval) => {
                for it in &interval.ranks {
                    let latest = self.figures.get(&it.who).map_or(it.clone(), |earlier| it.after(earlier));
                    self.figures.insert(it.who.clone(), latest);
                }
                if is_for_named && self.has_failed && !self.has_joined {
                    self.obey(Some(Command::Stop));
                }
            }
            Message::Dump(dump) => {
                (self.status.dumps, self.status.last_dump) = (self.status.dumps + 1, Some(dump.clone()))
            }
            Message::Notice(notice) => {
                self.is_complete &= !notice.incomplete;
                self.has_failed |= notice.kind == "rank_failed";
            }
            Message::Records(..) | Message::Tensors { .. } => {}
        }
        self.outlets.send(message);
        for notice in self.outlets.complaints() {
            self.is_complete = false;
            self.outlets.send(Message::Notice(notice));
        }
    }
}
