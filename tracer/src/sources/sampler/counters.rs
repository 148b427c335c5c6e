//! The host's and the device's counters, as sources of samples.

use tracer_analysis::model::{MILLISECOND, Sample, Time};

use super::source::SampleSource;
use super::thread_list::ThreadList;
use crate::sources::system::device::DeviceCounters;
use crate::sources::system::host::HostCounters;

const HOST_INTERVAL: Time = 20 * MILLISECOND;
const DEVICE_INTERVAL: Time = 100 * MILLISECOND;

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

impl SampleSource for DeviceCounters {
    fn interval(&self) -> Time {
        DEVICE_INTERVAL
    }

    fn sample(&mut self, now: Time) -> Vec<Sample> {
        self.read(now)
    }
}
