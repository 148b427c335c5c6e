//! Finds the files into which a trainer's output goes.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::process::{Process, open_regular};
use super::trainer::Trainer;

/// A job's own log files have one of these endings.
const LOG_EXTENSIONS: [&str; 4] = ["log", "out", "err", "txt"];
/// A process has this many open files searched.
const MAX_DESCRIPTORS: usize = 4096;
/// Where the kubelet links to the log of each container, and where Docker has a folder for each.
const KUBELET_LOGS: &str = "/var/log/containers";
const DOCKER_CONTAINERS: &str = "/var/lib/docker/containers";

/// An open file of a process.
struct Descriptor {
    /// Its entry in `/proc`.
    link: PathBuf,
    target: PathBuf,
    is_written: bool,
}

impl Descriptor {
    fn is_standard_output(&self) -> bool {
        self.link.ends_with("1") || self.link.ends_with("2")
    }

    fn open(&self) -> Option<(PathBuf, File)> {
        let file = open_regular(&self.link).ok().filter(|_| self.is_written)?;
        Some((self.target.clone(), file))
    }
}

/// Its standard output and error, the log files that it writes, and what `tee` or its container's runtime stores.
pub fn find(trainer: &Trainer) -> Vec<(PathBuf, File)> {
    let own = descriptors(trainer.rank.pid);
    let is_log = |descriptor: &&Descriptor| {
        let extension = descriptor.target.extension().unwrap_or_default();
        descriptor.is_standard_output() || LOG_EXTENSIONS.iter().any(|known| extension == *known)
    };
    let mut consoles: Vec<_> = own.iter().filter(is_log).filter_map(Descriptor::open).collect();
    let outputs = own.iter().filter(|descriptor| descriptor.is_standard_output());
    let pipes: Vec<&Path> = outputs
        .map(|descriptor| descriptor.target.as_path())
        .filter(|target| target.to_string_lossy().starts_with("pipe:"))
        .collect();
    if !pipes.is_empty() {
        consoles.extend(files_of_tee(&pipes));
        consoles.extend(trainer.container.as_deref().and_then(log_of_container));
    }
    consoles
}

fn descriptors(pid: u32) -> Vec<Descriptor> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd"))
        .into_iter()
        .flatten()
        .flatten();
    let describe = |entry: fs::DirEntry| {
        let link = entry.path();
        Some(Descriptor {
            target: link.read_link().ok()?,
            // The link's own mode says how the file was opened.
            is_written: link.symlink_metadata().ok()?.permissions().mode() & libc::S_IWUSR != 0,
            link,
        })
    };
    entries.take(MAX_DESCRIPTORS).filter_map(describe).collect()
}

/// The files of each `tee` that reads one of these pipes.
fn files_of_tee(pipes: &[&Path]) -> Vec<(PathBuf, File)> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
    let is_reader = |pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "tee\n")
            && fs::read_link(format!("/proc/{pid}/fd/0")).is_ok_and(|input| pipes.contains(&input.as_path()))
    };
    let opened = pids.filter(is_reader).flat_map(descriptors);
    opened.filter_map(|descriptor| descriptor.open()).collect()
}

/// The paths are those of the host's first process, because the worker may be in a pod.
fn log_of_container(short_id: &str) -> Option<(PathBuf, File)> {
    let host = Process::open(1).ok()?;
    let entry_with_id = |folder: &str| {
        let entries = fs::read_dir(format!("/proc/1/root{folder}")).ok()?.flatten();
        let mut names = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
        names.find(|name| name.contains(short_id))
    };
    let of_kubelet = entry_with_id(KUBELET_LOGS).map(|name| format!("{KUBELET_LOGS}/{name}"));
    let of_docker =
        || entry_with_id(DOCKER_CONTAINERS).map(|id| format!("{DOCKER_CONTAINERS}/{id}/{id}-json.log"));
    let path = PathBuf::from(of_kubelet.or_else(of_docker)?);
    let file = host.open_file(&path)?;
    Some((path, file))
}
