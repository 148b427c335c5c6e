//! Reads and writes files. A format knows the model, and nothing of where its data came from.
//!
//! A module imports only those above it in this list.
//!
//! - [`fs`]: the file system calls that differ between operating systems.
//! - `content`, `microseconds`, `parallel`, `passed_over`, `shared_file`, `sqlite`: what the readers of several formats share.
//! - `draft`: a capture as a reader finds it, and how that is split into steps.
//! - [`perfetto`]: npu-trace's own traces.
//! - [`authorship`], [`output`], [`folder`]: write results without harming what is there.
//! - `chrome`: Chrome's trace events in JSON.
//! - [`ascend`]: the files of the vendor's profilers.
//! - [`import`]: finds the captures at a path, and chooses the reader for each.
//! - [`logs`]: the logs of a job.
//! - [`monitor_output`]: the statistics of tensors, as `tensors` and msprobe's Monitor write them.

pub mod ascend;
pub mod authorship;
pub(crate) mod chrome;
mod content;
mod draft;
pub mod folder;
pub mod fs;
pub mod import;
pub mod logs;
mod microseconds;
pub mod monitor_output;
pub mod output;
pub(crate) mod parallel;
mod passed_over;
pub mod perfetto;
mod shared_file;
#[cfg(feature = "sqlite")]
mod sqlite;
