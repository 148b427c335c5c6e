//! torch's process groups, read from the job's memory: which collectives each has issued, and which are unfinished.
//!
//! Nothing lists the groups, but each has a thread of its own, on whose stack is a pointer to it. No offset is taken
//! from a version number: a member is found by the code of its getter, or by a shape that nothing else has.

use std::ops::RangeInclusive;

use nix::time::ClockId;
use serde::{Deserialize, Serialize};

use super::clock;
use crate::plan::getter_offset;
use crate::target::{Bytes, MappedFile, Maps, Memory, Process};
use crate::timeline::{MILLISECOND, Time};

/// The name, the library and the mangled class.
const BACKENDS: [(&str, &str, &str); 2] = [
    ("hccl", "libtorch_npu.so", "8c10d_npu16ProcessGroupHCCL"),
    ("gloo", "libtorch_cpu.so", "4c10d16ProcessGroupGloo"),
];
/// torch's `OpType`.
const OPERATIONS: [&str; 16] = [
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
];
const MOST_PENDING: usize = 4096;
const LARGEST_OFFSET: usize = 8192;
/// The unit of a process's start time.
const TICK: Time = 10 * MILLISECOND;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Group {
    pub backend: String,
    /// The same on all its ranks. Before torch 2.3 only the default group has one.
    pub name: Option<String>,
    /// What the job made it for, such as `PIPELINE_MODEL_PARALLEL_GROUP`.
    pub description: Option<String>,
    pub size: Option<u32>,
    /// This process's, in it.
    pub rank: Option<u32>,
    /// The sequence number of the last collective that was issued.
    pub issued: u64,
    pub last_operation: Option<String>,
    pub last_elements: Option<u64>,
    /// What the device has not finished, the oldest first. `None` where the group does not watch for that.
    pub pending: Option<Vec<Pending>>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Pending {
    /// `None` for a send or a receive, which has no number of its own.
    pub sequence: Option<u64>,
    pub operation: Option<String>,
    /// Since it was issued.
    #[serde(rename = "age_ns")]
    pub age: Option<Time>,
}

impl Group {
    pub fn title(&self) -> String {
        let description = self.description.as_ref().map(|it| format!(" ({it})")).unwrap_or_default();
        format!("group {}{description}", self.name.as_deref().unwrap_or("with no name"))
    }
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

pub struct Groups<'a> {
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

impl<'a> Groups<'a> {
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
        let operation =
            maps.find("libtorch_cpu.so").and_then(|it| member(it, "_ZNK4c10d4Work14retrieveOpTypeEv"));
        let classes = BACKENDS.into_iter().filter_map(class).collect();
        Self { memory, maps, classes, operation, process_start: process.start_time() as Time * TICK }
    }

    /// Follows a word that may be anything. A file's or a device's pages are never touched.
    fn object(&self, address: u64, length: usize) -> Option<Bytes> {
        self.maps.mapping_at(address).filter(|it| !it.is_file() && address.is_multiple_of(8))?;
        Some(self.memory.up_to(address, length))
    }

    fn class_at(&self, address: u64) -> Option<&Class> {
        let table = self.object(address, 8)?.word(0)?;
        self.classes.iter().find(|class| class.table == table)
    }

    /// Those that these stacks lead to, in the order of their names.
    pub fn read<'s>(&self, stacks: impl Iterator<Item = &'s Bytes>) -> Vec<Group> {
        let mut addresses: Vec<u64> = stacks.flat_map(|stack| stack.words().map(|(_, word)| word)).collect();
        addresses.sort_unstable();
        addresses.dedup();
        let is_watchdog = |it: &Bytes| self.classes.iter().any(|class| class.watchdog_table == it.word(0));
        let watchdogs = addresses
            .iter()
            .filter_map(|it| self.object(*it, 64))
            .filter(|it| !it.0.is_empty() && is_watchdog(it));
        let watched: Vec<u64> =
            watchdogs.flat_map(|it| it.words().map(|(_, word)| word).collect::<Vec<_>>()).collect();
        addresses
            .extend(watched.into_iter().chain(self.classes.iter().filter_map(|class| class.default_group)));
        addresses.sort_unstable();
        addresses.dedup();
        let mut groups: Vec<Group> =
            addresses.into_iter().filter_map(|it| self.group(it, self.class_at(it)?)).collect();
        groups.sort_by_key(|it| (it.name.as_ref().map(String::len), it.name.clone(), it.backend.clone()));
        groups
    }

    fn group(&self, address: u64, class: &Class) -> Option<Group> {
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
        let name =
            name.filter(|it| !it.is_empty()).or((class.default_group == Some(address)).then(|| "0".into()));
        let mut group = Group {
            backend: class.backend.into(),
            name,
            description,
            size,
            rank,
            issued,
            ..Group::default()
        };
        self.read_status(&object, &mut group);
        if let Some(pending) = self.pending_work(address, &object, class, issued) {
            group.pending = Some(pending);
        }
        Some(group)
    }

    /// A `std::string` at an offset in an object. A short one holds its own characters.
    fn text(&self, address: u64, object: &Bytes, at: usize) -> Option<String> {
        let (data, length) = (object.word(at)?, object.word(at + 8).filter(|it| *it < 256)? as usize);
        (data == address + at as u64 + 16 || object.word(at + 16)? >= length.max(16) as u64).then_some(())?;
        let bytes = self.object(data, length + 1)?.0;
        let text = bytes
            .strip_suffix(b"\0")
            .filter(|it| it.len() == length && it.iter().all(u8::is_ascii_graphic))?;
        String::from_utf8(text.into()).ok()
    }

    /// `ProcessGroupStatus` is behind a shared pointer: the numbers last enqueued, started and completed, the three
    /// operations' names, and then sizes.
    fn read_status(&self, object: &Bytes, group: &mut Group) -> Option<()> {
        let is_shared =
            |(at, word): &(usize, u64)| object.word(at + 8).is_some_and(|it| it.wrapping_add(16) == *word);
        let (enqueued, completed, name, elements) =
            object.words().filter(is_shared).find_map(|(_, address)| {
                let status = self.object(address, 128)?;
                let name = self.text(address, &status, 88).and(self.text(address, &status, 24))?;
                let [enqueued, completed] = [0, 16].map(|at| status.word(at).map(|it| it as i64));
                Some((
                    enqueued.filter(|it| (0..=group.issued as i64).contains(it))?,
                    completed?,
                    name,
                    status.word(120)?,
                ))
            })?;
        let name = operation_named(&name);
        let pending = |sequence: i64| Pending {
            sequence: Some(sequence as u64),
            operation: Some(name.clone()).filter(|_| sequence == enqueued),
            age: None,
        };
        group.pending = Some((completed.max(0) + 1..=enqueued).take(MOST_PENDING).map(pending).collect());
        (group.last_operation, group.last_elements) = (Some(name), Some(elements));
        Some(())
    }

    /// The watchdog's `std::list` of unfinished work says more: every operation, sends too, and since when.
    fn pending_work(&self, address: u64, object: &Bytes, class: &Class, issued: u64) -> Option<Vec<Pending>> {
        const WORK: usize = 16;
        let (table, operation) = (class.work_table?, self.operation?);
        let node =
            |at: u64| self.object(at, WORK + operation + 512).filter(|it| it.word(WORK) == Some(table));
        let is_first = |(at, word): &(usize, u64)| {
            node(*word).is_some_and(|it| it.word(8) == Some(address + *at as u64))
        };
        let first = node(object.words().find(is_first)?.1);
        let now = clock::read(ClockId::CLOCK_MONOTONIC);
        let describe = |node: Bytes| {
            let words: Vec<u64> =
                node.words().filter(|(at, _)| *at > WORK + operation).map(|it| it.1).collect();
            let started = start_among(&words, self.process_start..=now)
                .find(|it| self.maps.mapping_at(*it as u64).is_none());
            let name = node.0.get(WORK + operation).and_then(|it| OPERATIONS.get(usize::from(*it)));
            Pending {
                sequence: None,
                operation: name.map(|it| it.to_string()),
                age: started.map(|it| now - it),
            }
        };
        let nodes = std::iter::successors(first, |it| node(it.word(0)?));
        let mut pending: Vec<Pending> = nodes.take(MOST_PENDING).map(describe).collect();
        let is_numbered = |it: &&mut Pending| !matches!(it.operation.as_deref(), Some("send" | "recv"));
        pending
            .iter_mut()
            .rev()
            .filter(is_numbered)
            .zip((1..=issued).rev())
            .for_each(|(it, number)| it.sequence = Some(number));
        Some(pending)
    }
}

