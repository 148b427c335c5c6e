//! Finds the meetings of one step, and puts its lanes on one clock.

use std::collections::BTreeMap;

use super::clocks::LinkedLanes;
use super::graph::{CallId, StepGraph};
use super::loading::LoadedStep;
use super::transfers::{StageLink, Transfers};
use crate::align::CollectiveKind;
use crate::analysis::membership::Membership;
use crate::analysis::summary::RankSummary;
use crate::model::{MICROSECOND, Name, Time};

/// A call that ends this long before the last member arrives did not wait for it.
const MIN_EARLY_END: Time = 50 * MICROSECOND;

/// A step with its meetings.
pub(super) struct MatchedStep {
    pub graph: StepGraph,
    /// The lanes that meet, directly or through others.
    pub linked: LinkedLanes,
    pub stage_links: Vec<StageLink>,
}

pub(super) fn match_step(step: LoadedStep, ranks: &[&RankSummary], membership: &Membership) -> MatchedStep {
    let LoadedStep {
        mut graph,
        collectives,
    } = step;
    let mut groups = collective_groups(&graph, &collectives);
    groups.extend(kernel_groups(&graph));

    // The transfers are matched by time, which the collectives' clock helps with. They often give a better clock.
    let mut series = ending_together(&graph, &groups);
    let mut linked = LinkedLanes::new(ranks.len());
    linked.align_by_meetings(&mut graph, series.clone());
    let transfers = Transfers::find(&graph, ranks, membership, &linked);
    if !transfers.series.is_empty() {
        series.extend(transfers.series);
        linked = LinkedLanes::new(ranks.len());
        linked.align_by_meetings(&mut graph, series);
    }

    for calls in groups {
        let is_whole = membership.has_all_members(&graph.call(calls[0]).what.communicator);
        add_group(&mut graph, calls, is_whole);
    }
    for calls in transfers.groups {
        let communicator = &graph.call(calls[0]).what.communicator;
        let is_single = graph.call(calls[0]).what.kind != CollectiveKind::Batch;
        let is_whole = is_single || membership.has_all_members(communicator);
        add_group(&mut graph, calls, is_whole);
    }
    for calls in transfers.batches {
        let is_whole = membership.has_all_members(&graph.call(calls[0]).what.communicator);
        graph.add_meeting(&calls, 1, is_whole);
    }
    graph.meetings.shrink_to_fit();
    MatchedStep {
        graph,
        linked,
        stage_links: transfers.stage_links,
    }
}

/// The calls of each collective that several lanes have.
fn collective_groups(graph: &StepGraph, collectives: &[Option<u32>]) -> Vec<Vec<CallId>> {
    let mut calls: Vec<(u32, CallId)> = (0..graph.calls.len() as CallId)
        .filter_map(|id| Some((collectives[id as usize]?, id)))
        .collect();
    calls.sort_unstable();
    calls
        .chunk_by(|(one, _), (next, _)| one == next)
        .filter(|members| members.len() > 1)
        .map(|members| members.iter().map(|&(_, id)| id).collect())
        .collect()
}

/// The same for the kernels that wait. They are matched by position, if all their ranks have equally many.
fn kernel_groups(graph: &StepGraph) -> Vec<Vec<CallId>> {
    let mut by_communicator: BTreeMap<&Name, Vec<CallId>> = BTreeMap::new();
    for (id, call) in (0..).zip(&graph.calls).filter(|(_, call)| call.what.is_kernel) {
        by_communicator
            .entry(&call.what.communicator)
            .or_default()
            .push(id);
    }
    let mut groups = Vec::new();
    for calls in by_communicator.values() {
        let by_lane: Vec<&[CallId]> = calls
            .chunk_by(|&one, &next| graph.call(one).lane == graph.call(next).lane)
            .collect();
        let count = by_lane[0].len();
        if by_lane.len() > 1 && by_lane.iter().all(|calls| calls.len() == count) {
            groups.extend((0..count).map(|nth| by_lane.iter().map(|calls| calls[nth]).collect()));
        }
    }
    groups
}

/// The groups whose members end together, by communicator and lanes.
fn ending_together(graph: &StepGraph, groups: &[Vec<CallId>]) -> Vec<Vec<Vec<CallId>>> {
    let mut series: BTreeMap<(&Name, Vec<u32>), Vec<Vec<CallId>>> = BTreeMap::new();
    for calls in groups {
        let what = &graph.call(calls[0]).what;
        if what.kind == CollectiveKind::Mutual {
            let lanes = calls.iter().map(|&id| graph.call(id).lane).collect();
            series
                .entry((&what.communicator, lanes))
                .or_default()
                .push(calls.clone());
        }
    }
    series.into_values().collect()
}

/// Adds a meeting. A send may be buffered, and a broadcast's members need not all wait, so these may have left early.
fn add_group(graph: &mut StepGraph, mut calls: Vec<CallId>, is_whole: bool) {
    let last_start = calls.iter().map(|&id| graph.start_of(id)).max().unwrap_or(0);
    let has_left_early = |&id: &CallId| {
        let may_leave = !matches!(
            graph.call(id).what.kind,
            CollectiveKind::Mutual | CollectiveKind::Receive
        );
        may_leave && graph.end_of(id) + MIN_EARLY_END < last_start
    };
    calls.sort_by_key(has_left_early);
    let released_count = calls.iter().filter(|id| !has_left_early(id)).count();
    graph.add_meeting(&calls, released_count, is_whole);
}
