//! The flight recorder, which decides when a dump is written and which steps it holds.

use tracer_analysis::model::metrics::DumpReason;
use tracer_analysis::model::serving::BatchKind;
use tracer_analysis::model::{SECOND, Time, quantity};

use super::deaths::Deaths;
use super::dump::{DumpInput, RankSteps};
use super::history::Retention;
use super::rank::{MonitoredRank, MonitoredRanks, has_steps_of_job, ranks_of_job, rl_progress_of_job};
use super::settings::{FlightRecorderSettings, SlowStepRule};
use super::slow_step::SlowStep;
use crate::target::jobs::JobKey;

/// The limit on the slices that all ranks keep together. One slice takes about 170 bytes.
const MAX_SLICES: usize = 500_000;
/// The other ranks' data of a slow step is waited for this long, plus as long as the step took.
const OTHER_RANKS_TIMEOUT: Time = 5 * SECOND;

/// The dumps of one host that are waiting, and the recent ones that hold back further dumps.
pub(super) struct FlightRecorder {
    settings: FlightRecorderSettings,
    pending: Vec<PendingDump>,
    /// Only one dump is written at a time.
    is_writing: bool,
    recent: Vec<RecentDump>,
    /// The jobs that have been dumped as hung, and have not moved since.
    hung_jobs: Vec<JobKey>,
    /// When each server that makes no step was last found to be idle.
    found_idle: Vec<(JobKey, Time)>,
    deaths: Deaths,
}

/// A dump that has been decided on, and is not being written yet.
struct PendingDump {
    job: JobKey,
    reason: DumpReason,
    description: String,
    slow_step: Option<SlowStep>,
    needs_failure: bool,
}

struct RecentDump {
    job: JobKey,
    reason: DumpReason,
    time: Time,
}

impl PendingDump {
    fn is_ready(&self, ranks: &MonitoredRanks, now: Time) -> bool {
        self.slow_step.as_ref().is_none_or(|step| {
            now > step.deadline
                || !ranks_of_job(ranks, &self.job)
                    .any(|rank| step.is_still_expected_from(rank) && has_steps_of_job(ranks, rank))
        })
    }
}

impl RecentDump {
    fn is_of(&self, job: &JobKey, reason: DumpReason) -> bool {
        self.job == *job && self.reason == reason
    }
}

impl FlightRecorder {
    pub fn new(settings: FlightRecorderSettings) -> Self {
        Self {
            settings,
            pending: Vec::new(),
            is_writing: false,
            recent: Vec::new(),
            hung_jobs: Vec::new(),
            found_idle: Vec::new(),
            deaths: Deaths::default(),
        }
    }

    /// What each rank's history should keep, on a host with this many ranks.
    pub fn retention(&self, rank_count: usize) -> Retention {
        let slow_steps = self.pending.iter().filter_map(|dump| dump.slow_step.as_ref());
        Retention {
            steps: self.settings.keep_steps,
            since: slow_steps.map(|step| step.keep_since).min().unwrap_or(Time::MAX),
            max_slices: MAX_SLICES / rank_count.max(1),
        }
    }

    /// Plans a dump if the newest step in the rank's history was slow.
    pub fn on_step_ended(&mut self, rank: &MonitoredRank, step_time: Time, now: Time) {
        let Some(rule) = self.settings.slow_step else {
            return;
        };
        let Some(end) = rank.history.newest_step() else {
            return;
        };
        let median = rank.history.median_step_time();
        if !rule.is_slow(step_time, median) {
            return;
        }
        // An engine's step is timed on the device, which may have finished it after the host.
        let start = rank
            .history
            .newest_start()
            .filter(|_| rank.engine.is_some())
            .unwrap_or(end.time - step_time);
        let time_of_earlier_steps = (self.settings.keep_steps as Time + 1) * median.unwrap_or(step_time);
        let step = SlowStep {
            number: end.number,
            span: start..end.time,
            excess: step_time - median.unwrap_or(0),
            keep_since: start - time_of_earlier_steps,
            deadline: now + OTHER_RANKS_TIMEOUT + step_time,
        };
        let is_harmless = step.is_explained_by(rank)
            || (matches!(rule, SlowStepRule::TimesTheMedian(_)) && step.may_be_unseen_evaluation(rank));
        if is_harmless || !self.may_dump(rank.job(), DumpReason::SlowStep, now) {
            return;
        }
        let batch = rank
            .history
            .newest_batch
            .filter(|batch| batch.kind != BatchKind::Unknown);
        let mut description = format!(
            "{}step {} took {} on rank {}",
            batch.map(|batch| format!("{} ", batch.kind)).unwrap_or_default(),
            end.number,
            quantity::time(step_time),
            rank.label.rank
        );
        if let Some(median) = median {
            description += &format!(" (median {})", quantity::time(median));
        }
        let dump = PendingDump {
            job: rank.job().clone(),
            reason: DumpReason::SlowStep,
            description,
            slow_step: Some(step),
            needs_failure: false,
        };
        self.plan(dump, now);
    }

