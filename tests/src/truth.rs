//! The stand-in's log of what really happened. tests/stand-in/README.md explains the members.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde::Deserialize;

use crate::Time;

/// The events that the stand-in has logged. Each list is in order of time.
#[derive(Debug, Default)]
pub struct Truth {
    pub steps: Vec<Step>,
    pub launches: Vec<Launch>,
    pub kernels: Vec<Kernel>,
    pub collectives: Vec<Collective>,
    pub copies: Vec<MemoryCopy>,
    pub markers: Vec<Marker>,
    pub profiling: Vec<Profiling>,
    pub device_openings: Vec<DeviceOpening>,
    pub mspti_loads: Vec<MsptiLoad>,
}

/// One line of the log.
#[derive(Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum Event {
    Step(Step),
    Launch(Launch),
    Kernel(Kernel),
    Collective(Collective),
    Copy(MemoryCopy),
    Marker(Marker),
    Profiling(Profiling),
    DeviceOpen(DeviceOpening),
    MsptiLoaded(MsptiLoad),
}

/// A step of one rank. It ended between `end_min` and `end`.
#[derive(Debug, Deserialize)]
pub struct Step {
    pub rank: u32,
    pub step: u64,
    pub end_min: Time,
    pub end: Time,
}

/// A call on the host that launched kernels. `launch` is its id.
#[derive(Debug, Deserialize)]
pub struct Launch {
    pub rank: u32,
    pub launch: u64,
    pub tid: u32,
    pub name: String,
    pub start: Time,
    pub end: Time,
}

/// A kernel's run on the device. `launch` is the id of the [`Launch`] that started it.
#[derive(Debug, Deserialize)]
pub struct Kernel {
    pub rank: u32,
    pub launch: u64,
    /// The type of its operator.
    pub name: String,
    /// Empty if the runtime knows none.
    pub symbol: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub device: u32,
    pub stream: u32,
    pub start: Time,
    pub end: Time,
    pub step: Option<u64>,
    pub operator: Option<String>,
    #[serde(default)]
    pub collective: bool,
    #[serde(default)]
    pub fused: bool,
    #[serde(default)]
    pub lost: bool,
}

/// A collective: its call on the host, and its run on the device.
#[derive(Debug, Deserialize)]
pub struct Collective {
    pub rank: u32,
    pub name: String,
    pub api: String,
    pub tid: u32,
    pub call_start: Time,
    pub call_end: Time,
    pub communicator: String,
    pub count: i64,
    pub data_type: String,
    pub bytes: i64,
    pub sequence: Option<i64>,
    pub device: u32,
    pub stream: u32,
    pub start: Time,
    pub end: Time,
    pub step: Option<u64>,
    #[serde(default)]
    pub lost: bool,
}

/// A call that copied memory.
#[derive(Debug, Deserialize)]
pub struct MemoryCopy {
    pub rank: u32,
    pub api: String,
    pub bytes: i64,
    pub kind: usize,
    pub tid: u32,
    pub start: Time,
    pub end: Time,
    pub step: Option<u64>,
}

/// An mstx mark or range.
#[derive(Debug, Deserialize)]
pub struct Marker {
    pub rank: u32,
    pub name: String,
    pub tid: u32,
    pub start: Time,
    pub end: Time,
    pub step: Option<u64>,
}

/// The moment at which profiling was switched on or off in a process.
#[derive(Debug, Deserialize)]
pub struct Profiling {
    pub pid: u32,
    pub on: bool,
    pub time: Time,
}

/// The moment at which a process opened a device.
#[derive(Debug, Deserialize)]
pub struct DeviceOpening {
    pub rank: u32,
    pub pid: u32,
    pub device: u32,
    pub tid: u32,
    pub time: Time,
}

/// The moment at which libmspti was loaded into a process.
#[derive(Debug, Deserialize)]
pub struct MsptiLoad {
    pub pid: u32,
    pub time: Time,
}

impl MemoryCopy {
    /// The direction, in the words that a trace uses.
    pub fn direction(&self) -> &'static str {
        [
            "host to host",
            "host to device",
            "device to host",
            "device to device",
        ][self.kind]
    }
}

impl Truth {
    /// The job may still be writing: a missing file is an empty log, and an unfinished line is left out.
    pub fn read(path: &Path) -> Self {
        Self::read_all(&[path])
    }

