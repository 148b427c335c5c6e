//! Reads several files, or several parts of one, at the same time.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{panic, thread};

/// Each reader may hold a whole rank's capture in memory, or some parts of a large one.
const MAX_READERS: usize = 8;

/// How many threads [`map_in_parallel`] uses at most.
pub fn reader_count() -> usize {
    thread::available_parallelism()
        .map_or(1, usize::from)
        .min(MAX_READERS)
}

/// Returns the results in the order of `items`. The calling thread works too, so it needs no other thread to start.
pub fn map_in_parallel<'a, I: Sync, T: Send>(items: &'a [I], work: impl Fn(&'a I) -> T + Sync) -> Vec<T> {
    let next_index = AtomicUsize::new(0);
    let work_until_done = || {
        let mut results = BTreeMap::new();
        loop {
            let index = next_index.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(index) else {
                return results;
            };
            results.insert(index, work(item));
        }
    };
    let thread_count = reader_count().min(items.len());
    thread::scope(|scope| {
        let threads: Vec<_> = (1..thread_count)
            .filter_map(|_| thread::Builder::new().spawn_scoped(scope, work_until_done).ok())
            .collect();
        let mut results = work_until_done();
        for thread in threads {
            // To go on after a panic would silently leave out all that the thread had read.
            results.extend(
                thread
                    .join()
                    .unwrap_or_else(|payload| panic::resume_unwind(payload)),
            );
        }
        results.into_values().collect()
    })
}
