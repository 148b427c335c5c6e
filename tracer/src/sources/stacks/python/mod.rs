//! The stacks of CPython 3.8 to 3.13, in the program or in libpython.
//!
//! The interpreter keeps running while it is read, so every pointer may be stale. A stack that is not consistent is
//! dropped. py-spy does the same job, but reads each frame's names anew and the state of every thread of the
//! process for each sample, and it cannot tell threads apart before 3.11 without stopping them.

mod dicts;
mod garbage_collector;
mod interpreter;
mod layout;
mod lines;
mod objects;

pub use self::garbage_collector::{Collector, CollectorState};
pub use self::interpreter::{PythonFrame, PythonReader};
