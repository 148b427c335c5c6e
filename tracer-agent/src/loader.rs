//! The job's dynamic loader. No handle is ever closed, so every function found stays callable.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::mem;

use tracer_common::control::{PATH_BYTES, outcome};

use crate::response::Response;

/// A library, as `dlopen` returns it.
pub type Handle = *mut c_void;

/// Loads a part of the job's CANN installation, in local scope: libmspti defines ACL's and HCCL's names too.
pub fn open(path: &[u8; PATH_BYTES], binding: c_int) -> Result<Handle, Response> {
    if path.last() != Some(&0) {
        return Err(Response::new(outcome::BAD_REQUEST));
    }
    let flags = binding | libc::RTLD_LOCAL | libc::RTLD_NODELETE;
    // SAFETY: the path ends in a NUL.
    unsafe { dlopen(path.as_ptr().cast(), flags) }
}

/// Returns a library that the job has loaded already.
pub fn loaded(name: &CStr) -> Result<Handle, Response> {
    // SAFETY: the name ends in a NUL.
    unsafe { dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }
}

/// # Safety
/// `path` is NUL-terminated.
unsafe fn dlopen(path: *const c_char, flags: c_int) -> Result<Handle, Response> {
    // SAFETY: the caller guarantees the path. The message stays until this thread next calls the loader, after it is sent.
    unsafe {
        let handle = libc::dlopen(path, flags);
        if !handle.is_null() {
            return Ok(handle);
        }
        let error = libc::dlerror();
        let text = if error.is_null() {
            c"not loaded"
        } else {
            CStr::from_ptr(error)
        };
        Err(Response::with_text(outcome::LOAD_FAILED, text))
    }
}

/// # Safety
/// `handle` is from this module, and `F` is the type of a pointer to the function `name`.
pub unsafe fn function<F>(handle: Handle, name: &'static CStr) -> Result<F, Response> {
    // SAFETY: the caller guarantees the handle and the type. A null result is not converted.
    unsafe {
        let address = libc::dlsym(handle, name.as_ptr());
        if address.is_null() {
            return Err(Response::with_text(outcome::FUNCTION_MISSING, name));
        }
        Ok(mem::transmute_copy(&address))
    }
}
