//! What `npu-trace run` and the library that it preloads agree on.

use core::ffi::CStr;

/// Names the socket at which the tracer listens.
pub const SOCKET_VARIABLE: &CStr = c"NPU_TRACE_GATE";
