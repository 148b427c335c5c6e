//! What a log says about one process.

use std::mem::discriminant;

use serde::{Deserialize, Serialize};

use super::exit_status::ExitStatus;
use super::symptom::{Event, LogTime, Symptom, Wait};
use crate::model::name::Name;

/// A process keeps this many symptoms of each kind, however long its log is.
const MAX_SYMPTOMS_OF_A_KIND: usize = 6;
/// A process keeps this many communicators, and this many addresses.
const MAX_NAMES: usize = 64;
/// The lines that one process writes while it starts are at most this far apart.
const START_UP_SECONDS: LogTime = 60;

/// Who a process is, and what went wrong in it. Everything is optional, as each kind of log knows only a part.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct ProcessLog {
    /// The folder that holds the host's logs, without CANN's own subfolders.
    pub folder: Name,
    /// The folder is known to be one host's.
    pub is_host_folder: bool,
    /// The host's name, as the log states it.
    pub host_name: Option<Name>,
    /// The host's address, as HCCL knows it.
    pub server: Option<Name>,
    /// The pid as the job sees it.
    pub pid: Option<u32>,
    /// The program's name. Only the kernel's reports have it.
    pub program: Option<Name>,
    /// The global rank, as a console states it.
    pub rank: Option<u32>,
    /// A number that is probably the global rank, such as that in the file's name.
    pub likely_rank: Option<u32>,
    /// The rank among its launcher's processes.
    pub local_rank: Option<u32>,
    /// The Slurm task, which is either the rank or its launcher.
    pub task: Option<u32>,
    /// The number of ranks in the job, as a console states it.
    pub world_size: Option<u32>,
    /// The physical id of its device.
    pub device: Option<u32>,
    /// The id by which the process knows its device.
    pub logical_device: Option<u32>,
    /// The addresses of its device. Those of links inside a host repeat on every host.
    pub addresses: Vec<Name>,
    /// Its communicators.
    pub groups: Vec<Membership>,
    /// Whether its device encrypts links.
    pub uses_tls: Option<bool>,
    /// `HCCL_CONNECT_TIMEOUT`.
    pub connect_timeout: Option<LogTime>,
    /// `HCCL_EXEC_TIMEOUT`.
    pub exec_timeout: Option<LogTime>,
    /// Where a console shows the process.
    pub console: Option<Console>,
    /// When it logged a line that a process logs only once, at its start.
    pub started_at: Option<LogTime>,
    /// When HCCL last recovered from an error, which makes the earlier errors harmless.
    pub recovered_at: Option<LogTime>,
    /// The time of its first line that was looked at.
    pub first_time: Option<LogTime>,
    /// The time of its last line.
    pub last_time: Option<LogTime>,
    /// What went wrong, in the order of each file.
    pub symptoms: Vec<Symptom>,
}

/// A process's place in a communicator.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Membership {
    /// The communicator's name.
    pub group: Name,
    /// The rank within it.
    pub rank: u32,
    /// Its number of ranks.
    pub size: Option<u32>,
    /// When its members had found each other. That is about the same moment on all hosts, whatever their clocks say.
    pub set_up_at: Option<LogTime>,
}

/// A part of a console log that ends with at most one launcher's failure.
#[derive(Clone, Debug, Default, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Console {
    /// When the file was last written. It orders consoles that have no times of their own.
    pub modified: Option<LogTime>,
    /// The file's path.
    pub file: Name,
    /// The number of the part within the file.
    pub part: u32,
    /// What tells this run from others, such as the Slurm job's id.
    pub run: Option<Name>,
    /// The pid of the launcher that reported a failure here.
    pub launcher: Option<u32>,
    /// A launcher such as torchrun wrote into this file.
    pub has_launcher: bool,
}

impl Membership {
    /// Whether no other run uses this name. Such a name is `IP%NIC_PORT_DEVICE_MICROSECONDS`.
    pub fn has_unique_name(&self) -> bool {
        let last_part = self.group.rsplit('_').next().unwrap_or_default();
        last_part.len() >= 13 && last_part.bytes().all(|byte| byte.is_ascii_digit())
    }
}

impl ProcessLog {
    /// Notes that the process logged a line at this time.
    pub fn saw_time(&mut self, time: LogTime) {
        self.first_time = Some(self.first_time.map_or(time, |first| first.min(time)));
        self.last_time = self.last_time.max(Some(time));
    }

    /// Adds a communicator, or completes what is known of it.
    pub fn join_group(&mut self, new: Membership) {
        if let Some(known) = self.groups.iter_mut().find(|known| known.group == new.group) {
            known.size = known.size.or(new.size);
            known.set_up_at = known.set_up_at.or(new.set_up_at);
            return;
        }
        if self.groups.len() == MAX_NAMES {
            // The first are the job's main communicators, and the newest is the likeliest to fail.
            self.groups.remove(MAX_NAMES / 2);
        }
        self.groups.push(new);
    }

