//! Records torch's operators with their inputs, from torch's own callbacks. python/operators.py drives this.
//!
//! No offset comes from a version number. Python first runs operators whose inputs it knows, is shown their records, and
//! finds the layout in them. Until then the callbacks read nothing.

use core::ffi::c_void;
use core::mem;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};

use crate::lock::Lock;
use crate::operator_item::{self, LayoutWords, OperatorItem};
use crate::queue::Queue;
use crate::record_function::{Callbacks, RecordFunction, Registration, Scope, start_callback};
use crate::sys;

const QUEUE_SLOTS: usize = 1 << 14;

/// The commands of [`control`], as python/operators.py numbers them.
const LEARN: usize = 0;
const RECORD: usize = 1;
const DRAIN: usize = 2;

/// The results of [`control`].
const DONE: usize = 0;
const IN_USE: usize = 1;
const NO_CALLBACKS: usize = 2;

static REGISTRATION: Lock<Option<Registration>> = Lock::new(None);
static QUEUE: Queue<OperatorItem, QUEUE_SLOTS> = Queue::new();
static IS_RECORDING: AtomicBool = AtomicBool::new(false);
/// The thread that is learning the layout, or 0.
static LEARNING_THREAD: AtomicU32 = AtomicU32::new(0);
/// The function of that thread which is shown each of its records.
static LEARNING_FUNCTION: AtomicUsize = AtomicUsize::new(0);

/// The one function that the bridge to Python calls. The meaning of `pointer` depends on the command:
///
/// - `LEARN`: a function to show records to. The result is 0 if the callbacks are now the caller's. With a null
///   pointer, this removes the callbacks.
/// - `RECORD`: the layout.
/// - `DRAIN`: a buffer to fill. `result` is set to the bytes written and the items dropped.
///
/// Any other command returns the size that this buffer must have.
///
/// # Safety
/// Only the bridge that `LEARN` returned 0 to makes further calls, with valid pointers.
pub unsafe extern "C" fn control(command: usize, pointer: usize, result: *mut [u64; 2]) -> usize {
    let mut registration = REGISTRATION.lock();
    match command {
        LEARN if pointer == 0 => {
            stop_recording();
            *registration = None;
        }
        LEARN if registration.is_some() => return IN_USE,
        LEARN => {
            *registration = start_learning(pointer);
            if registration.is_none() {
                return NO_CALLBACKS;
            }
        }
        // SAFETY: the caller guarantees the pointer.
        RECORD => start_recording(unsafe { (pointer as *const LayoutWords).read() }),
        // SAFETY: the caller guarantees both pointers.
        DRAIN => unsafe { result.write(drain_into(pointer as *mut u8)) },
        _ => return QUEUE_SLOTS * size_of::<OperatorItem>(),
    }
    DONE
}

/// Makes the callbacks do nothing. This takes no lock, so a forked child may call it.
pub fn stop_recording() {
    IS_RECORDING.store(false, Ordering::Relaxed);
    LEARNING_THREAD.store(0, Ordering::Relaxed);
}

fn start_learning(function: usize) -> Option<Registration> {
    LEARNING_FUNCTION.store(function, Ordering::Release);
    LEARNING_THREAD.store(sys::thread_id(), Ordering::Release);
    let operators = Callbacks {
        scope: Scope::Operators,
        start: operator_start_callback,
        end: Some(on_end),
    };
    let nodes = Callbacks {
        scope: Scope::BackwardNodes,
        start: node_start_callback,
        end: Some(on_end),
    };
    Registration::new([operators, nodes]).ok()
}

fn start_recording(layout: LayoutWords) {
    operator_item::set_layout(layout);
    LEARNING_THREAD.store(0, Ordering::Relaxed);
    // Discards what an earlier capture left.
    QUEUE.drain(|_| {});
    IS_RECORDING.store(true, Ordering::Release);
}

/// Returns the number of bytes written, and the number of items dropped since the last call.
///
/// # Safety
/// `buffer` has room for a full queue.
unsafe fn drain_into(buffer: *mut u8) -> [u64; 2] {
    let mut written = 0;
    let dropped = QUEUE.drain(|item| {
        for part in item.encoded_parts() {
            // SAFETY: the buffer has room for all the slots, and no more are visited.
            unsafe {
                buffer
                    .add(written)
                    .copy_from_nonoverlapping(part.as_ptr(), part.len())
            };
            written += part.len();
        }
    });
    [written as u64, dropped]
}

start_callback!(operator_start_callback, on_operator_start);
start_callback!(node_start_callback, on_node_start);

extern "C" fn on_operator_start(record: RecordFunction) {
    if IS_RECORDING.load(Ordering::Acquire) {
        // SAFETY: this is the record's start callback.
        let mut item = unsafe { OperatorItem::start(record) };
        // SAFETY: the layout was found in this very torch, and the record's inputs are alive during this callback.
        unsafe { item.put_inputs(record) };
        push(item);
    } else if LEARNING_THREAD.load(Ordering::Acquire) == sys::thread_id() {
        // SAFETY: the learning thread keeps its function alive until it has called `control` again.
        let show: extern "C" fn(RecordFunction) =
            unsafe { mem::transmute(LEARNING_FUNCTION.load(Ordering::Acquire)) };
        show(record);
    }
}

extern "C" fn on_node_start(record: RecordFunction) {
    if IS_RECORDING.load(Ordering::Acquire) {
        // SAFETY: this is the record's start callback.
        push(unsafe { OperatorItem::start(record) });
    }
}

extern "C" fn on_end(record: RecordFunction, _context: *const c_void) {
    if IS_RECORDING.load(Ordering::Relaxed) {
        push(OperatorItem::end(record));
    }
}

fn push(mut item: OperatorItem) {
    item.finish();
    QUEUE.push(item);
}
