//! Rules for collectives that cost more than they need to. The time spent waiting for other ranks is left out.

use super::rank_view::{RankView, Rule};
use crate::analysis::finding::{Finding, FindingKind};
use crate::analysis::statistics::{CountAndTime, share};
use crate::analysis::summary::CollectiveRecord;
use crate::model::quantity::{percent, size, time};
use crate::model::{SECOND, Time};

pub(super) const RULES: &[Rule] = &[
    poor_overlap,
    small_collectives,
    misaligned_transfers,
    retransmission,
    bandwidth_contention,
];

/// The number of the wanted collectives among those that were kept, and the time of such transfers in one step.
fn transfers(view: &RankView, is_wanted: impl Fn(&CollectiveRecord) -> bool) -> CountAndTime {
    let mut count = 0;
    let mut kept_time = 0.0;
    for collective in view
        .collectives
        .iter()
        .filter(|collective| is_wanted(collective.record))
    {
        count += 1;
        kept_time += collective.record.transit.unwrap_or(collective.shortest) as f64;
    }
    let all_per_kept = view.summary.collectives as f64 / view.collectives.len().max(1) as f64;
    CountAndTime {
        count,
        time: view.time_per_step((kept_time * all_per_kept) as Time),
    }
}

fn poor_overlap(view: &RankView) -> Option<Finding> {
    const MIN_COST_SHARE: f64 = 0.05;
    const MIN_GOOD_OVERLAP_SHARE: f64 = 0.5;

    let communication = view.step.communication?;
    let computing = view.step.computing?;
    let overlapped = view.step.overlapped?;
    let transfer = transfers(view, |record| record.kind.involves_all()).time;
    // Overlap can hide only as much communication as there is computing.
    let cost = transfer
        .min(view.step.exposed_communication?)
        .min(computing - overlapped);
    let overlap_share = share(overlapped, communication.min(computing));
    if view.share_of_step(cost) <= MIN_COST_SHARE || overlap_share >= MIN_GOOD_OVERLAP_SHARE {
        return None;
    }

    let mut evidence = format!(
        "Transfers take {}, and kernels run beside {} of the communication.",
        time(transfer),
        percent(share(overlapped, communication))
    );
    let has_transit_times = view
        .collectives
        .iter()
        .any(|collective| collective.record.transit.is_some());
    if view.waiting.shared == 0 && !has_transit_times {
        evidence += " With no other member captured, waiting for them is in that.";
    }
    let advice = "Let gradients be reduced during the backward pass: \
        smaller buckets, or Megatron's --overlap-grad-reduce and --overlap-param-gather.";
    let text = "communication is not hidden behind computing";
    Some(
        Finding::new(FindingKind::PoorOverlap, text)
            .with_cost(cost)
            .with_evidence(evidence)
            .with_advice(advice),
    )
}

fn small_collectives(view: &RankView) -> Option<Finding> {
    const SMALL_BYTES: i64 = 1_000_000;
    const MIN_COUNT: u64 = 8;
    const MIN_COST_SHARE: f64 = 0.001;

    let CountAndTime { count, time: cost } = transfers(view, |record| {
        record.kind.involves_all() && record.bytes.is_some_and(|bytes| bytes < SMALL_BYTES)
    });
    let total_count = view.collectives.len() as u64;
    let is_over_a_fifth = 5 * count > total_count;
    if count < MIN_COUNT || !is_over_a_fifth || view.share_of_step(cost) <= MIN_COST_SHARE {
        return None;
    }
    let evidence = format!("{count} of {total_count} move under 1 MB, where the latency outweighs the data.");
    let advice =
        "Put tensors together before they are sent: larger buckets, and one all-reduce for all the scalars.";
    Some(
        Finding::new(FindingKind::SmallCollectives, "many collectives are small")
            .with_cost(cost)
            .with_evidence(evidence)
            .with_advice(advice),
    )
}

fn misaligned_transfers(view: &RankView) -> Option<Finding> {
    const ALIGNMENT: i64 = 512;
    const MIN_TIME_SHARE: f64 = 0.01;

    let misaligned_size = |record: &CollectiveRecord| {
        record
            .bytes
            .filter(|&bytes| bytes > ALIGNMENT && bytes % ALIGNMENT != 0)
    };
    let misaligned = transfers(view, |record| misaligned_size(record).is_some());
    if view.rank.is_gpu() || view.share_of_step(misaligned.time) <= MIN_TIME_SHARE {
        return None;
    }
    let largest = view
        .collectives
        .iter()
        .filter_map(|collective| misaligned_size(collective.record))
        .max()?;
    let evidence = format!(
        "{} of them, the largest of {largest} bytes ({}), take {}.",
        misaligned.count,
        size(largest as u64),
        time(misaligned.time)
    );
    let text = "some collectives' sizes are no multiple of 512 bytes";
    let advice = "Pad those buffers to a multiple of 512 bytes, which SDMA moves faster.";
    Some(
        Finding::new(FindingKind::MisalignedTransfers, text)
            .with_evidence(evidence)
            .with_advice(advice),
    )
}

fn retransmission(view: &RankView) -> Option<Finding> {
    const RDMA_TIMEOUT: Time = 4 * SECOND;

    let worst = view
        .collectives
        .iter()
        .filter(|collective| collective.shortest > RDMA_TIMEOUT)
        .map(|collective| collective.record)
        .max_by_key(|record| record.transit)?;
    let transit = worst.transit.filter(|&transit| transit > RDMA_TIMEOUT)?;
    let evidence = format!(
        "{} in {} moves data for {}, which is longer than RDMA's time-out.",
        worst.operation,
        worst.communicator,
        time(transit)
    );
    let advice = "Check that the switches' PFC and ECN match HCCL_RDMA_TC and HCCL_RDMA_SL, \
        and the links' error counters.";
    Some(
        Finding::new(FindingKind::Retransmission, "RDMA packets seem to be sent again")
            .with_cost(view.time_per_step(transit))
            .with_evidence(evidence)
            .with_advice(advice),
    )
}

fn bandwidth_contention(view: &RankView) -> Option<Finding> {
    const MIN_COST_SHARE: f64 = 0.001;

    let CountAndTime { count, time: lost } = view.summary.collective_records.contended;
    let cost = view.time_per_step(lost);
    if view.share_of_step(cost) <= MIN_COST_SHARE {
        return None;
    }
    let text = "collectives and matrix products compete for memory";
    let evidence =
        format!("{count} of the capture's collectives move under 14.4 GB/s by SDMA while one runs.");
    Some(
        Finding::new(FindingKind::BandwidthContention, text)
            .with_cost(cost)
            .with_evidence(evidence)
            .with_advice("Compare the step's time with the overlap turned off."),
    )
}
