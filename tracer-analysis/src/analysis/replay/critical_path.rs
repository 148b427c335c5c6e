//! Finds the chain of work that decides how long the measured steps take.
//!
//! The walk goes backwards from the lane that ends last. It stays on a lane while that does its own work. Where the lane
//! waited for a call, it goes on at the lane that arrived last. Each move follows a dependency of the replay, and steps
//! that wait in a circle are not replayed, so the walk ends.

use foldhash::HashMap;

use super::graph::{CallId, Instruction, StepDurations, StepGraph};
use super::job::Replay;
use crate::model::{MILLISECOND, Name, Time};

/// Segments of two ranks that overlap by less than this do so because of their clocks.
const MAX_CLOCK_ERROR: Time = MILLISECOND;

/// A part of the critical path that is on one rank.
#[derive(Clone, Debug, PartialEq)]
pub struct PathSegment {
    /// The index of the rank among the summaries.
    pub rank_index: usize,
    /// When it began, on the clock of the rank's summary.
    pub start: Time,
    /// When it ended, on the same clock.
    pub end: Time,
    /// What the rank did.
    pub work: PathWork,
}

/// What a rank does while it is on the critical path.
#[derive(Clone, Debug, PartialEq)]
pub enum PathWork {
    /// Its kernels and the gaps between them.
    Own {
        /// The time in kernels.
        computing: Time,
    },
    /// A collective, a send or a receive, after its last member has arrived.
    Transfer {
        /// The operation, such as `allReduce`.
        operation: Name,
    },
}

/// A lane, and how many of its instructions are done.
#[derive(Clone, Copy)]
struct Position {
    lane: usize,
    done: usize,
}

/// How far a lane had got after some of its instructions.
#[derive(Clone, Copy, Default)]
struct Progress {
    /// The measured time from the lane's start.
    time: Time,
    computing: Time,
}

/// The measured course of one lane in one step.
struct Course {
    /// By the number of instructions that are done.
    progress: Vec<Progress>,
    /// How many instructions were done before each call was issued.
    issued_after: HashMap<CallId, usize>,
}

/// The walk through one step.
struct Walk<'a> {
    graph: &'a StepGraph,
    durations: &'a StepDurations,
    rank_indices: &'a [usize],
    /// Only the lanes that the path touches have an entry.
    courses: HashMap<usize, Course>,
    /// The latest segment is first.
    path: &'a mut Vec<PathSegment>,
}

impl Replay<'_> {
    /// One path for each set of ranks that wait for each other, in order of time. There is none unless the replay is
    /// trusted.
    pub fn critical_path(&self) -> Vec<PathSegment> {
        if !self.check.is_trusted() {
            return Vec::new();
        }
        let components = self.components.iter().filter(|lanes| lanes.len() > 1);
        components.flat_map(|lanes| self.path_through(lanes)).collect()
    }

    fn path_through(&self, lanes: &[usize]) -> Vec<PathSegment> {
        let mut path = Vec::new();
        // The number of the step that was walked last, and the lane at whose start that walk ended.
        let mut later: Option<(u64, usize)> = None;
        for (graph, durations) in self.steps.iter().zip(&self.durations).rev() {
            let end_of = |&lane: &usize| graph.lanes[lane].start + graph.lanes[lane].length;
            let last_lane = match later {
                Some((number, lane)) if number.checked_sub(1) == graph.number => lane,
                _ => lanes.iter().copied().max_by_key(end_of).unwrap_or_default(),
            };
            let mut walk = Walk {
                graph,
                durations,
                rank_indices: &self.rank_indices,
                courses: HashMap::default(),
                path: &mut path,
            };
            let first_lane = walk.back_from_end_of(last_lane);
            later = graph.number.map(|number| (number, first_lane));
        }
        path.reverse();
        path
    }
}

