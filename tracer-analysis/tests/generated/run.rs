//! One run of a job, and the length of its steps.

use crate::conditions::Conditions;
use crate::job::Job;
use crate::program::COMPUTING_STREAM;
use crate::simulation::{Step, Timeline, simulate};
use crate::trainer::program;

/// The timelines of all ranks, in order of rank.
pub struct Run(pub Vec<Timeline>);

/// The steps that a profiler records. The one before them brings the job into its rhythm.
pub fn recorded_steps(timeline: &Timeline) -> &[Step] {
    &timeline.steps[1..]
}

impl Run {
    pub fn of(job: &Job, conditions: &Conditions) -> Self {
        let programs = (0..job.layout.world()).map(|rank| program(job, conditions, rank));
        Self(simulate(programs.collect(), &job.machine))
    }

    /// The length of each recorded step, as the mean over the ranks.
    pub fn step_times(&self) -> Vec<f64> {
        let mut times = vec![0.0; recorded_steps(&self.0[0]).len()];
        for timeline in &self.0 {
            for (time, step) in times.iter_mut().zip(recorded_steps(timeline)) {
                *time += (step.interval.end - step.interval.start) / self.0.len() as f64;
            }
        }
        times
    }

    /// For how long, in the mean step, a rank's kernels wait for nothing but their launches.
    pub fn wait_for_launches(&self, rank: usize) -> f64 {
        let timeline = &self.0[rank];
        let steps = recorded_steps(timeline);
        let wait_of = |&task: &usize| {
            let earlier = timeline.program.tasks[task].after.iter();
            let ready = earlier
                .map(|&earlier| timeline.runs[earlier].end)
                .fold(0.0, f64::max);
            (timeline.launches[task].end - ready).max(0.0)
        };
        let kernels = timeline.program.streams[COMPUTING_STREAM].iter();
        let recorded = kernels.filter(|&&task| task >= steps[0].tasks.start);
        recorded.map(wait_of).sum::<f64>() / steps.len() as f64
    }

    pub fn mean_step(&self) -> f64 {
        let times = self.step_times();
        times.iter().sum::<f64>() / times.len() as f64
    }
}
