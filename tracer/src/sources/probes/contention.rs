//! Estimates how long a probe's hit waits for the hits of other threads.
//!
//! Before Linux 6.12, every hit on the host takes one lock to find its probe. The lock is treated as a queue, loaded by
//! all the threads that this process traces. Ranks work in step, so their bursts of hits are taken to coincide.

use std::collections::BTreeMap;
use std::fs;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex, PoisonError};

use foldhash::HashMap;
use tracer_analysis::model::{MILLISECOND, Time};

/// How long one hit holds the lock, in nanoseconds.
/// The kernel's developers measured 1.9 million hits a second through that lock, from eight threads together.
const LOCK_TIME: f64 = 530.0;
/// Hits within this time are one burst.
const BURST: Time = MILLISECOND;
const UPDATE_INTERVAL: Time = 100 * MILLISECOND;

/// The load of each capture in this process.
type Loads = Mutex<BTreeMap<u64, Load>>;

/// `uprobe_unregister_sync` came with the lookup that needs no lock. A kernel with no type information is taken to
/// be old.
static HAS_ONE_LOCK: LazyLock<bool> = LazyLock::new(|| {
    let types = fs::read("/sys/kernel/btf/vmlinux").unwrap_or_default();
    memchr::memmem::find(&types, b"uprobe_unregister_sync").is_none()
});

/// How much one capture's threads use the lock.
#[derive(Clone, Copy, Default)]
struct Load {
    threads: usize,
    /// The share of the time for which the threads hold the lock, during a burst.
    utilisation: f64,
}

/// One thread's hits since the last update.
#[derive(Default)]
struct Bursts {
    hits: u64,
    /// The number of the latest burst: its time divided by [`BURST`].
    latest: Time,
    hits_in_latest: u64,
    /// The sum, over all hits, of the size of the burst that each is in.
    sizes: u64,
}

impl Bursts {
    fn add(&mut self, time: Time) {
        if time / BURST != self.latest {
            self.latest = time / BURST;
            self.hits_in_latest = 0;
        }
        // A burst of n hits adds n squared, which one more hit raises by 2n + 1.
        self.sizes += 2 * self.hits_in_latest + 1;
        self.hits_in_latest += 1;
        self.hits += 1;
    }

    fn utilisation(&self) -> f64 {
        self.sizes as f64 / self.hits as f64 * LOCK_TIME / BURST as f64
    }
}

/// One capture's view of the lock: its own threads' hits, and how long each thread waits.
pub struct Contention {
    /// `None` where hits do not wait for each other.
    loads: Option<&'static Loads>,
    id: u64,
    updated_at: Time,
    bursts: HashMap<u32, Bursts>,
    waits: HashMap<u32, Time>,
}

impl Contention {
    pub fn on_this_host(now: Time) -> Self {
        static LOADS: Loads = Mutex::new(BTreeMap::new());
        Self::new(HAS_ONE_LOCK.then_some(&LOADS), now)
    }

    fn new(loads: Option<&'static Loads>, now: Time) -> Self {
        static CAPTURES: AtomicU64 = AtomicU64::new(0);
        let id = CAPTURES.fetch_add(1, Ordering::Relaxed);
        Self {
            loads,
            id,
            updated_at: now,
            bursts: HashMap::default(),
            waits: HashMap::default(),
        }
    }

    /// Counts a hit, and returns how long it is expected to have waited.
    pub fn hit(&mut self, tid: u32, time: Time) -> Time {
        if self.loads.is_none() {
            return 0;
        }
        self.bursts.entry(tid).or_default().add(time);
        self.waits.get(&tid).copied().unwrap_or(0)
    }

    /// Publishes this capture's load, and estimates its threads' waits from the loads of all captures.
    pub fn update(&mut self, now: Time) {
        let is_due = now - self.updated_at >= UPDATE_INTERVAL;
        let Some(loads) = self.loads.filter(|_| is_due) else {
            return;
        };
        self.updated_at = now;
        let mut loads = loads.lock().unwrap_or_else(PoisonError::into_inner);
        let utilisation = self.bursts.values().map(Bursts::utilisation).sum();
        loads.insert(
            self.id,
            Load {
                threads: self.bursts.len(),
                utilisation,
            },
        );

        let threads: usize = loads.values().map(|load| load.threads).sum();
        let utilisation: f64 = loads.values().map(|load| load.utilisation).sum();
        for (tid, bursts) in self.bursts.drain() {
            let by_others = (utilisation - bursts.utilisation()).clamp(0.0, 1.0);
            // No more hits can be ahead in the queue than there are other threads.
            let ahead = (by_others / (1.0 - by_others)).min((threads - 1) as f64);
            self.waits.insert(tid, (ahead * LOCK_TIME) as Time);
        }
    }
}

impl Drop for Contention {
    fn drop(&mut self) {
        if let Some(loads) = self.loads {
            loads
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .remove(&self.id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranks(count: usize) -> Vec<Contention> {
        let loads = Box::leak(Box::default());
        (0..count).map(|_| Contention::new(Some(loads), 0)).collect()
    }

    /// Each rank has a hit every `gap` nanoseconds for `length` of an interval. Returns the last rank's wait
    /// afterwards.
    fn wait_after(ranks: &mut [Contention], gap: usize, length: Time) -> Time {
        for rank in ranks.iter_mut() {
            let start = rank.updated_at;
            for time in (start..start + length).step_by(gap) {
                rank.hit(1, time);
            }
            rank.update(start + UPDATE_INTERVAL);
        }
        ranks.last().unwrap().waits[&1]
    }

    /// In the published run, a hit took 0.7 us alone, and 4.2 us on each of eight threads.
    #[test]
    fn eight_busy_threads_pay_about_what_was_published() {
        let mut ranks = ranks(8);
        assert!((3000..4000).contains(&wait_after(&mut ranks, 4200, UPDATE_INTERVAL)));
        assert!(ranks[7].hit(1, UPDATE_INTERVAL) > 3000);
    }

    #[test]
    fn a_short_burst_waits_as_long_as_a_lasting_one_and_sparse_hits_hardly_wait() {
        assert!(wait_after(&mut ranks(8), 4200, 3 * MILLISECOND) > 3000);
        assert!(wait_after(&mut ranks(8), 500_000, UPDATE_INTERVAL) < 10);
    }

    #[test]
    fn a_thread_does_not_wait_for_itself_or_for_captures_that_have_ended() {
        let mut ranks = ranks(8);
        wait_after(&mut ranks, 4200, UPDATE_INTERVAL);
        ranks.truncate(1);
        assert_eq!(wait_after(&mut ranks, 700, UPDATE_INTERVAL), 0);
    }
}
