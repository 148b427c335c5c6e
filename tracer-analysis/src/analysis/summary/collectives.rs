//! What is kept of a rank's collectives, to compare them with those of the other ranks.

use std::collections::BTreeMap;
use std::io;
use std::ops::{Deref, Range};
use std::sync::Arc;

use borsh::{BorshDeserialize, BorshSerialize};
use foldhash::{HashMap, HashSet};

use crate::align::{CollectiveId, CollectiveKind, collectives_in};
use crate::analysis::statistics::{CountAndTime, scaled};
use crate::model::{Category, Name, Names, Slice, Spans, StepData, Time, kernels, key};

/// SDMA counts as slow below this rate, which is four fifths of its rate when nothing else uses the memory.
const MIN_UNCONTENDED_MB_PER_S: i64 = 14_400;
/// Sizes may differ in every call. So the table of calls that records share is cleared when it has this many.
const MAX_SHARED_CALLS: usize = 1 << 12;

/// The collectives of one rank.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Default)]
pub(in crate::analysis) struct CollectiveRecords {
    /// The collectives of the steps that the timeline has, by step and then by start.
    #[borsh(serialize_with = "write_records", deserialize_with = "read_records")]
    pub records: Vec<CollectiveRecord>,
    /// For each of those steps, the index after its last record.
    step_ends: Vec<usize>,
    /// The totals over all steps.
    pub totals: BTreeMap<OperationKey, OperationTotal>,
    /// The collectives that moved data slowly while a matrix product ran, and the time that this cost.
    pub contended: CountAndTime,
    #[borsh(skip)]
    operation_names: Names,
    #[borsh(skip)]
    calls: HashSet<Arc<CollectiveCall>>,
}

/// What many collectives of a rank have in common.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Eq, Hash, PartialEq)]
pub(in crate::analysis) struct CollectiveCall {
    pub communicator: Name,
    /// The operation, such as `allReduce`.
    pub operation: Name,
    pub kind: CollectiveKind,
    pub bytes: Option<i64>,
    /// The other end of a send or a receive, as the communicator numbers it.
    pub peer: Option<i64>,
    /// It is no collective, but a kernel that waits for other ranks. The operation is the kernel's type.
    pub is_kernel: bool,
    /// It may also compute, as such a kernel does, and the collective of a fused operator.
    pub computes: bool,
}

/// One collective on one rank.
#[derive(Clone, Debug)]
pub(in crate::analysis) struct CollectiveRecord {
    pub call: Arc<CollectiveCall>,
    /// The low bits of its sequence number, if all members agree on that.
    pub sequence: Option<u32>,
    /// How many of its step's kernels were launched before it, if the capture has the launches.
    pub launched_kernels: Option<u32>,
    pub start: Time,
    pub duration: Time,
    /// How long it moved data, if the vendor's profiler measured that.
    pub transit: Option<Time>,
}

impl CollectiveRecord {
    pub fn end(&self) -> Time {
        self.start + self.duration
    }
}

impl Deref for CollectiveRecord {
    type Target = CollectiveCall;

    fn deref(&self) -> &CollectiveCall {
        &self.call
    }
}

/// One operation in one communicator.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(in crate::analysis) struct OperationKey {
    pub communicator: Name,
    pub operation: Name,
}

/// The total of the collectives with one [`OperationKey`].
#[derive(BorshDeserialize, BorshSerialize, Clone, Copy, Debug, Default)]
pub(in crate::analysis) struct OperationTotal {
    pub calls: CountAndTime,
    pub bytes: i64,
    /// The size of some of them is not known, so `bytes` is too low.
    pub lacks_sizes: bool,
}

impl CollectiveRecords {
    /// `work` is the step's kernels and collectives. Unless `is_kept`, they are only added to the totals.
    pub fn add(&mut self, step: &StepData, work: &[&Slice], is_kept: bool) {
        let collectives = collectives_in(step);
        let launch_of = |slice: &Slice| Some(step.slices[slice.cause? as usize].start);
        let kernels = work
            .iter()
            .filter(|slice| slice.category == Category::Kernel && !collectives.is_empty());
        let mut kernel_launches: Option<Vec<Time>> = kernels.map(|kernel| launch_of(kernel)).collect();
        if let Some(launches) = &mut kernel_launches {
            launches.sort();
        }
        for collective in collectives {
            let slice = collective.slice;
            // All work of a graph has one launch, which says nothing about the order.
            let launched_kernels = kernel_launches
                .as_ref()
                .zip(launch_of(slice))
                .and_then(|(launches, own)| launches.binary_search(&own).err());
            let call = CollectiveCall {
                communicator: collective.communicator.clone(),
                operation: self.operation_names.get(collective.operation),
                kind: collective.kind,
                bytes: slice.number(key::BYTES),
                peer: slice.number(key::PEER),
                is_kernel: false,
                computes: kernels::is_fused_server(&slice.name),
            };
            let record = CollectiveRecord {
                call: self.shared(call),
                sequence: match collective.id {
                    Some(CollectiveId::Sequence { number, .. }) => Some(number as u32),
                    _ => None,
                },
                launched_kernels: launched_kernels.map(|count| count as u32),
                start: slice.start,
                duration: slice.duration(),
                transit: slice.number(key::TRANSIT),
            };
            self.add_to_totals(&record);
            if is_kept {
                self.records.push(record);
            }
        }
        if is_kept {
            self.step_ends.push(self.records.len());
        }
        self.add_contention(work);
    }

