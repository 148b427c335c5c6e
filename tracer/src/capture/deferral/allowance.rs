//! Limits how many of MSPTI's records are assembled in a second.

use tracer_analysis::model::{SECOND, Time};

/// This takes one to two percent of a core. It is enough for a job that launches 8,000 kernels a second.
const RECORDS_PER_SECOND: f64 = 25_000.0;
/// Deferring a record takes about this share of the time for assembling it.
const COST_OF_DEFERRING: f64 = 0.1;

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

    /// Deferring cannot be put off, so the debt that it leaves is limited.
    pub fn spend_on_deferring(&mut self, records: u64) {
        let lowest = self.records.min(-RECORDS_PER_SECOND * COST_OF_DEFERRING);
        self.records = (self.records - records as f64 * COST_OF_DEFERRING).max(lowest);
    }

    pub fn is_used_up(&self) -> bool {
        self.records <= 0.0
    }
}
