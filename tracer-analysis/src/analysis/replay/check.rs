//! Checks that the replay of the unchanged job gives the measured step.

use super::graph::{Durations, StepGraph};
use super::simulation::replay_step;
use super::transfer_times::unmatched_time;
use crate::analysis::membership::Membership;
use crate::analysis::statistics::share;
use crate::model::Time;

/// The replay is trusted if its step is within this share of the measured one.
const MAX_ERROR: f64 = 0.02;
/// It is not trusted if the ranks spend more than this share of the step in calls that should have matched.
const MAX_UNMATCHED_SHARE: f64 = 0.1;

/// How well the replay of the unchanged job agrees with the capture. The times are for the mean step and rank.
#[derive(Clone, Copy, Default)]
pub(in crate::analysis) struct Check {
    pub measured: Time,
    pub replayed: Time,
    /// The time in calls whose other members were captured, and still could not be found, or did not end with them.
    pub unmatched: Time,
    /// The number of steps that were left out because their calls wait for each other in a circle.
    pub circular_steps: usize,
}

impl Check {
    /// Replays each step from its measured start, and removes the circular ones. Returns `None` if none remains.
    pub(super) fn run(
        steps: &mut Vec<StepGraph>,
        durations: &mut Durations,
        membership: &Membership,
    ) -> Option<Self> {
        let step_count = steps.len();
        let mut measured = 0.0;
        let mut replayed = 0.0;
        let mut unmatched = 0.0;
        for (graph, of_step) in std::mem::take(steps).into_iter().zip(std::mem::take(durations)) {
            let mut times: Vec<Time> = graph.lanes.iter().map(|lane| lane.start).collect();
            if !replay_step(&graph, &of_step, &mut times, |_, _, _| {}) {
                continue;
            }
            for (lane, end) in graph.lanes.iter().zip(times) {
                measured += lane.length as f64;
                replayed += (end - lane.start) as f64;
            }
            unmatched += unmatched_time(&graph, &of_step.transfer, membership);
            steps.push(graph);
            durations.push(of_step);
        }
        let lane_steps = steps.len() * steps.first()?.lanes.len();
        let mean = |sum: f64| (sum / lane_steps as f64).round() as Time;
        (mean(measured) > 0).then(|| Self {
            measured: mean(measured),
            replayed: mean(replayed),
            unmatched: mean(unmatched),
            circular_steps: step_count - steps.len(),
        })
    }

    pub fn is_close(&self) -> bool {
        share((self.replayed - self.measured).abs(), self.measured) <= MAX_ERROR
    }

    /// Whether what the replay says about a changed job can be believed.
    pub fn is_trusted(&self) -> bool {
        self.is_close() && share(self.unmatched, self.measured) <= MAX_UNMATCHED_SHARE
    }
}
