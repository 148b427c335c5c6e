//! The host's and the device's counters, as sources of samples.

use tracer_analysis::model::{MILLISECOND, SECOND, Sample, Time};

use super::source::SampleSource;
use super::thread_list::ThreadList;
use crate::sources::system::device::DeviceCounters;
use crate::sources::system::host::HostCounters;

const HOST_INTERVAL: Time = 20 * MILLISECOND;
/// In hertz.
const DEFAULT_DEVICE_RATE: u32 = 10;

/// The host's counters, with the threads whose wait for a core is measured.
pub struct HostSource {
    pub counters: HostCounters,
    pub threads: ThreadList,
}

impl SampleSource for HostSource {
    fn interval(&self) -> Time {
        HOST_INTERVAL
    }

    fn sample(&mut self, now: Time) -> Vec<Sample> {
        let launchers = self.threads.launchers(now);
        self.counters.read(self.threads.process(), &launchers, now)
    }
}

/// The device's counters, with how often they are read in a second.
pub struct DeviceSource {
    pub counters: DeviceCounters,
    pub rate: Option<u32>,
}

impl SampleSource for DeviceSource {
    fn interval(&self) -> Time {
        SECOND / Time::from(self.rate.unwrap_or(DEFAULT_DEVICE_RATE).max(1))
    }

    fn sample(&mut self, now: Time) -> Vec<Sample> {
        self.counters.read(now)
    }
}
