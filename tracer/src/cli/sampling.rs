//! The options of a capture that ask for stacks and counters.

use clap::{ValueEnum, value_parser};
use tracer_analysis::model::{MILLISECOND, Time, Usage};

use crate::sources::sampler::SamplingOptions;
use crate::sources::system::{device, host};

const HEADING: &str = "What the host and the device were doing";
/// It shares no period with a step of a round length.
const RATE: u32 = 99;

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
    #[arg(long, help_heading = HEADING, value_name = "MS", value_parser = parse_threshold)]
    gc_detect_threshold: Option<Time>,

    /// The host's counters; osrt is the system calls that the launching threads wait in
    #[arg(long, help_heading = HEADING, value_name = "LIST", value_delimiter = ',', ignore_case = true)]
    host_sys: Vec<HostPart>,

    /// The device's utilisation, HBM, clock, power and temperature; also taken with the two below and --host-sys
    #[arg(long, alias = "sys-hardware-mem", help_heading = HEADING)]
    npu_sys: bool,

    /// The device's network port: bytes, pauses and retries
    #[arg(long, help_heading = HEADING)]
    sys_io: bool,

    /// HCCS and PCIe bandwidth
    #[arg(long, help_heading = HEADING)]
    sys_interconnection: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum HostPart {
    Cpu,
    Mem,
    Disk,
    Network,
    Osrt,
}

fn parse_threshold(text: &str) -> Result<Time, &'static str> {
    let milliseconds = text
        .trim()
        .trim_end_matches("ms")
        .parse::<f64>()
        .ok()
        .filter(|it| (0.0..1e9).contains(it));
    milliseconds
        .map(|it| (it * MILLISECOND as f64) as Time)
        .ok_or("expected milliseconds, such as 1 or 0.5")
}

impl SamplingArgs {
    pub fn wanted(&self) -> Result<SamplingOptions, Usage> {
        let (stacks, system_calls) = (
            self.with_stack || self.with_native_stack,
            self.host_sys.contains(&HostPart::Osrt),
        );
        if self.sample_rate.is_some() && !stacks && !system_calls {
            return Err(Usage::new(
                "--sample-rate has nothing to sample",
                "Add --with-stack or --host-sys osrt.",
            ));
        }
        let host = [
            (HostPart::Cpu, host::Part::Cpu),
            (HostPart::Mem, host::Part::Memory),
            (HostPart::Disk, host::Part::Disk),
            (HostPart::Network, host::Part::Network),
        ];
        let device = [
            (
                self.npu_sys || self.sys_io || self.sys_interconnection || !self.host_sys.is_empty(),
                device::Part::State,
            ),
            (self.sys_io, device::Part::Io),
            (self.sys_interconnection, device::Part::Interconnection),
        ];
        Ok(SamplingOptions {
            stacks,
            native_frames: self.with_native_stack,
            system_calls,
            rate: self.sample_rate.unwrap_or(RATE),
            collections: self.gc_detect_threshold,
            host: host
                .into_iter()
                .filter(|it| self.host_sys.contains(&it.0))
                .map(|it| it.1)
                .collect(),
            device: device.into_iter().filter(|it| it.0).map(|it| it.1).collect(),
            state_is_extra: !self.npu_sys,
        })
    }

    /// By the option's long name.
    pub fn provenance(&self) -> [(&'static str, Option<String>); 8] {
        let flag = |is_set: bool| is_set.then(|| "true".into());
        let parts: Vec<String> = self
            .host_sys
            .iter()
            .map(|it| format!("{it:?}").to_lowercase())
            .collect();
        [
            ("with-stack", flag(self.with_stack)),
            ("with-native-stack", flag(self.with_native_stack)),
            ("sample-rate", self.sample_rate.map(|it| it.to_string())),
            (
                "gc-detect-threshold",
                self.gc_detect_threshold.map(|it| (it as f64 / 1e6).to_string()),
            ),
            ("host-sys", (!parts.is_empty()).then(|| parts.join(", "))),
            ("npu-sys", flag(self.npu_sys)),
            ("sys-io", flag(self.sys_io)),
            ("sys-interconnection", flag(self.sys_interconnection)),
        ]
    }
}
