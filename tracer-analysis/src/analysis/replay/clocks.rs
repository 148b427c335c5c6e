//! Puts the lanes of one step on one clock, from the calls that ended together.

use super::graph::StepGraph;
use crate::analysis::statistics::median;
use crate::model::Time;

/// Sets of lanes whose starts are known relative to each other.
pub(super) struct LinkedLanes {
    set_of: Vec<usize>,
    members: Vec<Vec<usize>>,
    /// For each set that has been joined to another: that set, and the error of the link.
    joined: Vec<Option<(usize, Time)>>,
    /// How wrong the links that are now being made may be. It never falls.
    error: Time,
}

impl LinkedLanes {
    pub fn new(lane_count: usize) -> Self {
        Self {
            set_of: (0..lane_count).collect(),
            members: (0..lane_count).map(|lane| vec![lane]).collect(),
            joined: vec![None; lane_count],
            error: 0,
        }
    }

    pub fn are_linked(&self, one: usize, other: usize) -> bool {
        self.set_of[one] == self.set_of[other]
    }

    /// How wrong the difference between two lanes' starts may be, if they are linked.
    pub fn max_error(&self, mut one: usize, mut other: usize) -> Option<Time> {
        let mut ancestors = vec![(one, 0)];
        while let Some((parent, error)) = self.joined[one] {
            ancestors.push((parent, error));
            one = parent;
        }
        let mut error = 0;
        loop {
            if let Some(&(_, own_error)) = ancestors.iter().find(|&&(set, _)| set == other) {
                return Some(error.max(own_error));
            }
            (other, error) = self.joined[other]?;
        }
    }

    /// A number that linked lanes share.
    pub fn set_of(&self, lane: usize) -> usize {
        self.set_of[lane]
    }

    /// The sets, each in order of lane.
    pub fn into_sets(mut self) -> Vec<Vec<usize>> {
        self.members.retain(|set| !set.is_empty());
        for set in &mut self.members {
            set.sort_unstable();
        }
        self.members.sort_unstable();
        self.members
    }

    /// Joins the sets of two lanes.
    pub fn link(&mut self, one: usize, other: usize) {
        let mut kept = self.set_of[one];
        let mut moved = self.set_of[other];
        if kept == moved {
            return;
        }
        if self.members[moved].len() > self.members[kept].len() {
            std::mem::swap(&mut kept, &mut moved);
        }
        self.joined[moved] = Some((kept, self.error));
        for lane in std::mem::take(&mut self.members[moved]) {
            self.set_of[lane] = kept;
            self.members[kept].push(lane);
        }
    }

    /// Records that `other` started `offset` after `one`, unless their starts are already linked.
    pub fn align(&mut self, graph: &mut StepGraph, one: usize, other: usize, offset: Time) {
        if self.are_linked(one, other) {
            return;
        }
        let error = graph.lanes[other].start - graph.lanes[one].start - offset;
        let size = |lane: usize| self.members[self.set_of[lane]].len();
        let (moved, shift) = if size(other) > size(one) {
            (one, error)
        } else {
            (other, -error)
        };
        for &lane in &self.members[self.set_of[moved]] {
            graph.lanes[lane].start += shift;
        }
        self.link(one, other);
    }

    /// Aligns the lanes that meet in `series`. Each is a list of meetings with the same lanes in the same order.
    ///
    /// The members of a short collective end closest together, so the series with the shortest ones are used first.
    pub fn align_by_meetings(&mut self, graph: &mut StepGraph, mut series: Vec<Vec<Vec<u32>>>) {
        series.sort_by_cached_key(|meetings| usual_transfer(graph, meetings));
        for meetings in series {
            let Some(first) = meetings.first() else { continue };
            let error = usual_transfer(graph, &meetings);
            for member in 1..first.len() {
                let one = graph.call(first[0]).lane();
                let other = graph.call(first[member]).lane();
                if self.are_linked(one, other) {
                    continue;
                }
                let offsets = meetings
                    .iter()
                    .map(|calls| graph.call(calls[0]).end - graph.call(calls[member]).end);
                let offset = median(offsets).unwrap_or(0);
                // The members of a meeting end no further apart than its transfer lasts.
                self.error = error;
                self.align(graph, one, other, offset);
            }
        }
    }
}

fn usual_transfer(graph: &StepGraph, meetings: &[Vec<u32>]) -> Time {
    let shortest = |calls: &Vec<u32>| calls.iter().map(|&id| graph.call(id).duration()).min();
    median(meetings.iter().filter_map(shortest)).unwrap_or(0)
}
