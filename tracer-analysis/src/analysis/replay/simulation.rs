//! Replays one step.

use super::graph::{CallId, Instruction, StepDurations, StepGraph};
use crate::model::{Span, Time};

/// What a lane did for a while in a replay.
#[derive(Clone, Copy)]
pub(in crate::analysis) enum Activity {
    /// It did a piece of its own work.
    Work,
    /// It waited for this call, whose meeting was complete at `met`.
    Wait { call: CallId, met: Time },
}

#[derive(Clone, Copy, Default)]
struct CallState {
    issued: Time,
    /// When its meeting was complete, once that is known.
    met: Option<Time>,
    /// The calls that were issued and wait for this one to end, as a linked list.
    first_follower: Option<CallId>,
    next_follower: Option<CallId>,
    is_awaited: bool,
}

#[derive(Clone, Copy)]
struct MeetingState {
    missing: usize,
    latest: Time,
}

#[derive(Clone, Copy)]
struct LaneState {
    instruction: usize,
    piece: usize,
    /// When the host had launched the pieces so far.
    launched: Time,
}

struct Simulation<'a> {
    graph: &'a StepGraph,
    durations: &'a StepDurations,
    calls: Vec<CallState>,
    meetings: Vec<MeetingState>,
    runnable_lanes: Vec<usize>,
    /// The calls that were issued, and whose previous call has ended.
    arriving: Vec<CallId>,
}

/// Replays a step whose lanes start at `times`, and moves these to the lanes' ends.
///
/// Returns `false` if the lanes wait for each other in a circle, which means that calls were matched wrongly.
pub(super) fn replay_step(
    graph: &StepGraph,
    durations: &StepDurations,
    times: &mut [Time],
    mut observe: impl FnMut(usize, Activity, Span),
) -> bool {
    let mut simulation = Simulation::new(graph, durations);
    let mut lanes: Vec<LaneState> = graph
        .lanes
        .iter()
        .zip(&*times)
        .map(|(lane, start)| LaneState {
            launched: start - lane.host_lead,
            instruction: 0,
            piece: lane.pieces.start,
        })
        .collect();
    while let Some(lane) = simulation.runnable_lanes.pop() {
        let state = &mut lanes[lane];
        let now = &mut times[lane];
        for &instruction in &graph.lanes[lane].instructions[state.instruction..] {
            let before = *now;
            match instruction {
                Instruction::Work => {
                    if graph.pieces[state.piece].follows_wait {
                        state.launched = state.launched.max(before);
                    }
                    state.launched += durations.host[state.piece];
                    *now += durations.computing[state.piece] + durations.idle[state.piece];
                    *now = state.launched.max(*now);
                    observe(lane, Activity::Work, (before, *now));
                    state.piece += 1;
                }
                Instruction::Issue(call) => simulation.issue(call, *now),
                Instruction::Await(call) => {
                    let Some(met) = simulation.calls[call as usize].met else {
                        simulation.calls[call as usize].is_awaited = true;
                        break;
                    };
                    *now = before.max(met + durations.transfer[call as usize] - graph.call(call).slack);
                    observe(lane, Activity::Wait { call, met }, (before, *now));
                }
            }
            state.instruction += 1;
        }
    }
    let mut progress = lanes.iter().zip(&graph.lanes);
    progress.all(|(state, lane)| state.instruction == lane.instructions.len())
}

impl<'a> Simulation<'a> {
    fn new(graph: &'a StepGraph, durations: &'a StepDurations) -> Self {
        let meetings = graph.meetings.iter().map(|meeting| MeetingState {
            missing: meeting.calls.len(),
            latest: Time::MIN,
        });
        Self {
            graph,
            durations,
            calls: vec![CallState::default(); graph.calls.len()],
            meetings: meetings.collect(),
            runnable_lanes: (0..graph.lanes.len()).collect(),
            arriving: Vec::new(),
        }
    }

    fn end_of(&self, id: CallId) -> Option<Time> {
        Some(self.calls[id as usize].met? + self.durations.transfer[id as usize])
    }

    fn issue(&mut self, id: CallId, time: Time) {
        self.calls[id as usize].issued = time;
        if let Some(previous) = self.graph.call(id).previous
            && self.end_of(previous).is_none()
        {
            self.calls[id as usize].next_follower = self.calls[previous as usize].first_follower.replace(id);
            return;
        }
        self.arriving.push(id);
        while let Some(next) = self.arriving.pop() {
            self.arrive(next);
        }
    }

    fn arrive(&mut self, id: CallId) {
        let graph = self.graph;
        let call = graph.call(id);
        let previous_end = call.previous.and_then(|previous| self.end_of(previous));
        let time = self.calls[id as usize]
            .issued
            .max(previous_end.unwrap_or(Time::MIN))
            + call.delay;
        if !call.is_matched {
            self.release(id, time);
        }
        for &meeting in &call.arrives_at {
            let state = &mut self.meetings[meeting as usize];
            state.latest = state.latest.max(time);
            state.missing -= 1;
            if state.missing == 0 {
                let met = state.latest;
                for &released in graph.meetings[meeting as usize].released() {
                    self.release(released, met);
                }
            }
        }
    }

    fn release(&mut self, id: CallId, met: Time) {
        let state = &mut self.calls[id as usize];
        state.met = Some(met);
        if state.is_awaited {
            self.runnable_lanes.push(self.graph.call(id).lane());
        }
        let mut follower = state.first_follower;
        while let Some(next) = follower {
            self.arriving.push(next);
            follower = self.calls[next as usize].next_follower;
        }
    }
}
