//! Keeps finished host calls until their segment is sealed.
//!
//! They are in order of issue time, since that decides the segment. A call that ends after its segment was
//! sealed goes out with the next one.

use std::collections::BTreeMap;

use tracer_analysis::model::Time;

use super::thread_calls::HostCall;

#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct CallKey {
    issued: Time,
    serial: u64,
}

/// The host calls that have ended and are not yet sealed.
#[derive(Default)]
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

    /// Removes the calls that were issued before `time`, in order.
    pub fn take_before(&mut self, time: Time) -> Vec<HostCall> {
        let first_kept = CallKey {
            issued: time,
            serial: 0,
        };
        self.calls
            .extract_if(..first_kept, |_, _| true)
            .map(|(_, call)| call)
            .collect()
    }
}