    /// The records of each step.
    pub fn by_step(&self) -> impl Iterator<Item = &[CollectiveRecord]> {
        (0..self.step_ends.len()).map(|step| &self.records[self.indices_in(step..step + 1)])
    }

    /// The indices of the records of some steps.
    pub fn indices_in(&self, steps: Range<usize>) -> Range<usize> {
        let start_of = |step: usize| step.checked_sub(1).map_or(0, |before| self.step_ends[before]);
        start_of(steps.start)..start_of(steps.end)
    }

    fn shared(&mut self, call: CollectiveCall) -> Arc<CollectiveCall> {
        if let Some(known) = self.calls.get(&call) {
            return known.clone();
        }
        if self.calls.len() == MAX_SHARED_CALLS {
            self.calls.clear();
        }
        let shared = Arc::new(call);
        self.calls.insert(shared.clone());
        shared
    }

    fn add_to_totals(&mut self, record: &CollectiveRecord) {
        let key = OperationKey {
            communicator: record.communicator.clone(),
            operation: record.operation.clone(),
        };
        let total = self.totals.entry(key).or_default();
        total.calls.add_one(record.duration);
        total.bytes = total.bytes.saturating_add(record.bytes.unwrap_or(0));
        total.lacks_sizes |= record.bytes.is_none();
    }

    fn add_contention(&mut self, work: &[&Slice]) {
        // Few steps have a slow collective, so this is computed only when it is needed.
        let mut products: Option<Spans> = None;
        for slice in work.iter().filter(|slice| slice.category == Category::Collective) {
            if let Some(rate @ 0..MIN_UNCONTENDED_MB_PER_S) = slice.number(key::SDMA_RATE)
                && let Some(transit) = slice.number(key::TRANSIT)
                && products
                    .get_or_insert_with(|| matrix_products(work))
                    .intersects(slice.span())
            {
                let lost_share = 1.0 - rate as f64 / MIN_UNCONTENDED_MB_PER_S as f64;
                self.contended.add_one(scaled(transit, lost_share));
            }
        }
    }
}

/// A record as it is sent to another host. Small numbers compress well, so its start is a difference.
#[derive(BorshDeserialize, BorshSerialize)]
struct SentRecord {
    /// The position in the table of calls.
    call: u32,
    sequence: Option<u32>,
    launched_kernels: Option<u32>,
    since_previous_start: Time,
    duration: Time,
    transit: Option<Time>,
}

/// Each call is written once, so that the records share it again when they are read.
fn write_records(records: &[CollectiveRecord], out: &mut impl io::Write) -> io::Result<()> {
    let mut calls: Vec<&CollectiveCall> = Vec::new();
    let mut positions: HashMap<&CollectiveCall, u32> = HashMap::default();
    let mut sent = Vec::with_capacity(records.len());
    let mut previous_start: Time = 0;
    for record in records {
        let call = *positions.entry(&record.call).or_insert_with(|| {
            calls.push(&record.call);
            calls.len() as u32 - 1
        });
        sent.push(SentRecord {
            call,
            sequence: record.sequence,
            launched_kernels: record.launched_kernels,
            since_previous_start: record.start.wrapping_sub(previous_start),
            duration: record.duration,
            transit: record.transit,
        });
        previous_start = record.start;
    }
    (calls, sent).serialize(out)
}

fn read_records(input: &mut impl io::Read) -> io::Result<Vec<CollectiveRecord>> {
    let (calls, sent) = <(Vec<Arc<CollectiveCall>>, Vec<SentRecord>)>::deserialize_reader(input)?;
    let mut records = Vec::with_capacity(sent.len());
    let mut start: Time = 0;
    for record in sent {
        start = start.wrapping_add(record.since_previous_start);
        let call = calls
            .get(record.call as usize)
            .ok_or(io::ErrorKind::InvalidData)?;
        records.push(CollectiveRecord {
            call: call.clone(),
            sequence: record.sequence,
            launched_kernels: record.launched_kernels,
            start,
            duration: record.duration,
            transit: record.transit,
        });
    }
    Ok(records)
}

/// The times at which a matrix product runs.
fn matrix_products(work: &[&Slice]) -> Spans {
    work.iter()
        .filter(|slice| slice.is_computing() && slice.name.to_ascii_lowercase().contains("matmul"))
        .map(|slice| slice.span())
        .collect()
}
