//! The threads that run a Gloo group's collectives.
//!
//! Each of them writes the number of the collective that it has finished into the group's status. A thread that is
//! late writes an older number over a newer one, so the status alone can show a finished collective as pending.

use tracer_analysis::model::process_group::ProcessGroup;

use super::objects::{Heap, RemoteObject};

/// The sizes of the members that lie between `workInProgress_` and the group's count of collectives.
const VECTOR_BYTES: usize = 24;
const MUTEX_BYTES: usize = if cfg!(target_arch = "aarch64") { 48 } else { 40 };
const CONDITION_VARIABLE_BYTES: usize = 48;
const MAX_WORKERS: u64 = 64;

/// How many workers a group has, and how many of them have a collective.
#[derive(Clone, Copy)]
pub struct GlooWorkers {
    count: usize,
    busy: usize,
}

impl GlooWorkers {
    /// Reads the vector `workInProgress_`, which has a pointer for each worker.
    pub fn read(heap: Heap, group: &RemoteObject, sequence_offset: usize) -> Option<Self> {
        let vector =
            sequence_offset.checked_sub(VECTOR_BYTES + MUTEX_BYTES + 2 * CONDITION_VARIABLE_BYTES)?;
        let start = group.bytes.word(vector)?;
        let end = group.bytes.word(vector + 8)?;
        let bytes = end.checked_sub(start)?;
        if group.bytes.word(vector + 16)? != end || !(8..=8 * MAX_WORKERS).contains(&bytes) {
            return None;
        }
        let works = heap.object(start, bytes as usize)?.bytes;
        Some(Self {
            count: works.words().count(),
            busy: works.words().filter(|(_, work)| *work != 0).count(),
        })
    }

    /// Takes the finished collectives off the pending ones. While a worker is free, none waits in the queue.
    pub fn drop_finished(self, group: &mut ProcessGroup) {
        if self.busy < self.count
            && let Some(pending) = &mut group.pending
        {
            pending.drain(..pending.len().saturating_sub(self.busy));
        }
    }
}

#[cfg(test)]
mod tests {
    use tracer_analysis::model::process_group::PendingWork;

    use super::*;

    #[test]
    fn no_more_collectives_are_pending_than_workers_are_busy_unless_all_are() {
        let pending_with = |busy| {
            let work = |sequence| PendingWork {
                sequence: Some(sequence),
                operation: None,
                age: None,
            };
            let mut group = ProcessGroup {
                pending: Some((5..=7).map(work).collect()),
                ..ProcessGroup::default()
            };
            GlooWorkers { count: 2, busy }.drop_finished(&mut group);
            let works = group.pending.unwrap();
            works.iter().filter_map(|work| work.sequence).collect::<Vec<_>>()
        };

        assert!(pending_with(0).is_empty());
        assert_eq!(pending_with(1), [7]);
        assert_eq!(pending_with(2), [5, 6, 7]);
    }
}
