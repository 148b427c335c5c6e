//! Pairs launches with kernels by their order on each stream, for MSPTI before CANN 9.
//!
//! When that MSPTI is loaded late, it gives most launches no record. Before CANN 8.3 it also gives kernels no
//! usable id. So a probe reports each task as the runtime announces it, with the hash of its kernel's name,
//! and we give tasks and kernels ids of our own.
//!
//! A stream runs its tasks in order, so a kernel belongs to the oldest waiting task. After a lost record, the
//! hashes put the pairing right again. A kernel that finds no task gets the id 0, and stays unlinked.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;
use tracer_analysis::model::event::{Api, Task, Work, WorkKind};
use tracer_analysis::model::{MILLISECOND, Time};

use super::launch::StreamId;

/// How many tasks are searched for a kernel while its stream is in sync.
const SHORT_SEARCH: usize = 8;
/// How many are searched otherwise.
const LONG_SEARCH: usize = 4096;
/// A stream is out of sync once this many kernels in a row have found no task.
const MAX_MISSES: usize = 8;
/// How many tasks of one stream are remembered, and how many collectives.
const MAX_REMEMBERED: usize = 1 << 18;
/// A kernel can seem to start this long before its launch.
const CLOCK_SLACK: Time = MILLISECOND;

/// Gives launches and device work matching ids, where MSPTI's own ids cannot join them.
#[derive(Default)]
pub struct OrderPairing {
    streams: HashMap<StreamId, StreamTasks>,
    /// From MSPTI's id of a collective, which is reliable, to ours.
    collective_ids: BTreeMap<u64, u64>,
    last_id: u64,
    /// Whether this CANN has shown that it hashes names as we do. Until then, order alone decides.
    hashes_agree: bool,
}

/// The tasks of one stream whose kernels have not come.
#[derive(Default)]
struct StreamTasks {
    waiting: VecDeque<NumberedTask>,
    is_in_sync: bool,
    /// How many kernels in a row have found no task.
    misses: usize,
}

struct NumberedTask {
    task: Task,
    id: u64,
}

/// The hash that CANN's `MsprofGetHashId` gives a name.
pub fn name_hash(name: &str) -> u64 {
    let hash_with = |prime: u32| {
        name.bytes().fold(0u32, |hash, byte| {
            hash.wrapping_mul(prime).wrapping_add(byte.into())
        })
    };
    u64::from(hash_with(29)) << 32 | u64::from(hash_with(131))
}

impl OrderPairing {
    /// Numbers a task, and returns the launch record that stands for it.
    pub fn launch_of(&mut self, task: Task) -> Api {
        self.last_id += 1;
        let id = self.last_id;
        let stream_id = StreamId {
            device: task.device,
            stream: task.stream,
        };
        let waiting = &mut self.streams.entry(stream_id).or_default().waiting;
        if waiting.len() == MAX_REMEMBERED {
            waiting.pop_front();
        }
        waiting.push_back(NumberedTask { task, id });
        Api {
            is_runtime: true,
            name: "Launch".into(),
            tid: task.tid,
            start: task.time,
            end: task.time,
            id,
        }
    }

    /// Gives a collective's host record our id. MSPTI's other host records are of no use, and give `None`.
    pub fn renumber_api(&mut self, record: Api) -> Option<Api> {
        if !record.is_collective() {
            return None;
        }
        let id = self.collective_id(record.id);
        Some(Api { id, ..record })
    }

    /// Gives work the id of its launch. The kernels of a stream must come in order.
    pub fn renumber_work(&mut self, work: Work) -> Work {
        let id = match work.kind {
            WorkKind::Collective(_) => self.collective_id(work.id),
            WorkKind::Kernel { .. } => self.take_task(&work).unwrap_or(0),
        };
        Work { id, ..work }
    }

    fn collective_id(&mut self, mspti_id: u64) -> u64 {
        if self.collective_ids.len() == MAX_REMEMBERED {
            self.collective_ids.pop_first();
        }
        *self.collective_ids.entry(mspti_id).or_insert_with(|| {
            self.last_id += 1;
            self.last_id
        })
    }

    /// Removes a kernel's task, and the older tasks, whose kernels were lost. Returns the task's id.
    fn take_task(&mut self, kernel: &Work) -> Option<u64> {
        let stream = self.streams.get_mut(&StreamId::of(kernel))?;
        let search_length = if stream.is_in_sync {
            SHORT_SEARCH
        } else {
            LONG_SEARCH
        };
        let is_earlier = |waiting: &NumberedTask| waiting.task.time <= kernel.start + CLOCK_SLACK;
        let hash = name_hash(&kernel.name);
        let by_name = stream
            .waiting
            .iter()
            .take(search_length)
            .take_while(|waiting| is_earlier(waiting))
            .position(|waiting| waiting.task.name_hash == hash);
        self.hashes_agree |= by_name.is_some();

        let can_use_name = self.hashes_agree && !kernel.name.is_empty();
        let takes_oldest = !can_use_name && stream.waiting.front().is_some_and(is_earlier);
        let Some(index) = by_name.or(takes_oldest.then_some(0)) else {
            stream.misses += 1;
            stream.is_in_sync &= stream.misses < MAX_MISSES;
            return None;
        };
        stream.misses = 0;
        stream.is_in_sync = true;
        let own_task = stream.waiting.drain(..=index).next_back()?;
        Some(own_task.id)
    }
}
