//! A job without a fault. Times are in microseconds, here and in the whole simulation.

use std::fmt;

use crate::layout::{Communicators, Layout};
use crate::random::Random;

/// Everything that decides how a job without a fault runs, and what its capture shows.
pub struct Job {
    pub layout: Layout,
    pub communicators: Communicators,
    pub model: Model,
    pub habits: Habits,
    pub machine: Machine,
    pub recording: Recording,
    /// The number of recorded steps. One more runs before them.
    pub steps: usize,
    /// The source of all noise.
    pub random: Random,
}

/// The work of one step.
#[derive(Clone, Copy, Debug)]
pub struct Model {
    pub micro_batches: usize,
    /// The number of pieces of the model on each stage. More than one means the interleaved schedule.
    pub chunks: usize,
    /// The number of layers in each chunk.
    pub layers: usize,
    /// The computing of one layer's forward pass. The backward pass takes twice as long.
    pub layer_time: f64,
    /// The computing of the loss, as a share of a stage's.
    pub loss_share: f64,
    /// The last chunk has one layer less, and a loss that takes as long as that layer.
    pub loss_replaces_layer: bool,
    pub gradient_bytes_per_layer: f64,
}

/// The options of the training stack.
#[derive(Clone, Copy, Debug)]
pub struct Habits {
    pub tensor_style: TensorStyle,
    pub transfer_style: TransferStyle,
    /// A pass waits only for its own input. Otherwise it waits for all transfers before it.
    pub overlaps_transfers: bool,
    /// The host synchronises after each batch of transfers, as with Megatron's `batch_p2p_sync`.
    pub synchronises_batches: bool,
    /// Gradients are reduced in buckets during the last backward pass, and not in one collective after it.
    pub overlaps_gradients: bool,
    /// Gradients are reduce-scattered, and the parameters are all-gathered after the update.
    pub shards_optimizer: bool,
    /// The first and the last stage all-reduce the gradient of the embedding.
    pub ties_embeddings: bool,
    /// Only the first rank of a tensor-parallel group loads data, and it broadcasts each batch.
    pub broadcasts_data: bool,
}

/// How the ranks of a tensor-parallel group wait for each other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TensorStyle {
    AllReduce,
    /// An all-gather before each block, and a reduce-scatter after it.
    SequenceParallel,
    /// In the vendor's kernel that fuses a matrix product with an all-reduce.
    KnownFused,
    /// In such a kernel whose name says nothing.
    UnknownFused,
    /// In a kernel after the product, whose name says nothing.
    UnknownKernel,
}

/// How neighbours in a pipeline or in a ring exchange tensors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TransferStyle {
    /// One `batchSendRecv` for all sends and receives that are due together.
    Batched,
    /// Single sends and receives, on the group's communicator.
    Single,
    /// Single sends and receives, on a communicator for each pair.
    SingleInPairs,
}

/// The speeds of the hardware.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    /// The host's time for one operator and its launch.
    pub launch_time: f64,
    /// The host's time for a batch that the loader has ready.
    pub loading_time: f64,
    /// The time of a collection of the youngest generation, which every job has now and then.
    pub collection_time: f64,
    /// How many launches a stream holds before the host has to wait.
    pub queue_depth: usize,
    /// The time from a launch, or from the end of earlier work, to the start of a task.
    pub start_delay: f64,
    pub latency: f64,
    pub bytes_per_us_in_host: f64,
    pub bytes_per_us_between_hosts: f64,
    pub noise: Noise,
}

/// How much times vary. All but the last are shares.
#[derive(Clone, Copy, Debug, Default)]
pub struct Noise {
    /// The deviation of each kernel.
    pub kernel: f64,
    /// The deviation of each transfer.
    pub transfer: f64,
    /// The most by which a device is always faster or slower.
    pub rank: f64,
    /// The most by which a device is faster or slower in one step.
    pub step: f64,
    /// The deviation of the number of tokens that an expert gets.
    pub routing: f64,
    /// The most by which the members of a collective end apart.
    pub end_spread: f64,
}

/// What the profiler records.
#[derive(Clone, Copy, Debug)]
pub struct Recording {
    pub has_host: bool,
    pub has_operators: bool,
    pub has_metadata: bool,
    pub has_shapes: bool,
    pub has_sizes: bool,
    pub has_sequence_numbers: bool,
    pub has_peers: bool,
}

impl Job {
    /// About how many kernels and collectives a rank launches in a step.
    pub fn launches_per_step(&self) -> usize {
        let of_tensor = match self.habits.tensor_style {
            _ if self.layout.tensor == 1 => 0,
            TensorStyle::KnownFused | TensorStyle::UnknownFused => 0,
            TensorStyle::AllReduce | TensorStyle::UnknownKernel => 4,
            TensorStyle::SequenceParallel => 8,
        };
        let of_experts = if self.layout.expert > 1 { 6 } else { 0 };
        let per_layer = 14 + of_tensor + of_experts + 5 * (self.layout.context - 1);
        let of_pipeline = if self.layout.pipeline > 1 { 3 } else { 0 };
        self.model.micro_batches * self.model.chunks * (self.model.layers * per_layer + of_pipeline) + 10
    }
}

impl fmt::Display for Job {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            layout,
            model,
            habits,
            recording,
            ..
        } = self;
        let has_stages = layout.pipeline > 1;
        let has_transfers = has_stages || layout.context > 1;
        let has_single_transfers = has_transfers && habits.transfer_style != TransferStyle::Batched;
        write!(
            formatter,
            "{} ranks, tp{} cp{} dp{} pp{} ep{}, {} steps of {} micro-batches, {} chunks of {} layers",
            layout.world(),
            layout.tensor,
            layout.context,
            layout.data,
            layout.pipeline,
            layout.expert,
            self.steps,
            model.micro_batches,
            model.chunks,
            model.layers,
        )?;
        let tensor_style = format!("tp {:?}", habits.tensor_style);
        let transfer_style = format!("transfers {:?}", habits.transfer_style);
        let traits = [
            (layout.is_data_outermost, "tp-pp-dp"),
            (layout.tensor > 1, &tensor_style),
            (has_transfers, &transfer_style),
            (has_stages && habits.overlaps_transfers, "overlapped transfers"),
            (has_stages && habits.synchronises_batches, "synchronised batches"),
            (has_single_transfers && !recording.has_peers, "no peers"),
            (habits.overlaps_gradients, "buckets"),
            (model.loss_replaces_layer, "loss replaces a layer"),
            (!recording.has_host, "no host"),
            (!recording.has_metadata, "no metadata"),
            (!recording.has_shapes, "no shapes"),
            (!recording.has_sizes, "no sizes"),
            (!recording.has_sequence_numbers, "no sequence numbers"),
        ];
        for (_, text) in traits.iter().filter(|(applies, _)| *applies) {
            write!(formatter, ", {text}")?;
        }
        Ok(())
    }
}
