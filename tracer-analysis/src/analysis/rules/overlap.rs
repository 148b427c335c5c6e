//! The rule for communication that computing does not hide. Its advice depends on what the collectives are for.

use std::collections::BTreeMap;

use super::rank_view::{RankView, Rule};
use super::transfers::{Likeness, like_transfers};
use crate::analysis::finding::{Finding, FindingKind};
use crate::analysis::statistics::{CountAndTime, share};
use crate::analysis::workload::{Framework, Workload};
use crate::model::Name;
use crate::model::language::{phrase, tr};
use crate::model::quantity::{percent, time};

pub(super) const RULES: &[Rule] = &[poor_overlap];

/// A collective of one size that runs this often in a step belongs to the model's layers.
const MIN_LAYER_COUNT: f64 = 8.0;

/// What a job uses some collectives for.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Traffic {
    /// The activations of tensor parallelism, in every layer.
    Tensor,
    /// The all-to-all exchanges of expert or sequence parallelism.
    AllToAll,
    /// The all-gathers and reduce-scatters of sharded parameters or activations, in every layer.
    Shards,
    /// The reduction of gradients, and the gathering of the updated parameters.
    Gradients,
    Unknown,
}

fn poor_overlap(view: &RankView) -> Option<Finding> {
    const MIN_COST_SHARE: f64 = 0.05;
    const MIN_GOOD_OVERLAP_SHARE: f64 = 0.5;

    let communication = view.step.communication?;
    let computing = view.step.computing?;
    let overlapped = view.step.overlapped?;
    let by_likeness = like_transfers(view, |record| record.kind.involves_all());
    let transfer = by_likeness.values().copied().sum::<CountAndTime>().time;
    // Overlap can hide only as much communication as there is computing.
    let cost = transfer
        .min(view.step.exposed_communication?)
        .min(computing - overlapped);
    let overlap_share = share(overlapped, communication.min(computing));
    if view.share_of_step(cost) <= MIN_COST_SHARE || overlap_share >= MIN_GOOD_OVERLAP_SHARE {
        return None;
    }

    let mut by_traffic: BTreeMap<Traffic, CountAndTime> = BTreeMap::new();
    for (likeness, total) in &by_likeness {
        let traffic = Traffic::of(view, likeness, total.count);
        by_traffic.entry(traffic).or_default().add(*total);
    }
    let (traffic, _) = by_traffic.into_iter().max_by_key(|(_, total)| total.time)?;

    let mut evidence = tr!(
        "Transfers take {time}, and kernels run beside {percent} of the communication.",
        time = time(transfer),
        percent = percent(share(overlapped, communication))
    );
    let has_transit_times = view
        .collectives
        .iter()
        .any(|collective| collective.record.transit.is_some());
    if view.waiting.shared == 0 && !has_transit_times {
        evidence += phrase(" With no other member captured, waiting for them is in that.");
    }
    Some(
        Finding::new(
            FindingKind::PoorOverlap,
            phrase("communication is not hidden behind computing"),
        )
        .with_cost(cost)
        .with_evidence(evidence)
        .with_advice(traffic.advice(view.workload)),
    )
}

impl Traffic {
    /// `kept_count` is the number of such collectives among those that were kept.
    fn of(view: &RankView, likeness: &Likeness, kept_count: u64) -> Self {
        let operation = likeness.operation.to_ascii_lowercase();
        let role = role_of(view, likeness.communicator);
        let all_per_kept = view.summary.collectives as f64 / view.collectives.len().max(1) as f64;
        let is_in_layers = kept_count as f64 * all_per_kept * view.per_step_factor > MIN_LAYER_COUNT - 0.5;
        let is_all_reduce = operation.contains("allreduce");
        let is_sharded = operation.contains("allgather") || operation.contains("reducescatter");
        let is_data_parallel = role.starts_with("dp") || role.contains("data");
        // Gradients are also reduced in many buckets of one size, usually among all ranks.
        let may_be_buckets = view.workload.trains && (is_data_parallel || role.starts_with("default"));

        if operation.contains("alltoall") {
            Self::AllToAll
        } else if role == "tp"
            || role.contains("tensor")
            || (is_in_layers && is_all_reduce && !may_be_buckets)
        {
            Self::Tensor
        } else if is_in_layers && is_sharded && view.workload.trains {
            Self::Shards
        } else if view.workload.trains && (is_all_reduce || is_sharded) {
            Self::Gradients
        } else {
            Self::Unknown
        }
    }

    fn advice(self, workload: Workload) -> String {
        let general = match self {
            Self::Tensor => phrase(
                "The collectives in each layer cost most, and the next kernel needs their result. Keep each \
                 tensor-parallel group on one host, make it smaller, or fuse its collectives with the matrix products.",
            ),
            Self::AllToAll => phrase(
                "The all-to-all exchanges cost most. Keep their group on few hosts, \
                 or split the batch so that one part computes while another is exchanged.",
            ),
            Self::Shards => phrase(
                "The all-gathers and reduce-scatters in each layer cost most. \
                 Start each all-gather a layer ahead, or shard over fewer ranks.",
            ),
            Self::Gradients => phrase("Let gradients be reduced during the backward pass, in several parts."),
            Self::Unknown => phrase(
                "Start the collectives on a second stream, beside kernels that do not need their result.",
            ),
        };
        let setting = match (self, workload.framework) {
            (Self::Gradients, _) if workload.uses_megatron => {
                phrase(" Megatron has --overlap-grad-reduce and --overlap-param-gather for that.")
            }
            (Self::Gradients, Some(Framework::Torch)) => phrase(" In DDP, lower bucket_cap_mb."),
            (Self::Gradients, Some(Framework::MindSpore)) => {
                phrase(" In MindSpore, all_reduce_fusion_config sets the parts.")
            }
            _ => "",
        };
        format!("{general}{setting}")
    }
}

/// What the capture says that a communicator is for, in lower case. It is empty if the capture does not say.
fn role_of(view: &RankView, communicator: &Name) -> String {
    let imported = view.rank.imported.as_ref();
    let role = imported.and_then(|imported| imported.roles.get(communicator.as_str()));
    role.map(|role| role.to_ascii_lowercase()).unwrap_or_default()
}
