//! What a monitor is asked for, at its start and while it runs.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tracer_analysis::model::{ActivityKind, NameFilter, RangeSet, Time};

use crate::capture::CaptureOptions;
use crate::target::{Scope, Trainer};

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct MonitorSettings {
    pub filter: TrainerFilter,
    pub live: LiveSettings,
    pub duration: Option<Time>,
    pub step_marker: Option<String>,
    pub no_agent: bool,
    pub allow_old_mspti: bool,
    pub overhead_budget: f64,
    pub wants_records: bool,
    pub flight_recorder: FlightRecorderSettings,
}

/// Which trainers of a host.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct TrainerFilter {
    /// Those that were there at the start. The rest says which later ones join them.
    pub trainers: Vec<Trainer>,
    pub scope: Scope,
    pub ranks: Option<RangeSet>,
    pub job: Option<String>,
    pub max_ranks: Option<u32>,
    /// What the user calls the host, if that is not its own name.
    pub host: Option<String>,
}

/// What can be changed while it runs.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct LiveSettings {
    pub interval: Time,
    pub kinds: BTreeSet<ActivityKind>,
    pub filter: NameFilter,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct FlightRecorderSettings {
    pub keep_steps: usize,
    pub slow_step: Option<SlowStepRule>,
    pub hang: Option<Time>,
    pub directory: PathBuf,
    /// Between two dumps of a job for one reason.
    pub pause: Time,
    pub max_bytes: u64,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum SlowStepRule {
    TimesTheMedian(f64),
    LongerThan(Time),
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum MonitorCommand {
    Tune(LiveSettings),
    Dump,
    Stop,
}

impl MonitorSettings {
    pub fn options(&self) -> CaptureOptions {
        CaptureOptions {
            duration: Some(Time::MAX),
            step_marker: self.step_marker.clone(),
            overhead_budget: Some(self.overhead_budget),
            no_agent: !self.wants_mspti(),
            allow_old_mspti: self.allow_old_mspti,
            monitored_kinds: Some(self.live.kinds.clone()),
            ..CaptureOptions::default()
        }
    }

    pub fn wants_device_work(&self) -> bool {
        self.wants_mspti() && self.options().activities().device_work
    }

    fn wants_mspti(&self) -> bool {
        !self.no_agent && self.live.kinds.iter().any(|kind| kind.needs_mspti())
    }
}
