//! Records torch's named ranges and backward passes, from torch's own callbacks. They show the steps where there is
//! no BPF.

use core::ffi::c_void;
use core::sync::atomic::{AtomicBool, Ordering};

use tracer_common::ring::{Record, kind};

use crate::activity::Activity;
use crate::queue::Queue;
use crate::record_function::{self, Callbacks, RecordFunction, Registration, Scope, start_callback};
use crate::response::Response;
use crate::sys;

const MAX_NAME_BYTES: usize = 128;
const QUEUE_SLOTS: usize = 2048;

/// Set by a backward pass's first node and cleared by any range, so that a pass is reported once and not per node.
static IS_IN_BACKWARD: AtomicBool = AtomicBool::new(false);
static QUEUE: Queue<RangeItem, QUEUE_SLOTS> = Queue::new();

/// A record that waits in the queue, with a copy of its name.
#[derive(Clone, Copy)]
struct RangeItem {
    record: Record,
    name: [u8; MAX_NAME_BYTES],
}

pub fn register_callbacks() -> Result<Registration, Response> {
    // Discards what an earlier capture left.
    drain(|_| {});
    let ranges = Callbacks {
        scope: Scope::UserRanges,
        start: range_start_callback,
        end: Some(on_range_end),
    };
    let nodes = Callbacks {
        scope: Scope::BackwardNodes,
        start: node_start_callback,
        end: None,
    };
    Registration::new([ranges, nodes])
}

/// Visits the waiting records in order, and returns how many were dropped since the last call.
pub fn drain(mut visit: impl FnMut(&Activity)) -> u64 {
    QUEUE.drain(|item| {
        let name_length = usize::from(item.record.text_bytes[0]);
        let name = item.name.get(..name_length).unwrap_or(&[]);
        visit(&Activity {
            record: item.record,
            texts: [name, &[], &[]],
        });
    })
}

start_callback!(range_start_callback, on_range_start);
start_callback!(node_start_callback, on_node_start);

extern "C" fn on_range_start(record: RecordFunction) {
    IS_IN_BACKWARD.store(false, Ordering::Relaxed);
    // SAFETY: this is the record's callback.
    let name = unsafe { record_function::name(record, MAX_NAME_BYTES) };
    push(kind::RANGE_OPEN, name);
}

extern "C" fn on_range_end(_record: RecordFunction, _context: *const c_void) {
    IS_IN_BACKWARD.store(false, Ordering::Relaxed);
    push(kind::RANGE_CLOSE, &[]);
}

extern "C" fn on_node_start(_record: RecordFunction) {
    // The load spares every node but the first a write.
    if !IS_IN_BACKWARD.load(Ordering::Relaxed) && !IS_IN_BACKWARD.swap(true, Ordering::Relaxed) {
        push(kind::BACKWARD, &[]);
    }
}

fn push(kind: u16, name: &[u8]) {
    let mut name_copy = [0; MAX_NAME_BYTES];
    for (to, from) in name_copy.iter_mut().zip(name) {
        *to = *from;
    }
    let record = Record {
        kind,
        text_bytes: [name.len() as u16, 0, 0],
        location: [0, sys::thread_id()],
        start: sys::wall_time(),
        ..Record::default()
    };
    QUEUE.push(RangeItem {
        record,
        name: name_copy,
    });
}
