//! Where in a step each communicator reduces, which tells tensor parallelism from data parallelism.
//!
//! Tensor parallelism reduces activations in every layer, from the first of the forward pass on. Data parallelism
//! reduces gradients, which exist only after a forward pass.

use std::collections::BTreeMap;

use borsh::{BorshDeserialize, BorshSerialize};

use crate::analysis::statistics::share;
use crate::model::{Category, Name, Slice, Time, Track, key};

/// A smaller collective carries a loss, a norm or a flag.
const MIN_BYTES: i64 = 4096;

/// The all-reduces and reduce-scatters of one communicator in one step, apart from the very small ones.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Default)]
pub(in crate::analysis) struct Reductions {
    pub count: u32,
    /// How many have the size of the one before, or have no known size.
    pub of_same_size: u32,
    /// How many follow some computing, and have none beside them.
    pub blocking: u32,
    /// The share of the step's computing that started before the first.
    pub computing_before: f64,
    /// How many all-gathers came before the first.
    pub gathers_before: u32,
    /// Some are reduce-scatters.
    pub scatters: bool,
    /// The size of some is not known, so they may be very small.
    pub lacks_sizes: bool,
    last_bytes: Option<i64>,
    computing_at_last: Time,
}

/// The reductions of each communicator that has any. `work` is a step's kernels and collectives, in order of start.
pub(super) fn reductions_in(work: &[&Slice]) -> BTreeMap<Name, Reductions> {
    let kernels: Vec<&Slice> = work
        .iter()
        .copied()
        .filter(|slice| slice.is_computing())
        .collect();
    let total = kernels
        .iter()
        .map(|kernel| kernel.duration())
        .fold(0, Time::saturating_add);
    let mut by_communicator: BTreeMap<Name, Reductions> = BTreeMap::new();
    let mut computed: Time = 0;
    for slice in work {
        if slice.is_computing() {
            computed = computed.saturating_add(slice.duration());
        }
        if slice.category == Category::Collective
            && let Track::Communicator(communicator) = &slice.track
            && slice.number(key::BYTES).is_none_or(|bytes| bytes >= MIN_BYTES)
        {
            let reductions = by_communicator.entry(communicator.clone()).or_default();
            let operation = slice.operation().to_ascii_lowercase();
            let is_scatter = operation.starts_with("reducescatter");
            if is_scatter || operation == "allreduce" {
                if reductions.count == 0 {
                    reductions.computing_before = share(computed, total);
                }
                reductions.scatters |= is_scatter;
                reductions.add(slice, computed, is_overlapped(slice, &kernels));
            } else if operation.starts_with("allgather") && reductions.count == 0 {
                reductions.gathers_before += 1;
            }
        }
    }
    by_communicator.retain(|_, reductions| reductions.count > 0 && total > 0);
    by_communicator
}

impl Reductions {
    fn add(&mut self, collective: &Slice, computed: Time, is_overlapped: bool) {
        let bytes = collective.number(key::BYTES);
        self.count += 1;
        self.of_same_size += u32::from(bytes == self.last_bytes);
        self.blocking += u32::from(computed > self.computing_at_last && !is_overlapped);
        self.lacks_sizes |= bytes.is_none();
        self.last_bytes = bytes;
        self.computing_at_last = computed;
    }
}

/// Whether a kernel runs at the middle of the collective.
fn is_overlapped(collective: &Slice, kernels: &[&Slice]) -> bool {
    let middle = collective.start.midpoint(collective.end);
    let started = kernels.partition_point(|kernel| kernel.start <= middle);
    kernels[..started]
        .last()
        .is_some_and(|kernel| kernel.end > middle)
}
