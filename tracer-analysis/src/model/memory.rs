//! The names on the track of the device's memory. Each slice there is an instant.

use super::name::{Name, name};

/// The name of the track.
pub const TRACK: Name = name!("NPU memory");
/// The slice that gives the memory that was already allocated at the start.
pub const BEFORE: Name = name!("allocated when recording began");
/// The slice of one block. At each new peak, the largest blocks are listed at one instant.
pub const BLOCK: Name = name!("large block");
/// The slice at the end of a step whose blocks were compared with those of an earlier step.
pub const COMPARED: Name = name!("blocks compared");
/// The slice of a line of Python that holds more or less memory than before, at the same instant.
pub const KEPT: Name = name!("kept by a line");
/// The number of bytes in the unit of the memory counters.
pub const MEBIBYTE: f64 = 1048576.0;
