//! How much memory a running job uses. All of it is read from outside: nothing runs in the job, and nothing stops it.

mod allocator;
mod limits;
mod processes;

pub use self::allocator::Allocator;
pub use self::limits::{control_group_usage, host_usage};
pub use self::processes::{HostUse, Workers};
