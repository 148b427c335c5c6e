//! Writes the logs of a job with a planted fault. It shares no code with the product.
//!
//! Each host has one communicator, and so has each device across the hosts. The culprit's host waits first, in a ring.
//! The other hosts then wait across the hosts.

use std::collections::BTreeMap;

use tracer_analysis::model::logs::Cause;

use crate::wording::{self, Identity, Place, cann};

const DEVICES: u32 = 4;
const TIMEOUT: i64 = 1836;
/// The time from the job's start to the fault.
const RUNNING_TIME: i64 = 7200;

/// The text of each file, by its path.
pub type Files = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Stall,
    StallBeforeLinks,
    Exception,
    DeviceMemoryFull,
    KilledForMemory,
    VectorCore,
    Ecc,
    SkippedCollective,
    OtherCollective,
    PortDown,
}

#[derive(Clone, Debug)]
pub struct Job {
    pub hosts: u32,
    pub culprit: u32,
    /// `None` is a job that ends well.
    pub fault: Option<Fault>,
    pub is_current_wording: bool,
    pub names_peers: bool,
    /// Every host then has the same pids.
    pub is_in_containers: bool,
    /// How far each host's clock is ahead of the previous host's.
    pub clock_step: i64,
    pub start: i64,
}

impl Fault {
    pub fn cause(self) -> Cause {
        match self {
            Self::Stall | Self::StallBeforeLinks => Cause::NeverArrived,
            Self::Exception => Cause::PythonException,
            Self::DeviceMemoryFull => Cause::DeviceOutOfMemory,
            Self::KilledForMemory => Cause::HostOutOfMemory,
            Self::VectorCore => Cause::AiCoreError,
            Self::Ecc => Cause::DeviceMemoryError,
            Self::SkippedCollective | Self::OtherCollective => Cause::CollectiveMismatch,
            Self::PortDown => Cause::LinkError,
        }
    }

    /// The culprit's exit status, if the fault ends it.
    fn exit_status(self) -> Option<i32> {
        match self {
            Self::Exception | Self::DeviceMemoryFull | Self::VectorCore | Self::Ecc => Some(1),
            Self::KilledForMemory => Some(-9),
            _ => None,
        }
    }
}

pub fn host_name(host: u32) -> String {
    format!("node-{host}")
}

impl Job {
    pub fn identity(&self, rank: u32) -> Identity {
        let run = self.start.unsigned_abs() as u32 % 97;
        Identity {
            rank,
            host: rank / DEVICES,
            device: rank % DEVICES,
            pid: if self.is_in_containers {
                100 + rank % DEVICES
            } else {
                50_000 + 1000 * run + rank
            },
        }
    }

    pub fn size(&self) -> u32 {
        self.hosts * DEVICES
    }

    fn time(&self, host: u32, seconds: i64) -> i64 {
        self.start + self.clock_step * i64::from(host) + seconds
    }

    fn group(&self, root: u32, port: u32) -> String {
        let root = self.identity(root);
        format!(
            "{}%eth0_{port}_{}_{}000000",
            root.server(),
            root.device,
            1_780_000_000 + self.start
        )
    }

    pub fn write(&self, files: &mut Files) {
        for host in 0..self.hosts {
            let mut console = String::new();
            for step in 0..40 {
                console += &format!(" iteration {step}/ 900 | lm loss: 2.507015 | step time 507035 us\n");
                if step == 20 {
                    console += "Traceback (most recent call last):\n  File \"/job/data.py\", line 3, in fetch\nOSError: retrying\n";
                }
            }
            let ranks: Vec<Identity> = (0..DEVICES)
                .map(|device| self.identity(host * DEVICES + device))
                .collect();
            let mut exits = Vec::new();
            for who in &ranks {
                self.write_start(who, files);
                let status = self
                    .fault
                    .and_then(|fault| self.write_end(fault, who, files, &mut console));
                exits.push((who, status.unwrap_or(-15)));
            }
            exits.sort_by_key(|(_, status)| *status == -15);
            if let Some(fault) = self.fault {
                let has_died = fault.exit_status().is_some() && host == self.culprit / DEVICES;
                let end = self.time(host, RUNNING_TIME + if has_died { 5 } else { TIMEOUT + 9 });
                console += &wording::torchrun_summary(&format!("pod{host}"), end, &exits);
            }
            files.insert(format!("{}/console-{}.log", host_name(host), self.start), console);
        }
    }

