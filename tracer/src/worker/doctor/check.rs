//! The result of one of `doctor`'s checks.

use serde::{Deserialize, Serialize};
use tracer_analysis::model::Diagnostic;

/// One line of `doctor`'s output.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Check {
    /// What was checked, such as `ptrace`.
    pub name: String,
    pub state: CheckState,
    #[serde(flatten)]
    pub diagnostic: Diagnostic,
    /// Set unless the host is the coordinator's own.
    pub host: Option<String>,
    /// Set for a check of a trainer.
    pub rank: Option<u32>,
}

/// The result of a check.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CheckState {
    Ok,
    /// A capture works, with a limit.
    Warning,
    /// A capture would be incomplete or untrustworthy.
    Failed,
    /// There was nothing to check.
    Skipped,
}

impl Check {
    /// A check that names no host and no rank yet.
    pub fn new(name: &str, state: CheckState, diagnostic: impl Into<Diagnostic>) -> Self {
        Self {
            name: name.into(),
            state,
            diagnostic: diagnostic.into(),
            host: None,
            rank: None,
        }
    }

    pub(super) fn ok(name: &str, diagnostic: impl Into<Diagnostic>) -> Self {
        Self::new(name, CheckState::Ok, diagnostic)
    }

    pub(super) fn warning(name: &str, diagnostic: impl Into<Diagnostic>) -> Self {
        Self::new(name, CheckState::Warning, diagnostic)
    }

    pub(super) fn failed(name: &str, diagnostic: impl Into<Diagnostic>) -> Self {
        Self::new(name, CheckState::Failed, diagnostic)
    }

    pub(super) fn skipped(name: &str, diagnostic: impl Into<Diagnostic>) -> Self {
        Self::new(name, CheckState::Skipped, diagnostic)
    }

    pub(super) fn with_advice(self, advice: impl Into<String>) -> Self {
        Self {
            diagnostic: self.diagnostic.with_advice(advice),
            ..self
        }
    }
}
