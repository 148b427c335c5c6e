//! torch's operators with their inputs, from its own callbacks. python/operators.py drives this.
//!
//! No offset comes from a version number. Python first runs operators whose inputs it knows, is shown their records, and
//! finds the layout in them. Until then the callbacks read nothing.

use core::ffi::c_void;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};

use tracer_common::operator::{Edge, input};
use zerocopy::IntoBytes;

use crate::queue::Queue;
use crate::record_function::{self, BACKWARD_NODES, OPERATORS, Record, Watch, start_callback};
use crate::sys::{self, Lock};

const SLOTS: usize = 1 << 14;
const NAME_BYTES: usize = 96;
const ITEM_BYTES: usize = 224;
const VALUE_BYTES: usize = 16;
/// A tensor holds up to this many sizes in itself.
const INLINE_SIZES: u64 = 5;
const LONGEST_LIST: usize = 8;

static WATCH: Lock<Option<Watch>> = Lock::new(None);
static QUEUE: Queue<Item, SLOTS> = Queue::new();
/// The thread that is learning the layout, and the function that it wants to be called with each record.
static LEARNER: (AtomicU32, AtomicUsize) = (AtomicU32::new(0), AtomicUsize::new(0));
static LAYOUT: [AtomicUsize; 9] = [const { AtomicUsize::new(0) }; 9];
static IS_RECORDING: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy)]
struct Item {
    edge: Edge,
    bytes: [u8; ITEM_BYTES],
    length: usize,
}

/// Commands, as python/operators.py numbers them.
const LEARN: usize = 0;
const RECORD: usize = 1;
const DRAIN: usize = 2;

/// `LEARN` takes a function and returns 0 if the callbacks are now the caller's; with none it removes them.
/// `RECORD` takes the layout. `DRAIN` fills a buffer of a slot's size for each slot, and gives `[bytes, dropped]`.
///
/// # Safety
/// Only the bridge that `LEARN` said 0 to makes further calls, with valid pointers.
pub unsafe extern "C" fn control(command: usize, pointer: usize, result: *mut [u64; 2]) -> usize {
    let mut watch = WATCH.lock();
    match command {
        LEARN if pointer == 0 => {
            fall_silent();
            *watch = None;
        }
        LEARN if watch.is_some() => return 1,
        LEARN => {
            LEARNER.1.store(pointer, Ordering::Release);
            LEARNER.0.store(sys::thread_id(), Ordering::Release);
            *watch = Watch::start([
                (OPERATORS, start_of_operator, Some(ended)),
                (BACKWARD_NODES, start_of_node, Some(ended)),
            ])
            .ok();
            return if watch.is_some() { 0 } else { 2 };
        }
        RECORD => {
            // SAFETY: by the caller's word.
            let layout = unsafe { (pointer as *const [usize; 9]).read() };
            LAYOUT
                .iter()
                .zip(layout)
                .for_each(|(to, from)| to.store(from, Ordering::Relaxed));
            LEARNER.0.store(0, Ordering::Relaxed);
            QUEUE.drain(|_| {});
            IS_RECORDING.store(true, Ordering::Release);
        }
        DRAIN => {
            let mut written = 0;
            let dropped = QUEUE.drain(|item| {
                for part in [item.edge.as_bytes(), item.bytes.get(..item.length).unwrap_or(&[])] {
                    // SAFETY: the buffer has room for all the slots, and no more are visited.
                    unsafe {
                        (pointer as *mut u8)
                            .add(written)
                            .copy_from_nonoverlapping(part.as_ptr(), part.len())
                    };
                    written += part.len();
                }
            });
            // SAFETY: by the caller's word.
            unsafe { result.write([written as u64, dropped]) };
        }
        _ => return SLOTS * size_of::<Item>(),
    }
    0
}

/// A forked child keeps the callbacks, and has nobody to report to.
pub fn fall_silent() {
    IS_RECORDING.store(false, Ordering::Relaxed);
    LEARNER.0.store(0, Ordering::Relaxed);
}

start_callback!(start_of_operator, operator_started);
start_callback!(start_of_node, node_started);

extern "C" fn operator_started(record: Record) {
    if IS_RECORDING.load(Ordering::Acquire) {
        let mut item = Item::named(record);
        // SAFETY: the layout was found in this very torch, and the record's inputs are alive during this callback.
        unsafe { item.put_inputs(record as usize) };
        item.push();
    } else if LEARNER.0.load(Ordering::Acquire) == sys::thread_id() {
        // SAFETY: the learner keeps its function alive until it has called `control` again.
        let show: extern "C" fn(Record) = unsafe { core::mem::transmute(LEARNER.1.load(Ordering::Acquire)) };
        show(record);
    }
}

