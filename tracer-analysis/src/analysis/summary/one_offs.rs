//! Finds the idle time that does not recur: a program's start-up and exit, loading, and single long gaps.
//!
//! Launching faster would not shorten such time, so it is no evidence for a finding about the typical step.

use std::cmp::Reverse;

use borsh::{BorshDeserialize, BorshSerialize};
use foldhash::HashSet;

use super::gaps::Gap;
use crate::analysis::host_activity::{is_set_up, without_level};
use crate::analysis::statistics::CountAndTime;
use crate::model::{MICROSECOND, MILLISECOND, Name, Slice, Span, Spans, StepData, Time};

/// Shorter calls are not checked for set-up, which saves a comparison of names for nearly every slice.
const MIN_SET_UP_DURATION: Time = 100 * MICROSECOND;
/// A shorter gap never counts as a single long one.
const MIN_LONG_GAP: Time = MILLISECOND;
/// A single long gap is more than this many times as long as the gaps that recur.
const LONG_GAP_FACTOR: Time = 4;
/// More long gaps than this are a pattern.
const MAX_LONG_GAPS: usize = 3;

/// The parts of one rank's capture that do not recur. The times are known only for a capture without steps.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Default)]
pub(in crate::analysis) struct OneOffs {
    /// The time before the first work on the device.
    pub before: Time,
    /// The time after the last work on the device.
    pub after: Time,
    /// The long gaps before the first run of a kernel, in which the host loads or compiles it.
    pub first_runs: CountAndTime,
    /// The other single long gaps.
    pub long_gaps: CountAndTime,
    /// The longest call that sets the device up, loads code or tears down.
    pub longest_set_up: Option<SetUpCall>,
    has_seen_work: bool,
}

/// A call that a program makes at its start or at its exit.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug)]
pub(in crate::analysis) struct SetUpCall {
    pub name: Name,
    pub duration: Time,
}

/// The times in one step that do not recur.
pub(super) struct OneOffTimes {
    /// The times before the program's first work and after its last.
    pub edges: Spans,
    /// All such times, which include the edges.
    pub all: Spans,
}

impl OneOffs {
    /// Adds a step, and returns its times that do not recur.
    pub(super) fn add(&mut self, step: &StepData, work: &[&Slice], gaps: &[Gap]) -> OneOffTimes {
        let mut edges = Vec::new();
        let mut others = self.add_set_up(step);
        if step.step.is_none() {
            let first_runs = first_run_times(step, work);
            let mut inner = Vec::new();
            for gap in gaps {
                if gap.previous.is_none() && !self.has_seen_work {
                    self.before += gap.length();
                    edges.push(gap.span);
                } else if gap.next.is_none() && step.is_inferred {
                    // An imported capture is one span. In a live capture, another span may follow.
                    self.after += gap.length();
                    edges.push(gap.span);
                } else if gap.length() >= MIN_LONG_GAP
                    && gap.next.is_some_and(|next| first_runs.contains(&next.start))
                {
                    self.first_runs.add_one(gap.length());
                    others.push(gap.span);
                } else {
                    inner.push(*gap);
                }
            }
            others.extend(self.add_long_gaps(inner));
        }
        self.has_seen_work |= !work.is_empty();
        OneOffTimes {
            all: edges.iter().copied().chain(others).collect(),
            edges: edges.into_iter().collect(),
        }
    }

    fn add_set_up(&mut self, step: &StepData) -> Vec<Span> {
        let mut spans = Vec::new();
        for slice in &step.slices {
            let duration = slice.duration();
            if duration < MIN_SET_UP_DURATION || slice.inferred.end || !is_set_up(slice) {
                continue;
            }
            spans.push(slice.span());
            if self
                .longest_set_up
                .as_ref()
                .is_none_or(|call| call.duration < duration)
            {
                let name = without_level(&slice.name).into();
                self.longest_set_up = Some(SetUpCall { name, duration });
            }
        }
        spans
    }

    /// Returns the few gaps that are far longer than all others.
    fn add_long_gaps(&mut self, mut gaps: Vec<Gap>) -> Vec<Span> {
        let allowed = MAX_LONG_GAPS.saturating_sub(self.long_gaps.count as usize);
        if let [whole] = gaps[..]
            && whole.previous.is_none()
            && whole.next.is_none()
            && allowed > 0
        {
            // A span without work only continues the gap before it.
            self.long_gaps.time += whole.length();
            return vec![whole.span];
        }
        gaps.retain(|gap| gap.length() >= MIN_LONG_GAP / LONG_GAP_FACTOR);
        gaps.sort_by_key(|gap| Reverse(gap.length()));
        let length_at = |index: usize| gaps.get(index).map_or(0, Gap::length);
        let stands_out = |&count: &usize| {
            let shortest = length_at(count - 1);
            shortest >= MIN_LONG_GAP && shortest / LONG_GAP_FACTOR > length_at(count)
        };
        let count = (1..=allowed).rfind(stands_out).unwrap_or(0);
        for gap in &gaps[..count] {
            self.long_gaps.add_one(gap.length());
        }
        gaps[..count].iter().map(|gap| gap.span).collect()
    }
}

/// When each kernel first runs in an imported capture. A live capture begins in a job that has run its kernels before.
fn first_run_times(step: &StepData, work: &[&Slice]) -> HashSet<Time> {
    let mut seen = HashSet::default();
    work.iter()
        .filter(|slice| step.is_inferred && slice.is_computing() && seen.insert(&slice.name))
        .map(|slice| slice.start)
        .collect()
}
