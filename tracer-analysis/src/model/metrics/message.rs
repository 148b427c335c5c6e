//! The messages of a monitor.

use serde::{Deserialize, Serialize};

use super::activity::ActivityRecord;
use super::interval::{Interval, RankLabel};
use super::tensor_row::TensorRow;
use crate::model::notice::Notice;
use crate::model::time::Time;

/// One message from a monitor to its exporters.
#[derive(Debug, Deserialize, Serialize)]
pub enum MonitorMessage {
    /// The monitor began to watch a rank.
    Joined(RankLabel),
    /// The monitor stopped watching a rank.
    Left(RankLabel),
    /// The metrics of one interval.
    Interval(Interval),
    /// Single activities of one rank.
    Records(RankLabel, Vec<ActivityRecord>),
    /// The monitor wrote a dump.
    Dump(Dump),
    /// Something is missing, lost or guessed.
    Notice(Notice),
    /// The statistics of one rank's tensors in one step. This message never leaves the host that made it.
    #[serde(skip)]
    Tensors {
        /// The rank.
        label: RankLabel,
        /// The step's number.
        step: u64,
        /// The time of the step.
        time: Time,
        /// One row for each tensor.
        rows: Vec<TensorRow>,
    },
}

/// The announcement that a monitor has written a job's recent steps to files.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Dump {
    /// The host that has the files.
    pub host: String,
    /// The job's name.
    pub job: String,
    /// What triggered the dump.
    pub reason: DumpReason,
    /// What happened, for people.
    pub text: String,
    /// The paths of the files.
    pub files: Vec<String>,
}

/// Why a dump is written.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum DumpReason {
    /// A step took too long.
    SlowStep,
    /// No step has ended for too long.
    Hang,
    /// The user asked for it.
    Demand,
    /// A rank has died.
    Death,
}

impl DumpReason {
    /// Every reason.
    pub const ALL: [Self; 4] = [Self::SlowStep, Self::Hang, Self::Demand, Self::Death];

    /// The word in the names of files, in JSON and in Prometheus's labels.
    pub fn name(self) -> &'static str {
        match self {
            Self::SlowStep => "slow-step",
            Self::Hang => "hang",
            Self::Demand => "demand",
            Self::Death => "death",
        }
    }
}
