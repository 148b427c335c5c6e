//! What the user asked to have sampled.

use serde::{Deserialize, Serialize};
use tracer_analysis::model::Time;

use crate::sources::system::{device, host};

/// The sources to sample during a capture.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct SamplingOptions {
    /// Python stacks.
    pub stacks: bool,
    /// Native frames below the Python stacks.
    pub native_frames: bool,
    /// The system calls that the launching threads wait in.
    pub system_calls: bool,
    /// How often those three are sampled in a second.
    pub rate: u32,
    /// The shortest garbage collection to keep.
    pub collections: Option<Time>,
    pub host: Vec<host::HostCounterGroup>,
    pub device: Vec<device::DeviceCounterGroup>,
    /// How often the device's counters are read in a second, if the user has said.
    pub device_rate: Option<u32>,
    /// The device's state is sampled although the user did not ask for it, so its absence leaves the trace complete.
    pub state_is_extra: bool,
}

impl SamplingOptions {
    /// Whether these samples alone would make a trace worth writing.
    pub fn is_any(&self) -> bool {
        self.stacks || self.system_calls || self.collections.is_some() || !self.device.is_empty()
    }
}