    /// Plans a dump of every job, however recent its last dump is.
    pub fn on_demand(&mut self, ranks: &MonitoredRanks) {
        for job in ranks.values().map(MonitoredRank::job) {
            if !self.is_pending(job, DumpReason::Demand) {
                self.pending.push(PendingDump {
                    job: job.clone(),
                    reason: DumpReason::Demand,
                    description: "asked for".into(),
                    slow_step: None,
                    needs_failure: false,
                });
            }
        }
    }

    /// Plans one dump each time that a job stops making steps. A server that has no request need not make any.
    pub fn check_for_hangs(&mut self, ranks: &MonitoredRanks, now: Time) {
        let Some(timeout) = self.settings.no_step_timeout else {
            return;
        };
        self.found_idle.retain(|(_, time)| now - time <= timeout);
        let idle_jobs: Vec<JobKey> = self.found_idle.iter().map(|(job, _)| job.clone()).collect();
        let stalled_for = |rank: &MonitoredRank| {
            let woke_at = rank.engine.and_then(|engine| engine.woke_at);
            let since = rank.last_step_end.max(woke_at).or(rank.joined_at)?;
            let since = since.max(rl_progress_of_job(ranks, rank.job()).unwrap_or(since));
            Some(now - since)
                .filter(|time| *time > timeout && !rank.is_waiting() && !idle_jobs.contains(rank.job()))
        };
        self.hung_jobs
            .retain(|job| ranks_of_job(ranks, job).any(|rank| stalled_for(rank).is_some()));
        for rank in ranks.values() {
            if let Some(time) = stalled_for(rank)
                && !self.hung_jobs.contains(rank.job())
                && self.may_dump(rank.job(), DumpReason::Hang, now)
            {
                self.hung_jobs.push(rank.job().clone());
                let dump = PendingDump {
                    job: rank.job().clone(),
                    reason: DumpReason::Hang,
                    description: format!(
                        "no step has ended on rank {} for {} s",
                        rank.label.rank,
                        time / SECOND
                    ),
                    slow_step: None,
                    needs_failure: false,
                };
                self.plan(dump, now);
            }
        }
    }

    /// Plans one dump when ranks of a job have died.
    pub fn check_for_deaths(&mut self, ranks: &MonitoredRanks, is_stopping: bool, now: Time) {
        for death in self.deaths.check(ranks, is_stopping, now) {
            if !self.may_dump(&death.job, DumpReason::Death, now) {
                continue;
            }
            let dump = PendingDump {
                job: death.job,
                reason: DumpReason::Death,
                description: death.description,
                slow_step: None,
                needs_failure: !death.is_certain,
            };
            if death.is_certain {
                self.plan(dump, now);
            } else {
                self.pending.push(dump);
            }
        }
    }

