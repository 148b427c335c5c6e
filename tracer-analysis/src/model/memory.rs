//! The names on the track of the device's memory. Each slice there is an instant with a size in bytes.

use super::name::{Name, name};

/// The name of the track.
pub const TRACK: Name = name!("NPU memory");
/// The slice that gives the memory that was already allocated at the start.
pub const BEFORE: Name = name!("allocated when recording began");
/// The slice of one block. At each new peak, the largest blocks are listed at one instant.
pub const BLOCK: Name = name!("large block");
/// The number of bytes in the unit of the memory counters.
pub const MEBIBYTE: f64 = 1048576.0;
