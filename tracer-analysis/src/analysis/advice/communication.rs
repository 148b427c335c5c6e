//! Collectives that cost more than they need to, with the waiting for other ranks left out.

use super::{Rule, Subject};
use crate::analysis::summary::CollectiveRecord;
use crate::analysis::{Finding, FindingKind, share};
use crate::model::quantity::{percent, size, time};
use crate::model::{SECOND, Time};

pub const RULES: [Rule; 5] = [
    poor_overlap,
    small_collectives,
    misalignment,
    retransmission,
    contention,
];

const SMALL_BYTES: i64 = 1_000_000;

impl Subject<'_> {
    /// How many of the kept collectives are wanted, and their transfers' time in the typical step.
    fn transfers(&self, is_wanted: impl Fn(&CollectiveRecord) -> bool) -> (usize, Time) {
        let wanted: Vec<Time> = self
            .exchanges
            .iter()
            .filter(|(it, _)| is_wanted(it))
            .map(|(it, least)| it.transit.unwrap_or(*least))
            .collect();
        let of_all = self.summary.collectives as f64 / self.exchanges.len().max(1) as f64;
        (
            wanted.len(),
            self.per_step((wanted.iter().map(|time| *time as f64).sum::<f64>() * of_all) as Time),
        )
    }
}

fn poor_overlap(it: &Subject) -> Option<Finding> {
    let (all, overlapped) = (it.step.communication?, it.step.overlapped?);
    let is_told = it.waiting.shared > 0 || it.exchanges.iter().any(|(it, _)| it.transit.is_some());
    let (_, transfer) = it.transfers(|it| it.kind.involves_all());
    // Overlap hides no more than there is computing to hide it behind.
    let cost = transfer
        .min(it.step.exposed_communication?)
        .min(it.step.computing? - overlapped);
    (it.share(cost) > 0.05 && share(overlapped, all.min(it.step.computing?)) < 0.5).then(|| {
        let doubt = if is_told { "" } else { " With no other member captured, waiting for them is in that." };
        let evidence = format!("Transfers take {}, and kernels run beside {} of the communication.{doubt}", time(transfer), percent(share(overlapped, all)));
        let advice = "Let gradients be reduced during the backward pass: smaller buckets, or Megatron's --overlap-grad-reduce and --overlap-param-gather.";
        Finding::new(FindingKind::PoorOverlap, cost, "communication is not hidden behind computing".into(), evidence, advice)
    })
}

fn small_collectives(it: &Subject) -> Option<Finding> {
    let (count, cost) =
        it.transfers(|it| it.kind.involves_all() && it.bytes.is_some_and(|bytes| bytes < SMALL_BYTES));
    (count >= 8 && 5 * count > it.exchanges.len() && it.share(cost) > 0.001).then(|| {
        let evidence = format!("{count} of {} move under 1 MB, where the latency outweighs the data.", it.exchanges.len());
        let advice = "Put tensors together before they are sent: larger buckets, and one all-reduce for all the scalars.";
        Finding::new(FindingKind::SmallCollectives, cost, "many collectives are small".into(), evidence, advice)
    })
}

fn misalignment(it: &Subject) -> Option<Finding> {
    let odd = |it: &CollectiveRecord| it.bytes.filter(|bytes| *bytes > 512 && bytes % 512 != 0);
    let (count, transfer) = it.transfers(|it| odd(it).is_some());
    let largest = it
        .exchanges
        .iter()
        .filter_map(|(it, _)| odd(it))
        .max()
        .filter(|_| !it.rank.is_gpu() && it.share(transfer) > 0.01)?;
    let evidence = format!(
        "{count} of them, the largest of {largest} bytes ({}), take {}.",
        size(largest as u64),
        time(transfer)
    );
    let text = "some collectives' sizes are no multiple of 512 bytes".into();
    Some(Finding::new(
        FindingKind::MisalignedTransfers,
        None,
        text,
        evidence,
        "Pad those buffers to a multiple of 512 bytes, which SDMA moves faster.",
    ))
}

fn retransmission(it: &Subject) -> Option<Finding> {
    let is_stalled = |(it, least): &&(&CollectiveRecord, Time)| {
        it.transit.is_some_and(|transit| transit.min(*least) > 4 * SECOND)
    };
    let (worst, _) = it
        .exchanges
        .iter()
        .filter(is_stalled)
        .max_by_key(|(it, _)| it.transit)?;
    let evidence = format!(
        "{} in {} moves data for {}, which is longer than RDMA's time-out.",
        worst.operation,
        worst.communicator,
        time(worst.transit?)
    );
    let advice = "Check that the switches' PFC and ECN match HCCL_RDMA_TC and HCCL_RDMA_SL, and the links' error counters.";
    Some(Finding::new(
        FindingKind::Retransmission,
        it.per_step(worst.transit?),
        "RDMA packets seem to be sent again".into(),
        evidence,
        advice,
    ))
}

fn contention(it: &Subject) -> Option<Finding> {
    let (count, lost) = it.summary.exchanges.contended;
    (it.share(it.per_step(lost)) > 0.001).then(|| {
        let evidence =
            format!("{count} of the capture's collectives move under 14.4 GB/s by SDMA while one runs.");
        let text = "collectives and matrix products compete for memory".into();
        Finding::new(
            FindingKind::BandwidthContention,
            it.per_step(lost),
            text,
            evidence,
            "Compare the step's time with the overlap turned off.",
        )
    })
}
