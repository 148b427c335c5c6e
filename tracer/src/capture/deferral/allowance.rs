//! Limits how many of MSPTI's records are assembled in a second.

use tracer_analysis::model::{SECOND, Time};

/// This takes one to two percent of a core. It is enough for a job that launches 8,000 kernels a second.
const RECORDS_PER_SECOND: f64 = 25_000.0;

/// A token bucket that holds one second's worth of records.
pub struct Allowance {
    /// It is below zero after a batch that was larger than what was left.
    records: f64,
    refilled_at: Time,
}

impl Allowance {
    pub fn full(now: Time) -> Self {
        Self {
            records: RECORDS_PER_SECOND,
            refilled_at: now,
        }
    }

    pub fn refill(&mut self, now: Time) {
        let seconds = (now - self.refilled_at) as f64 / SECOND as f64;
        self.records = (self.records + seconds * RECORDS_PER_SECOND).min(RECORDS_PER_SECOND);
        self.refilled_at = now;
    }

    pub fn spend(&mut self, records: u64) {
        self.records -= records as f64;
    }

    pub fn is_used_up(&self) -> bool {
        self.records <= 0.0
    }
}
