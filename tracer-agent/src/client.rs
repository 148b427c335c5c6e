//! The conversation with one tracer, on a thread of its own. However it ends, that tracer's capture stops.

use core::ffi::CStr;

use tracer_common::control::{DETAIL_BYTES, Hello, MAGIC, Reply, Request, VERSION, command, outcome};
use zerocopy::{FromZeros, IntoBytes};

use crate::lifecycle;
use crate::ring::Ring;
use crate::socket::{Descriptor, Sender, Socket};
use crate::subscription::{Joined, SUBSCRIPTION};
use crate::sys::{self, MILLISECOND};

/// What a tracer is told: that its capture started, why it did not, or why it ended.
pub struct Answer {
    outcome: u32,
    code: u32,
    text: &'static CStr,
}

impl Answer {
    pub fn new(outcome: u32) -> Self {
        Self::explained(outcome, c"")
    }

    pub fn explained(outcome: u32, text: &'static CStr) -> Self {
        Self { outcome, code: 0, text }
    }

    pub fn call_failed(function: &'static CStr, code: u32) -> Self {
        Self { outcome: outcome::CALL_FAILED, code, text: function }
    }
}

pub fn reply(tracer: Sender, answer: &Answer, last_stale_id: u64) {
    let mut text = [0; DETAIL_BYTES];
    for (to, from) in text.iter_mut().take(DETAIL_BYTES - 1).zip(answer.text.to_bytes()) {
        *to = *from;
    }
    tracer.send(Reply { outcome: answer.outcome, code: answer.code, last_stale_id, text }.as_bytes());
}

pub fn serve(socket: Socket) {
    sys::settle_thread();
    let tracer = socket.sender();
    tracer.send(Hello { magic: MAGIC, version: VERSION }.as_bytes());

    let mut request = Request::new_zeroed();
    loop {
        if !socket.wait(-1) {
            continue;
        }
        let Some(ring_file) = socket.receive(request.as_mut_bytes()) else { return };
        match start(tracer, &request, ring_file) {
            Ok(Joined { kinds, last_stale_id }) => {
                reply(tracer, &Answer { code: kinds, ..Answer::new(outcome::STARTED) }, last_stale_id);
                let ending = collect(&socket, &request);
                SUBSCRIPTION.lock().leave(tracer);
                reply(tracer, &Answer::new(ending), 0);
            }
            Err(answer) => reply(tracer, &answer, 0),
        }
    }
}

fn start(tracer: Sender, request: &Request, ring_file: Option<Descriptor>) -> Result<Joined, Answer> {
    if lifecycle::inherited_mspti() {
        return Err(Answer::new(outcome::FORKED));
    }
    let ring_file = ring_file.filter(|_| request.command == command::START);
    let ring = ring_file.and_then(|file| Ring::map(&file)).ok_or(Answer::new(outcome::BAD_REQUEST))?;
    SUBSCRIPTION.lock().join(tracer, request, ring)
}

/// Flushes on a timer until the tracer says anything, goes away or stops reading. Returns the outcome.
fn collect(socket: &Socket, request: &Request) -> u32 {
    let (mut heartbeat, mut heard_at) = (0, sys::now());
    while !socket.wait(request.flush_ms.clamp(1, 60_000) as _) {
        let mut subscription = SUBSCRIPTION.lock();
        subscription.flush();
        match subscription.heartbeat(socket.sender()) {
            None => return outcome::JOB_EXITING,
            Some(latest) if latest != heartbeat => (heartbeat, heard_at) = (latest, sys::now()),
            Some(_) if sys::now() - heard_at > u64::from(request.patience_ms) * MILLISECOND => {
                return outcome::TRACER_SILENT;
            }
            Some(_) => {}
        }
    }
    socket.receive(Request::new_zeroed().as_mut_bytes());
    outcome::STOPPED
}
