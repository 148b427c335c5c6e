//! The tokio runtime, which serves the connections to other hosts and the two listeners.
//!
//! It runs on one thread, which starts at the first use. So it never exists when `run` forks. Sources and captures do
//! not use it, because ptrace and `setns` belong to the thread that calls them.

use std::sync::{Mutex, PoisonError, mpsc};
use std::{future, io};

use nix::sched::{CloneFlags, unshare};
use tokio::runtime::{Builder, Handle};

use super::threads;

/// Starts the runtime if it is not running yet. A task on it must never block.
pub fn handle() -> io::Result<Handle> {
    static RUNNING: Mutex<Option<Handle>> = Mutex::new(None);
    let mut running = RUNNING.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(handle) = &*running {
        return Ok(handle.clone());
    }
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    threads::spawn("network", move || runtime.block_on(future::pending::<()>()))?;
    Ok(running.insert(handle).clone())
}

/// Starts a further runtime, whose thread has its own table of open files. The limit on open files applies to each table.
///
/// A file that a task opens there must be used and closed only by the tasks of that runtime.
pub fn with_own_files() -> io::Result<Handle> {
    // The runtime's own descriptors are made first, so that they are the same in the table of each thread that wakes it.
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    let (sender, unshared) = mpsc::channel();
    threads::spawn("pipes", move || {
        let _ = sender.send(unshare(CloneFlags::CLONE_FILES));
        runtime.block_on(future::pending::<()>())
    })?;
    unshared.recv().map_err(io::Error::other)??;
    Ok(handle)
}
