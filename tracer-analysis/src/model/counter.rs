//! The names of the counters that code reads. A capture may have others, which are only shown.

use super::name::{Name, name};

/// The share of the time in which a thread waits for a core. This is a prefix: the thread's name follows it.
pub const RUN_QUEUE: &str = "run-queue delay (%) of ";
/// The share of the time in which another task runs on the core that a launching thread waits for. This is a prefix:
/// the pid of the task's process follows it, then a space, and then the words that name that process.
pub const COMPETITOR: &str = "contended core (%) used by ";
/// The name of npu-trace's own process in a [`COMPETITOR`] counter, whatever its binary is called.
pub const OWN_PROCESS: &str = "npu-trace";
/// The share of the time in which the job's cgroup is out of CPU quota.
pub const THROTTLED: Name = name!("cgroup throttled (%)");
/// The rate of page faults that read from a disk.
pub const MAJOR_FAULTS: Name = name!("process major faults (/s)");
/// The rate at which the process reads from disks.
pub const DISK_READ: Name = name!("process disk read (MB/s)");
/// The frequency of the AI Cores.
pub const CLOCK: Name = name!("NPU clock (MHz)");
/// The temperature of the device.
pub const TEMPERATURE: Name = name!("NPU temperature (C)");
/// The share of the time in which the AI Cores are busy.
pub const UTILISATION: Name = name!("NPU AI Core utilisation (%)");
/// The device memory that is in use, as the driver counts it.
pub const HBM_USED: Name = name!("NPU HBM used (MB)");
/// The device memory that tensors use.
pub const ALLOCATED: Name = name!("NPU memory allocated (MiB)");
/// The device memory that the framework's allocator has taken from the driver.
pub const RESERVED: Name = name!("NPU memory reserved (MiB)");
/// The reserved memory that is free, but cannot be returned because a part of its segment is in use.
pub const SPLIT: Name = name!("NPU memory free in split blocks (MiB)");
/// The peak of allocated memory, as the framework's allocator itself counts it.
pub const JOB_PEAK: Name = name!("NPU memory, the job's own peak (MiB)");
/// The rate at which the device's network port sends packets again.
pub const RETRIES: Name = name!("NPU RoCE retries (/s)");
