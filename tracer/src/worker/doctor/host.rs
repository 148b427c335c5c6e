//! The checks that need no job. Kernel features are tried, on our own process.

use std::fs;

use tracer_analysis::model::Diagnostic;

use super::{Check, CheckState};
use crate::os::Clock;
use crate::sources::probes::{BPF_REMEDY, Probes};
use crate::target::{Process, Scope, discovery};

const CAP_SYS_PTRACE: u32 = 19;

pub fn host(has_job: bool) -> Vec<Check> {
    let mut checks = vec![privileges(), kernel(), ptrace()];
    if !has_job {
        checks.push(trainers());
    }
    checks
}

fn privileges() -> Check {
    match nix::unistd::geteuid().is_root() {
        true => Check::new("privileges", CheckState::Ok, "root"),
        false => Check::new(
            "privileges",
            CheckState::Failed,
            Diagnostic::new("not root").with_advice("Run npu-trace with sudo."),
        ),
    }
}

fn kernel() -> Check {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let kernel = format!("Linux {} {}", release.trim(), std::env::consts::ARCH);
    let probes = Process::open(std::process::id()).and_then(|us| Probes::load(&us, Clock::start().now()));
    match probes.map(|probes| probes.has_multi_links()) {
        Ok(true) => Check::new("kernel", CheckState::Ok, format!("{kernel}: BPF, uprobe_multi")),
        Ok(false) => Check::new(
            "kernel",
            CheckState::Ok,
            format!("{kernel}: BPF, a perf event per probe"),
        ),
        Err(error) => {
            let (cause, effect) = (
                error.root_cause(),
                "Steps and kernels still come through the agent, but no host calls.",
            );
            Check::new(
                "kernel",
                CheckState::Warning,
                Diagnostic::new(format!("{kernel}: BPF cannot be used: {cause}"))
                    .with_advice(format!("{effect} {BPF_REMEDY}")),
            )
        }
    }
}

fn ptrace() -> Check {
    let status = Process::open(std::process::id())
        .ok()
        .and_then(|us| us.status().ok());
    let capabilities = status
        .and_then(|status| u64::from_str_radix(status.field("CapEff")?, 16).ok())
        .unwrap_or(0);
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let (state, text) = match (scope.trim(), capabilities >> CAP_SYS_PTRACE & 1 == 1) {
        ("3", _) => (
            CheckState::Failed,
            "kernel.yama.ptrace_scope is 3 until the next boot\nOnly --no-agent works here.",
        ),
        (_, true) => (CheckState::Ok, "allowed"),
        ("" | "0", false) => (
            CheckState::Warning,
            "only of your own processes, for want of CAP_SYS_PTRACE\nUse sudo, or --cap-add SYS_PTRACE.",
        ),
        (_, false) => (
            CheckState::Failed,
            "no CAP_SYS_PTRACE\nUse sudo; a container needs --cap-add SYS_PTRACE.",
        ),
    };
    Check::new("ptrace", state, text)
}

fn trainers() -> Check {
    let trainers = discovery::find(&Scope::Host).unwrap_or_default();
    let Some(first) = trainers.first() else {
        return Check::new(
            "CANN",
            CheckState::Skipped,
            Diagnostic::new("no process here uses it")
                .with_advice("Once a job runs: npu-trace doctor --pid PID"),
        );
    };
    let pids: Vec<String> = trainers
        .iter()
        .take(16)
        .map(|trainer| trainer.rank.pid.to_string())
        .collect();
    let more = if trainers.len() > pids.len() {
        " and more"
    } else {
        ""
    };
    let text = format!(
        "used by pid {}{more}\nCheck one with: npu-trace doctor --pid {}",
        pids.join(", "),
        first.rank.pid
    );
    Check::new("CANN", CheckState::Ok, text)
}
