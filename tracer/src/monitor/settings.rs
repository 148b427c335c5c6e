//! What a monitor is asked for, at its start and while it runs.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::analysis::{Kind, NameFilter};
use crate::capture::Options;
use crate::target::{Scope, Trainer};
use crate::timeline::{Numbers, Time};

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Settings {
    pub choice: Choice,
    pub tuning: Tuning,
    pub duration: Option<Time>,
    pub step_marker: Option<String>,
    pub no_agent: bool,
    pub allow_old_mspti: bool,
    pub overhead_budget: f64,
    pub wants_records: bool,
    pub flight: Flight,
}

/// Which trainers of a host.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Choice {
    /// Those that were there at the start. The rest says which later ones join them.
    pub trainers: Vec<Trainer>,
    pub scope: Scope,
    pub ranks: Option<Numbers>,
    pub job: Option<String>,
    pub most: Option<u32>,
    /// What the user calls the host, if that is not its own name.
    pub host: Option<String>,
}

/// What can be changed while it runs.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Tuning {
    pub interval: Time,
    pub kinds: BTreeSet<Kind>,
    pub filter: NameFilter,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Flight {
    pub keep_steps: usize,
    pub slow_step: Option<Slowness>,
    pub hang: Option<Time>,
    pub directory: PathBuf,
    /// Between two dumps of a job for one reason.
    pub pause: Time,
    pub max_bytes: u64,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum Slowness {
    TimesTheMedian(f64),
    LongerThan(Time),
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Command {
    Tune(Tuning),
    Dump,
    Stop,
}

impl Settings {
    pub fn options(&self) -> Options {
        Options {
            duration: Some(Time::MAX),
            step_marker: self.step_marker.clone(),
            overhead_budget: Some(self.overhead_budget),
            no_agent: !self.wants_mspti(),
            allow_old_mspti: self.allow_old_mspti,
            standing: Some(self.tuning.kinds.clone()),
            ..Options::default()
        }
    }

    pub fn wants_device_work(&self) -> bool {
        self.wants_mspti() && self.options().activities().device_work
    }

    fn wants_mspti(&self) -> bool {
        !self.no_agent && self.tuning.kinds.iter().any(|kind| kind.needs_mspti())
    }
}
