//! The watchdog's `std::list` of unfinished work. It says more than a group's status: every operation, sends too, and
//! since when each has been pending.

use std::ops::RangeInclusive;

use nix::time::ClockId;
use tracer_analysis::model::Time;
use tracer_analysis::model::process_group::{BATCH, PendingWork, ProcessGroup};

use super::objects::{Heap, RemoteObject};
use super::operations::{UNKNOWN_TYPE, operation_of_type};
use crate::os::clock;

/// How many unfinished operations of one group are read.
pub const MAX_PENDING: usize = 4096;
/// In a node of the list: the next node, the previous node, and the work itself.
const NEXT: usize = 0;
const PREVIOUS: usize = 8;
const WORK: usize = 16;
/// How far after its `OpType` a work's start time is looked for.
const SEARCHED_BYTES: usize = 512;

/// An entry of the watchdog's list.
pub struct Work {
    op_type: Option<u8>,
    /// The group's count of collectives when this work was issued.
    number: Option<u64>,
    age: Option<Time>,
}

/// When a work was issued, and with which number.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Issue {
    start: Time,
    number: u64,
}

/// The reader of the lists of one class of groups.
pub struct WorkListReader<'a> {
    pub heap: Heap<'a>,
    /// The virtual table of a work.
    pub work_table: u64,
    /// In a work: its `OpType`.
    pub op_type_offset: usize,
    /// When the process started. No work is older.
    pub process_start: Time,
}

impl Work {
    fn operation(&self) -> Option<&'static str> {
        self.op_type.and_then(operation_of_type)
    }

    fn is_transfer(&self) -> bool {
        matches!(self.operation(), Some("send" | "recv" | BATCH))
    }
}

impl WorkListReader<'_> {
    /// Returns `None` if the group has no list with anything in it.
    pub fn read(&self, group: &RemoteObject) -> Option<Vec<Work>> {
        // The list's head is in the group, and the first node points back to it.
        let first = group.bytes.words().find_map(|(offset, pointer)| {
            let head = group.address + offset as u64;
            self.node(pointer)
                .filter(|node| node.bytes.word(PREVIOUS) == Some(head))
        })?;
        let now = clock::read(ClockId::CLOCK_MONOTONIC);
        let nodes = std::iter::successors(Some(first), |node| self.node(node.bytes.word(NEXT)?));
        Some(
            nodes
                .take(MAX_PENDING)
                .map(|node| self.work(&node, now))
                .collect(),
        )
    }

    fn node(&self, address: u64) -> Option<RemoteObject> {
        let node = self
            .heap
            .object(address, WORK + self.op_type_offset + SEARCHED_BYTES)?;
        (node.bytes.word(WORK) == Some(self.work_table)).then_some(node)
    }

    fn work(&self, node: &RemoteObject, now: Time) -> Work {
        let op_type_offset = WORK + self.op_type_offset;
        let later_words: Vec<u64> = node
            .bytes
            .words()
            .filter(|(offset, _)| *offset > op_type_offset)
            .map(|(_, word)| word)
            .collect();
        // A pointer can look like a time.
        let issue = issues_among(&later_words, self.process_start..=now)
            .find(|issue| self.heap.maps.mapping_at(issue.start as u64).is_none());
        Work {
            op_type: node.bytes.0.get(op_type_offset).copied(),
            number: issue.map(|issue| issue.number),
            age: issue.map(|issue| now - issue.start),
        }
    }
}

/// Makes these works the group's pending operations.
pub fn set_pending(group: &mut ProcessGroup, works: &[Work]) {
    // torch_npu 2.1 numbers sends and receives too.
    let is_numbered_transfer = |[before, work]: &[Work; 2]| {
        work.is_transfer()
            && before
                .number
                .zip(work.number)
                .is_some_and(|(before, own)| own > before)
    };
    group.counts_transfers |= works.iter().any(|work| work.op_type == Some(UNKNOWN_TYPE))
        || works.array_windows().any(is_numbered_transfer);
    let describe = |work: &Work| PendingWork {
        sequence: work
            .number
            .filter(|number| !work.is_transfer() && *number <= group.issued),
        operation: work.operation().map(Into::into),
        age: work.age,
    };
    group.pending = Some(works.iter().map(describe).collect());
}

/// The pairs of words in a work that may be its start and its number, which lie side by side.
///
/// Padding can hold anything, so the pair must follow the work's time-out in milliseconds. In newer releases an
/// extension of the time-out, which is mostly 0, lies between them.
fn issues_among(words: &[u64], lifetime: RangeInclusive<Time>) -> impl Iterator<Item = Issue> {
    let is_timeout = |word: u64| (100..1 << 33).contains(&word);
    words
        .array_windows()
        .filter_map(move |&[second_last, last, start, number]| {
            let follows_timeout = is_timeout(last) || (last == 0 && is_timeout(second_last));
            let start = start as Time;
            (follows_timeout && lifetime.contains(&start)).then_some(Issue { start, number })
        })
}

#[cfg(test)]
mod tests {
    use tracer_analysis::model::SECOND;

    use super::*;

    #[test]
    fn padding_is_not_taken_for_the_start_of_a_collective() {
        let early = (34 * SECOND) as u64;
        let padding = (4100 * SECOND) as u64;
        let start = (4600 * SECOND) as u64;
        let found = |words: &[u64]| issues_among(words, 4000 * SECOND..=5000 * SECOND).next();
        let issue = Issue {
            start: start as Time,
            number: 4,
        };

        assert_eq!(found(&[0, 0, padding, 1_800_000, start, 4]), Some(issue));
        assert_eq!(found(&[0, 0, padding, 1_800_000, 0, start, 4]), Some(issue));
        assert_eq!(found(&[0, 1_800_000, early, 0, 0, padding, 0]), None);
    }

    #[test]
    fn a_transfer_has_no_number_and_shows_whether_it_takes_one() {
        const ALL_REDUCE: u8 = 1;
        const SEND: u8 = 12;
        const COALESCED: u8 = 17;
        let read = |works: [(u8, u64); 2]| {
            let mut group = ProcessGroup {
                issued: 9,
                ..ProcessGroup::default()
            };
            let works = works.map(|(op_type, number)| Work {
                op_type: Some(op_type),
                number: Some(number),
                age: None,
            });
            set_pending(&mut group, &works);
            let sequences: Vec<_> = group.pending.unwrap().iter().map(|work| work.sequence).collect();
            (sequences, group.counts_transfers)
        };

        assert_eq!(
            read([(ALL_REDUCE, 9), (COALESCED, 9)]),
            (vec![Some(9), None], false)
        );
        assert_eq!(read([(ALL_REDUCE, 9), (SEND, 9)]), (vec![Some(9), None], false));
        assert_eq!(read([(ALL_REDUCE, 8), (SEND, 9)]), (vec![Some(8), None], true));
        assert_eq!(
            read([(UNKNOWN_TYPE, 8), (ALL_REDUCE, 9)]),
            (vec![None, Some(9)], true)
        );
    }
}