impl Course {
    fn of(graph: &StepGraph, durations: &StepDurations, lane: usize) -> Self {
        let mut now = Progress::default();
        let mut progress = vec![now];
        let mut issued_after = HashMap::default();
        let mut piece = graph.lanes[lane].pieces.start;
        for (done, &instruction) in graph.lanes[lane].instructions.iter().enumerate() {
            match instruction {
                Instruction::Work => {
                    now.time += durations.computing[piece] + durations.idle[piece];
                    now.computing += durations.computing[piece];
                    piece += 1;
                }
                Instruction::Issue(id) => {
                    issued_after.insert(id, done);
                }
                Instruction::Await(id) => now.time = now.time.max(graph.call(id).end - graph.call(id).slack),
            }
            progress.push(now);
        }
        Self {
            progress,
            issued_after,
        }
    }
}

impl Walk<'_> {
    /// Returns the lane at whose start the path enters the step.
    fn back_from_end_of(&mut self, lane: usize) -> usize {
        let mut at = Position {
            lane,
            done: self.graph.lanes[lane].instructions.len(),
        };
        while let Some(previous) = at.done.checked_sub(1) {
            let progress = &self.course(at.lane).progress;
            let before = progress[previous];
            let after = progress[at.done];
            at.done = previous;
            match self.graph.lanes[at.lane].instructions[previous] {
                Instruction::Work => {
                    let computing = after.computing - before.computing;
                    self.add(at.lane, before.time, after.time, PathWork::Own { computing });
                }
                Instruction::Await(id) if after.time > before.time => {
                    at = self.back_through_call(id, after.time)
                }
                Instruction::Await(_) | Instruction::Issue(_) => {}
            }
        }
        at.lane
    }

    /// Follows a call, and those that it was queued behind, back to the work that issued them.
    fn back_through_call(&mut self, mut id: CallId, mut until: Time) -> Position {
        let graph = self.graph;
        loop {
            let call = graph.call(id);
            let last_id = self.last_arrival(id);
            let met = call.start + (graph.start_of(last_id) - graph.start_of(id)).max(0);
            let operation = call.what.operation.clone();
            self.add(call.lane(), met, until, PathWork::Transfer { operation });

            let last = graph.call(last_id);
            let lane = last.lane();
            let course = self.course(lane);
            let done = course.issued_after.get(&last_id).copied().unwrap_or(0);
            let issued = course.progress[done].time;
            let queued_behind = last
                .previous
                .filter(|&previous| graph.call(previous).end > issued);
            let Some(previous) = queued_behind else {
                self.add(lane, issued, last.start, PathWork::Own { computing: 0 });
                return Position { lane, done };
            };
            id = previous;
            until = last.start;
        }
    }

    /// The call whose arrival let this one go on. That may be the call itself.
    fn last_arrival(&self, id: CallId) -> CallId {
        let graph = self.graph;
        let meetings = graph.call(id).arrives_at.iter();
        meetings
            .map(|&meeting| &graph.meetings[meeting as usize])
            .find(|meeting| meeting.released().contains(&id))
            .map_or(id, |meeting| graph.last_arrival(meeting))
    }

    fn course(&mut self, lane: usize) -> &Course {
        let entry = self.courses.entry(lane);
        entry.or_insert_with(|| Course::of(self.graph, self.durations, lane))
    }

    /// Adds the segment that comes before all so far. The times are from the start of the lane.
    fn add(&mut self, lane: usize, start: Time, end: Time, work: PathWork) {
        let origin = self.graph.lanes[lane].own_start;
        let mut segment = PathSegment {
            rank_index: self.rank_indices[lane],
            start: origin.saturating_add(start),
            end: origin.saturating_add(end),
            work,
        };
        if let Some(next) = self.path.last_mut() {
            if (0..MAX_CLOCK_ERROR).contains(&segment.end.saturating_sub(next.start)) {
                segment.end = next.start;
            }
            if next.absorb(&segment) {
                return;
            }
        }
        if segment.start < segment.end {
            self.path.push(segment);
        }
    }
}

impl PathSegment {
    /// Joins own work with the own work that ends where it starts. Returns whether it did.
    fn absorb(&mut self, earlier: &Self) -> bool {
        let is_adjacent = earlier.rank_index == self.rank_index && earlier.end == self.start;
        match (&mut self.work, &earlier.work) {
            (PathWork::Own { computing }, PathWork::Own { computing: more }) if is_adjacent => {
                *computing += more;
                self.start = self.start.min(earlier.start);
                true
            }
            _ => false,
        }
    }
}
