//! torch's named ranges and backward passes, from its own RecordFunction callbacks: steps where there is no BPF.
//!
//! The callbacks run on the job's threads. They put an edge in a fixed queue without taking a lock, or drop and
//! count it. A range that is open when the callbacks are removed still calls its end, so they stay valid for ever.

use core::cell::UnsafeCell;
use core::ffi::{c_char, c_void};
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

use tracer_common::ring::{Record, kind};

use crate::activity::Activity;
use crate::client::Answer;
use crate::{loader, sys};

const NAME_BYTES: usize = 128;
const SLOT_COUNT: usize = 2048;
/// Positions in torch's `RecordScope`.
const BACKWARD_NODES: usize = 1;
const USER_RANGES: usize = 7;

static NAME_FUNCTION: AtomicUsize = AtomicUsize::new(0);
/// Set by a backward pass's first node and cleared by any range, so that a pass is reported once and not per node.
static IS_IN_BACKWARD: AtomicBool = AtomicBool::new(false);
static QUEUE: Queue = Queue {
    slots: [const { Slot { filled_at: AtomicU64::new(0), edge: UnsafeCell::new(None) } }; SLOT_COUNT],
    claimed: AtomicU64::new(0),
    read: AtomicU64::new(0),
    dropped: AtomicU64::new(0),
};

struct Queue {
    slots: [Slot; SLOT_COUNT],
    claimed: AtomicU64,
    read: AtomicU64,
    dropped: AtomicU64,
}

struct Slot {
    /// One more than the position in the queue of the edge that it holds.
    filled_at: AtomicU64,
    edge: UnsafeCell<Option<(Record, [u8; NAME_BYTES])>>,
}

// SAFETY: a slot is written only by the thread that claimed its position, and read only once that is published.
unsafe impl Sync for Slot {}

/// `at::RecordFunctionCallback`.
#[repr(C)]
struct Callback {
    start: extern "C" fn(),
    end: Option<extern "C" fn(*const c_void, *const c_void)>,
    sampling_probability: f64,
    scopes: [bool; 10],
    needs_inputs_outputs_and_ids: [bool; 3],
}

/// The registered callbacks, which dropping removes.
pub struct Watch {
    remove: extern "C" fn(u64),
    handles: [u64; 2],
}

impl Watch {
    pub fn start() -> Result<Self, Answer> {
        let torch = loader::loaded(c"libtorch_cpu.so")?;
        // SAFETY: these are the functions' types in every torch from 2.1 on, as C sees them.
        let (add, remove, name): (extern "C" fn(Callback) -> u64, _, usize) = unsafe {
            (
                loader::function(torch, c"_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE")?,
                loader::function(torch, c"_ZN2at14removeCallbackEm")?,
                loader::function(torch, c"_ZNK2at14RecordFunction4nameEv")?,
            )
        };
        NAME_FUNCTION.store(name, Ordering::Release);
        drain(|_| {});
        let register = |scope, start, end| {
            let scopes = core::array::from_fn(|index| index == scope);
            add(Callback {
                start,
                end,
                sampling_probability: 1.0,
                scopes,
                needs_inputs_outputs_and_ids: [false; 3],
            })
        };
        let ranges = register(USER_RANGES, start_of_range, Some(range_closed));
        Ok(Self { remove, handles: [ranges, register(BACKWARD_NODES, start_of_node, None)] })
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.handles.into_iter().for_each(|handle| (self.remove)(handle));
    }
}

/// Defines a start callback that calls `$body` with the record. It returns an empty `unique_ptr`, which C++ does
/// through a hidden pointer that no Rust signature can express.
macro_rules! start_callback {
    ($name:ident, $body:ident) => {
        // SAFETY: it stores one null word in the result's place, and keeps the platform's calling convention.
        #[unsafe(naked)]
        extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            core::arch::naked_asm!("mov qword ptr [rdi], 0", "push rdi", "mov rdi, rsi", "call {}", "pop rax", "ret", sym $body);
            #[cfg(target_arch = "aarch64")]
            core::arch::naked_asm!("str xzr, [x8]", "b {}", sym $body);
        }
    };
}

start_callback!(start_of_range, range_opened);
start_callback!(start_of_node, node_started);

extern "C" fn range_opened(record: *const c_void) {
    // SAFETY: `Watch::start` stored `RecordFunction::name` before registering, and the record is alive.
    let name = unsafe {
        let name_of: extern "C" fn(*const c_void) -> *const c_char =
            core::mem::transmute(NAME_FUNCTION.load(Ordering::Acquire));
        sys::text_bytes(name_of(record), NAME_BYTES)
    };
    IS_IN_BACKWARD.store(false, Ordering::Relaxed);
    push(kind::RANGE_OPEN, name);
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
    let has_room =
        |at: u64| (at.wrapping_sub(QUEUE.read.load(Ordering::Acquire)) < SLOT_COUNT as u64).then_some(at + 1);
    let Ok(at) = QUEUE.claimed.fetch_update(Ordering::AcqRel, Ordering::Acquire, has_room) else {
        QUEUE.dropped.fetch_add(1, Ordering::Relaxed);
        return;
    };
    let mut text = [0; NAME_BYTES];
    text.iter_mut().zip(name).for_each(|(to, from)| *to = *from);
    let (text_bytes, place) = ([name.len() as u16, 0, 0], [0, sys::thread_id()]);
    let record = Record { kind, text_bytes, start: sys::wall_time(), place, ..Record::default() };
    let slot = &QUEUE.slots[at as usize % SLOT_COUNT];
    // SAFETY: this thread alone claimed the position, and the reader is past the slot's last use.
    unsafe { slot.edge.get().write(Some((record, text))) };
    slot.filled_at.store(at + 1, Ordering::Release);
}

/// Visits the edges in order, and returns how many were dropped since the last call. One reader at a time.
pub fn drain(mut visit: impl FnMut(&Activity)) -> u64 {
    let first = QUEUE.read.load(Ordering::Acquire);
    for at in first..first + SLOT_COUNT as u64 {
        let slot = &QUEUE.slots[at as usize % SLOT_COUNT];
        if slot.filled_at.load(Ordering::Acquire) != at + 1 {
            break;
        }
        // SAFETY: the edge is published, and its slot is not claimed again until `read` has moved on.
        if let Some((record, text)) = unsafe { &*slot.edge.get() } {
            visit(&Activity {
                record: *record,
                texts: [text.get(..record.text_bytes[0].into()).unwrap_or(&[]), &[], &[]],
            });
        }
        QUEUE.read.store(at + 1, Ordering::Release);
    }
    QUEUE.dropped.swap(0, Ordering::Relaxed)
}
