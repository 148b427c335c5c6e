//! Keeps finished host calls until their segment is sealed.
//!
//! They are in order of issue time, since that decides the segment. A call that ends after its segment was
//! sealed goes out with the next one.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use tracer_analysis::model::{Category, Time, Track};

use super::thread_calls::HostCall;

#[derive(Clone, Eq, Ord, PartialEq, PartialOrd)]
struct CallKey {
    issued: Time,
    serial: u64,
}

impl CallKey {
    /// A key that comes before every call that was issued at `time` or later.
    fn first_at(time: Time) -> Self {
        Self {
            issued: time,
            serial: 0,
        }
    }
}

/// The host calls that have ended and are not yet sealed.
#[derive(Clone, Default)]
pub struct HeldCalls {
    calls: BTreeMap<CallKey, HostCall>,
    has_seen_replay: bool,
}

impl HeldCalls {
    pub fn insert(&mut self, call: HostCall) {
        self.has_seen_replay |= call.is_replay;
        let key = CallKey {
            issued: call.issued,
            serial: call.serial,
        };
        self.calls.insert(key, call);
    }

    pub fn count(&self) -> usize {
        self.calls.len()
    }

    pub fn get(&self, issued: Time, serial: u64) -> Option<&HostCall> {
        self.calls.get(&CallKey { issued, serial })
    }

    /// Whether the job has replayed a graph at any time in this capture.
    pub fn has_seen_replay(&self) -> bool {
        self.has_seen_replay
    }

    /// When the first of the held replays started.
    pub fn next_replay_start(&self) -> Option<Time> {
        let replay = self.calls.values().find(|call| call.is_replay)?;
        Some(replay.slice.start)
    }

    /// Removes the markers that a thread made during these times, each with its side on the device.
    pub fn take_markers(&mut self, tid: u32, times: Range<Time>) -> Vec<HostCall> {
        let keys = || CallKey::first_at(times.start)..CallKey::first_at(times.end);
        let is_marker = |call: &HostCall| call.slice.category == Category::Marker;
        let is_on_thread =
            |call: &HostCall| matches!(call.slice.track, Track::Thread { id, .. } if id == tid);
        // Both sides of a marker have the time at which the host made it.
        let issue_times: BTreeSet<Time> = self
            .calls
            .range(keys())
            .filter(|(_, call)| is_marker(call) && is_on_thread(call))
            .map(|(key, _)| key.issued)
            .collect();
        self.calls
            .extract_if(keys(), |key, call| {
                is_marker(call) && issue_times.contains(&key.issued)
            })
            .map(|(_, call)| call)
            .collect()
    }

    /// Removes the calls that were issued before `time`, in order.
    pub fn take_before(&mut self, time: Time) -> Vec<HostCall> {
        self.calls
            .extract_if(..CallKey::first_at(time), |_, _| true)
            .map(|(_, call)| call)
            .collect()
    }
}
