//! The state of a running monitor, which its messages, the user's signals and later commands all reach.

use std::collections::BTreeMap;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tracer_analysis::model::NoticeKind;
use tracer_analysis::model::metrics::{MonitorMessage, RankLabel, RankMetrics};

use super::MonitorResult;
use super::control::MonitorStatus;
use crate::exporters::Exporters;
use crate::os::Clock;
use crate::target::Scope;
use crate::worker::monitor::{MonitorCommand, MonitorSettings};

/// A handle to the state, for any thread.
#[derive(Clone)]
pub struct SharedState(Arc<Mutex<State>>);

struct State {
    exporters: Exporters,
    commands: Sender<MonitorCommand>,
    status: MonitorStatus,
    newest_metrics: BTreeMap<RankLabel, RankMetrics>,
    /// The user named processes, so no others will come.
    is_for_named_processes: bool,
    has_any_joined: bool,
    has_any_failed: bool,
    is_complete: bool,
}

impl SharedState {
    pub fn new(settings: &MonitorSettings, exporters: Exporters, commands: Sender<MonitorCommand>) -> Self {
        let status = MonitorStatus {
            pid: std::process::id(),
            started_ns: Clock::start().now(),
            tuning: settings.live.clone(),
            has_agent: !settings.no_agent,
            flight: settings.flight_recorder.clone(),
            sinks: Vec::new(),
            ranks: Default::default(),
            figures: Vec::new(),
            dumps: 0,
            last_dump: None,
        };
        Self(Arc::new(Mutex::new(State {
            exporters,
            commands,
            status,
            newest_metrics: BTreeMap::new(),
            is_for_named_processes: matches!(settings.filter.scope, Scope::Processes(_)),
            has_any_joined: false,
            has_any_failed: false,
            is_complete: true,
        })))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Passes the command on to the hosts, if there is one, and returns the status.
    pub fn handle_command(&self, command: Option<MonitorCommand>) -> MonitorStatus {
        let mut state = self.lock();
        if let Some(command) = command {
            if let MonitorCommand::Tune(live_settings) = &command {
                state.status.tuning = live_settings.clone();
            }
            let _ = state.commands.send(command);
        }
        MonitorStatus {
            sinks: state.exporters.health(),
            figures: state.newest_metrics.values().cloned().collect(),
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

    /// Waits for the exporters to finish.
    pub fn finish(&self) -> MonitorResult {
        let exporters = std::mem::take(&mut self.lock().exporters);
        let last_notices = exporters.finish();
        let state = self.lock();
        MonitorResult {
            last_notices,
            was_complete: state.is_complete,
            has_failed: state.has_failed(),
        }
    }
}

impl State {
    fn has_failed(&self) -> bool {
        self.has_any_failed && !self.has_any_joined
    }

    fn update(&mut self, message: &MonitorMessage) {
        match message {
            MonitorMessage::Joined(label) => {
                self.status.ranks.insert(label.clone());
                self.has_any_joined = true;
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
                if self.is_for_named_processes && self.has_failed() {
                    let _ = self.commands.send(MonitorCommand::Stop);
                }
            }
            MonitorMessage::Dump(dump) => {
                self.status.dumps += 1;
                self.status.last_dump = Some(dump.clone());
            }
            MonitorMessage::Notice(notice) => {
                self.is_complete &= !notice.incomplete;
                self.has_any_failed |= notice.kind == NoticeKind::RankFailed;
            }
            MonitorMessage::Records(..) | MonitorMessage::Tensors { .. } => {}
        }
    }
}
