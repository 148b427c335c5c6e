//! Ends the capture of `diagnose` as soon as it has enough steps, whether those take milliseconds or many seconds.

use tracer_analysis::model::{Notice, SECOND, Time};

use crate::capture::group::{CaptureGroup, CaptureObserver, RankHandle};
use crate::capture::{CaptureCommand, CaptureStatus};
use crate::commands::attach::AttachObserver;
use crate::os::Clock;

/// After each of these times, this many whole steps are enough. Stacks and counters are sampled, so they need seconds.
const ENOUGH: [(Time, u64); 3] = [(4 * SECOND, 12), (10 * SECOND, 3), (20 * SECOND, 1)];
/// A server makes steps only when it has requests.
const ENOUGH_FOR_SERVER: Time = 5 * SECOND;
/// A rank that has sent no status for this long is not waited for.
const MAX_SILENCE: Time = 10 * SECOND;

/// The observer of the capture. It shows nothing.
pub struct ShortWindow<'a> {
    interruptions: &'a dyn Fn() -> usize,
    clock: Clock,
    has_ended: bool,
}

impl<'a> ShortWindow<'a> {
    pub fn new(interruptions: &'a dyn Fn() -> usize) -> Self {
        Self {
            interruptions,
            clock: Clock::start(),
            has_ended: false,
        }
    }
}

fn has_enough(status: &CaptureStatus) -> bool {
    let position = &status.position;
    let Some(recorded) = position.window_start.map(|start| status.now - start) else {
        return false;
    };
    if status.engine.is_some() {
        return recorded >= ENOUGH_FOR_SERVER;
    }
    // The rank has counted since its own attach, which may be long before the window.
    let fitting = position
        .step_time
        .map_or(0, |step_time| recorded / step_time.max(1)) as u64;
    let whole_steps = position.steps_ended.min(fitting).saturating_sub(1);
    ENOUGH
        .iter()
        .any(|(time, steps)| recorded >= *time && whole_steps >= *steps)
}

impl CaptureObserver for ShortWindow<'_> {
    fn progress(&mut self, group: &CaptureGroup) {
        let now = self.clock.now();
        let leads = |handle: &&RankHandle| handle.outcome.is_none() && !handle.follows;
        let statuses = group.ranks.iter().filter(leads).flat_map(|handle| &handle.status);
        let mut heard = statuses
            .filter(|status| now - status.now < MAX_SILENCE)
            .peekable();
        if !self.has_ended && heard.peek().is_some() && heard.all(has_enough) {
            self.has_ended = true;
            group.send_to_all(CaptureCommand::End);
        }
    }

    fn notice(&mut self, _: &Notice) {}

    fn interruptions(&self) -> usize {
        (self.interruptions)()
    }
}

impl AttachObserver for ShortWindow<'_> {
    fn merging(&mut self) {}

    fn advice_not_yet_shown(&self, _: &CaptureStatus) -> String {
        String::new()
    }
}
