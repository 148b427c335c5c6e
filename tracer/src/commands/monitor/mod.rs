//! `monitor`: runs a monitor, or controls one that is running.
//!
//! [`run`] starts a monitor on each host, and passes their messages to the exporters. Each host keeps its own dumps.
//! [`control`] is for a later command, which reaches that process through its [`socket`].

pub mod control;
mod socket;
mod state;
mod status;

use std::collections::BTreeSet;
use std::sync::mpsc::{self, Receiver, Sender};

use anyhow::{Result, bail};
use tracer_analysis::model::metrics::{MonitorMessage, RankLabel};
use tracer_analysis::model::{Diagnostic, Notice, NoticeKind};

use self::state::SharedState;
pub use self::status::MonitorStatus;
use crate::exporters::Exporters;
use crate::hosts::{Host, HostEvent, Hosts};
use crate::os::signals::{self, MonitorSignal};
use crate::os::threads;
use crate::target::Trainer;
use crate::worker::monitor::{MonitorCommand, MonitorHost, MonitorSettings};

/// The queue of commands for a monitor. It is made first, so that an exporter can hold a sender and stop the monitor.
pub struct CommandQueue {
    sender: Sender<MonitorCommand>,
    receiver: Receiver<MonitorCommand>,
}

/// How a monitor has ended.
pub struct MonitorResult {
    /// The exporters' losses that were not reported while it ran. There may be some even if it failed.
    pub last_notices: Vec<Notice>,
    /// Whether there was no warning, while it ran or among the last notices.
    pub is_complete: bool,
    /// Why the monitor as a whole failed, if it did.
    pub error: Option<anyhow::Error>,
}

impl CommandQueue {
    pub fn sender(&self) -> Sender<MonitorCommand> {
        self.sender.clone()
    }
}

impl Default for CommandQueue {
    fn default() -> Self {
        let (sender, receiver) = mpsc::channel();
        Self { sender, receiver }
    }
}

/// Returns when the monitor is stopped, its duration is over, or the processes that the user named have ended.
///
/// Signals and the control socket add their commands to `commands`.
pub fn run(
    hosts: &Hosts,
    settings: &MonitorSettings,
    msmonitor_hosts: Option<Vec<String>>,
    exporters: Exporters,
    commands: CommandQueue,
) -> MonitorResult {
    let state = SharedState::new(settings, msmonitor_hosts, exporters, commands.sender);
    let mut error = accept_commands(&state)
        .and_then(|()| monitor_hosts(hosts, settings, commands.receiver, &state))
        .err();
    let last_notices = state.finish_exporters();
    if state.have_all_ranks_failed() {
        error = Some(
            Diagnostic::new("no rank could be monitored")
                .with_advice("See the warnings.")
                .into(),
        );
    }
    MonitorResult {
        is_complete: state.is_complete() && last_notices.is_empty(),
        last_notices,
        error,
    }
}

fn accept_commands(state: &SharedState) -> Result<()> {
    let signal_state = state.clone();
    signals::handle_monitor_signals(move |signal| {
        let command = if signal == MonitorSignal::Dump {
            MonitorCommand::Dump
        } else {
            MonitorCommand::Stop
        };
        signal_state.handle_command(command);
    })?;
    let socket_state = state.clone();
    socket::listen(move |command| {
        if let Some(command) = command {
            socket_state.handle_command(command);
        }
        socket_state.status()
    })
}

fn monitor_hosts(
    hosts: &Hosts,
    settings: &MonitorSettings,
    commands: Receiver<MonitorCommand>,
    state: &SharedState,
) -> Result<()> {
    let request = |host: &Host, trainers| request_for(host, trainers, settings);
    let mut session = hosts.start_everywhere(&settings.filter.trainers, request)?;
    let broadcast = session.broadcaster();
    threads::spawn("commands", move || {
        for command in commands {
            broadcast(command);
        }
    })?;

    let mut ranks_by_host: Vec<BTreeSet<RankLabel>> = vec![BTreeSet::new(); session.hosts.len()];
    while let Some((index, event)) = session.receive() {
        let host = &session.hosts[index];
        let ranks = &mut ranks_by_host[index];
        match event {
            HostEvent::Reply(message) => {
                if let MonitorMessage::Joined(label) = &message {
                    ranks.insert(label.clone());
                } else if let MonitorMessage::Left(label) = &message {
                    ranks.remove(label);
                }
                state.on_message(message);
            }
            HostEvent::Failed(error) if host.is_local => bail!(error),
            HostEvent::Failed(error) => {
                state.on_message(MonitorMessage::Notice(host_lost(&host.name, error)));
                for label in std::mem::take(ranks) {
                    state.on_message(MonitorMessage::Left(label));
                }
            }
            HostEvent::Done => {}
        }
    }
    Ok(())
}

fn request_for(host: &Host, trainers: Vec<Trainer>, settings: &MonitorSettings) -> MonitorHost {
    let mut settings = settings.clone();
    settings.filter.trainers = trainers;
    settings.filter.scope = host.scope.clone();
    settings.filter.host = Some(host.discovered.host_name.clone());
    MonitorHost { settings }
}

fn host_lost(host: &str, cause: Diagnostic) -> Notice {
    let diagnostic = Diagnostic::new(format!("lost {host}"))
        .with_advice("Its monitor has ended, and the job is not affected.")
        .because_of(cause);
    Notice::warning(NoticeKind::HostFailed, diagnostic)
}
