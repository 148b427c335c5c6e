//! Changes the transfers whose time depends on the work that was changed.
//!
//! A rank with more tokens also sends more. A slow stage waits less for others. A fused kernel
//! includes its slowest member's computing.

use foldhash::HashMap;

use super::graph::{Call, Durations, Meeting, StepGraph};
use super::job::Replay;
use crate::analysis::statistics::{CountAndTime, scaled};
use crate::model::{Name, Time};

impl Replay<'_> {
    /// Gives the fused kernels that `lanes` are members of the time that their like take without these lanes.
    pub fn fuse_like_others(&self, durations: &mut Durations, lanes: &[usize]) {
        let mut is_changed = vec![false; self.ranks.len()];
        for &lane in lanes {
            is_changed[lane] = true;
        }
        let has_changed_lane = |graph: &StepGraph, meeting: &Meeting| {
            meeting.calls.iter().any(|&id| is_changed[graph.call(id).lane()])
        };
        let mut usual: HashMap<(&Name, Option<u32>), CountAndTime> = HashMap::default();
        for (graph, durations) in self.steps.iter().zip(&*durations) {
            for meeting in fused_meetings(graph).filter(|meeting| !has_changed_lane(graph, meeting)) {
                let id = meeting.calls[0];
                usual
                    .entry(fused_class(graph.call(id)))
                    .or_default()
                    .add_one(durations.transfer[id as usize]);
            }
        }
        for (graph, durations) in self.steps.iter().zip(durations) {
            for meeting in fused_meetings(graph).filter(|meeting| has_changed_lane(graph, meeting)) {
                let Some(like) = usual.get(&fused_class(graph.call(meeting.calls[0]))) else {
                    continue;
                };
                for &id in meeting.released() {
                    durations.transfer[id as usize] = like.time / like.count as Time;
                }
            }
        }
    }

    /// Lets a lane wait as long as its `peers` do for the stages that were not captured. A slow lane waits less.
    pub fn wait_like_peers(&self, durations: &mut Durations, lane: usize, peers: &[usize]) {
        let calls_of = |graph: &StepGraph, lane: usize| graph.lanes[lane].calls.clone();
        for (graph, durations) in self.steps.iter().zip(durations) {
            if !graph.calls[calls_of(graph, lane)]
                .iter()
                .any(Call::is_lone_transfer)
            {
                continue;
            }
            let mut shortest: HashMap<u32, Time> = HashMap::default();
            for call in peers.iter().flat_map(|&peer| &graph.calls[calls_of(graph, peer)]) {
                let known = shortest.entry(call.position).or_insert(call.duration());
                *known = call.duration().min(*known);
            }
            for index in calls_of(graph, lane).filter(|&index| graph.calls[index].is_lone_transfer()) {
                if let Some(&time) = shortest.get(&graph.calls[index].position) {
                    durations.transfer[index] = time;
                }
            }
        }
    }

    /// Gives every meeting the time that it would take if its members had the mean size of their position.
    pub fn even_out_sizes(&self, durations: &mut Durations) {
        let mut sizes: HashMap<u32, CountAndTime> = HashMap::default();
        for call in self.steps.iter().flat_map(|graph| &graph.calls) {
            if let Some(bytes) = call.what.bytes {
                sizes.entry(call.position).or_default().add_one(bytes);
            }
        }
        for (graph, durations) in self.steps.iter().zip(durations) {
            for meeting in &graph.meetings {
                let largest = meeting
                    .calls
                    .iter()
                    .map(|&id| graph.call(id))
                    .max_by_key(|call| call.what.bytes);
                let Some((bytes, like)) =
                    largest.and_then(|call| call.what.bytes.zip(sizes.get(&call.position)))
                else {
                    continue;
                };
                let factor = like.time as f64 / like.count as f64 / bytes as f64;
                // Latency dominates a small transfer, so a much larger one would not take that much longer.
                for &id in meeting.released().iter().filter(|_| bytes > 0) {
                    durations.transfer[id as usize] =
                        scaled(durations.transfer[id as usize], factor.min(2.0));
                }
            }
        }
    }

    /// Gives every fused kernel the mean time of its like.
    pub(super) fn even_out_fused_kernels(&self, durations: &mut Durations) {
        let mut usual: HashMap<(&Name, Option<u32>), CountAndTime> = HashMap::default();
        let is_fused = |(call, _): &(&Call, &mut Time)| call.is_matched && call.what.computes;
        for (graph, durations) in self.steps.iter().zip(durations.iter_mut()) {
            for (call, time) in graph.calls.iter().zip(&mut durations.transfer).filter(is_fused) {
                usual.entry(fused_class(call)).or_default().add_one(*time);
            }
        }
        for (graph, durations) in self.steps.iter().zip(durations) {
            for (call, time) in graph.calls.iter().zip(&mut durations.transfer).filter(is_fused) {
                let like = usual[&fused_class(call)];
                *time = like.time / like.count as Time;
            }
        }
    }
}

fn fused_meetings(graph: &StepGraph) -> impl Iterator<Item = &Meeting> {
    graph
        .meetings
        .iter()
        .filter(|meeting| graph.call(meeting.calls[0]).what.computes)
}

fn fused_class(call: &Call) -> (&Name, Option<u32>) {
    (&call.what.operation, call.after_piece)
}
