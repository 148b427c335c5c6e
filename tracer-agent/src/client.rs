//! The conversation with one tracer, on a thread of its own. However it ends, that tracer's capture stops.

use core::ffi::{CStr, c_int};

use tracer_common::control::{DETAIL_BYTES, Hello, MAGIC, Reply, Request, VERSION, command, outcome};
use zerocopy::{FromZeros, IntoBytes};

use crate::ring::Ring;
use crate::socket::{Sender, Socket};
use crate::subscription::SUBSCRIPTION;
use crate::sys::{self, MILLISECOND};
use crate::{lifecycle, python};

/// What a tracer is told: that something started, why it did not, or why it ended.
pub struct Answer {
    pub outcome: u32,
    pub code: u32,
    pub last_stale_id: u64,
    pub text: &'static CStr,
}

impl Answer {
    pub fn new(outcome: u32) -> Self {
        Self::explained(outcome, c"")
    }

    pub fn explained(outcome: u32, text: &'static CStr) -> Self {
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
            ..Self::explained(outcome::CALL_FAILED, function)
        }
    }
}

pub fn reply(tracer: Sender, answer: &Answer) {
    let mut text = [0; DETAIL_BYTES];
    for (to, from) in text.iter_mut().take(DETAIL_BYTES - 1).zip(answer.text.to_bytes()) {
        *to = *from;
    }
    tracer.send(
        Reply {
            outcome: answer.outcome,
            code: answer.code,
            last_stale_id: answer.last_stale_id,
            text,
        }
        .as_bytes(),
    );
}

pub fn serve(socket: Socket) {
    sys::settle_thread();
    let tracer = socket.sender();
    tracer.send(
        Hello {
            magic: MAGIC,
            version: VERSION,
        }
        .as_bytes(),
    );

    let mut request = Request::new_zeroed();
    socket.wait(-1);
    let Some(file) = socket.receive(request.as_mut_bytes()) else {
        return;
    };
    if request.command == command::PYTHON {
        return file.into_iter().for_each(|stream| python::start(tracer, stream));
    }
    let opened = match file
        .filter(|_| request.command == command::OPEN)
        .and_then(|file| Ring::map(&file))
    {
        // The lock may have been held at the fork, by a thread that this process does not have.
        _ if lifecycle::was_forked_while_in_use() => Err(Answer::new(outcome::FORKED)),
        Some(ring) => SUBSCRIPTION.lock().join(tracer, ring, request.wants_ranges != 0),
        None => Err(Answer::new(outcome::BAD_REQUEST)),
    };
    let (Ok(answer) | Err(answer)) = &opened;
    reply(tracer, answer);
    if opened.is_ok() {
        let farewell = converse(
            &socket,
            request.flush_ms.clamp(1, 60_000) as c_int,
            request.patience_ms,
        );
        SUBSCRIPTION.lock().leave(tracer);
        farewell.iter().for_each(|answer| reply(tracer, answer));
    }
}

/// Obeys the tracer, and flushes on a timer while it is being sent anything, until it goes or stops reading.
fn converse(socket: &Socket, flush_ms: c_int, patience_ms: u32) -> Option<Answer> {
    let tracer = socket.sender();
    let (mut heartbeat, mut heard_at) = (None, sys::now());
    let mut request = Request::new_zeroed();
    loop {
        let latest = SUBSCRIPTION.lock().heartbeat(tracer);
        if latest.is_none() || latest != heartbeat {
            (heartbeat, heard_at) = (latest, sys::now());
        } else if sys::now() - heard_at > u64::from(patience_ms) * MILLISECOND {
            return Some(Answer::new(outcome::TRACER_SILENT));
        }
        if !socket.wait(if latest.is_some() { flush_ms } else { -1 }) {
            SUBSCRIPTION.lock().flush();
            continue;
        }

        socket.receive(request.as_mut_bytes())?;
        let mut subscription = SUBSCRIPTION.lock();
        let (Ok(answer) | Err(answer)) = match request.command {
            command::START => subscription.start_mspti(tracer, &request),
            command::STOP => {
                subscription.stop_mspti(tracer, request.drain_ms, request.unanswered_launches);
                Ok(Answer::new(outcome::STOPPED))
            }
            _ => Err(Answer::new(outcome::BAD_REQUEST)),
        };
        reply(tracer, &answer);
    }
}
