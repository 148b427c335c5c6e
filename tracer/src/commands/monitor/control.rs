//! `monitor --status`, `--update`, `--dump` and `--stop`: finds the monitors that are running, and commands them.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use tracer_analysis::model::Diagnostic;

use super::socket::MonitorAddress;
use super::status::MonitorStatus;
use crate::os::ProcessTree;
use crate::target::Scope;
use crate::worker::monitor::{LiveSettings, MonitorCommand};

/// How long a monitor may take to write a dump, or to end.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The monitors that a command has found on this host.
pub struct FoundMonitors {
    /// The oldest is first.
    pub monitors: Vec<RunningMonitor>,
    /// One for each monitor that is there and did not answer.
    pub failures: Vec<Diagnostic>,
}

/// A monitor in another process.
pub struct RunningMonitor {
    address: MonitorAddress,
    /// Its most recent answer.
    pub status: MonitorStatus,
}

/// Asks every monitor in this network namespace for its status.
///
/// If `scope` names processes, only the monitors that concern them are returned.
pub fn find(scope: &Scope) -> Result<FoundMonitors> {
    let tree = ProcessTree::read();
    let mut monitors = Vec::new();
    let mut failures = Vec::new();
    for address in MonitorAddress::all()? {
        let Ok(connection) = address.connect() else {
            continue;
        };
        match connection.request(None) {
            Ok(status) => monitors.push(RunningMonitor { address, status }),
            Err(failure) if address.is_listening() => failures.push(failure),
            // It has ended in the meantime.
            Err(_) => {}
        }
    }
    if let Scope::Processes(pids) = scope {
        monitors.retain(|monitor| pids.iter().any(|pid| monitor.concerns(*pid, &tree)));
    }
    monitors.sort_by_key(|monitor| monitor.status.started_ns);
    Ok(FoundMonitors { monitors, failures })
}

impl FoundMonitors {
    /// Keeps the monitors that msMonitor's command has started for these hosts.
    pub fn keep_msmonitors_of(&mut self, hosts: &[String]) {
        self.monitors
            .retain(|monitor| monitor.status.msmonitor_hosts.as_deref() == Some(hosts));
    }

    /// The monitors that a command is for. It is an error if there is none, or if there are several and the user has
    /// not said which.
    pub fn chosen(&mut self, has_user_chosen: bool) -> Result<&mut [RunningMonitor]> {
        if self.monitors.is_empty() {
            bail!(
                Diagnostic::new("no such monitor is running")
                    .with_advice("Start one with: sudo npu-trace monitor --all")
            );
        }
        if self.monitors.len() > 1 && !has_user_chosen {
            let pids: Vec<String> = self
                .monitors
                .iter()
                .map(|monitor| monitor.status.pid.to_string())
                .collect();
            let text = format!("monitors {} are running", pids.join(", "));
            bail!(Diagnostic::new(text).with_advice("Choose one with --pid, or all with --all."));
        }
        Ok(&mut self.monitors)
    }
}

impl RunningMonitor {
    /// Gives the monitor new settings, and does not wait for them to take effect.
    pub fn update(&mut self, settings: LiveSettings) -> Result<()> {
        self.request(Some(MonitorCommand::Update(settings)))
    }

    /// Has the monitor write a dump, and waits for it. The status then has it as its last dump.
    pub fn dump(&mut self) -> Result<()> {
        ensure!(
            !self.status.ranks.is_empty(),
            "monitor {} has no trainer to dump",
            self.status.pid
        );
        let deadline = Instant::now() + COMMAND_TIMEOUT;
        let dumps_before = self.status.dumps;
        self.request(Some(MonitorCommand::Dump))?;
        while self.status.dumps == dumps_before {
            self.pause_before_next_poll(deadline)?;
            self.request(None)?;
        }
        Ok(())
    }

    /// Stops the monitor, and waits until it has ended.
    pub fn stop(&mut self) -> Result<()> {
        let deadline = Instant::now() + COMMAND_TIMEOUT;
        self.request(Some(MonitorCommand::Stop))?;
        while self.address.is_listening() {
            self.pause_before_next_poll(deadline)?;
        }
        Ok(())
    }

    /// Whether the process is this monitor, one of its ranks, or an ancestor of either.
    fn concerns(&self, pid: u32, tree: &ProcessTree) -> bool {
        let mut own_pids = self
            .status
            .ranks
            .iter()
            .map(|label| label.pid)
            .chain([self.status.pid]);
        own_pids.any(|own_pid| own_pid == pid || tree.is_under(own_pid, pid))
    }

    fn request(&mut self, command: Option<MonitorCommand>) -> Result<()> {
        self.status = self.address.connect()?.request(command)?;
        Ok(())
    }

    fn pause_before_next_poll(&self, deadline: Instant) -> Result<()> {
        if Instant::now() >= deadline {
            let text = format!(
                "monitor {} has not done so in {} s",
                self.status.pid,
                COMMAND_TIMEOUT.as_secs()
            );
            bail!(Diagnostic::new(text).with_advice("See what it has printed."));
        }
        thread::sleep(POLL_INTERVAL);
        Ok(())
    }
}
