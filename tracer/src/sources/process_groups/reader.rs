//! Finds the process groups that threads' stacks point to, and reads each of them.

use std::collections::BTreeSet;

use tracer_analysis::model::process_group::ProcessGroup;
use tracer_analysis::model::{MILLISECOND, Time};

use super::classes::{GLOO, GroupClass, op_type_offset};
use super::gloo_workers::GlooWorkers;
use super::objects::{Heap, RemoteObject, STRING_BYTES};
use super::status::GroupStatus;
use super::work::{WorkListReader, set_pending};
use crate::target::{Bytes, Maps, Memory, Process};

/// The unit of a process's start time.
const TICK: Time = 10 * MILLISECOND;
/// How much of a watchdog is searched for the pointer to its group.
const WATCHDOG_BYTES: usize = 64;
/// How much of a group is read beyond its count of collectives.
const GROUP_TAIL_BYTES: usize = 512;
/// Where a group's name may be, depending on the release.
const NAME_OFFSETS: [usize; 3] = [32, 40, 48];
const MAX_GROUP_SIZE: i32 = 1 << 20;
/// The descriptions that torch gives to a group that the user has not described.
const DEFAULT_DESCRIPTIONS: [&str; 3] = ["", "undefined", "default_pg"];

/// The reader of one process's process groups.
pub struct ProcessGroupReader<'a> {
    heap: Heap<'a>,
    classes: Vec<GroupClass>,
    op_type_offset: Option<usize>,
    process_start: Time,
}

/// The fields of torch's `Backend`, the base class of every group.
struct BaseFields {
    rank: u32,
    size: u32,
    name: String,
    description: Option<String>,
}

impl<'a> ProcessGroupReader<'a> {
    pub fn of(process: &Process, maps: &'a Maps) -> Self {
        let memory = Memory::of(process);
        Self {
            heap: Heap { memory, maps },
            classes: GroupClass::all(maps, memory),
            op_type_offset: op_type_offset(maps),
            process_start: process.start_time() as Time * TICK,
        }
    }

    /// The groups that these stacks lead to, and the default group, in the order of their names.
    pub fn read<'s>(&self, stacks: impl Iterator<Item = &'s Bytes>) -> Vec<ProcessGroup> {
        let mut addresses: BTreeSet<u64> = stacks
            .flat_map(|stack| stack.words().map(|(_, word)| word))
            .collect();
        // A thread's stack may point only to the group's watchdog, which points to the group.
        let watchdogs: Vec<RemoteObject> = addresses
            .iter()
            .filter_map(|address| self.watchdog_at(*address))
            .collect();
        for watchdog in watchdogs {
            addresses.extend(watchdog.bytes.words().map(|(_, word)| word));
        }
        addresses.extend(self.classes.iter().filter_map(|class| class.default_group));

        let mut groups: Vec<ProcessGroup> = addresses
            .into_iter()
            .filter_map(|address| self.group_at(address))
            .collect();
        // Most names are numbers, so the shorter comes first.
        groups.sort_by_key(|group| {
            (
                group.name.as_ref().map(String::len),
                group.name.clone(),
                group.backend.clone(),
            )
        });
        groups
    }

    fn watchdog_at(&self, address: u64) -> Option<RemoteObject> {
        let object = self.heap.object(address, WATCHDOG_BYTES)?;
        let table = object.bytes.word(0)?;
        let is_watchdog = self
            .classes
            .iter()
            .any(|class| class.watchdog_table == Some(table));
        is_watchdog.then_some(object)
    }

    fn group_at(&self, address: u64) -> Option<ProcessGroup> {
        let table = self.heap.object(address, 8)?.bytes.word(0)?;
        let class = self.classes.iter().find(|class| class.table == table)?;
        let object = self
            .heap
            .object(address, class.sequence_offset + GROUP_TAIL_BYTES)?;
        let mut group = ProcessGroup {
            backend: class.backend.into(),
            issued: object.bytes.word(class.sequence_offset)?,
            ..ProcessGroup::default()
        };

        if let Some(base) = NAME_OFFSETS
            .into_iter()
            .find_map(|offset| self.base_fields(&object, offset))
        {
            group.rank = Some(base.rank);
            group.size = Some(base.size);
            group.name = Some(base.name).filter(|name| !name.is_empty());
            group.description = base
                .description
                .filter(|text| !DEFAULT_DESCRIPTIONS.contains(&text.as_str()));
        }
        if group.name.is_none() && class.default_group == Some(address) {
            group.name = Some("0".into());
        }
        if let Some(status) = GroupStatus::find(self.heap, &object, group.issued) {
            status.apply_to(&mut group);
        }
        if class.backend == GLOO
            && let Some(workers) = GlooWorkers::read(self.heap, &object, class.sequence_offset)
        {
            workers.drop_finished(&mut group);
        }
        if let Some(works) = self
            .work_list_reader(class)
            .and_then(|reader| reader.read(&object))
        {
            set_pending(&mut group, &works);
        }
        Some(group)
    }

    /// The base class has the rank, the size and a level of debugging, then the name, and then the description.
    fn base_fields(&self, group: &RemoteObject, name_offset: usize) -> Option<BaseFields> {
        let name = self.heap.string(group, name_offset)?;
        let rank = group.bytes.int(name_offset - 16)?;
        let size = group.bytes.int(name_offset - 12)?;
        if !(0..size).contains(&rank) || size >= MAX_GROUP_SIZE {
            return None;
        }
        Some(BaseFields {
            rank: rank as u32,
            size: size as u32,
            name,
            description: self.heap.string(group, name_offset + STRING_BYTES),
        })
    }

    fn work_list_reader(&self, class: &GroupClass) -> Option<WorkListReader<'a>> {
        Some(WorkListReader {
            heap: self.heap,
            work_table: class.work_table?,
            op_type_offset: self.op_type_offset?,
            process_start: self.process_start,
        })
    }
}
