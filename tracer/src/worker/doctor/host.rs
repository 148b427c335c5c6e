//! The checks of the host, which need no job. Features of the kernel are tried out on our own process.

use std::fs;

use super::check::Check;
use crate::os::Clock;
use crate::sources::probes::{BPF_ADVICE, Probes};
use crate::target::{Process, Scope, discovery};

/// The number of this capability's bit.
const CAP_SYS_PTRACE: u32 = 19;
const MAX_LISTED_PIDS: usize = 16;

/// If the user has named no job, the last check lists the trainers that could be named.
pub(super) fn checks(has_job: bool) -> Vec<Check> {
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let mut checks = vec![
        privileges(),
        kernel(),
        ptrace(scope.trim(), has_ptrace_capability()),
    ];
    if !has_job {
        checks.push(trainers());
    }
    checks
}

fn privileges() -> Check {
    const NAME: &str = "privileges";
    if nix::unistd::geteuid().is_root() {
        Check::ok(NAME, "root")
    } else {
        Check::failed(NAME, "not root").with_advice("Run npu-trace with sudo.")
    }
}

fn kernel() -> Check {
    const NAME: &str = "kernel";
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let kernel = format!("Linux {} {}", release.trim(), std::env::consts::ARCH);
    let probes =
        Process::open(std::process::id()).and_then(|process| Probes::load(&process, Clock::start().now()));
    match probes {
        Ok(probes) if probes.has_multi_links() => Check::ok(NAME, format!("{kernel}: BPF, uprobe_multi")),
        Ok(_) => Check::ok(NAME, format!("{kernel}: BPF, a perf event per probe")),
        Err(error) => {
            let effect = "Steps and kernels still come through the agent, but no host calls.";
            Check::warning(
                NAME,
                format!("{kernel}: BPF cannot be used: {}", error.root_cause()),
            )
            .with_advice(format!("{effect} {BPF_ADVICE}"))
        }
    }
}

fn has_ptrace_capability() -> bool {
    let effective_capabilities = || {
        let status = Process::open(std::process::id()).ok()?.status().ok()?;
        u64::from_str_radix(status.field("CapEff")?, 16).ok()
    };
    effective_capabilities().is_some_and(|bits| bits & (1 << CAP_SYS_PTRACE) != 0)
}

/// `yama_scope` is empty on a kernel without Yama.
fn ptrace(yama_scope: &str, has_capability: bool) -> Check {
    const NAME: &str = "ptrace";
    if yama_scope == "3" {
        Check::failed(NAME, "kernel.yama.ptrace_scope is 3 until the next boot")
            .with_advice("Only --no-agent works here.")
    } else if has_capability {
        Check::ok(NAME, "allowed")
    } else if matches!(yama_scope, "" | "0") {
        Check::warning(NAME, "only of your own processes, for want of CAP_SYS_PTRACE")
            .with_advice("Use sudo, or --cap-add SYS_PTRACE.")
    } else {
        Check::failed(NAME, "no CAP_SYS_PTRACE")
            .with_advice("Use sudo; a container needs --cap-add SYS_PTRACE.")
    }
}

fn trainers() -> Check {
    const NAME: &str = "CANN";
    let trainers = discovery::find(&Scope::Host).unwrap_or_default();
    let Some(first) = trainers.first() else {
        return Check::skipped(NAME, "no process here uses it")
            .with_advice("Once a job runs: npu-trace doctor --pid PID");
    };
    let listed = trainers.iter().take(MAX_LISTED_PIDS);
    let pids: Vec<String> = listed.map(|trainer| trainer.rank.pid.to_string()).collect();
    let more = if trainers.len() > pids.len() {
        " and more"
    } else {
        ""
    };
    Check::ok(NAME, format!("used by pid {}{more}", pids.join(", "))).with_advice(format!(
        "Check one with: npu-trace doctor --pid {}",
        first.rank.pid
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::worker::doctor::check::CheckState;

    #[test]
    fn ptrace_depends_on_yama_and_on_the_capability() {
        let cases = [
            ("3", true, CheckState::Failed),
            ("2", true, CheckState::Ok),
            ("1", false, CheckState::Failed),
            ("0", false, CheckState::Warning),
            ("", false, CheckState::Warning),
        ];
        for (yama_scope, has_capability, state) in cases {
            let check = ptrace(yama_scope, has_capability);
            assert_eq!(check.state, state);
            assert_eq!(check.diagnostic.advice.is_some(), state != CheckState::Ok);
        }
    }
}
