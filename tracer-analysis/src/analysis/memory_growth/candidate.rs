//! Decides whether a rise of memory matters.
//!
//! A warm-up, or the first tooth of a saw, looks like a leak while it lasts. So a rise is reported only when it has
//! taken a share of the memory that is still free. The shorter or the more doubtful the rise, the larger that share.

use super::reading::LimitId;
use super::trend::Trend;
use crate::model::metrics::MemoryKind;
use crate::model::{SECOND, Time};

/// A rise that is shorter than this must have taken [`SHARE_OF_SHORT_RISE`].
const SHORT_RISE: Time = 40 * SECOND;
const SHARE_OF_SHORT_RISE: f64 = 0.2;
const SHARE_FOR_TENSORS: f64 = 0.02;
/// Caches and buffers on the host often fill for minutes.
const SHARE_FOR_HOST: f64 = 0.05;
const LONG_RISE: Time = 6 * 3600 * SECOND;
const SHARE_OF_LONG_RISE: f64 = 0.01;
/// A rise that sets no records must have taken as much as is left.
const SHARE_WITHOUT_RECORDS: f64 = 1.0;
const SOON_SECONDS: f64 = 6.0 * 3600.0;
const HOLD_TIME_OF_SHORT_RISE: Time = 300 * SECOND;
/// What counts as free where the size of the memory is not known. It is half of a usual device.
const ASSUMED_FREE_BYTES: u64 = 32 << 30;

/// A trend of one rank, measured against the memory that it uses up.
pub(super) struct Candidate {
    pub kind: MemoryKind,
    pub trend: Trend,
    /// The rate of all ranks that grow in this way under the same limit.
    pub joint_rate: f64,
    pub outlook: Option<Outlook>,
}

/// How a memory is being used up.
pub(super) struct Outlook {
    /// `None` stands for the rank's device.
    pub limit: Option<LimitId>,
    pub total: u64,
    /// What was free at the recent peaks.
    pub free: u64,
    pub bytes_per_second: f64,
}

impl Outlook {
    pub fn seconds_left(&self) -> f64 {
        self.free as f64 / self.bytes_per_second
    }
}

impl Candidate {
    /// For how long it stays reported. Noise can hide a trend for a while, and a short trend more easily.
    pub fn hold_time(&self) -> Time {
        let duration = self.trend.duration;
        (duration / 2).max((2 * duration).min(HOLD_TIME_OF_SHORT_RISE))
    }

    pub fn matters(&self) -> bool {
        let min_share = match self.trend.duration {
            _ if !self.trend.sets_records => SHARE_WITHOUT_RECORDS,
            ..SHORT_RISE => SHARE_OF_SHORT_RISE,
            LONG_RISE.. => SHARE_OF_LONG_RISE,
            _ if self.kind == MemoryKind::Tensors => SHARE_FOR_TENSORS,
            _ => SHARE_FOR_HOST,
        };
        self.joint_rate * self.trend.rising_seconds >= min_share * self.free_bytes()
    }

    /// Whether it uses up the memory within hours. Someone who has asked what is wrong cannot wait for [`Self::matters`].
    pub fn ends_job_soon(&self) -> bool {
        self.trend.sets_records && self.joint_rate * SOON_SECONDS >= self.free_bytes()
    }

    fn free_bytes(&self) -> f64 {
        self.outlook
            .as_ref()
            .map_or(ASSUMED_FREE_BYTES, |outlook| outlook.free) as f64
    }
}
