//! The options of a capture that ask for stacks and counters.

use clap::{ValueEnum, value_parser};
use tracer_analysis::model::{MILLISECOND, Time, Usage};

use super::provenance::{RecordedFlags, value_name};
use crate::sources::sampler::SamplingOptions;
use crate::sources::system::{device, host};

const HEADING: &str = "What the host and the device were doing";
/// In hertz. With 100, the samples would hit the same points of every step that has a round length.
pub const DEFAULT_SAMPLE_RATE: u32 = 99;
const MAX_GC_THRESHOLD_MS: f64 = 1e9;

/// The flags that sample stacks and counters during a capture.
#[derive(clap::Args)]
pub struct SamplingArgs {
    /// Sample Python stacks, from outside
    #[arg(long, help_heading = HEADING)]
    with_stack: bool,

    /// The same, with native frames below the innermost Python one
    #[arg(long, visible_alias = "native", help_heading = HEADING)]
    with_native_stack: bool,

    /// Samples a second, of stacks and system calls [default: 99]
    #[arg(long, help_heading = HEADING, value_name = "HZ", value_parser = value_parser!(u32).range(1..=1000))]
    sample_rate: Option<u32>,

    /// Show Python's garbage collections of at least this many milliseconds
    #[arg(long, help_heading = HEADING, value_name = "MS", value_parser = parse_gc_threshold)]
    gc_detect_threshold: Option<Time>,

    /// The host's counters; osrt is the system calls that the launching threads wait in
    #[arg(long, help_heading = HEADING, value_name = "LIST", value_delimiter = ',', ignore_case = true)]
    host_sys: Vec<HostSource>,

    /// The device's utilisation, HBM, clock, power and temperature; also taken with the two below and --host-sys
    #[arg(long, help_heading = HEADING)]
    npu_sys: bool,

    /// Samples a second, of the device's counters [default: 10]
    #[arg(long, help_heading = HEADING, value_name = "HZ", value_parser = value_parser!(u32).range(1..=100))]
    npu_sys_rate: Option<u32>,

    /// The device's network port: bytes, pauses and retries
    #[arg(long, help_heading = HEADING)]
    sys_io: bool,

    /// HCCS and PCIe bandwidth
    #[arg(long, help_heading = HEADING)]
    sys_interconnection: bool,
}

/// The values of `--host-sys`.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum HostSource {
    Cpu,
    Mem,
    Disk,
    Network,
    Osrt,
}

fn parse_gc_threshold(text: &str) -> Result<Time, &'static str> {
    match text.trim().trim_end_matches("ms").parse::<f64>() {
        Ok(milliseconds) if (0.0..MAX_GC_THRESHOLD_MS).contains(&milliseconds) => {
            Ok((milliseconds * MILLISECOND as f64) as Time)
        }
        _ => Err("expected milliseconds, such as 1 or 0.5"),
    }
}

impl SamplingArgs {
    pub fn options(&self) -> Result<SamplingOptions, Usage> {
        let stacks = self.with_stack || self.with_native_stack;
        let system_calls = self.host_sys.contains(&HostSource::Osrt);
        if self.sample_rate.is_some() && !stacks && !system_calls {
            return Err(Usage::new(
                "--sample-rate has nothing to sample",
                "Add --with-stack or --host-sys osrt.",
            ));
        }
        if self.npu_sys_rate.is_some() && self.device_counters().is_empty() {
            return Err(Usage::new(
                "--npu-sys-rate has nothing to sample",
                "Add --npu-sys.",
            ));
        }
        Ok(SamplingOptions {
            stacks,
            native_frames: self.with_native_stack,
            system_calls,
            rate: self.sample_rate.unwrap_or(DEFAULT_SAMPLE_RATE),
            collections: self.gc_detect_threshold,
            host: self.host_counters(),
            device: self.device_counters(),
            device_rate: self.npu_sys_rate,
            state_is_extra: !self.npu_sys,
        })
    }

    /// Each group of counters comes once, and in a fixed order, whatever the user typed.
    fn host_counters(&self) -> Vec<host::HostCounterGroup> {
        let counters_by_source = [
            (HostSource::Cpu, host::HostCounterGroup::Cpu),
            (HostSource::Mem, host::HostCounterGroup::Memory),
            (HostSource::Disk, host::HostCounterGroup::Disk),
            (HostSource::Network, host::HostCounterGroup::Network),
        ];
        counters_by_source
            .into_iter()
            .filter(|(source, _)| self.host_sys.contains(source))
            .map(|(_, counters)| counters)
            .collect()
    }

    fn device_counters(&self) -> Vec<device::DeviceCounterGroup> {
        let mut counters = Vec::new();
        if self.npu_sys || self.sys_io || self.sys_interconnection || !self.host_sys.is_empty() {
            counters.push(device::DeviceCounterGroup::State);
        }
        if self.sys_io {
            counters.push(device::DeviceCounterGroup::Io);
        }
        if self.sys_interconnection {
            counters.push(device::DeviceCounterGroup::Interconnection);
        }
        counters
    }

    pub fn record(&self, flags: &mut RecordedFlags) {
        let in_milliseconds = |time: Time| time as f64 / MILLISECOND as f64;
        flags.switch("with-stack", self.with_stack);
        flags.switch("with-native-stack", self.with_native_stack);
        flags.value("npu-sys-rate", self.npu_sys_rate);
        flags.value("sample-rate", self.sample_rate);
        flags.value(
            "gc-detect-threshold",
            self.gc_detect_threshold.map(in_milliseconds),
        );
        flags.list("host-sys", self.host_sys.iter().map(value_name));
        flags.switch("npu-sys", self.npu_sys);
        flags.switch("sys-io", self.sys_io);
        flags.switch("sys-interconnection", self.sys_interconnection);
    }
}
