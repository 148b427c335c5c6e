//! What each of a rank's groups is used for, as far as its own traffic shows.

use std::collections::BTreeMap;

use super::role::Role;
use crate::align::CollectiveKind;
use crate::analysis::summary::{RankSummary, Reductions, Summary};

/// A group with fewer collectives in a step cannot have one in each layer.
const MIN_PER_LAYER_COUNT: u32 = 4;
/// An expert layer sends its tokens out and gets them back.
const MIN_ALL_TO_ALLS: f64 = 2.0;
/// A forward pass is a third of the computing, or a quarter with recomputation. This leaves room for the optimizer.
const MIN_FORWARD_SHARE: f64 = 0.2;
/// Reductions that start after this share of the computing are not in the forward pass of any model.
const MAX_FORWARD_SHARE: f64 = 0.6;
/// Tensor parallelism first reduces after at most this many times the mean computing between its reductions.
const MAX_FIRST_GAP: f64 = 3.0;
/// FSDP gathers the parameters of at least this many units before it has any gradients.
const MIN_SHARDED_UNITS: u32 = 4;
/// A kernel of an expert layer has one of these in its type.
const EXPERT_KERNELS: [&str; 3] = ["moe", "groupedmatmul", "grouped_gemm"];

/// What a group's traffic is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Use {
    Tensor,
    Gradients,
    Expert,
    /// It sends and receives, as a pipeline or a ring of context parallelism does.
    Transfers,
    /// It has much traffic of no certain kind.
    Unexplained,
}

/// One use of one of a rank's communicators.
pub(super) struct GroupUse<'a> {
    pub communicator: &'a str,
    pub purpose: Use,
    /// It reduce-scatters, which is never done with a single number, nor between the stages of a pipeline.
    pub is_sharding: bool,
    /// Its reductions have no known size and are not reduce-scatters, so they may carry only a loss or a norm.
    pub may_be_scalar: bool,
}

/// The counts of one communicator's operations in a mean step.
#[derive(Default)]
struct OperationCounts {
    all_to_all: f64,
    /// The all-to-alls whose parts differ in size.
    uneven_all_to_all: f64,
    transfers: f64,
}

/// The uses of a rank's communicators. One communicator may have several.
pub(super) fn group_uses(captured: &RankSummary) -> Vec<GroupUse<'_>> {
    let summary = &captured.summary;
    let mut uses = Vec::new();
    for (communicator, counts) in operation_counts(summary) {
        let reductions = summary.reductions.get(communicator);
        let mut purposes = Vec::from_iter(reductions.and_then(use_of_reductions));
        if counts.all_to_all >= MIN_ALL_TO_ALLS {
            // Context parallelism uses all-to-all too, with parts of one size.
            let is_expert = counts.uneven_all_to_all > 0.0 || has_expert_kernels(summary);
            purposes.push(if is_expert { Use::Expert } else { Use::Unexplained });
        }
        if counts.transfers > 0.0 {
            purposes.push(Use::Transfers);
        }
        match stated_role(captured, communicator) {
            Some(Role::Tensor) => purposes = vec![Use::Tensor],
            Some(Role::Expert) => purposes = vec![Use::Expert],
            Some(Role::Context) => purposes = vec![Use::Unexplained],
            Some(Role::Pipeline) => purposes.clear(),
            Some(_) => purposes.retain(|purpose| *purpose != Use::Tensor),
            None => {}
        }
        uses.extend(purposes.into_iter().map(|purpose| GroupUse {
            communicator,
            purpose,
            is_sharding: reductions.is_some_and(|reductions| reductions.scatters),
            may_be_scalar:
                reductions.is_some_and(|reductions| reductions.lacks_sizes && !reductions.scatters),
        }));
    }
    uses
}

fn stated_role(captured: &RankSummary, communicator: &str) -> Option<Role> {
    Role::of(captured.rank.imported.as_ref()?.roles.get(communicator)?)
}

fn operation_counts(summary: &Summary) -> BTreeMap<&str, OperationCounts> {
    let per_step = summary.per_step_factor();
    let mut by_communicator: BTreeMap<&str, OperationCounts> = BTreeMap::new();
    for (key, total) in &summary.collective_records.totals {
        let counts = by_communicator.entry(&key.communicator).or_default();
        let count = (total.calls.count as f64 * per_step).round();
        if let Some(suffix) = key.operation.to_ascii_lowercase().strip_prefix("alltoall") {
            counts.all_to_all += count;
            if suffix.starts_with('v') {
                counts.uneven_all_to_all += count;
            }
        } else if !CollectiveKind::of(&key.operation).involves_all() {
            counts.transfers += count;
        }
    }
    by_communicator
}

fn use_of_reductions(reductions: &Reductions) -> Option<Use> {
    let Reductions {
        count,
        blocking,
        computing_before,
        ..
    } = *reductions;
    let is_in_each_layer = blocking >= MIN_PER_LAYER_COUNT && 2 * reductions.of_same_size >= count;
    let starts_at_once =
        computing_before < MIN_FORWARD_SHARE && computing_before * f64::from(count) <= MAX_FIRST_GAP;
    let min_gradient_share = if is_in_each_layer {
        MAX_FORWARD_SHARE
    } else {
        MIN_FORWARD_SHARE
    };
    if reductions.scatters && reductions.gathers_before >= MIN_SHARDED_UNITS {
        Some(Use::Gradients)
    } else if is_in_each_layer && starts_at_once {
        Some(Use::Tensor)
    } else if (min_gradient_share..1.0).contains(&computing_before) {
        // An optimizer follows, so some of the computing comes later.
        Some(Use::Gradients)
    } else {
        (count >= MIN_PER_LAYER_COUNT).then_some(Use::Unexplained)
    }
}

fn has_expert_kernels(summary: &Summary) -> bool {
    summary.by_kernel.iter().any(|(name, _)| {
        let name = name.to_ascii_lowercase();
        EXPERT_KERNELS.iter().any(|keyword| name.contains(keyword))
    })
}
