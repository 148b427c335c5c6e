//! Rules for collectives that cost more than they need to. The time spent waiting for other ranks is left out.

use super::rank_view::{RankView, Rule};
use super::transfers::transfers;
use crate::analysis::advice;
use crate::analysis::finding::{Finding, FindingKind};
use crate::analysis::statistics::CountAndTime;
use crate::analysis::summary::CollectiveRecord;
use crate::model::language::{phrase, tr};
use crate::model::quantity::{size, time};
use crate::model::{SECOND, Time};

pub(super) const RULES: &[Rule] = &[
    small_collectives,
    misaligned_transfers,
    retransmission,
    bandwidth_contention,
];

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
    let evidence = tr!(
        "{count} of {total_count} move under 1 MB, where the latency outweighs the data.",
        count,
        total_count
    );
    let advice = advice::small_collectives(view.workload);
    Some(
        Finding::new(
            FindingKind::SmallCollectives,
            phrase("many collectives are small"),
        )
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
    let evidence = tr!(
        "{count} of them, the largest of {largest} bytes ({size}), take {time}.",
        count = misaligned.count,
        largest,
        size = size(largest as u64),
        time = time(misaligned.time)
    );
    let text = phrase("some collectives' sizes are no multiple of 512 bytes");
    let advice = phrase("Pad those buffers to a multiple of 512 bytes, which SDMA moves faster.");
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
    let evidence = tr!(
        "{operation} in {communicator} moves data for {time}, which is longer than RDMA's time-out.",
        operation = worst.operation,
        communicator = worst.communicator,
        time = time(transit)
    );
    let advice = phrase(
        "Check that the switches' PFC and ECN match HCCL_RDMA_TC and HCCL_RDMA_SL, \
        and the links' error counters.",
    );
    Some(
        Finding::new(
            FindingKind::Retransmission,
            phrase("RDMA packets seem to be sent again"),
        )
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
    let text = phrase("collectives and matrix products compete for memory");
    let evidence = tr!(
        "{count} of the capture's collectives move under 14.4 GB/s by SDMA while one runs.",
        count
    );
    Some(
        Finding::new(FindingKind::BandwidthContention, text)
            .with_cost(cost)
            .with_evidence(evidence)
            .with_advice(phrase("Compare the step's time with the overlap turned off.")),
    )
}
