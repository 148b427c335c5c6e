//! Pairs launches with kernels by their order on each stream, for MSPTI before CANN 9.
//!
//! Loaded late, that MSPTI gives most launches no record and, before 8.3, kernels no usable id. So a probe reports
//! each task as the runtime announces it, with the hash of its kernel's name. A stream runs its tasks in order, and
//! the hashes put the pairing right again after a lost record. Both sides are then given ids of our own.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;
use tracer_analysis::model::event::{Api, Task, Work, WorkKind};
use tracer_analysis::model::{MILLISECOND, Time};

/// How many tasks a kernel may skip without several kernels in a row having failed to match.
const SHORT_SKIP: usize = 8;
const CAPACITY: usize = 1 << 18;
/// A kernel can seem to start this long before its launch.
const CLOCK_SLACK: Time = MILLISECOND;

#[derive(Default)]
pub struct Order {
    streams: HashMap<(u32, u32), Stream>,
    /// From MSPTI's id of a collective, which is sound, to ours.
    collectives: BTreeMap<u64, u64>,
    last_id: u64,
    /// Whether this CANN has shown that it hashes names as we do. Until then, order alone decides.
    hashes_agree: bool,
}

#[derive(Default)]
struct Stream {
    waiting: VecDeque<(Task, u64)>,
    is_in_step: bool,
    misses: usize,
}

/// CANN's `MsprofGetHashId`.
pub fn name_hash(name: &str) -> u64 {
    let fold = |prime: u32| {
        name.bytes().fold(0u32, |hash, byte| {
            hash.wrapping_mul(prime).wrapping_add(byte.into())
        })
    };
    u64::from(fold(29)) << 32 | u64::from(fold(131))
}

impl Order {
    /// The launch that a task stands for.
    pub fn launch_of(&mut self, task: Task) -> Api {
        self.last_id += 1;
        let waiting = &mut self
            .streams
            .entry((task.device, task.stream))
            .or_default()
            .waiting;
        if waiting.len() == CAPACITY {
            waiting.pop_front();
        }
        waiting.push_back((task, self.last_id));
        Api {
            is_runtime: true,
            name: "Launch".into(),
            tid: task.tid,
            start: task.time,
            end: task.time,
            id: self.last_id,
        }
    }

    /// Of MSPTI's host records only those of collectives are of use.
    pub fn renumber_api(&mut self, record: Api) -> Option<Api> {
        record.is_collective().then(|| Api {
            id: self.collective_id(record.id),
            ..record
        })
    }

    /// A stream's kernels must come in order. One that finds no task gets the id 0.
    pub fn renumber_work(&mut self, work: Work) -> Work {
        let id = match work.kind {
            WorkKind::Collective { .. } => self.collective_id(work.id),
            WorkKind::Kernel { .. } => self.take_task(&work).unwrap_or(0),
        };
        Work { id, ..work }
    }

    fn collective_id(&mut self, theirs: u64) -> u64 {
        if self.collectives.len() == CAPACITY {
            self.collectives.pop_first();
        }
        *self.collectives.entry(theirs).or_insert_with(|| {
            self.last_id += 1;
            self.last_id
        })
    }

    fn take_task(&mut self, kernel: &Work) -> Option<u64> {
        let stream = self.streams.get_mut(&(kernel.device, kernel.stream))?;
        let reach = if stream.is_in_step { SHORT_SKIP } else { 4096 };
        let mut earlier = stream
            .waiting
            .iter()
            .take(reach)
            .take_while(|(task, _)| task.time <= kernel.start + CLOCK_SLACK);
        let (hash, has_earlier) = (name_hash(&kernel.name), earlier.clone().next().is_some());
        let by_name = earlier.position(|(task, _)| task.name_hash == hash);
        self.hashes_agree |= by_name.is_some();
        let position =
            by_name.or((has_earlier && (!self.hashes_agree || kernel.name.is_empty())).then_some(0));

        stream.misses = if position.is_some() { 0 } else { stream.misses + 1 };
        stream.is_in_step = position.is_some() || (stream.is_in_step && stream.misses < SHORT_SKIP);
        stream.waiting.drain(..=position?).next_back().map(|(_, id)| id)
    }
}
