//! Starts the bridge to Python: a daemon thread of the job's interpreter, which runs what the tracer sends it.
//!
//! Only this thread waits for the GIL, and it holds it for a few lines. Nothing runs on a thread of the job.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::sync::atomic::{AtomicU32, Ordering};
use core::{mem, ptr};

use tracer_common::control::outcome;

use crate::response::Response;
use crate::socket::{Descriptor, Sender};
use crate::{loader, operators};

const BOOT: &CStr =
    match CStr::from_bytes_with_nul(concat!(include_str!("../python/boot.py"), "\0").as_bytes()) {
        Ok(text) => text,
        Err(_) => c"",
    };
/// CPython's `Py_file_input`.
const FILE_INPUT: c_int = 257;
/// An interpreter that never lets go of the GIL must not collect threads of ours.
const MAX_WAITING: u32 = 2;

/// The threads of ours that wait for the GIL.
static WAITING: AtomicU32 = AtomicU32::new(0);

/// A `PyObject *`.
type Object = *mut c_void;

/// The functions of CPython that start the bridge.
struct PythonApi {
    is_initialized: extern "C" fn() -> c_int,
    /// At the interpreter's end this may end the calling thread, which by then holds nothing that matters.
    take_gil: extern "C" fn() -> c_int,
    release_gil: extern "C" fn(c_int),
    build: unsafe extern "C" fn(*const c_char, ...) -> Object,
    builtins: extern "C" fn() -> Object,
    run: extern "C" fn(*const c_char, c_int, Object, Object, *const c_void) -> Object,
    release: extern "C" fn(Object),
    clear_error: extern "C" fn(),
}

impl PythonApi {
    fn find() -> Result<Self, Response> {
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

    /// This turns false at the start of the interpreter's end, long before the state that the GIL needs is freed.
    fn is_running(&self) -> bool {
        (self.is_initialized)() != 0
    }

    /// Runs boot.py. Returns whether the new thread has taken the descriptor over.
    fn boot(&self, stream: c_int) -> bool {
        let gil_state = (self.take_gil)();
        let control = operators::control as *const () as u64;
        // SAFETY: the arguments are of the types that the format names, and this thread has the GIL.
        let scope = unsafe {
            (self.build)(
                c"{s:O,s:i,s:K}".as_ptr(),
                c"__builtins__".as_ptr(),
                (self.builtins)(),
                c"STREAM".as_ptr(),
                stream,
                c"OPERATORS".as_ptr(),
                control,
            )
        };
        let result = if scope.is_null() {
            ptr::null_mut()
        } else {
            (self.run)(BOOT.as_ptr(), FILE_INPUT, scope, scope, ptr::null())
        };
        (self.clear_error)();
        (self.release)(result);
        (self.release)(scope);
        (self.release_gil)(gil_state);
        !result.is_null()
    }
}

/// Whether the interpreter is ending. This is false in a job that has no Python.
pub fn is_finalizing() -> bool {
    [c"Py_IsFinalizing", c"_Py_IsFinalizing"].into_iter().any(|name| {
        // SAFETY: that is its type under both names. It only reads a flag, at any time and with no GIL.
        let function = unsafe { loader::function::<extern "C" fn() -> c_int>(libc::RTLD_DEFAULT, name) };
        function.is_ok_and(|is_finalizing| is_finalizing() != 0)
    })
}

/// Responds to the tracer before it waits for the GIL. The rest of the conversation is on `stream`.
pub fn start(tracer: Sender, stream: Descriptor) {
    let may_wait = WAITING.fetch_add(1, Ordering::Relaxed) < MAX_WAITING;
    match PythonApi::find() {
        Err(refusal) => refusal.send_to(tracer),
        Ok(_) if !may_wait => Response::new(outcome::PYTHON_BUSY).send_to(tracer),
        Ok(api) if !api.is_running() => Response::new(outcome::PYTHON_NOT_RUNNING).send_to(tracer),
        Ok(api) => {
            Response::new(outcome::OPENED).send_to(tracer);
            if api.is_running() && api.boot(stream.as_raw()) {
                mem::forget(stream);
            }
        }
    }
    WAITING.fetch_sub(1, Ordering::Relaxed);
}
