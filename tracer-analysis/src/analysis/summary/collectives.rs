//! What is kept of a rank's collectives, to compare them with those of the other ranks.

use std::collections::BTreeMap;

use crate::align::{CollectiveId, CollectiveKind, collectives_in};
use crate::analysis::statistics::{CountAndTime, scaled};
use crate::model::{Category, Name, Names, Slice, Spans, StepData, Time, key};

/// Once this many records are kept, later steps are only summed, so that memory does not grow.
const MAX_KEPT: usize = 4096;
/// SDMA counts as slow below this rate, which is four fifths of its rate when nothing else uses the memory.
const MIN_UNCONTENDED_MB_PER_S: i64 = 14_400;

/// The collectives of one rank: single records for its first steps, and totals for all.
#[derive(Debug, Default)]
pub(in crate::analysis) struct CollectiveRecords {
    /// The collectives of the first steps, in order.
    pub kept: Vec<CollectiveRecord>,
    /// How many steps the kept records cover.
    pub kept_step_count: usize,
    /// The totals over all steps.
    pub totals: BTreeMap<OperationKey, OperationTotal>,
    /// The operations of the first whole step, in order.
    pub first_step_operations: Option<Vec<Name>>,
    /// The collectives that moved data slowly while a matrix product ran, and the time that this cost.
    pub contended: CountAndTime,
    operation_names: Names,
}

/// One collective on one rank.
#[derive(Debug)]
pub(in crate::analysis) struct CollectiveRecord {
    pub communicator: Name,
    /// The operation, such as `allReduce`.
    pub operation: Name,
    pub kind: CollectiveKind,
    pub id: Option<CollectiveId>,
    pub duration: Time,
    pub bytes: Option<i64>,
    /// How long it moved data, if the vendor's profiler measured that.
    pub transit: Option<Time>,
}

/// One operation in one communicator.
#[derive(Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(in crate::analysis) struct OperationKey {
    pub communicator: Name,
    pub operation: Name,
}

/// The total of the collectives with one [`OperationKey`].
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::analysis) struct OperationTotal {
    pub calls: CountAndTime,
    pub bytes: i64,
    /// The size of some of them is not known, so `bytes` is too low.
    pub lacks_sizes: bool,
}

impl CollectiveRecords {
    /// `work` is the step's kernels and collectives.
    pub fn add(&mut self, step: &StepData, work: &[&Slice]) {
        let first_index = self.kept.len();
        let is_kept = first_index < MAX_KEPT;
        for collective in collectives_in(step) {
            let slice = collective.slice;
            let record = CollectiveRecord {
                communicator: collective.communicator.clone(),
                operation: self.operation_names.get(collective.operation),
                kind: collective.kind,
                id: collective.id,
                duration: slice.duration(),
                bytes: slice.number(key::BYTES),
                transit: slice.number(key::TRANSIT),
            };
            self.add_to_totals(&record);
            if is_kept {
                self.kept.push(record);
            }
        }
        if is_kept {
            self.kept_step_count += 1;
            if step.whole_step().is_some() && self.first_step_operations.is_none() {
                let operations = self.kept[first_index..]
                    .iter()
                    .map(|record| record.operation.clone());
                self.first_step_operations = Some(operations.collect());
            }
        }
        self.add_contention(work);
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

/// The times at which a matrix product runs.
fn matrix_products(work: &[&Slice]) -> Spans {
    work.iter()
        .filter(|slice| slice.is_computing() && slice.name.to_ascii_lowercase().contains("matmul"))
        .map(|slice| slice.span())
        .collect()
}
