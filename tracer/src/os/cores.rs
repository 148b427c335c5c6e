//! Keeps our threads off the cores that a job's threads are pinned to. Such a thread cannot move away from us.
//!
//! We give up at most half of the cores that we were started with, so that we can still keep up with the job. Ranks
//! that are pinned alike are treated alike, because one that had to share its cores with all our work would seem slow.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use log::info;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::{Pid, getpid};

/// The numbers of some cores.
type Cores = BTreeSet<usize>;

/// The cores that we were started with.
static ALLOWED: LazyLock<Cores> = LazyLock::new(|| cores_of(getpid()));
/// For each [`AvoidedCores`] by its id, the cores of each of its threads.
static AVOIDED: Mutex<BTreeMap<u64, Vec<Cores>>> = Mutex::new(BTreeMap::new());

/// For as long as this lives, we keep off the cores of some threads.
pub struct AvoidedCores {
    id: u64,
}

impl AvoidedCores {
    pub fn of_threads(tids: impl IntoIterator<Item = u32>) -> Self {
        let cores = tids.into_iter().map(|tid| cores_of(Pid::from_raw(tid as i32)));
        let mut avoided = lock();
        let id = avoided.last_key_value().map_or(0, |(last, _)| last + 1);
        avoided.insert(id, cores.collect());
        move_our_threads(&avoided);
        Self { id }
    }
}

impl Drop for AvoidedCores {
    fn drop(&mut self) {
        let mut avoided = lock();
        avoided.remove(&self.id);
        move_our_threads(&avoided);
    }
}

fn lock() -> MutexGuard<'static, BTreeMap<u64, Vec<Cores>>> {
    AVOIDED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// There are none if the thread has ended.
fn cores_of(tid: Pid) -> Cores {
    let set = sched_getaffinity(tid).unwrap_or_default();
    (0..CpuSet::count())
        .filter(|core| set.is_set(*core) == Ok(true))
        .collect()
}

/// A thread that has few cores needs them most, so it is considered first.
fn remaining_cores(allowed: &Cores, mut of_threads: Vec<&Cores>) -> Cores {
    of_threads.sort_by_key(|cores| cores.len());
    let mut remaining = allowed.clone();
    for alike in of_threads.chunk_by(|one, next| one.len() == next.len()) {
        let without = &remaining - &alike.iter().copied().flatten().copied().collect();
        if 2 * without.len() >= allowed.len() {
            remaining = without;
        }
    }
    remaining
}

/// A thread that is started later inherits its cores.
fn move_our_threads(avoided: &BTreeMap<u64, Vec<Cores>>) {
    let remaining = remaining_cores(&ALLOWED, avoided.values().flatten().collect());
    if remaining == cores_of(getpid()) {
        return;
    }
    info!("running on {} of {} cores", remaining.len(), ALLOWED.len());
    let mut set = CpuSet::new();
    for core in remaining {
        let _ = set.set(core);
    }
    for thread in fs::read_dir("/proc/self/task").into_iter().flatten().flatten() {
        if let Ok(tid) = thread.file_name().to_string_lossy().parse() {
            // A thread may just have ended.
            let _ = sched_setaffinity(Pid::from_raw(tid), &set);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn remaining(of_threads: &[std::ops::Range<usize>]) -> Vec<usize> {
        let of_threads: Vec<Cores> = of_threads.iter().cloned().map(Cores::from_iter).collect();
        Vec::from_iter(remaining_cores(&(0..8).collect(), of_threads.iter().collect()))
    }

    #[test]
    fn single_cores_are_given_up_before_ranges_and_half_are_kept() {
        assert_eq!(remaining(&[0..8, 0..8]), [0, 1, 2, 3, 4, 5, 6, 7]);
        assert_eq!(remaining(&[0..2, 2..4]), [4, 5, 6, 7]);
        assert_eq!(remaining(&[0..4, 4..8, 0..1, 4..5]), [1, 2, 3, 5, 6, 7]);
    }

    #[test]
    fn no_rank_is_spared_at_the_cost_of_its_like() {
        assert_eq!(remaining(&[0..4, 4..8]), [0, 1, 2, 3, 4, 5, 6, 7]);
    }
}
