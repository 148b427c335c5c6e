//! Reads CANN's logs, consoles and the kernel's log, and reduces them to a [`LogSummary`](crate::model::logs::LogSummary).
//!
//! A module imports only those above it in this list.
//!
//! - `fields`, `signatures`, `place`, `prefix`: the values in a line, what its words mean, and whose line it is.
//! - `scanner`: finds the few lines that are worth reading.
//! - `identity`, `hccl`, `faults`: what one line of CANN or of torch_npu says.
//! - `plog`: the processes in CANN's logs.
//! - `traceback`, `launchers`, `unnamed`, `console`, `console_exceptions`, `console_messages`: the processes in a console.
//! - `host`: the kernel's log, and the devices' addresses.
//! - `file`: one file, which may mix all of these.
//! - `file_kind`, `reader`: folders and archives.
//! - `loss`: the loss at the end of a console.

mod console;
mod console_exceptions;
mod console_messages;
mod faults;
mod fields;
mod file;
mod file_kind;
mod hccl;
mod host;
mod identity;
mod launchers;
mod loss;
mod place;
mod plog;
mod prefix;
mod reader;
mod scanner;
mod signatures;
mod traceback;
mod unnamed;

pub use self::loss::{may_be_console, read_losses, read_losses_at};
pub use self::reader::LogReader;
