//! The launches that libmspti holds until the device reports on them.
//!
//! One that is never reported stays in the job's memory for good, and lends its name to the next kernel that gets
//! its 16-bit task id. So MSPTI is stopped only once they are answered, and there is a limit on those that are not.

use tracer_common::control::MAX_LAUNCHES_IN_ONE_CALL;
use tracer_common::ring::{Record, kind};

use crate::sys::{self, MILLISECOND};

/// A launch that has waited for this long is taken to be lost.
const OVERDUE_AFTER: u64 = 2_000 * MILLISECOND;

pub struct Backlog {
    /// The highest correlation id so far.
    pub last_id: u64,
    /// Unanswered launches of earlier subscriptions.
    left_behind: u64,
    /// These and the rest are of the subscription under way.
    launches: u64,
    answers: u64,
    last_answered_id: u64,
    /// A time, and the launches up to it.
    checkpoint: (u64, u64),
    overdue: u64,
}

impl Backlog {
    pub const EMPTY: Self = Self {
        last_id: 0,
        left_behind: 0,
        launches: 0,
        answers: 0,
        last_answered_id: 0,
        checkpoint: (0, 0),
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
        self.launches += record
            .id
            .saturating_sub(self.last_id)
            .min(MAX_LAUNCHES_IN_ONE_CALL);
        self.last_id = self.last_id.max(record.id);
    }

    pub fn answers(&self) -> u64 {
        self.answers
    }

    /// It rises for as long as the device works through its queue. A graph's kernels repeat their ids.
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
    pub fn lost(&mut self) -> u64 {
        let (now, (checked_at, launches_then)) = (sys::now(), self.checkpoint);
        if now - checked_at >= OVERDUE_AFTER {
            self.overdue = launches_then.saturating_sub(self.answers);
            self.checkpoint = (now, self.launches);
        }
        self.left_behind + self.overdue
    }

    /// Ends a subscription's count. Before CANN 9 launches leave no record, and only the tracer's probes see them.
    pub fn close(&mut self, seen_by_tracer: u64) {
        let unanswered = self.launches.max(seen_by_tracer).saturating_sub(self.answers);
        *self = Self {
            last_id: self.last_id,
            left_behind: self.left_behind + unanswered,
            ..Self::EMPTY
        };
    }
}
