//! Decides when a rank gets a new capture.

use tracer_analysis::model::{SECOND, Time};

/// The wait before the first attempt to get the device's data back. It doubles with each further attempt.
const MIN_RETRY_DELAY: Time = 10 * SECOND;
const MAX_RETRY_DELAY: Time = 600 * SECOND;

/// The plan for one rank's next capture.
pub(super) struct RestartSchedule {
    planned: Option<PlannedStart>,
    retry_delay: Time,
}

#[derive(Clone, Copy)]
enum PlannedStart {
    /// The rank is new, or the settings have changed.
    Now,
    /// The device's data has stopped coming.
    RetryAt(Time),
}

impl RestartSchedule {
    /// The first capture is due at once.
    pub fn new() -> Self {
        Self {
            planned: Some(PlannedStart::Now),
            retry_delay: MIN_RETRY_DELAY,
        }
    }

    pub fn is_planned(&self) -> bool {
        self.planned.is_some()
    }

    pub fn is_due(&self, now: Time) -> bool {
        match self.planned {
            Some(PlannedStart::Now) => true,
            Some(PlannedStart::RetryAt(time)) => time <= now,
            None => false,
        }
    }

    pub fn plan_now(&mut self) {
        self.planned = Some(PlannedStart::Now);
    }

    pub fn clear(&mut self) {
        self.planned = None;
    }

    /// Plans a retry, unless a capture is planned already.
    pub fn on_device_data_missing(&mut self, now: Time) {
        if !self.is_planned() {
            self.planned = Some(PlannedStart::RetryAt(now + self.retry_delay));
            self.retry_delay = MAX_RETRY_DELAY.min(2 * self.retry_delay);
        }
    }

    /// A retry is no longer needed. A capture for new settings still is.
    pub fn on_device_data(&mut self) {
        if let Some(PlannedStart::RetryAt(_)) = self.planned {
            self.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retries_come_at_doubling_intervals_up_to_a_limit() {
        let mut schedule = RestartSchedule::new();
        for seconds in [10, 20, 40, 80, 160, 320, 600, 600] {
            schedule.clear();
            schedule.on_device_data_missing(0);
            assert!(!schedule.is_due(seconds * SECOND - 1));
            assert!(schedule.is_due(seconds * SECOND));
        }
    }

    #[test]
    fn device_data_cancels_a_retry_but_not_a_change_of_settings() {
        let mut schedule = RestartSchedule::new();
        schedule.on_device_data();
        assert!(schedule.is_due(0));

        schedule.clear();
        schedule.on_device_data_missing(0);
        schedule.on_device_data();
        assert!(!schedule.is_planned());
    }
}
