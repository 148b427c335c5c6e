//! Distinguishes a device that reports nothing from one that is slow or idle.
//!
//! libmspti keeps every launch in the job's memory until the device reports on it. So MSPTI must not stay on
//! with a silent device. A device counts as silent when both many launches and much time have gone by without
//! a record.

use tracer_analysis::model::{SECOND, Time};
use tracer_common::control::MAX_LAUNCHES_IN_ONE_CALL;

use crate::os::Clock;
use crate::sources::agent::RawRecord;

/// A device that only stalls makes the host wait after some thousands of launches, when its queues are full.
const MAX_UNANSWERED_LAUNCHES: u64 = 20_000;
/// The driver reports late, but not this late.
const RECORD_TIMEOUT: Time = 2 * SECOND;

/// Counts the launches that have been made since the device's last record.
#[derive(Default)]
pub struct SilenceDetector {
    last_id: u64,
    unanswered_launches: u64,
    /// When the first of those launches was made.
    first_unanswered_at: Option<Time>,
}

impl SilenceDetector {
    pub fn on_record(&mut self, record: &RawRecord, clock: &Clock) {
        let id = record.header.id;
        if record.is_work() {
            self.unanswered_launches = 0;
            self.first_unanswered_at = None;
        } else if record.is_call() && id > self.last_id {
            let launches = (id - self.last_id).min(MAX_LAUNCHES_IN_ONE_CALL);
            self.count_launches(launches, record.start(clock));
            self.last_id = id;
        }
    }

    pub fn count_launches(&mut self, launches: u64, time: Time) {
        self.unanswered_launches += launches;
        self.first_unanswered_at.get_or_insert(time);
    }

    /// If the device is silent, how many launches it has not answered.
    pub fn unanswered_if_silent(&self, now: Time) -> Option<u64> {
        let is_overdue = self
            .first_unanswered_at
            .is_some_and(|since| now - since > RECORD_TIMEOUT);
        (is_overdue && self.unanswered_launches > MAX_UNANSWERED_LAUNCHES).then_some(self.unanswered_launches)
    }
}
