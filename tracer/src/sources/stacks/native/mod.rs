//! Native stacks: a snapshot of a thread's registers and stack, and the unwinding of it.

mod images;
mod snapshot;
mod unwind;

pub use self::snapshot::StackSnapshot;
pub use self::unwind::NativeStackReader;
