//! The result of one of `doctor`'s checks.

use serde::{Deserialize, Serialize};
use tracer_analysis::model::Diagnostic;

/// One line of `doctor`'s output.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Check {
    pub name: String,
    pub state: CheckState,
    #[serde(flatten)]
    pub diagnostic: Diagnostic,
    /// Set for another host than the coordinator's.
    pub host: Option<String>,
    /// Set for a check of a trainer.
    pub rank: Option<u32>,
}

/// How a check went.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CheckState {
    Ok,
    /// A capture works, with a limit.
    Warning,
    /// A capture would be incomplete or untrustworthy.
    Failed,
    Skipped,
}

impl Check {
    pub fn new(name: &str, state: CheckState, diagnostic: impl Into<Diagnostic>) -> Self {
        Self {
            name: name.into(),
            state,
            diagnostic: diagnostic.into(),
            host: None,
            rank: None,
        }
    }
}