/// The words of a piece of work that may be its start. Padding holds anything, so they must follow its time-out in
/// milliseconds, which newer releases follow with an extension that is mostly 0.
fn start_among(words: &[u64], lifetime: RangeInclusive<Time>) -> impl Iterator<Item = Time> {
    let is_timeout = |word: u64| (100..1 << 33).contains(&word);
    let after_timeout =
        words.windows(3).filter(move |it| is_timeout(it[1]) || (it[1] == 0 && is_timeout(it[0])));
    after_timeout.map(|it| it[2] as Time).filter(move |it| lifetime.contains(it))
}

/// From such as `_ALLGATHER_BASE`, to the name of Python's function.
fn operation_named(name: &str) -> String {
    let name = name.to_ascii_lowercase().replace("_base", "").replace("_coalesced", "");
    let name = name.trim_start_matches('_');
    OPERATIONS.iter().find(|it| it.replace('_', "") == name).map_or(name, |it| it).into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::timeline::SECOND;

    #[test]
    fn padding_is_not_taken_for_the_start_of_a_collective() {
        let [early, padding, start] = [34, 4100, 4600].map(|it| (it * SECOND) as u64);
        let found =
            |words: &[u64]| start_among(words, 4000 * SECOND..=5000 * SECOND).next().map(|it| it as u64);

        assert_eq!(found(&[0, 0, padding, 1_800_000, start, 4]), Some(start));
        assert_eq!(found(&[0, 0, padding, 1_800_000, 0, start, 4]), Some(start));
        assert_eq!(found(&[0, 1_800_000, early, 0, 0, padding]), None);
    }
}
