//! The capture's one clock: the wall-clock time at its start, plus the monotonic time since.
//!
//! Probes report monotonic time and MSPTI wall-clock time. The kernel slews both alike, so they part only when
//! the wall clock is set.

use nix::time::{ClockId, clock_gettime};
use tracer_analysis::model::{MILLISECOND, SECOND, Time};

#[derive(Clone, Copy, Debug)]
pub struct Clock {
    monotonic_to_capture: Time,
    wall_to_capture: Time,
    /// The wall clock has been set since the start.
    pub has_jumped: bool,
}

pub fn read(clock: ClockId) -> Time {
    clock_gettime(clock).map_or(0, |time| time.tv_sec() * SECOND + time.tv_nsec())
}

/// The reading that was least disturbed, of a few.
fn wall_minus_monotonic() -> Time {
    let reading = |_| {
        let (before, wall, after) = (
            read(ClockId::CLOCK_MONOTONIC),
            read(ClockId::CLOCK_REALTIME),
            read(ClockId::CLOCK_MONOTONIC),
        );
        (after - before, wall - before.midpoint(after))
    };
    (0..4).map(reading).min().unwrap_or_default().1
}

impl Clock {
    pub fn start() -> Self {
        Self {
            monotonic_to_capture: wall_minus_monotonic(),
            wall_to_capture: 0,
            has_jumped: false,
        }
    }

    pub fn now(&self) -> Time {
        read(ClockId::CLOCK_MONOTONIC) + self.monotonic_to_capture
    }

    /// Follows the wall clock if it has been set.
    pub fn check(&mut self) {
        let wall_to_capture = self.monotonic_to_capture - wall_minus_monotonic();
        if (wall_to_capture - self.wall_to_capture).abs() > MILLISECOND {
            (self.wall_to_capture, self.has_jumped) = (wall_to_capture, true);
        }
    }

    pub fn of_monotonic(&self, time: u64) -> Time {
        bounded(time) + self.monotonic_to_capture
    }

    pub fn of_wall(&self, time: u64) -> Time {
        (bounded(time) + self.wall_to_capture).max(0)
    }
}

/// Times come from the job, and must leave room for arithmetic.
fn bounded(time: u64) -> Time {
    time.min(1 << 62) as Time
}
