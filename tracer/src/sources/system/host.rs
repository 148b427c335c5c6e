//! The host's counters, from `/proc` and the job's control groups.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tracer_analysis::model::{MICROSECOND, Notice, NoticeKind, SECOND, Sample, Time, counter};

use super::Meter;
use crate::sources::threads::Thread;
use crate::target::Process;

const CONTROL_GROUPS: &str = "/sys/fs/cgroup";

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Part {
    Cpu,
    Memory,
    Disk,
    Network,
}

pub struct Host {
    parts: Vec<Part>,
    /// The `cpu.stat` of the job's control group, and of those above it.
    limits: Vec<PathBuf>,
    meter: Meter,
}

/// The number after a word that starts a line.
fn field(text: &str, name: &str) -> Option<f64> {
    let rest = text
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix([' ', ':']))?;
    rest.split_whitespace().next()?.parse().ok()
}

fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// Version 1 has a tree for the CPU's controller, and version 2 one for all.
fn control_group(process: &Process) -> Option<(PathBuf, PathBuf)> {
    let text = read(process.path("cgroup"));
    let entries = || {
        text.lines()
            .filter_map(|line| line.split_once(':')?.1.split_once(':'))
    };
    let (tree, path) = entries()
        .find(|it| it.0.split(',').any(|it| it == "cpu"))
        .or_else(|| entries().find(|it| it.0.is_empty()))?;
    let root = Path::new(CONTROL_GROUPS).join(if tree.is_empty() { "" } else { "cpu" });
    // In a container, version 1 shows the container's own group as the root.
    let own = Some(root.join(path.trim_start_matches('/'))).filter(|it| it.is_dir() && !path.contains(".."));
    let is_ours = read("/proc/self/cgroup") == text && root.is_dir();
    Some((own.or_else(|| is_ours.then(|| root.clone()))?, root))
}

impl Host {
    pub fn open(process: &Process, parts: &[Part], notices: &mut Vec<Notice>) -> Self {
        let mut limits = Vec::new();
        let mut lacks = |text: &str, advice: &str| {
            notices.push(Notice::warning(NoticeKind::NoHostCounters, text).with_advice(advice))
        };
        if parts.contains(&Part::Cpu) {
            if Thread::read(process, process.pid())
                .and_then(|it| it.usage(process))
                .is_none()
            {
                lacks(
                    "no run-queue delay: this kernel keeps no schedstat",
                    "It needs CONFIG_SCHED_INFO.",
                );
            }
            match control_group(process) {
                Some((own, root)) => limits.extend(
                    own.ancestors()
                        .take_while(|it| it.starts_with(&root))
                        .map(|it| it.join("cpu.stat")),
                ),
                None => lacks(
                    "no cgroup throttling: the job's group is not under /sys/fs/cgroup",
                    "Run npu-trace on the host, or mount that.",
                ),
            }
        }
        if parts.contains(&Part::Disk) && read(process.path("io")).is_empty() {
            lacks(
                "no disk counters for the process: /proc/PID/io cannot be read",
                "It needs CONFIG_TASK_IO_ACCOUNTING.",
            );
        }
        Self {
            parts: parts.into(),
            limits,
            meter: Meter::default(),
        }
    }

    pub fn sample(&mut self, process: &Process, launchers: &[Thread], now: Time) -> Vec<Sample> {
        self.meter.now = now;
        for part in self.parts.clone() {
            match part {
                Part::Cpu => self.cpu(process, launchers),
                Part::Memory => self.memory(process),
                Part::Disk => self.disk(process),
                Part::Network => self.network(process),
            }
        }
        std::mem::take(&mut self.meter.samples)
    }

    fn cpu(&mut self, process: &Process, launchers: &[Thread]) {
        self.meter.share("process CPU (% of a core)", process.cpu_time());
        self.meter.share("host CPU (%)", host_time(&[0, 1, 2, 5, 6, 7]));
        for thread in launchers {
            let name = format!("{}{} {}", counter::RUN_QUEUE, thread.inner_tid, thread.name);
            self.meter.share(name, thread.usage(process).map(|it| it.queued));
        }
        let throttled = |text: String| {
            field(&text, "throttled_time")
                .or(field(&text, "throttled_usec").map(|it| it * MICROSECOND as f64))
        };
        let total = self
            .limits
            .iter()
            .map(read)
            .filter_map(throttled)
            .reduce(|a, b| a + b);
        self.meter.share(counter::THROTTLED, total.map(|it| it as Time));
    }

    fn memory(&mut self, process: &Process) {
        let stat = procfs::process::Process::new(process.pid() as i32)
            .and_then(|it| it.stat())
            .ok();
        let resident = stat
            .as_ref()
            .map(|it| (it.rss * procfs::page_size()) as f64 / 1e6);
        self.meter.level("process memory (MB)", resident);
        self.meter
            .rate(counter::MAJOR_FAULTS, stat.map(|it| it.majflt as f64));
        let available = field(&read("/proc/meminfo"), "MemAvailable");
        self.meter.level(
            "host memory available (MB)",
            available.map(|it| it * 1024.0 / 1e6),
        );
    }

    fn disk(&mut self, process: &Process) {
        let text = read(process.path("io"));
        self.meter
            .rate(counter::DISK_READ, field(&text, "read_bytes").map(|it| it / 1e6));
        self.meter.rate(
            "process disk write (MB/s)",
            field(&text, "write_bytes").map(|it| it / 1e6),
        );
        self.meter.share("host I/O wait (%)", host_time(&[4]));
    }

    /// Of the job's own network, loopback too: a job on one host talks over nothing else.
    fn network(&mut self, process: &Process) {
        let text = read(process.path("net/dev"));
        let total = |column: usize| {
            let bytes = |line: &str| {
                line.split_once(':')?
                    .1
                    .split_whitespace()
                    .nth(column)?
                    .parse::<f64>()
                    .ok()
            };
            text.lines()
                .filter_map(bytes)
                .reduce(|a, b| a + b)
                .map(|it| it / 1e6)
        };
        self.meter.rate("network received (MB/s)", total(0));
        self.meter.rate("network sent (MB/s)", total(8));
    }
}

/// The sum of some columns of `/proc/stat`, for the mean core.
fn host_time(columns: &[usize]) -> Option<Time> {
    let text = read("/proc/stat");
    let ticks: Vec<f64> = text
        .lines()
        .next()?
        .split_whitespace()
        .filter_map(|it| it.parse().ok())
        .collect();
    let cores = text
        .lines()
        .skip(1)
        .take_while(|line| line.starts_with("cpu"))
        .count()
        .max(1);
    let sum: f64 = columns
        .iter()
        .map(|column| ticks.get(*column))
        .sum::<Option<f64>>()?;
    Some((sum * SECOND as f64 / procfs::ticks_per_second() as f64 / cores as f64) as Time)
}
