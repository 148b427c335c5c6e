//! The check that a command which touches a job on this host runs as root.

use anyhow::{Result, ensure};
use tracer_analysis::model::Diagnostic;

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

/// `example` is the command and its arguments, as the advice should show them after `sudo npu-trace`.
pub fn require_root(example: &str) -> Result<()> {
    ensure!(
        is_root(),
        Diagnostic::new("npu-trace must run as root to probe another process")
            .with_advice(format!("Try: sudo npu-trace {example}"))
    );
    Ok(())
}
