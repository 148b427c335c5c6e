//! torch's process groups, read from the job's memory: which collectives each has issued, and which are unfinished.
//!
//! Nothing lists the groups, but each has a thread of its own, on whose stack is a pointer to it. No offset is taken
//! from a version number: a member is found by the code of its getter, or by a shape that nothing else has.

use std::ops::RangeInclusive;

use nix::time::ClockId;
use tracer_analysis::model::process_group::{BATCH, PendingWork, ProcessGroup};
use tracer_analysis::model::{MILLISECOND, Time};

use crate::os::clock;
use crate::plan::getter_offset;
use crate::target::{Bytes, MappedFile, Maps, Memory, Process};

/// The name, the library and the mangled class.
const BACKENDS: [(&str, &str, &str); 2] = [
    ("hccl", "libtorch_npu.so", "8c10d_npu16ProcessGroupHCCL"),
    ("gloo", "libtorch_cpu.so", "4c10d16ProcessGroupGloo"),
];
/// torch's `OpType`.
const OPERATIONS: [&str; 18] = [
    "broadcast",
    "all_reduce",
    "all_reduce",
    "reduce",
    "all_gather",
    "all_gather",
    "all_gather",
    "gather",
    "scatter",
    "reduce_scatter",
    "all_to_all",
    "all_to_all",
    "send",
    "recv",
    "recv",
    "barrier",
    "reduce_scatter",
    BATCH,
];
const UNKNOWN_TYPE: u8 = 100;
const MAX_PENDING: usize = 4096;
const LARGEST_OFFSET: usize = 8192;
/// The unit of a process's start time.
const TICK: Time = 10 * MILLISECOND;

/// An entry of the watchdog's list.
struct Work {
    kind: Option<u8>,
    /// The group's number when it was issued.
    number: Option<u64>,
    age: Option<Time>,
}

impl Work {
    fn operation(&self) -> Option<&'static str> {
        self.kind.and_then(|kind| {
            if kind == UNKNOWN_TYPE {
                Some(BATCH)
            } else {
                OPERATIONS.get(usize::from(kind)).copied()
            }
        })
    }

    fn is_transfer(&self) -> bool {
        matches!(self.operation(), Some("send" | "recv" | BATCH))
    }
}

fn take_pending(group: &mut ProcessGroup, works: &[Work]) {
    // torch_npu 2.1 numbers sends and receives too.
    let is_numbered_transfer = |[before, work]: &[Work; 2]| {
        work.is_transfer()
            && before
                .number
                .zip(work.number)
                .is_some_and(|(before, own)| own > before)
    };
    group.counts_transfers |= works.iter().any(|it| it.kind == Some(UNKNOWN_TYPE))
        || works.array_windows().any(is_numbered_transfer);
    let describe = |work: &Work| PendingWork {
        sequence: work
            .number
            .filter(|it| !work.is_transfer() && *it <= group.issued),
        operation: work.operation().map(Into::into),
        age: work.age,
    };
    group.pending = Some(works.iter().map(describe).collect());
}

/// Addresses of virtual tables are as an object holds them.
struct Class {
    backend: &'static str,
    table: u64,
    watchdog_table: Option<u64>,
    work_table: Option<u64>,
    default_group: Option<u64>,
    sequence: usize,
}

pub struct ProcessGroupReader<'a> {
    memory: Memory,
    maps: &'a Maps,
    classes: Vec<Class>,
    /// In a piece of work.
    operation: Option<usize>,
    process_start: Time,
}

fn member(file: &MappedFile, getter: &str) -> Option<usize> {
    let elf = file.elf().ok()?;
    getter_offset(&elf.code(elf.functions(&[getter]).ok()?[0].first()?)?).filter(|it| *it < LARGEST_OFFSET)
}

impl<'a> ProcessGroupReader<'a> {
    pub fn of(process: &Process, maps: &'a Maps) -> Self {
        let memory = Memory::of(process);
        let class = |(backend, library, class): (&'static str, &str, &str)| {
            let file = maps.find(library)?;
            let elf = file.elf().ok()?;
            let table = |inner: &str| Some(file.export_address(&elf, &format!("_ZTVN{class}{inner}E"))? + 16);
            Some(Class {
                backend,
                sequence: member(file, &format!("_ZN{class}25getSequenceNumberForGroupEv"))?,
                table: table("")?,
                watchdog_table: table("8Watchdog"),
                work_table: table("8WorkHCCL"),
                default_group: file
                    .export_address(&elf, &format!("_ZN{class}7global_E"))
                    .and_then(|it| memory.word(it, 0)),
            })
        };
        let operation = maps
            .find("libtorch_cpu.so")
            .and_then(|it| member(it, "_ZNK4c10d4Work14retrieveOpTypeEv"));
        let classes = BACKENDS.into_iter().filter_map(class).collect();
        Self {
            memory,
            maps,
            classes,
            operation,
            process_start: process.start_time() as Time * TICK,
        }
    }