    /// Returns the next dump that has all its steps. After that, it returns none until [`Self::on_dump_ended`].
    pub fn next_dump<'a>(&mut self, ranks: &'a MonitoredRanks, now: Time) -> Option<DumpInput> {
        if self.is_writing {
            return None;
        }
        let index = self.pending.iter().position(|dump| dump.is_ready(ranks, now))?;
        let dump = self.pending.remove(index);
        // Often only one rank saves a checkpoint, and the steps of the others are slow because they wait for it.
        if let Some(step) = &dump.slow_step
            && ranks_of_job(ranks, &dump.job).any(|rank| step.is_explained_by(rank))
        {
            self.recent.retain(|recent| !recent.is_of(&dump.job, dump.reason));
            return None;
        }
        let last_step = |rank| dump.slow_step.as_ref().map(|step| step.number_on(rank));
        let steps_of = |rank: &'a MonitoredRank| RankSteps {
            trainer: rank.trainer.clone(),
            logs: rank.logs.clone(),
            steps: rank.history.last_steps(self.settings.keep_steps, last_step(rank)),
        };
        let input = DumpInput {
            reason: dump.reason,
            description: dump.description,
            needs_failure: dump.needs_failure,
            ranks: ranks_of_job(ranks, &dump.job)
                .filter(|rank| dump.slow_step.is_none() || has_steps_of_job(ranks, rank))
                .map(steps_of)
                .collect(),
            settings: self.settings.clone(),
        };
        self.is_writing = true;
        Some(input)
    }

    pub fn on_dump_ended(&mut self) {
        self.is_writing = false;
    }

    /// A job that made no step has turned out to be an idle server. It is examined again after another time-out.
    pub fn on_found_idle(&mut self, job: JobKey, now: Time) {
        self.recent.retain(|recent| !recent.is_of(&job, DumpReason::Hang));
        self.found_idle.push((job, now));
    }

    /// Whether no dump is waiting or being written.
    pub fn is_idle(&self) -> bool {
        !self.is_writing && self.pending.is_empty()
    }

    /// Whether a dump that is waiting will hold this rank's steps.
    pub fn needs(&self, rank: &MonitoredRank) -> bool {
        self.deaths.needs(rank) || self.pending.iter().any(|dump| dump.job == *rank.job())
    }

    fn is_pending(&self, job: &JobKey, reason: DumpReason) -> bool {
        self.pending
            .iter()
            .any(|dump| dump.job == *job && dump.reason == reason)
    }

    /// Whether the job has no dump for this reason that is waiting or too recent.
    fn may_dump(&mut self, job: &JobKey, reason: DumpReason, now: Time) -> bool {
        self.recent
            .retain(|recent| now - recent.time < self.settings.min_dump_interval);
        !self.recent.iter().any(|recent| recent.is_of(job, reason)) && !self.is_pending(job, reason)
    }

    fn plan(&mut self, dump: PendingDump, now: Time) {
        self.recent.push(RecentDump {
            job: dump.job.clone(),
            reason: dump.reason,
            time: now,
        });
        self.pending.push(dump);
    }
}

#[cfg(test)]
mod tests {
    use tracer_analysis::model::rl::RlPhase;
    use tracer_analysis::model::{Rank, StepData, phase};

    use super::*;
    use crate::target::Trainer;
    use crate::worker::monitor::testing::step;

    /// A job of two ranks under a recorder. Times are in seconds.
    struct RecordedJob {
        recorder: FlightRecorder,
        ranks: MonitoredRanks,
    }

    impl RecordedJob {
        /// Both ranks have made five steps of 1 s.
        fn new() -> Self {
            let recorder = FlightRecorder::new(FlightRecorderSettings {
                keep_steps: 3,
                slow_step: Some(SlowStepRule::TimesTheMedian(2.0)),
                no_step_timeout: Some(100 * SECOND),
                directory: "unused".into(),
                min_dump_interval: 60 * SECOND,
                max_bytes: 0,
            });
            let new_rank = |rank| {
                MonitoredRank::new(Trainer::for_tests(Rank {
                    rank,
                    ..Rank::default()
                }))
            };
            let ranks = [(0, new_rank(0)), (1, new_rank(1))].into();
            let mut job = Self { recorder, ranks };
            for start in 0..5 {
                job.both_step(start, start + 1);
            }
            job
        }

        fn add_step(&mut self, id: u64, mut data: StepData) {
            let rank = self.ranks.get_mut(&id).unwrap();
            let now = data.end;
            let step_time = rank.history.assign_number(&mut data, None).unwrap();
            rank.history.push(data, self.recorder.retention(2));
            rank.last_step_end = Some(now);
            self.recorder.on_step_ended(rank, step_time, now);
        }

        fn both_step(&mut self, start: Time, end: Time) {
            self.add_step(0, step(start, end));
            self.add_step(1, step(start, end));
        }