    /// Adds an address of its device.
    pub fn add_address(&mut self, address: &str) {
        let is_known = self.addresses.iter().any(|known| known.as_str() == address);
        if !is_known && self.addresses.len() < MAX_NAMES {
            self.addresses.push(address.into());
        }
    }

    /// Adds a symptom. Of too many of a kind, the first ones and the newest are kept.
    pub fn add(&mut self, symptom: Symptom) {
        let is_same_kind = |known: &Symptom| {
            discriminant(&known.event) == discriminant(&symptom.event) && known.cause() == symptom.cause()
        };
        if self.symptoms.iter().filter(|known| is_same_kind(known)).count() >= MAX_SYMPTOMS_OF_A_KIND
            && let Some(newest) = self.symptoms.iter().rposition(is_same_kind)
        {
            self.symptoms.remove(newest);
        }
        self.symptoms.push(symptom);
    }

    /// Its place in this communicator.
    pub fn membership(&self, group: &str) -> Option<&Membership> {
        self.groups.iter().find(|known| known.group.as_str() == group)
    }

    /// The first of its largest communicators.
    pub fn largest_group(&self) -> Option<&Membership> {
        self.groups.iter().rev().max_by_key(|membership| membership.size)
    }

    /// The waits that it gave up, apart from those after which the job went on.
    pub fn waits(&self) -> impl Iterator<Item = (&Symptom, &Wait)> {
        let current = self.symptoms.iter().filter(|symptom| !symptom.is_outlived);
        current.filter_map(|symptom| Some((symptom, symptom.wait()?)))
    }

    /// How it ended, if a log says so.
    pub fn exit(&self) -> Option<(&Symptom, ExitStatus)> {
        self.symptoms
            .iter()
            .rev()
            .find_map(|symptom| match symptom.event {
                Event::Exit(status) => Some((symptom, status)),
                _ => None,
            })
    }

    /// Whether it has a symptom with exactly this event.
    pub fn has(&self, event: &Event) -> bool {
        self.symptoms.iter().any(|symptom| symptom.event == *event)
    }

    /// Whether the two cannot be one process, although they may have one pid. Containers repeat pids.
    pub fn contradicts(&self, other: &Self) -> bool {
        fn differ<T: PartialEq>(first: &Option<T>, second: &Option<T>) -> bool {
            first.is_some() && second.is_some() && first != second
        }
        let are_apart = |first: Option<LogTime>, second: Option<LogTime>| {
            first
                .zip(second)
                .is_some_and(|(first, second)| (first - second).abs() > START_UP_SECONDS)
        };
        let has_other_place = |membership: &Membership| {
            self.membership(&membership.group).is_some_and(|own| {
                own.rank != membership.rank || are_apart(own.set_up_at, membership.set_up_at)
            })
        };
        differ(&self.server, &other.server)
            || differ(&self.rank, &other.rank)
            || are_apart(self.started_at, other.started_at)
            || other.groups.iter().any(has_other_place)
    }

    /// Adds what another log says about the same process.
    pub fn absorb(&mut self, other: Self) {
        if (other.is_host_folder, other.folder.len()) > (self.is_host_folder, self.folder.len()) {
            self.folder = other.folder;
            self.is_host_folder = other.is_host_folder;
        }
        self.host_name = self.host_name.take().or(other.host_name);
        self.server = self.server.take().or(other.server);
        self.console = self.console.take().or(other.console);
        self.pid = self.pid.or(other.pid);
        self.rank = self.rank.or(other.rank);
        self.likely_rank = self.likely_rank.or(other.likely_rank);
        self.local_rank = self.local_rank.or(other.local_rank);
        self.task = self.task.or(other.task);
        self.world_size = self.world_size.max(other.world_size);
        self.device = self.device.or(other.device);
        self.logical_device = self.logical_device.or(other.logical_device);
        self.uses_tls = self.uses_tls.or(other.uses_tls);
        self.connect_timeout = self.connect_timeout.or(other.connect_timeout);
        self.exec_timeout = self.exec_timeout.or(other.exec_timeout);
        self.started_at = self.started_at.or(other.started_at);
        self.recovered_at = self.recovered_at.max(other.recovered_at);
        for time in [other.first_time, other.last_time].into_iter().flatten() {
            self.saw_time(time);
        }
        for address in &other.addresses {
            self.add_address(address);
        }
        for membership in other.groups {
            self.join_group(membership);
        }
        for symptom in other.symptoms {
            self.add(symptom);
        }
    }

    /// About how much memory it takes.
    pub fn size_in_memory(&self) -> usize {
        let symptom_size = |symptom: &Symptom| {
            let detail = symptom.detail.as_ref().map_or(0, |detail| detail.text.len());
            size_of::<Symptom>() + size_of::<Wait>() + symptom.line.text.len() + detail
        };
        let names =
            self.groups.len() * size_of::<Membership>() + self.addresses.len() * size_of::<Membership>();
        size_of::<Self>() + names + self.symptoms.iter().map(symptom_size).sum::<usize>()
    }
}