    /// Reads the logs of several processes as one.
    pub fn read_all(paths: &[impl AsRef<Path>]) -> Self {
        let mut truth = Self::default();
        let texts: Vec<String> = paths
            .iter()
            .map(|path| fs::read_to_string(path).unwrap_or_default())
            .collect();
        let lines = texts
            .iter()
            .flat_map(|text| text.split_inclusive('\n'))
            .filter(|line| line.ends_with('\n'));
        for line in lines {
            match serde_json::from_str(line).unwrap_or_else(|error| panic!("{error} in {line}")) {
                Event::Step(step) => truth.steps.push(step),
                Event::Launch(launch) => truth.launches.push(launch),
                Event::Kernel(kernel) => truth.kernels.push(kernel),
                Event::Collective(collective) => truth.collectives.push(collective),
                Event::Copy(copy) => truth.copies.push(copy),
                Event::Marker(marker) => truth.markers.push(marker),
                Event::Profiling(switch) => truth.profiling.push(switch),
                Event::DeviceOpen(opening) => truth.device_openings.push(opening),
                Event::MsptiLoaded(load) => truth.mspti_loads.push(load),
            }
        }
        truth.steps.sort_by_key(|step| step.end);
        truth.launches.sort_by_key(|launch| launch.start);
        truth.kernels.sort_by_key(|kernel| kernel.start);
        truth.collectives.sort_by_key(|collective| collective.call_start);
        truth.copies.sort_by_key(|copy| copy.start);
        truth.markers.sort_by_key(|marker| marker.start);
        truth.profiling.sort_by_key(|switch| switch.time);
        truth
    }

    /// Moves what a rank did in its steps to another clock.
    pub fn shift(&mut self, rank: u32, offset: Time) {
        for step in self.steps.iter_mut().filter(|step| step.rank == rank) {
            step.end_min += offset;
            step.end += offset;
        }
        for launch in self.launches.iter_mut().filter(|launch| launch.rank == rank) {
            launch.start += offset;
            launch.end += offset;
        }
        for kernel in self.kernels.iter_mut().filter(|kernel| kernel.rank == rank) {
            kernel.start += offset;
            kernel.end += offset;
        }
        for copy in self.copies.iter_mut().filter(|copy| copy.rank == rank) {
            copy.start += offset;
            copy.end += offset;
        }
        for collective in self
            .collectives
            .iter_mut()
            .filter(|collective| collective.rank == rank)
        {
            collective.call_start += offset;
            collective.call_end += offset;
            collective.start += offset;
            collective.end += offset;
        }
    }

    /// Whether any process has switched profiling on and not off again.
    pub fn is_profiling(&self) -> bool {
        let last: BTreeMap<u32, bool> = self
            .profiling
            .iter()
            .map(|switch| (switch.pid, switch.on))
            .collect();
        last.into_values().any(|on| on)
    }

    /// Real torch logs no steps, but prints a time just after each. It then reads the loss, which waits for all
    /// of the step's work: so a step's work is what was issued between two such reads.
    pub(crate) fn add_torch_steps(&mut self, ends: &[Time]) {
        let read_after = |&end: &Time| {
            let read = self
                .copies
                .iter()
                .find(|copy| copy.start > end && copy.direction() == "device to host");
            read.map_or(end, |copy| copy.start)
        };
        let reads: Vec<Time> = ends.iter().map(read_after).collect();
        let step_at = |time: Time| Some(reads.partition_point(|&read| read <= time) as u64);

        let launched: BTreeMap<u64, Time> = self
            .launches
            .iter()
            .map(|launch| (launch.launch, launch.start))
            .collect();
        for kernel in &mut self.kernels {
            kernel.step = launched.get(&kernel.launch).copied().and_then(step_at);
        }
        for collective in &mut self.collectives {
            collective.step = step_at(collective.call_start);
        }
        for copy in &mut self.copies {
            copy.step = step_at(copy.start);
        }
        let earliest_ends = [0].into_iter().chain(reads.iter().copied());
        let step = |((&end, end_min), step)| Step {
            rank: 0,
            step,
            end_min,
            end,
        };
        self.steps = ends.iter().zip(earliest_ends).zip(0..).map(step).collect();
    }
}
