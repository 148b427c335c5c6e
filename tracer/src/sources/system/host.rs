//! The host's counters, from `/proc` and the job's control groups.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tracer_analysis::model::{MICROSECOND, Notice, NoticeKind, SECOND, Sample, Time, counter};

use super::competitors::{Competitors, QueuedTime};
use super::control_groups;
use super::kernel_files::{field, read_text};
use super::recorder::CounterRecorder;
use crate::sources::threads::Thread;
use crate::target::Process;

const MEGABYTE: f64 = 1e6;
/// The columns of `/proc/stat` in which a core is busy: user, nice, system, irq, softirq and steal.
const BUSY_COLUMNS: [usize; 6] = [0, 1, 2, 5, 6, 7];
const IO_WAIT_COLUMN: usize = 4;
/// The columns of `/proc/net/dev` that count bytes.
const RECEIVED_COLUMN: usize = 0;
const SENT_COLUMN: usize = 8;

/// A group of the host's counters that the user can ask for.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum HostCounterGroup {
    Cpu,
    Memory,
    Disk,
    Network,
}

/// The reader of the host's counters, and of one process's.
pub struct HostCounters {
    groups: Vec<HostCounterGroup>,
    /// The `cpu.stat` of the job's control group, and of those above it.
    cpu_stat_files: Vec<PathBuf>,
    competitors: Competitors,
    recorder: CounterRecorder,
}

/// For how many nanoseconds a control group has been throttled. The two versions name that differently.
fn throttled_time(cpu_stat: &Path) -> Option<f64> {
    let text = read_text(cpu_stat);
    field(&text, "throttled_time").or_else(|| Some(field(&text, "throttled_usec")? * MICROSECOND as f64))
}

impl HostCounters {
    /// Adds a notice for each counter that was asked for and that this host lacks.
    pub fn open(process: &Process, groups: &[HostCounterGroup], notices: &mut Vec<Notice>) -> Self {
        let mut cpu_stat_files = Vec::new();
        let mut report_missing = |text: &str, advice: &str| {
            notices.push(Notice::warning(NoticeKind::NoHostCounters, text).with_advice(advice))
        };
        if groups.contains(&HostCounterGroup::Cpu) {
            let main_thread = Thread::read(process, process.pid());
            if main_thread.and_then(|thread| thread.usage(process)).is_none() {
                report_missing(
                    "no run-queue delay: this kernel keeps no schedstat",
                    "It needs CONFIG_SCHED_INFO.",
                );
            }
            match control_groups::folders(process, "cpu") {
                Some(folders) => cpu_stat_files.extend(folders.iter().map(|folder| folder.join("cpu.stat"))),
                None => report_missing(
                    "no cgroup throttling: the job's group is not under /sys/fs/cgroup",
                    "Run npu-trace on the host, or mount that.",
                ),
            }
        }
        if groups.contains(&HostCounterGroup::Disk) && read_text(process.path("io")).is_empty() {
            report_missing(
                "no disk counters for the process: /proc/PID/io cannot be read",
                "It needs CONFIG_TASK_IO_ACCOUNTING.",
            );
        }
        Self {
            groups: groups.into(),
            cpu_stat_files,
            competitors: Competitors::default(),
            recorder: CounterRecorder::default(),
        }
    }

    /// Reads each counter once. `launchers` are the threads whose wait for a core is measured.
    pub fn read(&mut self, process: &Process, launchers: &[Thread], now: Time) -> Vec<Sample> {
        self.recorder.start_round(now);
        for group in self.groups.clone() {
            match group {
                HostCounterGroup::Cpu => self.cpu(process, launchers, now),
                HostCounterGroup::Memory => self.memory(process),
                HostCounterGroup::Disk => self.disk(process),
                HostCounterGroup::Network => self.network(process),
            }
        }
        self.recorder.take_samples()
    }

    fn cpu(&mut self, process: &Process, launchers: &[Thread], now: Time) {
        self.recorder
            .share("process CPU (% of a core)", process.cpu_time());
        self.recorder.share("host CPU (%)", host_time(&BUSY_COLUMNS));
        let mut queued_times = Vec::new();
        for thread in launchers {
            let name = format!("{}{} {}", counter::RUN_QUEUE, thread.inner_tid, thread.name);
            let queued = thread.usage(process).map(|usage| usage.queued);
            self.recorder.share(name, queued);
            queued_times.extend(queued.map(|total| QueuedTime {
                tid: thread.tid,
                total,
            }));
        }
        for (name, total) in self.competitors.read(process.pid(), &queued_times, now) {
            self.recorder.share(name.clone(), Some(total));
        }
        let throttled = self
            .cpu_stat_files
            .iter()
            .filter_map(|file| throttled_time(file))
            .reduce(|a, b| a + b);
        self.recorder
            .share(counter::THROTTLED, throttled.map(|time| time as Time));
    }

    fn memory(&mut self, process: &Process) {
        let stat = procfs::process::Process::new(process.pid() as i32)
            .and_then(|process| process.stat())
            .ok();
        let resident = stat
            .as_ref()
            .map(|stat| (stat.rss * procfs::page_size()) as f64 / MEGABYTE);
        self.recorder.level("process memory (MB)", resident);
        self.recorder
            .rate(counter::MAJOR_FAULTS, stat.map(|stat| stat.majflt as f64));
        let available = field(&read_text("/proc/meminfo"), "MemAvailable");
        self.recorder.level(
            "host memory available (MB)",
            available.map(|kibibytes| kibibytes * 1024.0 / MEGABYTE),
        );
    }

    fn disk(&mut self, process: &Process) {
        let text = read_text(process.path("io"));
        let megabytes = |name| Some(field(&text, name)? / MEGABYTE);
        self.recorder.rate(counter::DISK_READ, megabytes("read_bytes"));
        self.recorder
            .rate("process disk write (MB/s)", megabytes("write_bytes"));
        self.recorder
            .share("host I/O wait (%)", host_time(&[IO_WAIT_COLUMN]));
    }

    /// Counts all interfaces of the job's network namespace. That includes loopback, which is all that a job on one
    /// host uses.
    fn network(&mut self, process: &Process) {
        let text = read_text(process.path("net/dev"));
        let megabytes = |column: usize| {
            let bytes = |line: &str| {
                let (_interface, numbers) = line.split_once(':')?;
                numbers.split_whitespace().nth(column)?.parse::<f64>().ok()
            };
            Some(text.lines().filter_map(bytes).reduce(|a, b| a + b)? / MEGABYTE)
        };
        self.recorder
            .rate("network received (MB/s)", megabytes(RECEIVED_COLUMN));
        self.recorder.rate("network sent (MB/s)", megabytes(SENT_COLUMN));
    }
}

/// The sum of some columns of `/proc/stat`, divided by the number of cores.
fn host_time(columns: &[usize]) -> Option<Time> {
    let text = read_text("/proc/stat");
    let ticks: Vec<f64> = text
        .lines()
        .next()?
        .split_whitespace()
        .filter_map(|word| word.parse().ok())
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
