//! The agent's side of a [`Reply`].

use core::ffi::CStr;

use tracer_common::control::{DETAIL_BYTES, Reply, outcome};
use zerocopy::IntoBytes;

use crate::socket::Sender;

/// A message to a tracer: that something started, why it did not, or why it ended. It is also the agent's error type.
///
/// The fields are those of [`Reply`].
pub struct Response {
    pub outcome: u32,
    pub code: u32,
    pub last_stale_id: u64,
    pub text: &'static CStr,
}

impl Response {
    pub fn new(outcome: u32) -> Self {
        Self::with_text(outcome, c"")
    }

    pub fn with_text(outcome: u32, text: &'static CStr) -> Self {
        Self {
            outcome,
            code: 0,
            last_stale_id: 0,
            text,
        }
    }

    pub fn call_failed(function: &'static CStr, code: u32) -> Self {
        Self {
            code,
            ..Self::with_text(outcome::CALL_FAILED, function)
        }
    }

    pub fn too_many_lost(launches: u64) -> Self {
        Self {
            code: launches.try_into().unwrap_or(u32::MAX),
            ..Self::new(outcome::TOO_MANY_LOST)
        }
    }

    pub fn send_to(&self, tracer: Sender) {
        let mut text = [0; DETAIL_BYTES];
        // The last byte stays a NUL.
        for (to, from) in text.iter_mut().take(DETAIL_BYTES - 1).zip(self.text.to_bytes()) {
            *to = *from;
        }
        let reply = Reply {
            outcome: self.outcome,
            code: self.code,
            last_stale_id: self.last_stale_id,
            text,
        };
        tracer.send(reply.as_bytes());
    }
}
