//! A step's kernels and collectives, named as the vendor would have named them.

use foldhash::{HashMap, HashSet};

use crate::align::CollectiveKind;
use crate::formats::ascend::names::{self, CollectiveName};
use crate::formats::ascend::schema::NO_NUMBER;
use crate::model::{Category, Name, Slice, StepData, Track, kernels, key, vocabulary};

/// A collective with no sequence number gets its step's number times this, plus its position in the step.
const INDICES_PER_STEP: i64 = 100_000;
/// Coalesced collectives share a sequence number, so all but the first are numbered from here, beyond any of those.
const FIRST_COALESCED_INDEX: i64 = 1_000_000_000;

/// A kernel or a collective.
pub struct Work<'a> {
    pub slice: &'a Slice,
    /// The index among the step's slices.
    pub slice_index: usize,
    /// The name in the vendor's files.
    pub name: Name,
    /// The hash of a collective's communicator. It is `None` for a kernel.
    pub group_hash: Option<u64>,
}

/// Gives each collective of a step the index that stands in its name.
///
/// The vendor's tools match collectives across ranks by name. So the index is the framework's sequence number, or else
/// is made of the step and the position in it. It is never a count from the attach.
#[derive(Default)]
struct CollectiveIndices<'a> {
    counts: HashMap<&'a Name, i64>,
    used_sequences: HashSet<(&'a Name, i64)>,
}

/// The work of a step, in order of start.
pub fn work_of(step: &StepData, step_number: i64) -> Vec<Work<'_>> {
    let mut all_work: Vec<Work> = step
        .slices
        .iter()
        .enumerate()
        .filter(|(_, slice)| slice.category.is_work())
        .map(|(slice_index, slice)| Work {
            slice,
            slice_index,
            name: slice.name.clone(),
            group_hash: None,
        })
        .collect();
    all_work.sort_by_key(|work| work.slice.start);

    let mut indices = CollectiveIndices::default();
    for work in &mut all_work {
        let slice = work.slice;
        if slice.category == Category::Collective
            && let Track::Communicator(communicator) = &slice.track
        {
            let hash = names::group_hash(communicator);
            let index = indices.next(slice, communicator, step_number);
            work.group_hash = Some(hash);
            if CollectiveName::parse(&slice.name).is_none() {
                let operation = slice.operation();
                work.name = format!("hcom_{operation}__{:03}_{index}_1", hash % 1000).into();
            }
        }
    }
    all_work
}

impl<'a> CollectiveIndices<'a> {
    fn next(&mut self, collective: &Slice, communicator: &'a Name, step_number: i64) -> i64 {
        let count = self.counts.entry(communicator).or_default();
        *count += 1;
        let by_position = step_number
            .saturating_mul(INDICES_PER_STEP)
            .saturating_add(*count);
        let involves_all = CollectiveKind::of(collective.operation()).involves_all();
        match collective.number(key::SEQUENCE).filter(|_| involves_all) {
            Some(sequence) if self.used_sequences.insert((communicator, sequence)) => sequence,
            Some(_) => by_position.saturating_add(FIRST_COALESCED_INDEX),
            None => by_position,
        }
    }
}

impl Work<'_> {
    /// The type of operator, such as `MatMul` or `hcom_allReduce_`.
    pub fn op_type(&self) -> String {
        match self.group_hash {
            Some(_) => format!("hcom_{}_", vocabulary::operation(&self.name)),
            None => kernels::op_type(self.slice).into(),
        }
    }

    /// The core that ran it. It is empty if that is not known.
    pub fn core(&self) -> &str {
        if self.slice.is_computing() || self.slice.is_fused() {
            self.kernel_core()
        } else {
            "COMMUNICATION"
        }
    }

    /// The core of the kernel's type, also for a kernel that carries out a collective.
    pub fn kernel_core(&self) -> &str {
        self.slice
            .text(key::KERNEL_TYPE)
            .map_or("", |kernel_type| names::core(kernel_type))
    }

    pub fn stream(&self) -> Option<u32> {
        match self.slice.track {
            Track::Stream { id, .. } if id != NO_NUMBER => Some(id),
            _ => None,
        }
    }
}