    fn plog<'a>(&self, kind: &str, who: &Identity, files: &'a mut Files) -> &'a mut String {
        let stamp = wording::clock(self.time(who.host, 0), "%Y%m%d%H%M%S000");
        let path = format!(
            "{}/process_log/{kind}/plog/plog-{}_{stamp}.log",
            host_name(who.host),
            who.pid
        );
        files.entry(path).or_default()
    }

    fn write_start(&self, who: &Identity, files: &mut Files) {
        let groups = [
            (self.group(0, 60_000), who.rank, self.size()),
            (self.group(who.host * DEVICES, 60_001), who.device, DEVICES),
            (self.group(who.device, 60_002), who.host, self.hosts),
        ];
        let mut messages = vec!["HCCL_CONNECT_TIMEOUT set by default to [120]s".to_string()];
        for (group, rank, size) in &groups {
            let place = Place {
                group,
                rank: *rank,
                size: *size,
            };
            messages.extend(wording::set_up(self.is_current_wording, who, &place));
        }
        let run = self.plog("run", who, files);
        run.extend(
            messages
                .iter()
                .map(|message| cann("INFO", "HCCL", who.pid, self.time(who.host, 10), message)),
        );
        // Errors that every healthy job has, on some ranks and long before the end.
        if who.rank % 3 == 1 {
            let debug = self.plog("debug", who, files);
            *debug += &cann(
                "ERROR",
                "GE",
                who.pid,
                self.time(who.host, 30),
                "no such optional file",
            );
            *debug += &cann(
                "ERROR",
                "RUNTIME",
                who.pid,
                self.time(who.host, 50),
                "[drv api] halMemAlloc failed:size=8",
            );
            *debug += &cann(
                "WARNING",
                "APP",
                who.pid,
                self.time(who.host, 900),
                "the cache was emptied",
            );
        }
    }

    /// Returns the rank's exit status, unless its launcher stopped it.
    fn write_end(
        &self,
        fault: Fault,
        who: &Identity,
        files: &mut Files,
        console: &mut String,
    ) -> Option<i32> {
        let culprit = self.identity(self.culprit);
        let is_near = who.host == culprit.host;
        if who.rank == self.culprit
            && !matches!(
                fault,
                Fault::SkippedCollective | Fault::OtherCollective | Fault::PortDown
            )
        {
            self.write_own_fault(fault, who, files, console);
            return fault.exit_status();
        }
        if is_near && fault.exit_status().is_some() {
            return None;
        }

        let now = self.time(who.host, RUNNING_TIME + TIMEOUT + i64::from(!is_near));
        let (group, rank, size, peer) = if is_near {
            (
                self.group(who.host * DEVICES, 60_001),
                who.device,
                DEVICES,
                (who.device + 1) % DEVICES,
            )
        } else {
            (
                self.group(who.device, 60_002),
                who.host,
                self.hosts,
                (who.host + 1) % self.hosts,
            )
        };
        let place = Place {
            group: &group,
            rank,
            size,
        };
        let peer_identity = self.identity(if is_near {
            who.host * DEVICES + peer
        } else {
            peer * DEVICES + who.device
        });
        let peer = self.names_peers.then_some(peer);
        let (operation, index) = match fault {
            Fault::SkippedCollective if who.rank == self.culprit => ("AllReduce", 8),
            Fault::OtherCollective if who.rank == self.culprit => ("AllGather", 9),
            _ => ("AllReduce", 9),
        };

        let debug = self.plog("debug", who, files);
        if fault == Fault::PortDown && !is_near && who.device == culprit.device {
            let error = wording::cqe_error(self.is_current_wording, who, &culprit);
            *debug += &cann("ERROR", "HCCL", who.pid, now - TIMEOUT + 30, &error);
        }
        let messages = if fault == Fault::StallBeforeLinks {
            wording::link_timeout(who, &peer_identity)
        } else {
            let exception = wording::victims_exception(who, now, &place, peer);
            *console += &wording::traceback(who.rank, &exception);
            wording::notify_timeout(self.is_current_wording, &place, peer, operation, index)
        };
        for message in messages
            .iter()
            .map(String::as_str)
            .chain(["call trace: hcclRet -> 9"])
        {
            *debug += &cann("ERROR", "HCCL", who.pid, now, message);
        }
        Some(1)
    }

    fn write_own_fault(&self, fault: Fault, who: &Identity, files: &mut Files, console: &mut String) {
        let now = self.time(who.host, RUNNING_TIME);
        let (error, exception) = match fault {
            Fault::Exception => ("", "IndexError: list index out of range"),
            Fault::DeviceMemoryFull => (
                "[drv api] halMemAlloc failed:size=8",
                "RuntimeError: NPU out of memory. Tried to allocate 2.00 GiB (NPU 1; 60.96 GiB total capacity; 59.00 GiB already \
                 allocated; 59.00 GiB current active; 20.00 MiB free; 59.50 GiB reserved in total by PyTorch)",
            ),
            Fault::VectorCore => (
                "The error from device(chipId:1, dieId:0), serial number is 8, there is an exception of aivec error, core id is 4",
                "RuntimeError: ACL stream synchronize failed, error code:507035",
            ),
            Fault::Ecc => (
                "rtStreamSynchronize:ErrCode=507054, desc=[x]",
                "RuntimeError: HBM MULTI BIT ECC ERROR.",
            ),
            _ => ("", ""),
        };
        if !error.is_empty() {
            *self.plog("debug", who, files) += &cann("ERROR", "RUNTIME", who.pid, now, error);
        }
        if !exception.is_empty() {
            *console += &wording::traceback(who.rank, exception);
        }
        if fault == Fault::KilledForMemory {
            let pid = if self.is_in_containers { 777_000 } else { who.pid };
            let kill = |time: i64, pid: u32, name: &str| {
                let time = wording::clock(time, "%a %b %e %T %Y");
                format!("[{time}] Out of memory: Killed process {pid} ({name}) total-vm:9kB, anon-rss:8kB\n")
            };
            let dmesg = files.entry(format!("{}/dmesg", host_name(who.host))).or_default();
            *dmesg += &(kill(now - 900_000, 31, "python3")
                + &kill(now, pid, "pt_main_thread")
                + &kill(now + 9, 32, "java"));
        }
    }
}
