//! torch's named ranges and backward passes, from its own callbacks: steps where there is no BPF.

use core::ffi::c_void;
use core::sync::atomic::{AtomicBool, Ordering};

use tracer_common::ring::{Record, kind};

use crate::activity::Activity;
use crate::client::Answer;
use crate::queue::Queue;
use crate::record_function::{self, BACKWARD_NODES, USER_RANGES, Watch, start_callback};
use crate::sys;

const NAME_BYTES: usize = 128;

/// Set by a backward pass's first node and cleared by any range, so that a pass is reported once and not per node.
static IS_IN_BACKWARD: AtomicBool = AtomicBool::new(false);
static QUEUE: Queue<(Record, [u8; NAME_BYTES]), 2048> = Queue::new();

pub fn watch() -> Result<Watch, Answer> {
    drain(|_| {});
    Watch::start([
        (USER_RANGES, start_of_range, Some(range_closed)),
        (BACKWARD_NODES, start_of_node, None),
    ])
}

start_callback!(start_of_range, range_opened);
start_callback!(start_of_node, node_started);

extern "C" fn range_opened(record: *const c_void) {
    IS_IN_BACKWARD.store(false, Ordering::Relaxed);
    // SAFETY: this is the record's callback.
    push(kind::RANGE_OPEN, unsafe {
        record_function::name(record, NAME_BYTES)
    });
}

extern "C" fn range_closed(_record: *const c_void, _context: *const c_void) {
    IS_IN_BACKWARD.store(false, Ordering::Relaxed);
    push(kind::RANGE_CLOSE, &[]);
}

extern "C" fn node_started(_record: *const c_void) {
    if !IS_IN_BACKWARD.load(Ordering::Relaxed) && !IS_IN_BACKWARD.swap(true, Ordering::Relaxed) {
        push(kind::BACKWARD, &[]);
    }
}

fn push(kind: u16, name: &[u8]) {
    let mut text = [0; NAME_BYTES];
    text.iter_mut().zip(name).for_each(|(to, from)| *to = *from);
    let (text_bytes, place) = ([name.len() as u16, 0, 0], [0, sys::thread_id()]);
    QUEUE.push((
        Record {
            kind,
            text_bytes,
            start: sys::wall_time(),
            place,
            ..Record::default()
        },
        text,
    ));
}

/// As [`Queue::drain`].
pub fn drain(mut visit: impl FnMut(&Activity)) -> u64 {
    QUEUE.drain(|(record, text)| {
        visit(&Activity {
            record: *record,
            texts: [text.get(..record.text_bytes[0].into()).unwrap_or(&[]), &[], &[]],
        });
    })
}