extern "C" fn node_started(record: Record) {
    if IS_RECORDING.load(Ordering::Acquire) {
        Item::named(record).push();
    }
}

extern "C" fn ended(record: Record, _context: *const c_void) {
    if IS_RECORDING.load(Ordering::Relaxed) {
        Item::of(record).push();
    }
}

/// # Safety
/// There is a `T` at the address.
unsafe fn at<T: Copy>(address: usize) -> T {
    // SAFETY: by the caller's word.
    unsafe { (address as *const T).read_unaligned() }
}

impl Item {
    fn of(record: Record) -> Self {
        Self {
            edge: Edge {
                record: record as u64,
                ..Edge::default()
            },
            bytes: [0; ITEM_BYTES],
            length: 0,
        }
    }

    fn named(record: Record) -> Self {
        let mut item = Self::of(record);
        // SAFETY: only start callbacks call this.
        unsafe { record_function::name(record, NAME_BYTES) }
            .iter()
            .for_each(|byte| item.put_byte(*byte));
        item.edge.name_bytes = item.length as u16;
        item
    }

    fn push(mut self) {
        self.edge.input_bytes = (self.length as u16).saturating_sub(self.edge.name_bytes);
        (self.edge.time, self.edge.tid) = (sys::wall_time(), sys::thread_id());
        QUEUE.push(self);
    }

    /// What does not fit is cut, which the reader notices.
    fn put_byte(&mut self, byte: u8) {
        if let Some(place) = self.bytes.get_mut(self.length) {
            (*place, self.length) = (byte, self.length + 1);
        }
    }

    fn put(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.put_byte(number as u8 | 0x80);
            number >>= 7;
        }
        self.put_byte(number as u8);
    }

    /// An `IValue` is a word and a tag. For a tensor, a list or a string, the word points to an object.
    ///
    /// # Safety
    /// `record` is an operator's, in its start callback, and [`LAYOUT`] is that of this torch.
    unsafe fn put_inputs(&mut self, record: usize) {
        let [
            inputs,
            rank,
            data_type,
            contents,
            tensor,
            integer,
            truth,
            list,
            text,
        ] = LAYOUT.each_ref().map(|it| it.load(Ordering::Relaxed));
        // SAFETY: by the caller's word; each read is of a member of the object that the tag names.
        unsafe {
            let tag = |value: usize| at::<u32>(value + 8) as usize;
            let number = |value: usize| match tag(value) {
                tag if tag == integer => Some(at::<u64>(value)),
                tag => (tag == truth).then(|| at::<u8>(value).into()),
            };
            let [first, count]: [usize; 2] = at(record + inputs);
            for value in (0..count.min(ITEM_BYTES)).map(|nth| first + nth * VALUE_BYTES) {
                let (object, tag) = (at::<usize>(value), tag(value));
                let [start, end] = if tag == list {
                    at::<[usize; 2]>(object + contents)
                } else {
                    [0, 0]
                };
                let items = (0..(end - start) / VALUE_BYTES).map(|nth| number(start + nth * VALUE_BYTES));
                if tag == tensor {
                    let count = at::<u64>(object + rank);
                    let sizes = if count > INLINE_SIZES {
                        at(object + rank + 8)
                    } else {
                        object + rank + 8
                    };
                    [input::TENSOR, at::<u16>(object + data_type).into(), count]
                        .into_iter()
                        .for_each(|it| self.put(it));
                    (0..count.min(64) as usize).for_each(|nth| self.put(at(sizes + 8 * nth)));
                } else if let Some(number) = number(value) {
                    [input::NUMBERS, 1, number]
                        .into_iter()
                        .for_each(|it| self.put(it));
                } else if tag == text {
                    let characters = sys::text_bytes(at(object + contents), LONGEST_LIST);
                    let head = [input::NUMBERS, characters.len() as u64];
                    head.into_iter()
                        .chain(characters.iter().map(|it| u64::from(*it)))
                        .for_each(|it| self.put(it));
                } else if tag == list && items.len() <= LONGEST_LIST && items.clone().all(|it| it.is_some()) {
                    [input::NUMBERS, items.len() as u64]
                        .into_iter()
                        .chain(items.flatten())
                        .for_each(|it| self.put(it));
                } else {
                    self.put(input::OTHER);
                }
            }
        }
    }
}
