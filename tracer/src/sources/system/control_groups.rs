//! Finds the control groups of a process, in version 1 and in version 2.

use std::path::{Path, PathBuf};

use super::kernel_files::read_text;
use crate::target::Process;

const CONTROL_GROUPS: &str = "/sys/fs/cgroup";

/// The folders of the process's group for a controller, and then of the groups above it.
pub fn folders(process: &Process, controller: &str) -> Option<Vec<PathBuf>> {
    let text = read_text(process.path("cgroup"));
    // Each line is `ID:CONTROLLERS:PATH`.
    let entries = || {
        text.lines().filter_map(|line| {
            let (_, rest) = line.split_once(':')?;
            rest.split_once(':')
        })
    };
    // Version 1 has a tree for each controller. Version 2 has one tree for all, and names no controller.
    let (controllers, path) = entries()
        .find(|(controllers, _)| controllers.split(',').any(|name| name == controller))
        .or_else(|| entries().find(|(controllers, _)| controllers.is_empty()))?;
    let root = Path::new(CONTROL_GROUPS).join(if controllers.is_empty() { "" } else { controller });

    let mut own = root.join(path.trim_start_matches('/'));
    if !own.is_dir() || path.contains("..") {
        // In a container, version 1 shows the container's own group as the root.
        let is_our_group = read_text("/proc/self/cgroup") == text && root.is_dir();
        if !is_our_group {
            return None;
        }
        own = root.clone();
    }
    let folders = own.ancestors().take_while(|folder| folder.starts_with(&root));
    Some(folders.map(PathBuf::from).collect())
}
