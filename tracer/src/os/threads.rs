//! Starts threads, and keeps a panic in one of them from ending the others.

use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::thread::{self, JoinHandle};

use anyhow::Result;
use tracer_analysis::model::Diagnostic;

/// Starts a named thread. Unlike `std::thread::spawn`, it returns an error when the system has no more threads.
pub fn spawn<T: Send + 'static>(
    name: impl Into<String>,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    thread::Builder::new().name(name.into()).spawn(work)
}

/// Turns a panic in `work` into an error. A thread that others wait for calls this at its top, and reports the error.
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        let literal = payload.downcast_ref::<&str>().copied();
        let message = literal
            .or(payload.downcast_ref::<String>().map(String::as_str))
            .unwrap_or("a panic");
        let diagnostic = Diagnostic::new(format!("internal error: {message}"));
        Err(diagnostic
            .with_advice("The job is not affected. Please report this.")
            .into())
    })
}

/// Logs the place of each panic, in place of Rust's own message. [`catch_panic`] reports the rest.
pub fn log_panics(log: fn(&str)) {
    let own_pid = std::process::id();
    panic::set_hook(Box::new(move |panic| {
        // In a forked child, another thread may have held the lock of standard error at the fork.
        if std::process::id() == own_pid {
            log(&format!("internal error: {panic}"));
        }
    }));
}
