//! Starts the bridge to Python: a daemon thread of the job's interpreter, which runs what the tracer sends it.
//!
//! Only this thread waits for the GIL, and it holds it for a few lines. Nothing runs on a thread of the job.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::mem;
use core::sync::atomic::{AtomicU32, Ordering};

use tracer_common::control::outcome;

use crate::client::{Answer, reply};
use crate::socket::{Descriptor, Sender};
use crate::{loader, operators};

const BOOT: &CStr =
    match CStr::from_bytes_with_nul(concat!(include_str!("../python/boot.py"), "\0").as_bytes()) {
        Ok(text) => text,
        Err(_) => c"",
    };
const FILE_INPUT: c_int = 257;
/// An interpreter that never lets go of the GIL must not collect threads of ours.
const MAX_WAITING: u32 = 2;

static WAITING: AtomicU32 = AtomicU32::new(0);

type Object = *mut c_void;

struct Api {
    is_initialized: extern "C" fn() -> c_int,
    /// At the interpreter's end it may end the calling thread, which by then holds nothing that matters.
    take_gil: extern "C" fn() -> c_int,
    release_gil: extern "C" fn(c_int),
    build: unsafe extern "C" fn(*const c_char, ...) -> Object,
    builtins: extern "C" fn() -> Object,
    run: extern "C" fn(*const c_char, c_int, Object, Object, *const c_void) -> Object,
    release: extern "C" fn(Object),
    clear_error: extern "C" fn(),
}

impl Api {
    fn find() -> Result<Self, Answer> {
        let everywhere = libc::RTLD_DEFAULT;
        // SAFETY: each field has the type of its function in every CPython from 3.8 on.
        unsafe {
            Ok(Self {
                is_initialized: loader::function(everywhere, c"Py_IsInitialized")?,
                take_gil: loader::function(everywhere, c"PyGILState_Ensure")?,
                release_gil: loader::function(everywhere, c"PyGILState_Release")?,
                build: loader::function(everywhere, c"Py_BuildValue")?,
                builtins: loader::function(everywhere, c"PyEval_GetBuiltins")?,
                run: loader::function(everywhere, c"PyRun_StringFlags")?,
                release: loader::function(everywhere, c"Py_DecRef")?,
                clear_error: loader::function(everywhere, c"PyErr_Clear")?,
            })
        }
    }

    /// Returns whether the new thread has taken the descriptor over.
    fn boot(&self, stream: c_int) -> bool {
        let state = (self.take_gil)();
        let control = operators::control as *const () as u64;
        let (format, names) = (
            c"{s:O,s:i,s:K}".as_ptr(),
            [c"__builtins__", c"STREAM", c"OPERATORS"].map(CStr::as_ptr),
        );
        // SAFETY: the arguments are of the types that the format names, and this thread has the GIL.
        let scope = unsafe {
            (self.build)(
                format,
                names[0],
                (self.builtins)(),
                names[1],
                stream,
                names[2],
                control,
            )
        };
        let result = if scope.is_null() {
            scope
        } else {
            (self.run)(BOOT.as_ptr(), FILE_INPUT, scope, scope, core::ptr::null())
        };
        (self.clear_error)();
        (self.release)(result);
        (self.release)(scope);
        (self.release_gil)(state);
        !result.is_null()
    }
}

/// False in a job that has no Python.
pub fn is_finalizing() -> bool {
    [c"Py_IsFinalizing", c"_Py_IsFinalizing"].into_iter().any(|name| {
        // SAFETY: that is its type under both names. It only reads a flag, at any time and with no GIL.
        let function = unsafe { loader::function::<extern "C" fn() -> c_int>(libc::RTLD_DEFAULT, name) };
        function.is_ok_and(|is_finalizing| is_finalizing() != 0)
    })
}

/// Answers before it waits for the GIL. The rest of the conversation is on `stream`.
pub fn start(tracer: Sender, stream: Descriptor) {
    let is_first = WAITING.fetch_add(1, Ordering::Relaxed) < MAX_WAITING;
    match Api::find() {
        Err(answer) => reply(tracer, &answer),
        Ok(_) if !is_first => reply(tracer, &Answer::new(outcome::PYTHON_BUSY)),
        // It turns false at the start of the interpreter's end, long before the state that the GIL needs is freed.
        Ok(api) if (api.is_initialized)() == 0 => reply(tracer, &Answer::new(outcome::PYTHON_NOT_RUNNING)),
        Ok(api) => {
            reply(tracer, &Answer::new(outcome::OPENED));
            if (api.is_initialized)() != 0 && api.boot(stream.0) {
                mem::forget(stream);
            }
        }
    }
    WAITING.fetch_sub(1, Ordering::Relaxed);
}
