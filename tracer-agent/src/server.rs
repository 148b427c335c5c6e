//! Serves one tracer, on a thread of its own. However the connection ends, that tracer's capture stops.

use core::ffi::c_int;

use tracer_common::control::{Hello, MAGIC, Request, VERSION, command, outcome};
use zerocopy::{FromZeros, IntoBytes};

use crate::response::Response;
use crate::ring::Ring;
use crate::socket::{Descriptor, NO_TIMEOUT, Sender, Socket};
use crate::subscription::SUBSCRIPTION;
use crate::sys::{self, MILLISECOND};
use crate::{forks, python};

const MAX_FLUSH_INTERVAL_MS: u32 = 60_000;

pub fn serve(socket: Socket) {
    sys::set_up_thread();
    let tracer = socket.sender();
    let hello = Hello {
        magic: MAGIC,
        version: VERSION,
    };
    tracer.send(hello.as_bytes());

    let mut request = Request::new_zeroed();
    socket.wait(NO_TIMEOUT);
    let Some(received) = socket.receive(request.as_mut_bytes()) else {
        return;
    };
    if request.command == command::PYTHON {
        if let Some(stream) = received.descriptor {
            python::start(tracer, stream);
        }
        return;
    }

    if let Err(refusal) = open(tracer, &request, received.descriptor) {
        refusal.send_to(tracer);
        return;
    }
    Response::new(outcome::OPENED).send_to(tracer);

    let flush_ms = request.flush_ms.clamp(1, MAX_FLUSH_INTERVAL_MS) as c_int;
    let stop_reason = handle_requests(&socket, flush_ms, request.heartbeat_timeout_ms);
    SUBSCRIPTION.lock().remove_client(tracer);
    if let Some(reason) = stop_reason {
        reason.send_to(tracer);
    }
}

/// Handles the first request, which must be `OPEN` and come with the ring's file.
fn open(tracer: Sender, request: &Request, ring_file: Option<Descriptor>) -> Result<(), Response> {
    let ring = ring_file
        .filter(|_| request.command == command::OPEN)
        .and_then(|file| Ring::map(&file));
    // The lock may have been held at the fork, by a thread that this process does not have.
    if forks::was_forked_while_in_use() {
        return Err(Response::new(outcome::FORKED));
    }
    let ring = ring.ok_or(Response::new(outcome::BAD_REQUEST))?;
    SUBSCRIPTION
        .lock()
        .add_client(tracer, ring, request.wants_ranges != 0)
}

/// Handles the tracer's requests, and flushes on a timer while the tracer is being sent anything.
///
/// Returns `None` when the tracer closes the socket, or a last message for it when it stops reading its ring.
fn handle_requests(socket: &Socket, flush_ms: c_int, heartbeat_timeout_ms: u32) -> Option<Response> {
    let tracer = socket.sender();
    let mut last_heartbeat = None;
    let mut last_heartbeat_at = sys::now();
    let mut request = Request::new_zeroed();
    loop {
        let heartbeat = SUBSCRIPTION.lock().heartbeat(tracer);
        if heartbeat.is_none() || heartbeat != last_heartbeat {
            last_heartbeat = heartbeat;
            last_heartbeat_at = sys::now();
        } else if sys::now() - last_heartbeat_at > u64::from(heartbeat_timeout_ms) * MILLISECOND {
            return Some(Response::new(outcome::TRACER_SILENT));
        }

        let timeout_ms = if heartbeat.is_some() { flush_ms } else { NO_TIMEOUT };
        if socket.wait(timeout_ms) {
            socket.receive(request.as_mut_bytes())?;
            handle_request(tracer, &request);
        } else {
            SUBSCRIPTION.lock().flush();
        }
    }
}

/// The response is sent under the lock, so that no other thread's message to this tracer can come before it.
fn handle_request(tracer: Sender, request: &Request) {
    let mut subscription = SUBSCRIPTION.lock();
    let response = match request.command {
        command::START => match subscription.start_mspti(tracer, request) {
            Ok(started) => started,
            Err(refusal) => refusal,
        },
        command::STOP => {
            subscription.stop_mspti(tracer, request.drain_ms, request.unanswered_launches);
            Response::new(outcome::STOPPED)
        }
        _ => Response::new(outcome::BAD_REQUEST),
    };
    response.send_to(tracer);
}
