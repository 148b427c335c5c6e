//! The capture's one clock: the wall-clock time at its start, plus the monotonic time since.
//!
//! Probes report monotonic time, and MSPTI reports wall-clock time. The kernel adjusts the speed of both alike, so
//! their difference changes only when the wall clock is set.

use nix::time::{ClockId, clock_gettime};
use tracer_analysis::model::{MILLISECOND, SECOND, Time};

/// How often the difference between the two clocks is measured, to find a measurement that was not interrupted.
const OFFSET_READINGS: usize = 4;
/// Times come from the job, and must leave room for arithmetic.
const MAX_TIME: u64 = 1 << 62;

/// Converts monotonic and wall-clock times to the capture's time.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    monotonic_to_capture: Time,
    wall_to_capture: Time,
    /// The wall clock has been set since the start.
    pub has_jumped: bool,
}

/// The time on one of the kernel's clocks.
pub fn read(clock: ClockId) -> Time {
    clock_gettime(clock).map_or(0, |time| time.tv_sec() * SECOND + time.tv_nsec())
}

/// The difference between the two clocks, from the reading that took least time.
fn wall_minus_monotonic() -> Time {
    let mut shortest = Time::MAX;
    let mut difference = 0;
    for _ in 0..OFFSET_READINGS {
        let before = read(ClockId::CLOCK_MONOTONIC);
        let wall = read(ClockId::CLOCK_REALTIME);
        let after = read(ClockId::CLOCK_MONOTONIC);
        if after - before < shortest {
            shortest = after - before;
            difference = wall - before.midpoint(after);
        }
    }
    difference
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
            self.wall_to_capture = wall_to_capture;
            self.has_jumped = true;
        }
    }

    pub fn of_monotonic(&self, time: u64) -> Time {
        bounded(time) + self.monotonic_to_capture
    }

    pub fn of_wall(&self, time: u64) -> Time {
        (bounded(time) + self.wall_to_capture).max(0)
    }
}

fn bounded(time: u64) -> Time {
    time.min(MAX_TIME) as Time
}
