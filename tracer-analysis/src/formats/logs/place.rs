//! What a log's path says: whose host it is from, and which process wrote it.

use super::fields::{captured, captured_rank, regex};
use crate::model::Name;
use crate::model::logs::ProcessLog;

/// Folders that CANN and the vendor's collectors create. The folder above them is a host's.
const CANN_FOLDERS: [&str; 9] = [
    "process_log",
    "plog",
    "debug",
    "security",
    "ascend",
    "atrace",
    "environment_check",
    "device_log",
    "host_log",
];
/// Folders that never name a host.
const COMMON_FOLDERS: [&str; 11] = [
    "run",
    "log",
    "logs",
    "var",
    "root",
    "tmp",
    "ray",
    "session_latest",
    "slog",
    "plogs",
    ".",
];

/// What the path of one file says.
#[derive(Clone, Debug, Default)]
pub struct Place {
    /// The host's folder.
    pub folder: Name,
    pub is_host_folder: bool,
    /// The folder that the file is in, if that names a host although the host's folder does not.
    pub worker: Option<Name>,
    /// The process that wrote the file.
    pub pid: Option<u32>,
    /// The lines of such a file have the pids of processes on the device.
    pub is_device_log: bool,
    pub likely_rank: Option<u32>,
    pub local_rank: Option<u32>,
    /// What tells the file's run from others.
    pub run: Option<Name>,
}

impl Place {
    /// `path` has `/` between its parts.
    pub fn of(path: &str) -> Self {
        let (directory, file_name) = path.rsplit_once('/').unwrap_or(("", path));
        let mut place = Self::default();
        let mut folders: Vec<&str> = directory.split('/').collect();

        if let Some(name) = regex!(r"^(plog|device)(?:-parser)?-(\d+)[_-]").captures(file_name) {
            place.pid = captured(name.get(2));
            place.is_device_log = &name[1] == "device";
            place.is_host_folder = true;
        }
        let ray_worker = regex!(r"^worker-[0-9a-f]{8,}-[0-9a-f]+-(\d+)\.").captures(file_name);
        place.pid = place.pid.or_else(|| captured(ray_worker?.get(1)));
        let rank = regex!(r"(?:^|[-_.])rank[-_]?(\d+)|^worker_(\d+)\.log").captures(file_name);
        place.likely_rank = rank.and_then(|rank| captured_rank(rank.get(1).or(rank.get(2))));
        let slurm_job = regex!(r"^slurm-(\d+(?:_\d+)?)\.").captures(file_name);
        place.run = slurm_job.map(|job| job[1].into());

        match folders[..] {
            // torchrun's --log-dir.
            [.., _, attempt, local_rank] if attempt.starts_with("attempt_") => {
                place.local_rank = local_rank.parse().ok();
                place.run = Some(attempt.into());
                folders.truncate(folders.len() - 3);
            }
            [.., "environment_check", worker] => {
                place.worker = Some(worker.into());
                folders.pop();
            }
            _ => {}
        }
        while let Some(last) = folders.last() {
            if CANN_FOLDERS.contains(last) {
                place.is_host_folder = true;
            } else if let [.., "home", _] = folders[..] {
                folders.pop();
            } else if !COMMON_FOLDERS.contains(last)
                && !regex!(r"^(?:device|rank|dev-os)[-_](?:\d+|os)$").is_match(last)
            {
                break;
            }
            folders.pop();
        }
        place.folder = folders.join("/").into();
        place
    }

    /// The place of lines that a prefix ascribes to a host or a pod.
    pub fn of_host(name: &str) -> Self {
        Self {
            folder: name.into(),
            is_host_folder: true,
            ..Self::default()
        }
    }

    /// A process of which only this place is known.
    pub fn process(&self) -> ProcessLog {
        ProcessLog {
            folder: self.folder.clone(),
            is_host_folder: self.is_host_folder,
            ..ProcessLog::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_folder_is_the_one_above_those_that_tools_create() {
        for path in [
            "a/node7/process_log/debug/plog/plog-12_20250619092834191.log",
            "a/node7/home/alice/ascend/log/debug/device-3/device-12_20250619092834191.log",
            "a/node7/ascend/process_log/rank_77/debug/plog/plog-12_20250619092834191.log",
            "a/node7/var/log/messages",
            "a/node7/none_x1/attempt_0/3/stderr.log",
        ] {
            assert_eq!(Place::of(path).folder.as_str(), "a/node7", "{path}");
        }
    }
}
