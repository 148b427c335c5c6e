//! `monitor --detach`: runs the same command again in the background, and waits until that monitor answers.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result};

use super::args::Args;
use super::control::update;
use crate::cli::root::require_root;
use crate::cli::status::Status;
use crate::cli::terminal;
use crate::commands::monitor::control;
use crate::exporters::Directory;
use crate::target::Scope;

/// It is set in the process that is the monitor.
const BACKGROUND_VARIABLE: &str = "NPU_TRACE_DETACHED";
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub fn is_background_process() -> bool {
    env::var_os(BACKGROUND_VARIABLE).is_some()
}

/// Without this, the monitor would end when the user logs out.
pub fn leave_terminal() -> Result<()> {
    rustix::process::setsid().context("cannot leave the terminal")?;
    Ok(())
}

pub fn start(args: &Args, log_directory: &Path) -> Result<Status> {
    if !args.selectors.is_remote() {
        require_root("monitor --all")?;
    }
    if args.start.npu_monitor_start {
        let mut found = control::find(&Scope::Host)?;
        found.keep_msmonitors_of(&args.selectors.words_for_hosts());
        if let Some(monitor) = found.monitors.first_mut() {
            update(args, monitor)?;
            let pid = monitor.status.pid;
            terminal::result(&format!(
                "Monitor {pid} is already running, and has these settings now.\n"
            ));
            terminal::line("Its outputs stay as they were. To change those, stop it first.");
            return Ok(Status::Complete);
        }
    }

    let name = format!(
        "npu-trace-{}-{}.log",
        jiff::Zoned::now().strftime("%Y%m%d-%H%M%S"),
        std::process::id()
    );
    let log = Directory::open(log_directory)?.append_to(&name)?;
    let log_path = log_directory.join(name);
    let mut words = env::args_os();
    let mut child = Command::new(env::current_exe()?)
        .arg0(words.next().unwrap_or_default())
        .args(words)
        .env(BACKGROUND_VARIABLE, "1")
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log)
        .spawn()
        .context("cannot start the monitor")?;
    let pid = child.id();
    while !control::find(&Scope::Host)?
        .monitors
        .iter()
        .any(|monitor| monitor.status.pid == pid)
    {
        if let Some(status) = child.try_wait()? {
            // It has said why, unless its time was simply over.
            terminal::line(fs::read_to_string(&log_path)?.trim_end());
            return Ok(if status.success() {
                Status::Complete
            } else {
                Status::Failed
            });
        }
        thread::sleep(POLL_INTERVAL);
    }
    terminal::result(&format!(
        "Monitor {pid} is running. It prints to {}\n",
        log_path.display()
    ));
    Ok(Status::Complete)
}
