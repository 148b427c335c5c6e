//! The request that finds a dead job's logs on a host.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::mpsc::Receiver;
use std::time::SystemTime;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracer_analysis::formats::logs::LogReader;
use tracer_analysis::model::logs::LogSummary;
use tracer_analysis::model::{Diagnostic, Notice, NoticeKind};

use super::kernel;
use crate::os::Caller;
use crate::target::{Process, cann_log_folder};
use crate::worker::{NoCommand, Replies, Request};

/// How a pod of our DaemonSet reaches its node's files.
const NODE_ROOT: &str = "/proc/1/root";
const RAY_LOGS: &str = "/tmp/ray/session_latest/logs";

/// Reads these paths, the usual places of CANN's and Ray's logs, and the kernel's log.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct ReadHostLogs {
    /// What the user named. It need not exist on every host.
    pub paths: Vec<PathBuf>,
    /// The job's pods on this node. With pods, all paths are the node's, and the usual places are not read.
    pub pods: Vec<PodLogs>,
    /// Older files are from earlier jobs.
    pub modified_since: Option<SystemTime>,
}

/// Where a pod's logs are on its node.
#[derive(Clone, Deserialize, Serialize)]
pub struct PodLogs {
    /// The kubelet's folder, which has one for each container.
    pub consoles: PathBuf,
    /// CANN's logs, if the pod writes them into a folder of the node.
    pub cann: Vec<PathBuf>,
    /// The IP addresses by which CANN's logs know the pod.
    pub addresses: Vec<String>,
}

/// What a host's logs say.
#[derive(Deserialize, Serialize)]
pub struct HostLogs {
    pub summary: LogSummary,
    /// The IP addresses of the host, or of the job's pods on it.
    pub addresses: Vec<String>,
    /// The positions of the user's paths that exist here.
    pub found_paths: Vec<usize>,
}

impl Request for ReadHostLogs {
    const NAME: &str = "host logs";
    type Command = NoCommand;
    type Reply = HostLogs;

    fn run(self, _: Receiver<NoCommand>, replies: Replies<HostLogs>) -> Result<()> {
        let root = Path::new(if self.pods.is_empty() { "" } else { NODE_ROOT });
        let on_host = |path: &PathBuf| PathBuf::from(format!("{}{}", root.display(), path.display()));
        let mut paths: Vec<PathBuf> = self.paths.iter().map(on_host).collect();
        let found_paths = (0..paths.len())
            .filter(|position| paths[*position].exists())
            .collect();
        paths.extend(self.pods.iter().flat_map(|pod| &pod.cann).map(on_host));
        if self.pods.is_empty() && self.paths.is_empty() {
            let caller = Caller::find();
            paths.extend(cann_log_folder(|name| caller.variable(name).map(PathBuf::from)));
            paths.push(RAY_LOGS.into());
        }

        let mut reader = LogReader::since(self.modified_since);
        let mut notices = Vec::new();
        // A folder that we may not enter must not pass for one that is absent.
        for path in paths
            .iter()
            .filter(|path| !matches!(path.try_exists(), Ok(false)))
        {
            if let Err(error) = reader.read_path(path) {
                notices.push(Notice::warning(
                    NoticeKind::FileUnreadable,
                    Diagnostic::of(&error),
                ));
            }
        }
        for pod in &self.pods {
            read_consoles(&pod.consoles, &mut reader)?;
        }
        if let Err(error) = kernel::read(&mut reader) {
            let text = format!("the kernel's log cannot be read: {error}");
            let advice = "It shows whether memory ran out on the host. Log in as root to read it.";
            notices.push(Notice::note(NoticeKind::NotRoot, text).with_advice(advice));
        }

        let mut summary = reader.finish();
        summary.notices.append(&mut notices);
        summary.rename_files(|file| file.strip_prefix(NODE_ROOT).unwrap_or(file).into());
        // Our own pod's addresses are in no log of the job.
        let addresses = if self.pods.is_empty() {
            own_addresses()
        } else {
            let of_pods: BTreeSet<String> = self.pods.into_iter().flat_map(|pod| pod.addresses).collect();
            of_pods.into_iter().collect()
        };
        replies.send(HostLogs {
            summary,
            addresses,
            found_paths,
        });
        Ok(())
    }
}

/// With Docker, the kubelet's files are links that only make sense in the node's own root.
fn read_consoles(folder: &Path, reader: &mut LogReader) -> Result<()> {
    let node = Process::open(1)?;
    let list = |folder: &Path| -> Vec<PathBuf> {
        let entries = Path::new(&format!("{NODE_ROOT}{}", folder.display())).read_dir();
        let entries = entries.into_iter().flatten().flatten();
        entries.map(|entry| folder.join(entry.file_name())).collect()
    };
    for path in list(folder).iter().flat_map(|container| list(container)) {
        if let Some(file) = node.open_file(&path) {
            reader.read_stream(&path.to_string_lossy(), file)?;
        }
    }
    Ok(())
}

fn own_addresses() -> Vec<String> {
    let addresses = nix::ifaddrs::getifaddrs()
        .into_iter()
        .flatten()
        .filter_map(|interface| interface.address);
    let as_text = |address: nix::sys::socket::SockaddrStorage| {
        let version_4 = address.as_sockaddr_in().map(|address| address.ip().to_string());
        version_4.or(address.as_sockaddr_in6().map(|address| address.ip().to_string()))
    };
    addresses.filter_map(as_text).collect()
}
