//! A group's `ProcessGroupStatus`: the numbers and names of the operations that it last enqueued and completed.

use tracer_analysis::model::process_group::{PendingWork, ProcessGroup};

use super::objects::{Heap, RemoteObject};
use super::operations::operation_named;
use super::work::MAX_PENDING;

/// The offsets of the fields that are read.
const ENQUEUED: usize = 0;
const COMPLETED: usize = 16;
const ENQUEUED_NAME: usize = 24;
const COMPLETED_NAME: usize = 88;
const ENQUEUED_ELEMENTS: usize = 120;
const STATUS_BYTES: usize = 128;
/// `make_shared` puts an object this far after the start of its control block.
const CONTROL_BLOCK_BYTES: u64 = 16;

/// What is read of a `ProcessGroupStatus`.
pub struct GroupStatus {
    enqueued: i64,
    completed: i64,
    enqueued_name: String,
    completed_name: String,
    enqueued_elements: u64,
}

impl GroupStatus {
    /// Tries each shared pointer in a group that has issued `issued` collectives.
    pub fn find(heap: Heap, group: &RemoteObject, issued: u64) -> Option<Self> {
        let is_shared_pointer = |(offset, pointer): &(usize, u64)| {
            let control_block = group.bytes.word(offset + 8);
            control_block.is_some_and(|block| block.wrapping_add(CONTROL_BLOCK_BYTES) == *pointer)
        };
        group
            .bytes
            .words()
            .filter(is_shared_pointer)
            .find_map(|(_, address)| Self::read(heap, address, issued))
    }

    fn read(heap: Heap, address: u64, issued: u64) -> Option<Self> {
        let object = heap.object(address, STATUS_BYTES)?;
        let status = Self {
            enqueued: object.bytes.word(ENQUEUED)? as i64,
            completed: object.bytes.word(COMPLETED)? as i64,
            enqueued_name: heap.string(&object, ENQUEUED_NAME)?,
            completed_name: heap.string(&object, COMPLETED_NAME)?,
            enqueued_elements: object.bytes.word(ENQUEUED_ELEMENTS)?,
        };
        (0..=issued as i64).contains(&status.enqueued).then_some(status)
    }

    /// Fills in the group's last operation and its pending ones.
    pub fn apply_to(&self, group: &mut ProcessGroup) {
        let name = operation_named(&self.enqueued_name);
        let pending = |sequence: i64| PendingWork {
            sequence: Some(sequence as u64),
            operation: (sequence == self.enqueued).then(|| name.clone()),
            age: None,
        };
        let unfinished = self.completed.max(0) + 1..=self.enqueued;
        group.pending = Some(unfinished.take(MAX_PENDING).map(pending).collect());
        group.counts_transfers = self.enqueued_name == "UNKNOWN" || self.completed_name == "UNKNOWN";
        group.last_operation = Some(name);
        group.last_elements = Some(self.enqueued_elements);
    }
}
