//! Turns the readings of one process into spans of phases, and finds where its RL steps end.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use tracer_analysis::model::rl::RlPhase;
use tracer_analysis::model::{Inferred, MILLISECOND, Slice, Span, Time};

/// An update that begins this soon after another, with no phase between them, is of the same step.
const MAX_GAP_IN_UPDATE: Time = 200 * MILLISECOND;
const MAX_SPANS: usize = 1 << 16;

/// The phases of one process.
#[derive(Default)]
pub(super) struct PhaseLog {
    /// The oldest comes first.
    spans: VecDeque<(RlPhase, Span)>,
    /// The phase of the last span, while that still grows.
    current: Option<RlPhase>,
    read_at: Option<Time>,
}

/// What a capture knows of an actor whose steps are RL steps.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct ActorStatus {
    /// It has the method that updates the policy.
    pub may_update: bool,
    /// It has been seen in that method.
    pub has_updated: bool,
    /// From the start of its last finished update to the end of that step.
    pub last_update: Option<Span>,
    /// The phase that it or a controller is in.
    pub phase: Option<RlPhase>,
    /// When it or a controller was last seen to get on with its work.
    pub progressed_at: Time,
}

/// Ends a step after each update: when the next phase begins, or else after a short time.
pub(super) struct StepEnder {
    /// The phase that is this process's update.
    pub update: RlPhase,
    /// The update of the step under way, as far as it has been seen.
    seen: Option<Span>,
}

impl PhaseLog {
    /// Adds a reading, and returns the time from which it is taken to hold: halfway since the last one.
    pub fn add(&mut self, phase: Option<RlPhase>, now: Time) -> Time {
        let since = self.read_at.replace(now).map_or(now, |last| last.midpoint(now));
        if let Some((_, (_, end))) = self.spans.back_mut().filter(|_| self.current.is_some()) {
            *end = if phase == self.current { now } else { since };
        }
        if let Some(phase) = phase.filter(|_| phase != self.current) {
            if self.spans.len() == MAX_SPANS {
                self.spans.pop_front();
            }
            self.spans.push_back((phase, (since, now)));
        }
        self.current = phase;
        since
    }

    pub fn current(&self) -> Option<RlPhase> {
        self.current
    }

    /// The slices of the phases in a time. Earlier phases are forgotten.
    pub fn take(&mut self, (from, to): Span, controller: Option<&str>) -> Vec<Slice> {
        while self.spans.len() > 1 && self.spans.front().is_some_and(|(_, (_, end))| *end <= from) {
            self.spans.pop_front();
        }
        self.spans
            .iter()
            .map(|(phase, (start, end))| (phase, (from.max(*start), to.min(*end))))
            .filter(|(_, (start, end))| start < end)
            .map(|(phase, span)| Slice {
                inferred: Inferred {
                    start: true,
                    end: true,
                    ..Inferred::default()
                },
                ..phase.slice(span, controller)
            })
            .collect()
    }
}

impl StepEnder {
    pub fn new(update: RlPhase) -> Self {
        Self { update, seen: None }
    }

    /// Takes the phase that holds from `since` on. If a step ends there, it returns the start of its update.
    pub fn on_phase(&mut self, phase: Option<RlPhase>, since: Time) -> Option<Time> {
        if phase == Some(self.update) {
            self.seen = Some((self.seen.map_or(since, |(start, _)| start), since));
            return None;
        }
        let is_over = |(_, end): &mut Span| phase.is_some() || since - *end > MAX_GAP_IN_UPDATE;
        self.seen.take_if(is_over).map(|(start, _)| start)
    }
}

impl ActorStatus {
    /// Moves its times to another clock.
    pub fn shift(&mut self, by: Time) {
        self.progressed_at = self.progressed_at.saturating_add(by);
        self.last_update = self
            .last_update
            .map(|(start, end)| (start.saturating_add(by), end.saturating_add(by)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a reading, 100 ms after the one before.
    fn readings(letters: &str) -> impl Iterator<Item = (Option<RlPhase>, Time)> {
        let phase = |letter| match letter {
            'g' => Some(RlPhase::Generation),
            'u' => Some(RlPhase::Update),
            _ => None,
        };
        letters
            .chars()
            .map(phase)
            .zip((0..).map(|nth| nth * 100 * MILLISECOND))
    }

    #[test]
    fn a_phase_changes_halfway_between_two_readings_and_is_cut_to_its_step() {
        let mut log = PhaseLog::default();
        for (phase, now) in readings("ggg.uugg") {
            log.add(phase, now);
        }
        let slices = log.take((100 * MILLISECOND, 600 * MILLISECOND), None);
        let found: Vec<_> = slices
            .iter()
            .map(|slice| {
                (
                    slice.name.as_str(),
                    slice.start / MILLISECOND,
                    slice.end / MILLISECOND,
                )
            })
            .collect();
        assert_eq!(
            found,
            [
                ("generation", 100, 250),
                ("update", 350, 550),
                ("generation", 550, 600)
            ]
        );
    }

    #[test]
    fn updates_in_a_row_make_one_step_which_ends_even_if_no_phase_follows() {
        let mut ender = StepEnder::new(RlPhase::Update);
        let ends: Vec<_> = readings("gu.u.ug.u.....")
            .filter_map(|(phase, since)| {
                Some((ender.on_phase(phase, since)? / MILLISECOND, since / MILLISECOND))
            })
            .collect();
        assert_eq!(ends, [(100, 600), (800, 1100)]);
    }
}
