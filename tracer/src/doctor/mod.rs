//! What works on this host and for this job, what does not, and the remedy.
//!
//! `host` and `job` only look. `self_check` judges a short capture by how well it agrees with itself.

mod host;
mod job;
mod self_check;
mod trainers;

use serde::{Deserialize, Serialize};

use self::host::host;
use self::job::job;
use self::self_check::SelfCheck;
pub use self::trainers::examine;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Check {
    pub name: String,
    pub state: State,
    pub text: String,
    pub advice: Option<String>,
    /// Set for another host than this.
    pub host: Option<String>,
    /// Set for a check of a trainer.
    pub rank: Option<u32>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Ok,
    /// A capture works, with a limit.
    Warning,
    /// A capture would be incomplete or untrustworthy.
    Failed,
    Skipped,
}

impl Check {
    /// Lines of `text` after the first are the advice.
    pub fn new(name: &str, state: State, text: impl AsRef<str>) -> Self {
        let (text, advice) =
            text.as_ref().split_once('\n').map_or((text.as_ref(), None), |(text, rest)| (text, Some(rest)));
        Self {
            name: name.into(),
            state,
            text: text.into(),
            advice: advice.map(String::from),
            host: None,
            rank: None,
        }
    }
}
