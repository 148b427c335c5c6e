//! Watches the job's training loop by reading its memory: for skipped steps, for phases, and for its own step
//! count.
//!
//! Nothing here runs in the job. If the loop cannot be read, the capture goes on without these.

use tracer_analysis::model::event::{Entry, Event, ExitSeen, ProbeRole};
use tracer_analysis::model::{MILLISECOND, Notice, NoticeKind, SECOND, StepData, Time, phase};

use super::options::CaptureOptions;
use super::process::TracedProcess;
use crate::sources::training_loop::TrainingLoop;

const READ_INTERVAL: Time = 20 * MILLISECOND;
const MONITOR_READ_INTERVAL: Time = 50 * MILLISECOND;
/// How long the job's own step count is searched for.
const JOB_COUNT_TIMEOUT: Time = SECOND;
/// A smaller `--start-step` gives no notice. It is soon reached, whatever the user meant.
const MIN_SUSPECT_START_STEP: u64 = 20;
/// The same limit, for a job whose own count is not known.
const MIN_SUSPECT_START_STEP_WITHOUT_COUNT: u64 = 100;

/// A capture's view of the job's training loop. The default one watches nothing.
#[derive(Default)]
pub struct TrainingLoopWatcher {
    /// `None` unless the job is a Python program with torch.
    training_loop: Option<TrainingLoop>,
    /// The skipped steps that wait for the probes' events to come as far. The newest is first.
    skipped_steps: Vec<SkippedStep>,
    start_step_check: Option<StartStepCheck>,
    /// It is false with a step marker of the user's, since the steps may then be those of an evaluation.
    shows_phases: bool,
}

struct SkippedStep {
    tid: u32,
    end: Time,
}

/// A `--start-step` that has not yet been compared with the job's own count.
struct StartStepCheck {
    start_step: u64,
    deadline: Time,
}

/// A notice for a user who may have taken `--start-step` for the job's own step number.
///
/// `job_count` is the job's own count, with the name of what keeps it.
pub fn counts_from_now(start_step: u64, job_count: Option<(u64, &str)>) -> Option<Notice> {
    let job_position = match job_count {
        Some((count, whose))
            if start_step >= MIN_SUSPECT_START_STEP && (count / 2..=2 * count).contains(&start_step) =>
        {
            format!(", and the job is at step {count} by {whose} count")
        }
        None if start_step >= MIN_SUSPECT_START_STEP_WITHOUT_COUNT => String::new(),
        _ => return None,
    };
    let text = format!("--start-step {start_step} waits for {start_step} further steps{job_position}");
    let advice =
        format!("To start when the job itself has finished {start_step}, use --at-step {start_step}.");
    Some(Notice::note(NoticeKind::CountsFromNow, text).with_advice(advice))
}

impl TrainingLoopWatcher {
    pub fn open(job: &TracedProcess, options: &CaptureOptions, now: Time) -> Self {
        let interval = if options.monitored_kinds.is_some() {
            MONITOR_READ_INTERVAL
        } else {
            READ_INTERVAL
        };
        let may_have_torch = job.has_torch() || options.start.is_of_new_job();
        let mut training_loop = if may_have_torch {
            TrainingLoop::open(&job.process, &job.maps, interval)
        } else {
            None
        };
        if let Some(training_loop) = &mut training_loop {
            training_loop.find_engine(now);
        }
        let counts_from_attach =
            !options.python.counts_by_job && !options.start.is_of_new_job() && options.step_marker.is_none();
        let start_step = options.start_step.filter(|_| counts_from_attach);
        Self {
            training_loop,
            skipped_steps: Vec::new(),
            start_step_check: start_step.map(|start_step| StartStepCheck {
                start_step,
                deadline: now + JOB_COUNT_TIMEOUT,
            }),
            shows_phases: options.step_marker.is_none(),
        }
    }

    /// How many optimizers the loop holds. If they take turns, the probes cannot know which of them ends a
    /// step.
    pub fn optimizer_count(&mut self) -> usize {
        self.training_loop.as_mut().map_or(0, TrainingLoop::optimizers)
    }

    /// Whether DeepSpeed's engine is watched. The time of a step that it skips is only as exact as the
    /// polling.
    pub fn follows_engine(&self) -> bool {
        self.training_loop
            .as_ref()
            .is_some_and(TrainingLoop::follows_engine)
    }

    /// Reads the loop's state. It must be called before the probes are polled.
    pub fn poll(&mut self, now: Time) -> Option<Notice> {
        let training_loop = self.training_loop.as_mut()?;
        for (tid, end) in training_loop.skipped_steps(now) {
            self.skipped_steps.insert(0, SkippedStep { tid, end });
        }
        training_loop.sample_stack(now);

        let deadline = self.start_step_check.as_ref()?.deadline;
        let job_count = training_loop.job_step_count();
        if job_count.is_none() && now <= deadline {
            return None;
        }
        counts_from_now(self.start_step_check.take()?.start_step, job_count)
    }

    /// Removes the oldest skipped step, if it ended no later than `time`.
    pub fn take_skipped_step_until(&mut self, time: Time) -> Option<Event> {
        let SkippedStep { tid, end } = self.skipped_steps.pop_if(|skipped| skipped.end <= time)?;
        Some(Event::Entry(Entry::unprobed(
            ProbeRole::Skip,
            phase::SKIPPED,
            tid,
            end,
            ExitSeen::Never,
        )))
    }

    pub fn on_entry(&mut self, entry: &Entry) {
        if entry.role == ProbeRole::Backward
            && let Some(training_loop) = &mut self.training_loop
        {
            training_loop.backward_started(entry.tid, entry.time);
        }
    }

    /// Adds to a sealed step the slices of the loop's phases in it.
    pub fn add_phases_to(&mut self, step: &mut StepData) {
        if self.shows_phases
            && let Some(training_loop) = &mut self.training_loop
        {
            step.slices.extend(training_loop.phases(step.start, step.end));
        }
    }
}
