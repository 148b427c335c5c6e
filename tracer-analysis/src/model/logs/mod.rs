//! What a job's logs say, reduced to what decides who failed first.
//!
//! Each host reduces its own logs to a [`LogSummary`]. Summaries are small, and those of several hosts can be merged.

mod exit_status;
mod process;
mod symptom;

use serde::{Deserialize, Serialize};

pub use self::exit_status::ExitStatus;
pub use self::process::{Console, Membership, ProcessLog};
pub use self::symptom::{
    AllocatorState, Cause, Event, Exception, LogLine, LogTime, Peer, Stage, Symptom, Wait,
};
use super::name::Name;
use super::notice::Notice;

/// What some logs say.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct LogSummary {
    /// What each file says about each process. Several entries can be about one process.
    pub processes: Vec<ProcessLog>,
    /// What the kernels did to processes. Their pids are the hosts', and not the containers'.
    pub kernel_reports: Vec<ProcessLog>,
    /// Whom the addresses belong to, as far as that is known apart from the processes.
    pub addresses: Vec<AddressOwner>,
    /// How many files were read.
    pub files: u64,
    /// How much text was read.
    pub bytes: u64,
    /// What could not be read.
    pub notices: Vec<Notice>,
}

/// The host, and perhaps the device, that has an address.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct AddressOwner {
    /// An IP address.
    pub address: Name,
    /// The host's folder.
    pub folder: Name,
    /// The host's name, if that is not the folder's name.
    pub host: Option<Name>,
    /// The physical id of the device. It is `None` for an address of the host itself.
    pub device: Option<u32>,
}

impl LogSummary {
    /// Says that all these logs are one host's, whatever their folders are called.
    pub fn move_to_host(&mut self, host: &str) {
        let host = Name::from(host);
        for process in self.processes.iter_mut().chain(&mut self.kernel_reports) {
            process.folder = host.clone();
            process.is_host_folder = true;
            process.host_name = None;
        }
        for owner in &mut self.addresses {
            owner.folder = host.clone();
        }
    }

    /// Changes the names under which the files are shown.
    pub fn rename_files(&mut self, new_name: impl Fn(&str) -> String) {
        for process in self.processes.iter_mut().chain(&mut self.kernel_reports) {
            let of_symptoms = process
                .symptoms
                .iter_mut()
                .flat_map(|symptom| [&mut symptom.line].into_iter().chain(&mut symptom.detail));
            let of_console = process.console.iter_mut().map(|console| &mut console.file);
            for file in of_symptoms.map(|line| &mut line.file).chain(of_console) {
                *file = new_name(file).into();
            }
        }
    }

    /// Adds the summary of other logs.
    pub fn merge(&mut self, other: Self) {
        self.processes.extend(other.processes);
        self.kernel_reports.extend(other.kernel_reports);
        self.addresses.extend(other.addresses);
        self.files += other.files;
        self.bytes += other.bytes;
        self.notices.extend(other.notices);
    }
}
