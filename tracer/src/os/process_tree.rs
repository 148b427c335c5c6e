//! The host's processes at one moment, and who started whom.

use std::collections::BTreeMap;

use procfs::process::Stat;

/// The processes are not read at one instant, so a pid that was used again could close a loop of parents.
const MAX_ANCESTORS: usize = 256;

/// The host's processes at one moment, by pid.
pub struct ProcessTree(BTreeMap<u32, Stat>);

impl ProcessTree {
    /// Kernel threads, and processes that have exited, are left out.
    pub fn read() -> Self {
        let all = procfs::process::all_processes().into_iter().flatten().flatten();
        let living = all
            .filter_map(|process| process.stat().ok())
            .filter(|stat| stat.vsize > 0);
        Self(living.map(|stat| (stat.pid as u32, stat)).collect())
    }

    pub fn processes(&self) -> impl Iterator<Item = (u32, &Stat)> {
        self.0.iter().map(|(pid, stat)| (*pid, stat))
    }

    pub fn stat(&self, pid: u32) -> Option<&Stat> {
        self.0.get(&pid)
    }

    /// The process's parent, then the parent's parent, and so on.
    pub fn ancestors(&self, pid: u32) -> impl Iterator<Item = u32> {
        let parent = |pid: &u32| {
            self.0
                .get(pid)
                .map(|stat| stat.ppid as u32)
                .filter(|parent| *parent != 0)
        };
        std::iter::successors(parent(&pid), parent).take(MAX_ANCESTORS)
    }

    pub fn is_under(&self, pid: u32, root: u32) -> bool {
        self.ancestors(pid).any(|ancestor| ancestor == root)
    }
}
