//! What a monitor is asked for, at its start and while it runs.
//!
//! The types other than [`MonitorSettings`] and [`TrainerFilter`] cross the control socket, whose two ends may be
//! different releases. Their serialised names must not change.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tracer_analysis::model::{ActivityKind, NameFilter, RangeSet, Time};

use crate::capture::CaptureOptions;
use crate::target::{Scope, Trainer};

/// Everything that a monitor is started with.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct MonitorSettings {
    pub filter: TrainerFilter,
    pub live: LiveSettings,
    /// `None` runs until the monitor is stopped.
    pub duration: Option<Time>,
    pub step_marker: Option<String>,
    pub no_agent: bool,
    pub allow_old_mspti: bool,
    /// The share of a thread's time above which a probe is dropped.
    pub overhead_budget: f64,
    /// Whether to send a record of each activity, besides the totals of each interval.
    pub wants_records: bool,
    pub flight_recorder: FlightRecorderSettings,
}

/// The choice of which trainers of a host are monitored.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct TrainerFilter {
    /// The trainers that were running at the start. The other fields say which later ones join them.
    pub trainers: Vec<Trainer>,
    pub scope: Scope,
    pub ranks: Option<RangeSet>,
    /// The job's name.
    pub job: Option<String>,
    pub max_ranks: Option<u32>,
    /// What the user calls the host, if that is not its own name.
    pub host: Option<String>,
}

/// The settings that can be changed while a monitor runs.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct LiveSettings {
    /// How often metrics are sent.
    pub interval: Time,
    /// The kinds of activity that are counted.
    pub kinds: BTreeSet<ActivityKind>,
    pub filter: NameFilter,
}

/// The settings that say when a dump is written, what it holds and where it goes.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct FlightRecorderSettings {
    /// The number of steps in a dump.
    pub keep_steps: usize,
    pub slow_step: Option<SlowStepRule>,
    /// A dump is written when no step has ended for this long.
    #[serde(rename = "hang")]
    pub no_step_timeout: Option<Time>,
    pub directory: PathBuf,
    /// The least time between two dumps of one job for one reason.
    #[serde(rename = "pause")]
    pub min_dump_interval: Time,
    /// The limit on the size of all dumps of a host together.
    pub max_bytes: u64,
}

/// The rule that says which steps are slow.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum SlowStepRule {
    TimesTheMedian(f64),
    LongerThan(Time),
}

/// A command to a monitor that is running.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum MonitorCommand {
    #[serde(rename = "Tune")]
    Update(LiveSettings),
    Dump,
    Stop,
}

impl MonitorSettings {
    /// The options for a rank's next capture.
    pub(super) fn capture_options(&self) -> CaptureOptions {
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

    pub(super) fn wants_device_work(&self) -> bool {
        self.wants_mspti() && self.capture_options().activities().device_work
    }

    fn wants_mspti(&self) -> bool {
        !self.no_agent && self.live.kinds.iter().any(|kind| kind.needs_mspti())
    }
}

impl SlowStepRule {
    /// `median` is `None` until enough steps have been seen.
    pub(super) fn is_slow(self, step_time: Time, median: Option<Time>) -> bool {
        match self {
            Self::TimesTheMedian(factor) => {
                median.is_some_and(|median| step_time as f64 > factor * median as f64)
            }
            Self::LongerThan(limit) => step_time > limit,
        }
    }
}