    /// Follows a word that may be anything. A file's or a device's pages are never touched.
    fn object(&self, address: u64, length: usize) -> Option<Bytes> {
        self.maps
            .mapping_at(address)
            .filter(|it| !it.is_file() && address.is_multiple_of(8))?;
        Some(self.memory.up_to(address, length))
    }

    fn class_at(&self, address: u64) -> Option<&Class> {
        let table = self.object(address, 8)?.word(0)?;
        self.classes.iter().find(|class| class.table == table)
    }

    /// Those that these stacks lead to, in the order of their names.
    pub fn read<'s>(&self, stacks: impl Iterator<Item = &'s Bytes>) -> Vec<ProcessGroup> {
        let mut addresses: Vec<u64> = stacks
            .flat_map(|stack| stack.words().map(|(_, word)| word))
            .collect();
        addresses.sort_unstable();
        addresses.dedup();
        let is_watchdog = |it: &Bytes| {
            self.classes
                .iter()
                .any(|class| class.watchdog_table == it.word(0))
        };
        let watchdogs = addresses
            .iter()
            .filter_map(|it| self.object(*it, 64))
            .filter(|it| !it.0.is_empty() && is_watchdog(it));
        let watched: Vec<u64> = watchdogs
            .flat_map(|it| it.words().map(|(_, word)| word).collect::<Vec<_>>())
            .collect();
        addresses.extend(
            watched
                .into_iter()
                .chain(self.classes.iter().filter_map(|class| class.default_group)),
        );
        addresses.sort_unstable();
        addresses.dedup();
        let mut groups: Vec<ProcessGroup> = addresses
            .into_iter()
            .filter_map(|it| self.group(it, self.class_at(it)?))
            .collect();
        groups.sort_by_key(|it| {
            (
                it.name.as_ref().map(String::len),
                it.name.clone(),
                it.backend.clone(),
            )
        });
        groups
    }

    fn group(&self, address: u64, class: &Class) -> Option<ProcessGroup> {
        let object = self.object(address, class.sequence + 512)?;
        let issued = object.word(class.sequence)?;
        // The base class has the rank, the size and a level of debugging, and then the name.
        let size_before = |at: usize| {
            let (rank, size) = (object.int(at - 16)?, object.int(at - 12)?);
            ((0..size).contains(&rank) && size < 1 << 20).then_some((rank as u32, size as u32))
        };
        let named = (32..=48)
            .step_by(8)
            .find_map(|at| Some((self.text(address, &object, at)?, (at, size_before(at)?))));
        let (name, place) = named.unzip();
        let (rank, size) = place.map(|it| it.1).unzip();
        let description = place.and_then(|it| self.text(address, &object, it.0 + 32));
        let description = description.filter(|it| !["", "undefined", "default_pg"].contains(&it.as_str()));
        let name = name
            .filter(|it| !it.is_empty())
            .or((class.default_group == Some(address)).then(|| "0".into()));
        let mut group = ProcessGroup {
            backend: class.backend.into(),
            name,
            description,
            size,
            rank,
            issued,
            ..ProcessGroup::default()
        };
        self.read_status(&object, &mut group);
        if let Some(works) = self.pending_work(address, &object, class) {
            take_pending(&mut group, &works);
        }
        Some(group)
    }

    /// A `std::string` at an offset in an object. A short one holds its own characters.
    fn text(&self, address: u64, object: &Bytes, at: usize) -> Option<String> {
        let (data, length) = (
            object.word(at)?,
            object.word(at + 8).filter(|it| *it < 256)? as usize,
        );
        (data == address + at as u64 + 16 || object.word(at + 16)? >= length.max(16) as u64).then_some(())?;
        let bytes = self.object(data, length + 1)?.0;
        let text = bytes
            .strip_suffix(b"\0")
            .filter(|it| it.len() == length && it.iter().all(u8::is_ascii_graphic))?;
        String::from_utf8(text.into()).ok()
    }

    /// `ProcessGroupStatus` is behind a shared pointer: the numbers last enqueued, started and completed, the three
    /// operations' names, and then sizes.
    fn read_status(&self, object: &Bytes, group: &mut ProcessGroup) -> Option<()> {
        let is_shared =
            |(at, word): &(usize, u64)| object.word(at + 8).is_some_and(|it| it.wrapping_add(16) == *word);
        let (enqueued, completed, [name, completed_name], elements) =
            object.words().filter(is_shared).find_map(|(_, address)| {
                let status = self.object(address, 128)?;
                let names = [self.text(address, &status, 24)?, self.text(address, &status, 88)?];
                let [enqueued, completed] = [0, 16].map(|at| status.word(at).map(|it| it as i64));
                Some((
                    enqueued.filter(|it| (0..=group.issued as i64).contains(it))?,
                    completed?,
                    names,
                    status.word(120)?,
                ))
            })?;
        group.counts_transfers = name == "UNKNOWN" || completed_name == "UNKNOWN";
        let name = operation_named(&name);
        let pending = |sequence: i64| PendingWork {
            sequence: Some(sequence as u64),
            operation: Some(name.clone()).filter(|_| sequence == enqueued),
            age: None,
        };
        group.pending = Some(
            (completed.max(0) + 1..=enqueued)
                .take(MAX_PENDING)
                .map(pending)
                .collect(),
        );
        (group.last_operation, group.last_elements) = (Some(name), Some(elements));
        Some(())
    }

    /// The watchdog's `std::list` of unfinished work says more: every operation, sends too, and since when.
    fn pending_work(&self, address: u64, object: &Bytes, class: &Class) -> Option<Vec<Work>> {
        const WORK: usize = 16;
        let (table, operation) = (class.work_table?, self.operation?);
        let node = |at: u64| {
            self.object(at, WORK + operation + 512)
                .filter(|it| it.word(WORK) == Some(table))
        };
        let is_first = |(at, word): &(usize, u64)| {
            node(*word).is_some_and(|it| it.word(8) == Some(address + *at as u64))
        };
        let first = node(object.words().find(is_first)?.1);
        let now = clock::read(ClockId::CLOCK_MONOTONIC);
        let describe = |node: Bytes| {
            let words: Vec<u64> = node
                .words()
                .filter(|(at, _)| *at > WORK + operation)
                .map(|it| it.1)
                .collect();
            let issue = issues_among(&words, self.process_start..=now)
                .find(|(start, _)| self.maps.mapping_at(*start as u64).is_none());
            Work {
                kind: node.0.get(WORK + operation).copied(),
                number: issue.map(|(_, number)| number),
                age: issue.map(|(start, _)| now - start),
            }
        };
        let nodes = std::iter::successors(first, |it| node(it.word(0)?));
        Some(nodes.take(MAX_PENDING).map(describe).collect())
    }
}