        /// Returns the descriptions of the dumps that are written at this time.
        fn dumps_at(&mut self, now: Time) -> Vec<String> {
            self.recorder.check_for_hangs(&self.ranks, now * SECOND);
            let mut descriptions = Vec::new();
            while let Some(dump) = self.recorder.next_dump(&self.ranks, now * SECOND) {
                descriptions.push(dump.description);
                self.recorder.on_dump_ended();
            }
            descriptions
        }
    }

    #[test]
    fn a_slow_step_gives_one_dump_that_ends_with_it() {
        let mut job = RecordedJob::new();
        job.both_step(5, 7);
        assert!(job.recorder.is_idle(), "exactly twice the median is not slow");
        job.both_step(7, 10);
        for start in 10..20 {
            job.both_step(start, start + 1);
        }

        let dump = job.recorder.next_dump(&job.ranks, 20 * SECOND).unwrap();

        assert!(
            dump.description.starts_with("step 7 took 3"),
            "{}",
            dump.description
        );
        for rank in &dump.ranks {
            assert_eq!(
                rank.steps.iter().filter_map(|data| data.step).collect::<Vec<_>>(),
                [5, 6, 7]
            );
        }
        job.recorder.on_dump_ended();
        assert!(job.recorder.is_idle());
    }

    #[test]
    fn a_second_slow_step_is_dumped_only_after_the_least_interval() {
        let mut job = RecordedJob::new();
        job.both_step(5, 10);
        assert_eq!(job.dumps_at(10).len(), 1);
        job.both_step(10, 69);
        assert_eq!(job.dumps_at(69).len(), 0);
        job.both_step(69, 75);
        assert_eq!(job.dumps_at(75).len(), 1);
    }

    #[test]
    fn waiting_for_another_ranks_checkpoint_gives_no_dump_and_holds_back_no_later_one() {
        let mut job = RecordedJob::new();
        let mut saving = step(5, 10);
        saving
            .slices
            .push(phase::slice(phase::CHECKPOINT, 6 * SECOND, 10 * SECOND));
        job.add_step(0, step(5, 10));
        job.add_step(1, saving);
        assert_eq!(job.dumps_at(10).len(), 0);

        job.both_step(10, 15);
        assert_eq!(job.dumps_at(15).len(), 1);
    }

    #[test]
    fn away_from_its_controller_an_rl_step_is_slow_only_if_its_training_is() {
        let mut job = RecordedJob::new();
        job.ranks.get_mut(&0).unwrap().trainer.rank.has_rl_steps = true;
        let mut dumps_after = |phase: RlPhase, start, end| {
            let mut data = step(start, end);
            data.slices.push(phase.slice((data.start, data.end), None));
            job.add_step(0, data);
            job.dumps_at(end).len()
        };
        assert_eq!(dumps_after(RlPhase::Generation, 5, 10), 0);
        assert_eq!(dumps_after(RlPhase::Update, 10, 15), 1);
    }

    #[test]
    fn the_roles_of_an_rl_job_hang_only_if_none_of_them_works() {
        let mut job = RecordedJob::new();
        job.ranks.get_mut(&1).unwrap().rl_progressed_at = Some(300 * SECOND);
        assert_eq!(job.dumps_at(400).len(), 0);
        assert_eq!(job.dumps_at(401).len(), 1);
    }

    #[test]
    fn a_hang_is_dumped_once_until_the_job_moves_again() {
        let mut job = RecordedJob::new();
        job.recorder.settings.slow_step = None;
        assert_eq!(job.dumps_at(105).len(), 0);
        assert_eq!(job.dumps_at(106), ["no step has ended on rank 0 for 101 s"]);
        assert_eq!(job.dumps_at(500).len(), 0);

        job.both_step(5, 501);
        assert_eq!(job.dumps_at(501).len(), 0);
        assert_eq!(job.dumps_at(602).len(), 1);
    }

    #[test]
    fn a_dump_on_demand_waits_only_for_the_one_that_is_being_written() {
        let mut job = RecordedJob::new();
        job.recorder.on_demand(&job.ranks);
        assert!(job.recorder.next_dump(&job.ranks, 5 * SECOND).is_some());

        job.recorder.on_demand(&job.ranks);
        assert_eq!(job.dumps_at(5).len(), 0);
        job.recorder.on_dump_ended();
        assert_eq!(job.dumps_at(5), ["asked for"]);
    }
}
