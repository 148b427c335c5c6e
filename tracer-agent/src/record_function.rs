//! torch's RecordFunction callbacks, which run on the job's threads.
//!
//! A record that is open when its callback is removed still calls its end, so callbacks stay valid for ever.

use core::ffi::{c_char, c_void};
use core::sync::atomic::{AtomicUsize, Ordering};
use core::{array, mem};

use crate::response::Response;
use crate::{loader, sys};

/// The address of `at::RecordFunction::name`.
static NAME_FUNCTION: AtomicUsize = AtomicUsize::new(0);

/// A pointer to torch's `at::RecordFunction`, which describes one operator or range while it runs.
pub type RecordFunction = *const c_void;

type EndCallback = extern "C" fn(RecordFunction, *const c_void);

/// The values of torch's `RecordScope` that the agent uses.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// Only these come with their inputs.
    Operators = 0,
    BackwardNodes = 1,
    UserRanges = 7,
}

/// The functions that torch calls for the records of one scope.
pub struct Callbacks {
    pub scope: Scope,
    /// A function that [`start_callback`] has defined.
    pub start: extern "C" fn(),
    pub end: Option<EndCallback>,
}

/// torch's `at::RecordFunctionCallback`.
#[repr(C)]
struct TorchCallback {
    start: extern "C" fn(),
    end: Option<EndCallback>,
    sampling_probability: f64,
    scopes: [bool; 10],
    needs_inputs_outputs_and_ids: [bool; 3],
}

impl From<Callbacks> for TorchCallback {
    fn from(callbacks: Callbacks) -> Self {
        let needs_inputs = callbacks.scope == Scope::Operators;
        Self {
            start: callbacks.start,
            end: callbacks.end,
            sampling_probability: 1.0,
            scopes: array::from_fn(|index| index == callbacks.scope as usize),
            needs_inputs_outputs_and_ids: [needs_inputs, false, false],
        }
    }
}

/// Callbacks that are registered with torch. Dropping this removes them.
pub struct Registration {
    remove: extern "C" fn(u64),
    handles: [u64; 2],
}

impl Registration {
    pub fn new(callbacks: [Callbacks; 2]) -> Result<Self, Response> {
        let torch = loader::loaded(c"libtorch_cpu.so")?;
        // SAFETY: these are the functions' types in every torch from 2.1 on, as C sees them.
        unsafe {
            let add: extern "C" fn(TorchCallback) -> u64 =
                loader::function(torch, c"_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE")?;
            let remove = loader::function(torch, c"_ZN2at14removeCallbackEm")?;
            let name: usize = loader::function(torch, c"_ZNK2at14RecordFunction4nameEv")?;
            NAME_FUNCTION.store(name, Ordering::Release);
            let handles = callbacks.map(|for_scope| add(for_scope.into()));
            Ok(Self { remove, handles })
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        for handle in self.handles {
            (self.remove)(handle);
        }
    }
}

/// Returns at most `limit` bytes of the record's name.
///
/// # Safety
/// `record` is what a callback that is still running was given.
pub unsafe fn name<'a>(record: RecordFunction, limit: usize) -> &'a [u8] {
    // SAFETY: `Registration::new` stored `RecordFunction::name` before registering, and the record is alive.
    unsafe {
        let name_of: extern "C" fn(RecordFunction) -> *const c_char =
            mem::transmute(NAME_FUNCTION.load(Ordering::Acquire));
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
