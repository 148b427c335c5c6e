//! Tells a device that reports nothing from one that is slow or idle.
//!
//! libmspti keeps every launch until the device reports on it, so MSPTI must not be left on with a silent device.

use tracer_analysis::model::event::Event;
use tracer_analysis::model::{SECOND, Time};
use tracer_common::control::MAX_LAUNCHES_IN_ONE_CALL;

/// A device that merely stalls makes the host wait after some thousands of launches, when its queues are full.
const MAX_UNANSWERED: u64 = 20_000;
/// The driver reports late, but not this late.
const PATIENCE: Time = 2 * SECOND;

#[derive(Default)]
pub struct Silence {
    last_id: u64,
    /// Since the device's last record: the launches, and when the first of them was made.
    launches: u64,
    since: Option<Time>,
}

impl Silence {
    pub fn hear(&mut self, event: &Event) {
        match event {
            Event::Work(_) => (self.launches, self.since) = (0, None),
            Event::Api(api) if api.id > self.last_id => {
                self.count((api.id - self.last_id).min(MAX_LAUNCHES_IN_ONE_CALL), api.start);
                self.last_id = api.id;
            }
            _ => {}
        }
    }

    pub fn count(&mut self, launches: u64, time: Time) {
        self.launches += launches;
        self.since.get_or_insert(time);
    }

    /// The launches that the device has not answered, once it is plain that it will not.
    pub fn unanswered(&self, now: Time) -> Option<u64> {
        let is_late = self.since.is_some_and(|since| now - since > PATIENCE);
        (is_late && self.launches > MAX_UNANSWERED).then_some(self.launches)
    }
}
