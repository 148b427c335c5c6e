//! The state of a running monitor, shared by the threads that receive its messages, signals and commands.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tracer_analysis::model::metrics::{MonitorMessage, RankLabel, RankMetrics};
use tracer_analysis::model::{Notice, NoticeKind};

use super::status::MonitorStatus;
use crate::exporters::Exporters;
use crate::os::Clock;
use crate::target::Scope;
use crate::worker::monitor::{MonitorCommand, MonitorSettings};

/// A handle to the monitor's state, for any thread. Nothing waits while it holds the lock.
#[derive(Clone)]
pub(super) struct SharedState(Arc<Mutex<MonitorState>>);

struct MonitorState {
    exporters: Exporters,
    commands: Sender<MonitorCommand>,
    /// Its exporters and metrics are filled in only when it is asked for.
    status: MonitorStatus,
    newest_metrics: BTreeMap<RankLabel, RankMetrics>,
    /// The user named processes, so no others will come.
    is_for_named_processes: bool,
    has_any_rank_joined: bool,
    has_any_rank_failed: bool,
    is_complete: bool,
}

impl SharedState {
    pub fn new(
        settings: &MonitorSettings,
        msmonitor_hosts: Option<Vec<String>>,
        exporters: Exporters,
        commands: Sender<MonitorCommand>,
    ) -> Self {
        let status = MonitorStatus {
            pid: std::process::id(),
            started_ns: Clock::start().now(),
            live: settings.live.clone(),
            has_agent: !settings.no_agent,
            flight_recorder: settings.flight_recorder.clone(),
            exporters: Vec::new(),
            ranks: BTreeSet::new(),
            metrics: Vec::new(),
            dumps: 0,
            last_dump: None,
            msmonitor_hosts,
        };
        Self(Arc::new(Mutex::new(MonitorState {
            exporters,
            commands,
            status,
            newest_metrics: BTreeMap::new(),
            is_for_named_processes: matches!(settings.filter.scope, Scope::Processes(_)),
            has_any_rank_joined: false,
            has_any_rank_failed: false,
            is_complete: true,
        })))
    }

    fn lock(&self) -> MutexGuard<'_, MonitorState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Passes a command on to the hosts.
    pub fn handle_command(&self, command: MonitorCommand) {
        let mut state = self.lock();
        if let MonitorCommand::Update(settings) = &command {
            state.status.live = settings.clone();
        }
        let _ = state.commands.send(command);
    }

    pub fn status(&self) -> MonitorStatus {
        let state = self.lock();
        MonitorStatus {
            exporters: state.exporters.health(),
            metrics: state.newest_metrics.values().cloned().collect(),
            ..state.status.clone()
        }
    }

    /// Takes in a host's message, and passes it on to the exporters.
    pub fn on_message(&self, message: MonitorMessage) {
        let mut state = self.lock();
        state.update(&message);
        state.exporters.send(message);
        for notice in state.exporters.new_failures() {
            state.is_complete = false;
            state.exporters.send(MonitorMessage::Notice(notice));
        }
    }

    /// Waits for the exporters to finish. Returns notices of the losses that have not been reported.
    pub fn finish_exporters(&self) -> Vec<Notice> {
        let exporters = std::mem::take(&mut self.lock().exporters);
        exporters.finish()
    }

    /// Whether there has been no warning so far.
    pub fn is_complete(&self) -> bool {
        self.lock().is_complete
    }

    /// Whether ranks have failed, and none was ever monitored.
    pub fn have_all_ranks_failed(&self) -> bool {
        self.lock().have_all_ranks_failed()
    }
}

impl MonitorState {
    fn have_all_ranks_failed(&self) -> bool {
        self.has_any_rank_failed && !self.has_any_rank_joined
    }

    fn update(&mut self, message: &MonitorMessage) {
        match message {
            MonitorMessage::Joined(label) => {
                self.status.ranks.insert(label.clone());
                self.has_any_rank_joined = true;
            }
            MonitorMessage::Left(label) => {
                self.status.ranks.remove(label);
                self.newest_metrics.remove(label);
            }
            MonitorMessage::Interval(interval) => {
                for metrics in &interval.ranks {
                    let earlier = self.newest_metrics.get(&metrics.label);
                    let newest = earlier.map_or_else(|| metrics.clone(), |earlier| metrics.after(earlier));
                    self.newest_metrics.insert(metrics.label.clone(), newest);
                }
                if self.is_for_named_processes && self.have_all_ranks_failed() {
                    let _ = self.commands.send(MonitorCommand::Stop);
                }
            }
            MonitorMessage::Dump(dump) => {
                self.status.dumps += 1;
                self.status.last_dump = Some(dump.clone());
            }
            MonitorMessage::Notice(notice) => {
                self.is_complete &= !notice.incomplete;
                self.has_any_rank_failed |= notice.kind == NoticeKind::RankFailed;
            }
            MonitorMessage::Records(..) | MonitorMessage::Tensors { .. } => {}
        }
    }
}
