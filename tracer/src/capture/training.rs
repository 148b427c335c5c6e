//! The training loop within a capture: its skipped steps and phases, and what it tells of the options.

use tracer_analysis::model::event::{Entry, Event, ExitSeen, Role};
use tracer_analysis::model::{MILLISECOND, Notice, NoticeKind, SECOND, StepData, Time, phase};

use super::{CaptureOptions, TracedProcess};
use crate::sources::training_loop::TrainingLoop;

const LOOK_INTERVAL: Time = 20 * MILLISECOND;
const STANDING_LOOK_INTERVAL: Time = 50 * MILLISECOND;
/// For the job's own count to be found.
const COUNT_PATIENCE: Time = SECOND;
/// A smaller `--start-step` is soon reached, whatever was meant. The second is for a job whose count is not known.
const LEAST_MISTAKEN: [u64; 2] = [20, 100];

#[derive(Default)]
pub struct Training {
    /// `None` unless the job is a Python with torch.
    source: Option<TrainingLoop>,
    /// The steps that have been skipped, until the probes' events have come that far. The latest is the first.
    skips: Vec<(u32, Time)>,
    /// `--start-step`, until it has been held against the job's count, and by when that is.
    start_step: Option<(u64, Time)>,
    /// With a marker of the user's, the steps may be those of an evaluation.
    has_phases: bool,
}

/// For a user who may have taken `--start-step` for the job's own number.
pub fn counts_from_now(start_step: u64, jobs_count: Option<(u64, &str)>) -> Option<Notice> {
    let place = match jobs_count {
        Some((count, whose))
            if start_step >= LEAST_MISTAKEN[0] && (count / 2..=2 * count).contains(&start_step) =>
        {
            format!(", and the job is at step {count} by {whose} count")
        }
        None if start_step >= LEAST_MISTAKEN[1] => String::new(),
        _ => return None,
    };
    let text = format!("--start-step {start_step} waits for {start_step} further steps{place}");
    let advice =
        format!("To start when the job itself has finished {start_step}, use --at-step {start_step}.");
    Some(Notice::note(NoticeKind::CountsFromNow, text).with_advice(advice))
}

impl Training {
    pub fn open(job: &TracedProcess, options: &CaptureOptions, now: Time) -> Self {
        let interval = if options.monitored_kinds.is_some() {
            STANDING_LOOK_INTERVAL
        } else {
            LOOK_INTERVAL
        };
        let is_wanted = job.has_torch() || options.start.is_of_new_job();
        let mut source = is_wanted
            .then(|| TrainingLoop::open(&job.process, &job.maps, interval))
            .flatten();
        source.iter_mut().for_each(|it| it.find_engine(now));
        let is_from_now =
            !options.python.counts_by_job && !options.start.is_of_new_job() && options.step_marker.is_none();
        let start_step = options
            .start_step
            .filter(|_| is_from_now)
            .map(|it| (it, now + COUNT_PATIENCE));
        Self {
            source,
            skips: Vec::new(),
            start_step,
            has_phases: options.step_marker.is_none(),
        }
    }

    /// How many the loop has at hand. If they take turns, the probes cannot tell which of them ends a step.
    pub fn optimizers(&mut self) -> usize {
        self.source.as_mut().map_or(0, TrainingLoop::optimizers)
    }

    /// Its skipped steps are timed by how often this is looked at.
    pub fn follows_engine(&self) -> bool {
        self.source.as_ref().is_some_and(TrainingLoop::follows_engine)
    }

    /// Before the probes are read.
    pub fn look(&mut self, now: Time) -> Option<Notice> {
        let source = self.source.as_mut()?;
        self.skips
            .splice(..0, source.skipped_steps(now).into_iter().rev());
        source.look(now);
        let count = self.start_step.and_then(|_| source.jobs_count());
        let (start_step, _) = self.start_step.take_if(|it| count.is_some() || now > it.1)?;
        counts_from_now(start_step, count)
    }

    /// The next skipped step that goes before a probe's event at this time.
    pub fn skip_before(&mut self, time: Time) -> Option<Event> {
        let (tid, at) = self.skips.pop_if(|it| it.1 <= time)?;
        Some(Event::Entry(Entry::unprobed(
            Role::Skip,
            phase::SKIPPED,
            tid,
            at,
            ExitSeen::Never,
        )))
    }

    pub fn hear(&mut self, entry: &Entry) {
        if let Some(source) = self.source.as_mut().filter(|_| entry.role == Role::Backward) {
            source.backward_started(entry.tid, entry.time);
        }
    }

    pub fn give_to(&mut self, unit: &mut StepData) {
        unit.slices.extend(
            self.source
                .iter_mut()
                .filter(|_| self.has_phases)
                .flat_map(|it| it.phases(unit.start, unit.end)),
        );
    }
}
