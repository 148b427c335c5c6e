//! The control protocol between tracer and agent: one message per `SOCK_SEQPACKET` datagram.
//!
//! ```text
//! agent connects     the tracer checks that the peer is the job
//! <- secret          8 bytes that only the job's memory knows; with the agent's memfd on a first load
//! -> Hello           magic and version: the only message that every version must keep
//! <- Request OPEN    with the ring's memfd
//! -> Reply OPENED, or a refusal
//! <- Request START   starts MSPTI
//! -> Reply STARTED, or a refusal
//! <- Request STOP    stops MSPTI; closing the socket stops everything
//! -> Reply STOPPED   also sent with no request, with another outcome, when the agent stops it by itself
//! ```

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The first bytes of a [`Hello`].
pub const MAGIC: [u8; 8] = *b"npu-trc\0";
/// The version of the protocol, which covers this module and [`crate::ring`].
pub const VERSION: u64 = 2;

/// Serves a connected socket on the calling thread, and closes it: `void (int socket)`.
pub const SERVE_SYMBOL: &str = "npu_trace_agent_serve";
/// Starts a thread that connects to a new tracer: `void (u64 name, u64 secret)`.
pub const ACCEPT_SYMBOL: &str = "npu_trace_agent_accept";
/// A 32-bit variable that turns 1 once the library is wholly loaded, so that [`ACCEPT_SYMBOL`] may be called.
pub const READY_SYMBOL: &str = "npu_trace_agent_ready";

/// The length of a [`socket_name`].
pub const SOCKET_NAME_BYTES: usize = 26;

/// The abstract socket on which a tracer waits, without the leading NUL.
#[inline]
pub fn socket_name(name: u64) -> [u8; SOCKET_NAME_BYTES] {
    let mut text = *b"npu-trace-0000000000000000";
    for (index, digit) in text.iter_mut().rev().take(16).enumerate() {
        let nibble = (name >> (4 * index)) as u8 & 15;
        *digit = if nibble < 10 {
            b'0' + nibble
        } else {
            b'a' + nibble - 10
        };
    }
    text
}

/// The agent's first message, by which a tracer knows whether they speak the same protocol.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Hello {
    pub magic: [u8; 8],
    pub version: u64,
}

/// The values of [`Request::command`].
pub mod command {
    pub const OPEN: u32 = 1;
    pub const START: u32 = 2;
    pub const STOP: u32 = 3;
    /// In place of `OPEN`, with a stream socket: runs the Python that comes through it. Answered with `OPENED`.
    pub const PYTHON: u32 = 4;
}

/// The most launches that one call makes. A longer jump in the correlation ids comes from before this capture.
pub const MAX_LAUNCHES_IN_ONE_CALL: u64 = 64;

/// The room for a path and its NUL.
pub const PATH_BYTES: usize = 1024;
/// The libraries that libmspti opens for itself.
pub const LOWER_LAYERS: [&str; 3] = ["libascendalog.so", "libprofapi.so", "libascend_hal.so"];

/// A message from a tracer to the agent. Each command reads only its own fields.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Request {
    /// One of [`command`].
    pub command: u32,
    /// For `OPEN`: 1 to be sent torch's ranges from now on.
    pub wants_ranges: u32,
    /// For `OPEN`: how often what has been collected is flushed into the ring.
    pub flush_ms: u32,
    /// For `OPEN`: the agent closes the connection when the tracer has not read the ring for this long.
    pub heartbeat_timeout_ms: u32,
    /// For `STOP`: how long to wait for a device that makes no progress in its queue. 0 stops at once.
    pub drain_ms: u32,
    /// For `STOP`: the launches that the tracer has seen, if the device has answered none.
    pub unanswered_launches: u32,
    /// This and the rest are for `START`. The address of glibc's pointer to its list of exit handlers.
    pub exit_list: u64,
    /// MSPTI is refused, or stopped, once the device has left this many launches unanswered in the job's life.
    pub max_lost_launches: u64,
    /// Bit N asks for MSPTI's activity kind N.
    pub kinds: u32,
    /// 1 if this libmspti is of the generation before CANN 9, which needs more of libprofapi.
    pub is_old_generation: u32,
    /// libmspti's path as the job sees it. Like the next, it ends in a NUL.
    pub library: [u8; PATH_BYTES],
    /// The names by which libmspti will open [`LOWER_LAYERS`].
    pub lower_layers: [[u8; PATH_BYTES]; 3],
}

/// The values of [`Reply::outcome`].
pub mod outcome {
    pub const STARTED: u32 = 1;
    /// Stopped as asked.
    pub const STOPPED: u32 = 2;
    /// Stopped because the job is exiting.
    pub const JOB_EXITING: u32 = 3;
    /// Stopped because the tracer no longer read the ring.
    pub const TRACER_SILENT: u32 = 4;
    /// `dlopen` failed; the text is the loader's.
    pub const LOAD_FAILED: u32 = 5;
    /// libmspti, or a library that it needs, lacks the function that the text names.
    pub const FUNCTION_MISSING: u32 = 6;
    /// Another client of MSPTI has the one subscription.
    pub const ALREADY_SUBSCRIBED: u32 = 7;
    /// The MSPTI function that the text names returned `code`.
    pub const CALL_FAILED: u32 = 8;
    pub const TOO_MANY_CLIENTS: u32 = 9;
    pub const OUT_OF_MEMORY: u32 = 10;
    pub const BAD_REQUEST: u32 = 11;
    /// The process is a fork of one in which the agent was in use, so threads and locks are broken here.
    pub const FORKED: u32 = 12;
    pub const OPENED: u32 = 13;
    /// Stopped because another client has put its callbacks in place of ours.
    pub const CALLBACKS_REPLACED: u32 = 14;
    /// The job has no device open, which libmspti needs before CANN 9.
    pub const NO_OPEN_DEVICE: u32 = 15;
    /// The interpreter has not started, or is ending.
    pub const PYTHON_NOT_RUNNING: u32 = 16;
    /// Earlier requests are still waiting for the GIL.
    pub const PYTHON_BUSY: u32 = 17;
    /// Refused or stopped, because libmspti holds `code` launches that the device never answered.
    pub const TOO_MANY_LOST: u32 = 18;
    /// libmspti cannot be kept from registering destructors.
    pub const DESTRUCTORS_NOT_REMOVED: u32 = 19;
}

/// The room for the text of a [`Reply`] and its NUL.
pub const DETAIL_BYTES: usize = 240;

/// A message from the agent to a tracer: the result of a request, or the reason why MSPTI has stopped.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Reply {
    /// One of [`outcome`].
    pub outcome: u32,
    /// With `STARTED`, the kinds that this libmspti accepted. With `CALL_FAILED`, its result.
    pub code: u32,
    /// With `STARTED`, the highest correlation id of any earlier subscription in this process.
    pub last_stale_id: u64,
    /// A detail for some outcomes, which ends in a NUL.
    pub text: [u8; DETAIL_BYTES],
}
