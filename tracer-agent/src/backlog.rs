//! The launches that libmspti holds until the device reports on them.
//!
//! One that is never reported stays in the job's memory for good, and gives its name to the next kernel that gets
//! its 16-bit task id. So MSPTI is stopped only once they are answered, and there is a limit on those that are not.

use tracer_common::control::MAX_LAUNCHES_IN_ONE_CALL;
use tracer_common::ring::{Record, kind};

use crate::sys::{self, MILLISECOND};

/// A launch that has waited for this long is taken to be lost.
const OVERDUE_AFTER: u64 = 2_000 * MILLISECOND;

/// A count of the launches and of the device's answers, which are the records of kernels and collectives.
pub struct Backlog {
    /// The highest correlation id so far.
    last_id: u64,
    /// The unanswered launches of earlier subscriptions. The fields below are of the subscription under way.
    lost_earlier: u64,
    launches: u64,
    answers: u64,
    last_answered_id: u64,
    /// When [`Self::overdue`] was last computed.
    checked_at: u64,
    launches_at_check: u64,
    overdue: u64,
}

impl Backlog {
    pub const EMPTY: Self = Self {
        last_id: 0,
        lost_earlier: 0,
        launches: 0,
        answers: 0,
        last_answered_id: 0,
        checked_at: 0,
        launches_at_check: 0,
        overdue: 0,
    };

    /// One counter numbers the launches, and every record but a marker carries a number from it.
    pub fn count(&mut self, record: &Record) {
        match record.kind {
            kind::KERNEL | kind::COMMUNICATION => {
                self.answers += 1;
                self.last_answered_id = self.last_answered_id.max(record.id);
            }
            kind::API | kind::RUNTIME_API => {}
            _ => return,
        }
        let new_launches = record.id.saturating_sub(self.last_id);
        self.launches += new_launches.min(MAX_LAUNCHES_IN_ONE_CALL);
        self.last_id = self.last_id.max(record.id);
    }

    pub fn last_id(&self) -> u64 {
        self.last_id
    }

    pub fn answers(&self) -> u64 {
        self.answers
    }

    /// This id rises for as long as the device works through its queue. A graph's kernels repeat their ids.
    pub fn last_answered_id(&self) -> u64 {
        self.last_answered_id
    }

    pub fn is_last_launch_answered(&self) -> bool {
        self.launches == 0 || self.last_answered_id == self.last_id
    }

    pub fn is_cleared(&self) -> bool {
        self.is_last_launch_answered() && self.answers >= self.launches
    }

    /// How many launches libmspti will hold for the rest of the job's life.
    pub fn lost_launches(&mut self) -> u64 {
        let now = sys::now();
        if now - self.checked_at >= OVERDUE_AFTER {
            self.overdue = self.launches_at_check.saturating_sub(self.answers);
            self.checked_at = now;
            self.launches_at_check = self.launches;
        }
        self.lost_earlier + self.overdue
    }

    /// Ends a subscription's count. Before CANN 9 launches leave no record, and only the tracer's probes see them.
    pub fn close(&mut self, seen_by_tracer: u64) {
        let unanswered = self.launches.max(seen_by_tracer).saturating_sub(self.answers);
        *self = Self {
            last_id: self.last_id,
            lost_earlier: self.lost_earlier + unanswered,
            ..Self::EMPTY
        };
    }
}
