//! torch's RecordFunction callbacks, which run on the job's threads.
//!
//! A record that is open when its callback is removed still calls its end, so callbacks stay valid for ever.

use core::ffi::{c_char, c_void};
use core::sync::atomic::{AtomicUsize, Ordering};

use crate::client::Answer;
use crate::{loader, sys};

/// Positions in torch's `RecordScope`.
pub const OPERATORS: usize = 0;
pub const BACKWARD_NODES: usize = 1;
pub const USER_RANGES: usize = 7;

static NAME_FUNCTION: AtomicUsize = AtomicUsize::new(0);

pub type Record = *const c_void;
pub type End = Option<extern "C" fn(Record, *const c_void)>;

/// `at::RecordFunctionCallback`.
#[repr(C)]
struct Callback {
    start: extern "C" fn(),
    end: End,
    sampling_probability: f64,
    scopes: [bool; 10],
    needs_inputs_outputs_and_ids: [bool; 3],
}

/// Registered callbacks, which dropping removes.
pub struct Watch {
    remove: extern "C" fn(u64),
    handles: [u64; 2],
}

impl Watch {
    /// Each has its scope, its start and its end. Operators come with their inputs.
    pub fn start(callbacks: [(usize, extern "C" fn(), End); 2]) -> Result<Self, Answer> {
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
        let register = |(scope, start, end)| {
            let (scopes, needs) = (
                core::array::from_fn(|index| index == scope),
                [scope == OPERATORS, false, false],
            );
            add(Callback {
                start,
                end,
                sampling_probability: 1.0,
                scopes,
                needs_inputs_outputs_and_ids: needs,
            })
        };
        Ok(Self {
            remove,
            handles: callbacks.map(register),
        })
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.handles.into_iter().for_each(|handle| (self.remove)(handle));
    }
}

/// # Safety
/// `record` is what a callback that is still running was given.
pub unsafe fn name<'a>(record: Record, limit: usize) -> &'a [u8] {
    // SAFETY: `Watch::start` stored `RecordFunction::name` before registering, and the record is alive.
    unsafe {
        let name_of: extern "C" fn(Record) -> *const c_char =
            core::mem::transmute(NAME_FUNCTION.load(Ordering::Acquire));
        sys::text_bytes(name_of(record), limit)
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

pub(crate) use start_callback;
