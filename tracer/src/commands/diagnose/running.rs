//! Examines a job that has processes: from outside first, and with a capture only if it makes steps.

use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use tracer_analysis::analysis::Report;
use tracer_analysis::analysis::diagnosis::{Diagnosis, NextStep, State};
use tracer_analysis::analysis::hang::{HangDiagnosis, HangReason, HangVerdict};
use tracer_analysis::formats::logs::read_losses_at;
use tracer_analysis::model::language::Bilingual;
use tracer_analysis::model::loss::LossState;
use tracer_analysis::model::{CaptureOutcome, Diagnostic, Notice, NoticeKind, Provenance, SECOND, Time};
use tracer_analysis::render::diagnosis::ExaminedJob;
use tracer_analysis::render::report::AnalysedCapture;

use super::window::ShortWindow;
use super::{answers, folder, gone, summaries};
use crate::capture::CaptureOptions;
use crate::commands::attach::{self, Attach};
use crate::commands::hang;
use crate::hosts::Hosts;
use crate::target::Trainer;
use crate::worker::hang::Threads;
use crate::worker::watch::{WatchTrainers, Watched};

/// Without `--wait`, the capture ends this long after the command has begun, but it gets at least the second time.
const LAST_CAPTURE_TIME: Duration = Duration::from_secs(45);
const MIN_CAPTURE_TIME: Duration = Duration::from_secs(15);
/// Without `--wait`, a job that stands is watched for this long.
const STANDING_TIME: Duration = Duration::from_secs(35);
const MAX_TRACE_BYTES_PER_RANK: u64 = 64 << 20;
/// In a larger job, only the thread that runs the steps is sent from each rank.
const MAX_RANKS_WITH_ALL_THREADS: usize = 256;
/// Memory that rises is watched for this long, which is enough to find a growth.
const MEMORY_WATCH_TIME: Duration = Duration::from_secs(27);
const MEMORY_WATCH_INTERVAL: Duration = Duration::from_secs(2);
/// Memory rises within a step too. So a short watch shows a growth only if steps are much shorter.
const MAX_STEP_TIME_FOR_MEMORY: Time = 2 * SECOND;
/// After a death, the launcher needs a moment to write its report.
const LAUNCHER_TIME: Duration = Duration::from_secs(1);
/// The user has not asked for these samples, so the result is complete without them.
const EXTRAS: [NoticeKind; 5] = [
    NoticeKind::NoStacks,
    NoticeKind::NoGc,
    NoticeKind::NoHostCounters,
    NoticeKind::NoDeviceCounters,
    NoticeKind::SamplesMissed,
];

/// A job, and how it is to be examined.
pub struct RunningJob<'a> {
    pub hosts: &'a Hosts,
    /// In order of rank.
    pub trainers: &'a [Trainer],
    /// Consoles of the job that this host can read.
    pub consoles: Vec<PathBuf>,
    pub options: CaptureOptions,
    pub provenance: Provenance,
    /// How long the capture may take, if the user has said so.
    pub wait: Option<Time>,
    pub started_at: Instant,
    pub directory: &'a Path,
    /// What has gone wrong so far.
    pub outcome: CaptureOutcome,
    /// Is told of each thing that is about to be done.
    pub on_stage: &'a dyn Fn(&str),
    /// How often the user has asked to stop.
    pub interruptions: &'a dyn Fn() -> usize,
}