/// The words of a piece of work that may be its start and its number, which lie side by side. Padding holds anything,
/// so they must follow its time-out in milliseconds, which newer releases follow with an extension that is mostly 0.
fn issues_among(words: &[u64], lifetime: RangeInclusive<Time>) -> impl Iterator<Item = (Time, u64)> {
    let is_timeout = |word: u64| (100..1 << 33).contains(&word);
    let after_timeout = words
        .windows(4)
        .filter(move |it| is_timeout(it[1]) || (it[1] == 0 && is_timeout(it[0])));
    after_timeout
        .map(|it| (it[2] as Time, it[3]))
        .filter(move |(start, _)| lifetime.contains(start))
}

/// From such as `_ALLGATHER_BASE`, to the name of Python's function.
fn operation_named(name: &str) -> String {
    if matches!(name, "UNKNOWN" | "COALESCED") {
        return BATCH.into();
    }
    let name = name
        .to_ascii_lowercase()
        .replace("_base", "")
        .replace("_coalesced", "");
    let name = name.trim_start_matches('_');
    OPERATIONS
        .iter()
        .find(|it| it.replace('_', "") == name)
        .map_or(name, |it| it)
        .into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use tracer_analysis::model::SECOND;

    #[test]
    fn padding_is_not_taken_for_the_start_of_a_collective() {
        let [early, padding, start] = [34, 4100, 4600].map(|it| (it * SECOND) as u64);
        let found = |words: &[u64]| issues_among(words, 4000 * SECOND..=5000 * SECOND).next();

        assert_eq!(
            found(&[0, 0, padding, 1_800_000, start, 4]),
            Some((start as Time, 4))
        );
        assert_eq!(
            found(&[0, 0, padding, 1_800_000, 0, start, 4]),
            Some((start as Time, 4))
        );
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
            take_pending(
                &mut group,
                &works.map(|(kind, number)| Work {
                    kind: Some(kind),
                    number: Some(number),
                    age: None,
                }),
            );
            (
                group
                    .pending
                    .unwrap()
                    .iter()
                    .map(|it| it.sequence)
                    .collect::<Vec<_>>(),
                group.counts_transfers,
            )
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
