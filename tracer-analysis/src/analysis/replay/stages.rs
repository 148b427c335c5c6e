//! Finds the stages of a pipeline, and with them the peers: the ranks that do the same work.

use std::collections::{BTreeMap, BTreeSet};

use super::clocks::LinkedLanes;
use super::graph::{Call, StepGraph};
use super::transfers::StageLink;
use crate::analysis::membership::Membership;
use crate::analysis::summary::RankSummary;
use crate::model::Name;

/// The stage of each lane.
pub(in crate::analysis) struct Stages {
    /// All lanes are in stage 0 if the job has no pipeline.
    pub of_lane: Vec<u32>,
    /// The numbers are the job's own. Otherwise the capture lacks ranks, and only the captured stages are numbered.
    pub are_numbered: bool,
    /// The last stage sends to the first, so each rank has several chunks of the model.
    pub is_interleaved: bool,
}

impl Stages {
    /// `graph` is any step, and `links` are those of all steps.
    pub(super) fn of(
        ranks: &[&RankSummary],
        membership: &Membership,
        graph: &StepGraph,
        links: &[StageLink],
    ) -> Self {
        let named: Option<Vec<u32>> = ranks
            .iter()
            .map(|captured| captured.rank.imported.as_ref()?.stage)
            .collect();
        if let Some(of_lane) = named {
            return Self::new(of_lane, true, links);
        }
        let mut pipelines = LinkedLanes::new(ranks.len());
        for &[one, other] in links {
            pipelines.link(one, other);
        }
        let are_numbered = membership.larger_world_size.is_none();
        let mut of_lane = vec![0; ranks.len()];
        if are_numbered {
            // Frameworks give the stages of a pipeline rising ranks.
            for pipeline in pipelines.into_sets() {
                for (stage, lane) in (0..).zip(pipeline) {
                    of_lane[lane] = stage;
                }
            }
        } else {
            for (stage, lanes) in (0..).zip(lanes_that_transfer_alike(graph, &pipelines)) {
                for lane in lanes {
                    of_lane[lane] = stage;
                }
            }
        }
        Self::new(of_lane, are_numbered, links)
    }

    fn new(of_lane: Vec<u32>, are_numbered: bool, links: &[StageLink]) -> Self {
        Self {
            is_interleaved: links
                .iter()
                .any(|&[one, other]| of_lane[one].abs_diff(of_lane[other]) > 1),
            of_lane,
            are_numbered,
        }
    }

    /// The stages that have a lane, in order.
    pub fn captured(&self) -> BTreeSet<u32> {
        self.of_lane.iter().copied().collect()
    }
}

/// Groups the lanes of a capture that lacks ranks. A lane's place among the captured ones says nothing there.
fn lanes_that_transfer_alike(graph: &StepGraph, pipelines: &LinkedLanes) -> Vec<Vec<usize>> {
    let lane_count = graph.lanes.len();
    let patterns: Vec<TransferPattern> = (0..lane_count)
        .map(|lane| TransferPattern::of(graph, lane))
        .collect();
    let mut same_stage = LinkedLanes::new(lane_count);
    let mut sharing: BTreeMap<&Name, BTreeSet<usize>> = BTreeMap::new();
    for call in graph.calls.iter().filter(|call| call.what.kind.involves_all()) {
        sharing
            .entry(&call.what.communicator)
            .or_default()
            .insert(call.lane());
    }
    for lanes in sharing.values() {
        let distinct_pipelines: BTreeSet<usize> = lanes.iter().map(|&lane| pipelines.set_of(lane)).collect();
        let Some(&first) = lanes.first() else { continue };
        let is_one_stage = distinct_pipelines.len() == lanes.len()
            && lanes
                .iter()
                .all(|&lane| patterns[lane].warms_up_like(&patterns[first]));
        for &lane in lanes.iter().filter(|_| is_one_stage) {
            same_stage.link(first, lane);
        }
    }
    let mut representatives: Vec<usize> = Vec::new();
    for lane in 0..lane_count {
        let is_alike =
            |&&other: &&usize| !pipelines.are_linked(lane, other) && patterns[lane].is_like(&patterns[other]);
        match representatives.iter().find(is_alike) {
            Some(&other) => same_stage.link(lane, other),
            None => representatives.push(lane),
        }
    }
    same_stage.into_sets()
}

/// Where in its work a lane sends and receives.
struct TransferPattern {
    /// For each transfer, the share of the lane's kernels that ran since the transfer before it.
    shares: Vec<f64>,
    /// The share of a single kernel.
    resolution: f64,
}

impl TransferPattern {
    fn of(graph: &StepGraph, lane: usize) -> Self {
        let lane = &graph.lanes[lane];
        let resolution = 1.0 / lane.kernel_count.max(1) as f64;
        let is_transfer = |call: &&Call| !call.what.kind.involves_all();
        let mut shares = Vec::new();
        let mut before = 0;
        for call in graph.calls[lane.calls.clone()].iter().filter(is_transfer) {
            shares.push(f64::from(call.kernels_before.saturating_sub(before)) * resolution);
            before = call.kernels_before;
        }
        Self { shares, resolution }
    }

    fn agrees_at(&self, other: &Self, index: usize) -> bool {
        let (own, theirs) = (self.shares[index], other.shares[index]);
        (own - theirs).abs() <= 0.25 * own.max(theirs) + (2.0 * self.resolution).min(0.01)
    }

    fn is_like(&self, other: &Self) -> bool {
        self.shares.len() == other.shares.len()
            && (0..self.shares.len()).all(|index| self.agrees_at(other, index))
    }

    /// A weaker test, because overlapped transfers start at other points on ranks that wait.
    fn warms_up_like(&self, other: &Self) -> bool {
        let agreeing =
            (0..self.shares.len().min(other.shares.len())).filter(|&index| self.agrees_at(other, index));
        self.shares.len() == other.shares.len()
            && (self.shares.is_empty() || self.agrees_at(other, 0))
            && 2 * agreeing.count() >= self.shares.len()
    }
}
