//! The ways in which one run of a job may differ from another. Each fault is a set of these.

use std::collections::BTreeMap;

/// How a run departs from the job without a fault.
#[derive(Clone, Default, PartialEq)]
pub struct Conditions {
    /// By rank, the factor on the time of all its kernels.
    pub device_factors: BTreeMap<usize, f64>,
    /// By rank, the host's time for one launch.
    pub launch_times: BTreeMap<usize, f64>,
    pub stalls: Vec<Stall>,
    /// By stage, how many more layers each of its chunks has.
    pub extra_layers: BTreeMap<usize, usize>,
    /// How many layers' worth of computing the loss has in addition.
    pub extra_loss: f64,
    /// The share by which every layer computes longer. It spreads one stage's extra work over all.
    pub extra_computing: f64,
    /// The same for the traffic and the parameters of every layer.
    pub extra_traffic: f64,
    /// By step, replica and micro-batch. If it is empty, all micro-batches are alike.
    pub batches: Vec<Vec<Vec<Batch>>>,
    /// By rank, the factor on the number of tokens that its experts get.
    pub expert_loads: BTreeMap<usize, f64>,
    pub slow_transfers: Option<SlowTransfers>,
}

/// A time in which a host launches nothing. It comes before a forward pass.
#[derive(Clone, Copy, PartialEq)]
pub struct Stall {
    pub rank: usize,
    /// `None` means every step.
    pub step: Option<usize>,
    /// The index among the step's forward passes. `None` means every pass that loads data.
    pub pass: Option<usize>,
    pub activity: Activity,
    pub time: f64,
}

/// What a host does while it launches nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    Loading,
    Collecting,
    Synchronising,
    /// Something that the profiler does not record.
    Unrecorded,
}

/// The size of a micro-batch, relative to the usual one.
#[derive(Clone, Copy, PartialEq)]
pub struct Batch {
    pub tokens: f64,
    /// The sum of the squares of its sequences' lengths.
    pub attention: f64,
}

/// Transfers that take longer, although no member is late.
#[derive(Clone, Copy, PartialEq)]
pub enum SlowTransfers {
    /// The collective with this index in each step.
    Collective {
        communicator: usize,
        index: usize,
        extra_time: f64,
    },
    Communicator {
        communicator: usize,
        factor: f64,
    },
    /// The sends between two ranks, which are given in order, in both directions.
    Link {
        ends: [usize; 2],
        factor: f64,
    },
}

impl Conditions {
    pub fn batch(&self, step: usize, replica: usize, micro_batch: usize) -> Batch {
        let usual = Batch {
            tokens: 1.0,
            attention: 1.0,
        };
        self.batches
            .get(step)
            .map_or(usual, |replicas| replicas[replica][micro_batch])
    }
}