impl RunningJob<'_> {
    pub fn examine(mut self) -> Result<ExaminedJob> {
        let mut job = self.find_state()?;
        if job.ranks.is_empty() {
            job.ranks = self.trainers.iter().map(|trainer| trainer.rank.clone()).collect();
        }
        job.outcome = self.outcome;
        Ok(job)
    }

    fn find_state(&mut self) -> Result<ExaminedJob> {
        let watched_since = Instant::now();
        let watched = self.watch(false)?;
        let patience = self
            .wait
            .map_or(STANDING_TIME, |wait| Duration::from_nanos(wait as u64));
        let look = self.look_from_outside(patience)?;
        if look.diagnosis.state != State::Undecided
            || look.hang.as_ref().is_some_and(|(_, hang)| stands(hang))
        {
            return Ok(look);
        }
        if let Some(diagnosis) = Bilingual::of(|| Diagnosis::of_losses(&watched.losses)).transpose() {
            return Ok(ExaminedJob::new(diagnosis));
        }
        if (self.interruptions)() > 0 {
            return Ok(look);
        }
        drop(look);

        let capture = self.capture();
        let mut watched = self.watch(false)?;
        if !watched.exited.is_empty() {
            let text = "Ranks have exited during the diagnosis, and their logs show no failure. The job may have finished.";
            return self.read_logs(Diagnosis::undecided(text, NextStep::ReadLogs));
        }
        let capture = match capture {
            Ok(capture) => capture,
            Err(error) => {
                let cause = Diagnostic::of(&error).prefixed("there is no capture");
                self.add_notices(vec![Notice::warning(NoticeKind::RankFailed, cause)]);
                return self.look_from_outside(Duration::ZERO);
            }
        };
        let mut diagnosis =
            Bilingual::of(|| Diagnosis::of_report(&capture.ranks, &capture.report, &self.outcome));
        let whole_steps = capture
            .ranks
            .iter()
            .filter_map(|rank| rank.summary.whole_steps().next());
        let step_time = whole_steps.map(|step| step.duration).max();
        if step_time.is_some_and(|time| time <= MAX_STEP_TIME_FOR_MEMORY) {
            watched = self.follow_memory(watched, watched_since)?;
            diagnosis = Bilingual::of(|| Diagnosis::of_memory(&watched.growths))
                .transpose()
                .unwrap_or(diagnosis);
        }
        diagnosis = Bilingual::of(|| Diagnosis::of_losses(&watched.losses))
            .transpose()
            .unwrap_or(diagnosis);
        if watched.losses.is_empty() && capture.report.serving.is_none() {
            let notice = Notice::note(
                NoticeKind::LossNotSeen,
                "the loss was not checked, because no console of the job shows it",
            );
            self.add_notices(vec![notice.with_advice(
                "If the job's output goes into a file, give that file as a path.",
            )]);
        }

        // The job may have stopped after the first look, or have been too slow to show that it stands.
        let mut job = ExaminedJob::new(diagnosis);
        if matches!(
            job.diagnosis.state,
            State::Healthy | State::Undecided | State::Slow
        ) && (self.interruptions)() == 0
        {
            let look = self.look_from_outside(Duration::ZERO)?;
            let has_suspects = step_time.is_none() && !look.diagnosis.suspects.is_empty();
            if look.diagnosis.state.is_problem() || has_suspects {
                job = look;
            }
        }
        self.add_capture(&mut job, capture);
        Ok(job)
    }

    fn add_notices(&mut self, notices: Vec<Notice>) {
        self.outcome.merge(CaptureOutcome {
            notices,
            ..CaptureOutcome::default()
        });
    }

    fn watch(&mut self, with_logs: bool) -> Result<Watched> {
        let trainers = self.hosts.still_reached(self.trainers);
        let mut session = self
            .hosts
            .start(&trainers, |_, trainers| WatchTrainers { trainers, with_logs })?;
        let mut all = Watched::default();
        let failures = answers::collect(&mut session, &trainers, |_, watched| {
            all.merge(watched);
            Ok(())
        });
        self.add_notices(failures);
        let series = self.consoles.iter().flat_map(|path| read_losses_at(path));
        all.losses.extend(series.map(LossState::of));
        Ok(all)
    }

    /// What `hang` says, and if a rank has died, what the logs say.
    ///
    /// A job that stands may be in a long step, so it is watched for up to `patience`.
    fn look_from_outside(&mut self, patience: Duration) -> Result<ExaminedJob> {
        (self.on_stage)("looking at the job from outside");
        let trainers = self.hosts.still_reached(self.trainers);
        anyhow::ensure!(!trainers.is_empty(), "every host has been lost");
        let threads = if trainers.len() <= MAX_RANKS_WITH_ALL_THREADS {
            Threads::All
        } else {
            Threads::Main
        };
        let goes_on = || (self.interruptions)() == 0;
        let (mut snapshot, mut hang) = hang::run(self.hosts, &trainers, threads, None, |_, _| goes_on());
        let is_open = |hang: &HangDiagnosis| {
            hang.verdict == HangVerdict::Undecided && stands(hang) && !has_dead_ranks(hang) && goes_on()
        };
        if is_open(&hang) && !patience.is_zero() {
            (self.on_stage)("the job stands; waiting to see whether it goes on");
            (snapshot, hang) = hang::run(self.hosts, &trainers, threads, Some(patience), |hang, _| {
                is_open(hang)
            });
        }
        self.add_notices(without_extras(std::mem::take(&mut snapshot.notices)));

        let diagnosis = Bilingual::of(|| Diagnosis::of_hang(&snapshot, &hang));
        let mut job = if has_dead_ranks(&hang) {
            self.read_logs(diagnosis)?
        } else {
            ExaminedJob::new(diagnosis)
        };
        if snapshot.dead.is_empty() {
            job.ranks = snapshot.ranks.iter().map(|rank| rank.rank.clone()).collect();
        }
        job.hang = Some((snapshot, hang)).filter(|_| job.run.is_none());
        Ok(job)
    }

    /// `seen` is the answer unless the logs give a better one.
    fn read_logs(&mut self, seen: Bilingual<Diagnosis>) -> Result<ExaminedJob> {
        (self.on_stage)("reading the logs");
        thread::sleep(LAUNCHER_TIME);
        let logs = self.watch(true)?.logs;
        let is_better = |job: &ExaminedJob| {
            job.diagnosis.state == State::Dead
                && (seen.culprits.is_empty() || !job.diagnosis.culprits.is_empty())
        };
        let of_logs = gone::of_logs(logs, false).ok().filter(is_better);
        Ok(of_logs.unwrap_or_else(|| ExaminedJob::new(seen)))
    }

    fn capture(&mut self) -> Result<AnalysedCapture> {
        (self.on_stage)("recording some steps");
        let time_left = LAST_CAPTURE_TIME
            .saturating_sub(self.started_at.elapsed())
            .max(MIN_CAPTURE_TIME);
        let trainers = self.hosts.still_reached(self.trainers);
        let request = Attach {
            trainers: &trainers,
            options: CaptureOptions {
                duration: Some(self.wait.unwrap_or(time_left.as_nanos() as Time)),
                ..self.options.clone()
            },
            provenance: self.provenance.clone(),
        };
        let mut window = ShortWindow::new(self.interruptions);
        let mut outcome = attach::run_and_keep(request, self.hosts, MAX_TRACE_BYTES_PER_RANK, &mut window)?;
        outcome.notices = without_extras(outcome.notices);
        self.outcome.merge(outcome);

        (self.on_stage)("fetching the summaries");
        let ranks = summaries::of_all_ranks(self.hosts, &trainers, &mut self.outcome)?;
        (self.on_stage)("comparing the ranks");
        Ok(AnalysedCapture {
            report: Bilingual::of(|| Report::of(&ranks)),
            ranks,
            outcome: CaptureOutcome::default(),
        })
    }

    fn follow_memory(&mut self, mut watched: Watched, since: Instant) -> Result<Watched> {
        while watched.is_memory_rising
            && watched.growths.is_empty()
            && since.elapsed() < MEMORY_WATCH_TIME
            && (self.interruptions)() == 0
        {
            (self.on_stage)("following memory that rises");
            thread::sleep(MEMORY_WATCH_INTERVAL);
            watched = self.watch(false)?;
        }
        Ok(watched)
    }

    /// The answer stands even if the trace cannot be had.
    fn add_capture(&mut self, job: &mut ExaminedJob, mut capture: AnalysedCapture) {
        (self.on_stage)("fetching the trace");
        capture.outcome = self.outcome.clone();
        let named = [&job.diagnosis.culprits[..], &job.diagnosis.suspects].concat();
        let ranks = summaries::ranks_to_show(&capture, &named);
        let path = self.directory.join(folder::TRACE);
        match summaries::fetch_trace(
            self.hosts,
            self.trainers,
            &ranks,
            &capture,
            &path,
            &self.provenance,
        ) {
            Ok((path, failures)) => {
                job.trace = Some(path);
                self.add_notices(failures);
            }
            Err(error) => {
                let cause = Diagnostic::of(&error).prefixed("there is no trace");
                self.add_notices(vec![Notice::warning(NoticeKind::WriteFailed, cause)]);
            }
        }
        job.ranks = capture.ranks.iter().map(|summary| summary.rank.clone()).collect();
        job.capture = Some(capture);
    }
}

/// Whether its ranks wait, or are gone. Where none waits, only a capture shows whether there are steps.
fn stands(hang: &HangDiagnosis) -> bool {
    !matches!(
        hang.reason,
        HangReason::Advancing | HangReason::Working | HangReason::Host | HangReason::Controller
    )
}

fn has_dead_ranks(hang: &HangDiagnosis) -> bool {
    matches!(hang.reason, HangReason::Dead | HangReason::Ended)
}

fn without_extras(mut notices: Vec<Notice>) -> Vec<Notice> {
    for notice in notices.iter_mut().filter(|notice| EXTRAS.contains(&notice.kind)) {
        notice.incomplete = false;
    }
    notices
}
