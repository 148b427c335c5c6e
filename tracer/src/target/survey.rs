//! Other processes that use CANN, for telling a user who chose the wrong one where to look.

use std::collections::HashMap;
use std::fs;

use memchr::memmem;

use super::cann::LIBRARIES;

#[derive(Clone, Debug)]
pub struct Trainer {
    pub pid: u32,
    pub name: String,
    /// It runs under the process that the survey was made from.
    pub is_descendant: bool,
}

/// Every process but `from` that has CANN mapped. Descendants come first, the nearest of them foremost,
/// since a trainer's own children are its data loader's workers.
pub fn trainers_other_than(from: u32) -> Vec<Trainer> {
    let all = procfs::process::all_processes().into_iter().flatten().flatten();
    let stats: HashMap<i32, _> =
        all.filter_map(|process| Some((process.pid, process.stat().ok()?))).collect();
    let uses_cann = |pid: i32| {
        let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
        LIBRARIES.iter().any(|name| memmem::find(&maps, format!("/{name}").as_bytes()).is_some())
    };
    let depth_below = |pid: i32| {
        let ancestors = std::iter::successors(Some(pid), |pid| stats.get(pid).map(|stat| stat.ppid));
        ancestors.take(64).position(|ancestor| ancestor as u32 == from)
    };
    let others = stats.values().filter(|stat| stat.pid as u32 != from && uses_cann(stat.pid));
    let mut found: Vec<_> = others.map(|stat| (depth_below(stat.pid), stat)).collect();
    found.sort_by_key(|(depth, stat)| (depth.unwrap_or(usize::MAX), stat.pid));
    let trainer = |(depth, stat): (Option<usize>, &procfs::process::Stat)| Trainer {
        pid: stat.pid as u32,
        name: stat.comm.clone(),
        is_descendant: depth.is_some(),
    };
    found.into_iter().map(trainer).collect()
}
