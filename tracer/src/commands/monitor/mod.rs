//! `monitor`: runs a monitor on each host, and passes their messages to the exporters.
//!
//! Each host keeps its own dumps.

pub mod control;
mod state;

use std::collections::BTreeSet;
use std::sync::mpsc::{Receiver, Sender};

use anyhow::{Result, bail};
use tracer_analysis::model::metrics::{MonitorMessage, RankLabel};
use tracer_analysis::model::{Diagnostic, Notice, NoticeKind};

use self::state::SharedState;
use crate::exporters::Exporters;
use crate::hosts::{Host, HostEvent, Hosts};
use crate::os::signals::{self, MonitorSignal};
use crate::os::threads;
use crate::target::Trainer;
use crate::worker::monitor::{MonitorCommand, MonitorSettings};

/// How a monitor has ended.
pub struct MonitorResult {
    /// The exporters' losses that have not been reported while it ran.
    pub last_notices: Vec<Notice>,
    /// No warning came while it ran.
    pub was_complete: bool,
    /// Ranks failed, and none was ever monitored.
    pub has_failed: bool,
}

/// Returns when it has been told to stop, its time is over, or the processes that it was given have ended.
///
/// The commands come from signals, from the control socket, and from whoever else holds a sender of the channel.
pub fn run(
    hosts: &Hosts,
    settings: &MonitorSettings,
    exporters: Exporters,
    (sender, commands): (Sender<MonitorCommand>, Receiver<MonitorCommand>),
) -> (MonitorResult, Result<()>) {
    let state = SharedState::new(settings, exporters, sender);
    let outcome = listen(&state).and_then(|()| follow(hosts, settings, commands, &state));
    (state.finish(), outcome)
}

fn listen(state: &SharedState) -> Result<()> {
    let for_signals = state.clone();
    signals::handle_monitor_signals(move |signal| {
        let command = if signal == MonitorSignal::Dump {
            MonitorCommand::Dump
        } else {
            MonitorCommand::Stop
        };
        for_signals.handle_command(Some(command));
    })?;
    let for_socket = state.clone();
    control::listen(move |command| Some(for_socket.handle_command(command)))
}

fn follow(
    hosts: &Hosts,
    settings: &MonitorSettings,
    commands: Receiver<MonitorCommand>,
    state: &SharedState,
) -> Result<()> {
    let request = |host: &Host, trainers| settings_for(host, trainers, settings);
    let mut session = hosts.start_everywhere(&settings.filter.trainers, request)?;
    let broadcast = session.broadcaster();
    threads::spawn("commands", move || commands.into_iter().for_each(broadcast))?;

    let mut ranks_by_host: Vec<BTreeSet<RankLabel>> = vec![BTreeSet::new(); session.hosts.len()];
    while let Some((host, event)) = session.receive() {
        let ranks = &mut ranks_by_host[host];
        match event {
            HostEvent::Reply(message) => {
                match &message {
                    MonitorMessage::Joined(label) => _ = ranks.insert(label.clone()),
                    MonitorMessage::Left(label) => _ = ranks.remove(label),
                    _ => {}
                }
                state.on_message(message);
            }
            HostEvent::Failed(error) if session.hosts[host].is_local => bail!(error),
            HostEvent::Failed(error) => {
                let lost = Diagnostic::new(format!("lost {}", session.hosts[host].name))
                    .with_advice("Its monitor has ended, and the job is not affected.")
                    .because_of(error);
                state.on_message(MonitorMessage::Notice(Notice::warning(
                    NoticeKind::HostFailed,
                    lost,
                )));
                for label in std::mem::take(ranks) {
                    state.on_message(MonitorMessage::Left(label));
                }
            }
            HostEvent::Done => {}
        }
    }
    Ok(())
}

fn settings_for(host: &Host, trainers: Vec<Trainer>, settings: &MonitorSettings) -> MonitorSettings {
    let mut settings = settings.clone();
    settings.filter.trainers = trainers;
    settings.filter.scope = host.scope.clone();
    settings.filter.host = Some(host.discovered.host_name.clone());
    settings
}
