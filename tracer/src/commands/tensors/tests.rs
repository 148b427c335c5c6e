//! Tests of the sampler, with made-up reports in place of a job.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use tracer_analysis::model::metrics::MonitorMessage;
use tracer_analysis::model::{MILLISECOND, NoticeKind, SECOND, Time};

use super::settings::{Measurements, TensorSettings};
use super::{Numbering, TensorSampler, WindowStart};
use crate::hosts::testing;
use crate::sources::bridge::{JobCount, PythonEvent, TensorStep};
use crate::worker::tensors::{TensorCommand, TensorEvent};

const STEP_TIME: Time = 100 * MILLISECOND;

/// How one rank of a made-up job behaves.
#[derive(Clone, Copy, Default)]
struct FakeRank {
    /// The job's step during which it was attached.
    attached_in: u64,
    has_count: bool,
    /// How much the sequence number of the group of all ranks grows in a step.
    collectives_per_step: u64,
    /// How much later than the job's its steps end.
    skew: Time,
}

/// A sampler that wants two steps, and what it has done so far.
struct Fixture {
    sampler: TensorSampler,
    ranks: Vec<FakeRank>,
    commands: Rc<RefCell<Vec<(usize, TensorCommand)>>>,
    now: Time,
    /// For each rank, the job's steps whose rows were exported.
    exported: Vec<Vec<u64>>,
}

impl Fixture {
    fn new(ranks: &[FakeRank], clock_error: Time) -> Self {
        let settings = TensorSettings {
            measurements: Measurements::default(),
            rules: Vec::new(),
            interval: 1,
            step_count: Some(2),
            not_before: 0,
            ranks: Vec::new(),
        };
        let mut sampler = TensorSampler::new(settings, WindowStart::AfterSteps(1), clock_error);
        let commands = Rc::new(RefCell::new(Vec::new()));
        for index in 0..ranks.len() {
            let commands = commands.clone();
            let send = move |command| commands.borrow_mut().push((index, command));
            sampler.add_rank(testing::trainer(index).label(), Box::new(send));
        }
        Self {
            sampler,
            ranks: ranks.to_vec(),
            commands,
            now: 0,
            exported: vec![Vec::new(); ranks.len()],
        }
    }

    /// Every rank that is attached by then reports these steps of the job.
    fn run(&mut self, job_steps: Range<u64>) {
        for job_step in job_steps {
            for index in 0..self.ranks.len() {
                self.report(index, job_step..job_step + 1);
            }
        }
    }

    fn report(&mut self, index: usize, job_steps: Range<u64>) {
        let rank = self.ranks[index];
        for job_step in job_steps.filter(|step| *step >= rank.attached_in) {
            let end = job_step as Time * STEP_TIME;
            let count = JobCount {
                finished_steps: job_step + 1,
                owner: "the optimizer's".into(),
            };
            let report = TensorStep {
                step: job_step - rank.attached_in,
                time: (end + rank.skew) as u64,
                has_ended: true,
                count: rank.has_count.then_some(count),
                sequence: Some(job_step * rank.collectives_per_step),
                stage: None,
                pipeline_ranks: Vec::new(),
                world_size: self.ranks.len() as u32,
                table: Some(Box::default()),
            };
            self.now = end.max(self.now + 10 * MILLISECOND);
            self.sampler
                .on_event(index, TensorEvent::Python(PythonEvent::Step(report)), self.now);
            self.tick();
        }
    }

    fn tick(&mut self) {
        for message in self.sampler.tick(self.now).unwrap() {
            if let MonitorMessage::Tensors { label, time, .. } = message {
                let index = label.rank as usize;
                let job_step = (time - self.ranks[index].skew) / STEP_TIME;
                self.exported[index].push(job_step as u64);
            }
        }
    }

    fn step_numbers(&self) -> Vec<u64> {
        self.sampler.samples.steps.iter().copied().collect()
    }

    fn notices(&self) -> Vec<(NoticeKind, Vec<u32>)> {
        let notices = self.sampler.samples.notices.iter();
        notices
            .map(|notice| (notice.kind.clone(), notice.ranks.iter().copied().collect()))
            .collect()
    }

    fn was_stopped(&self, index: usize) -> bool {
        let commands = self.commands.borrow();
        commands
            .iter()
            .any(|(rank, command)| *rank == index && matches!(command, TensorCommand::Stop))
    }
}

fn counting(attached_in: u64) -> FakeRank {
    FakeRank {
        attached_in,
        has_count: true,
        ..FakeRank::default()
    }
}

fn with_collectives(attached_in: u64, skew: Time) -> FakeRank {
    FakeRank {
        attached_in,
        collectives_per_step: 4,
        skew,
        ..FakeRank::default()
    }
}

fn with_times_only(attached_in: u64, skew: Time) -> FakeRank {
    FakeRank {
        attached_in,
        skew,
        ..FakeRank::default()
    }
}

#[test]
fn the_jobs_own_count_needs_only_one_end_of_each_rank_and_no_step_in_common() {
    let mut job = Fixture::new(&[counting(10), counting(13)], 0);
    job.report(0, 10..11);
    job.report(1, 13..14);

    let window = job.sampler.window.clone().unwrap();
    assert_eq!(window.first_step, 14);
    assert!(matches!(window.numbering, Numbering::Job { .. }));

    job.report(0, 11..14);
    job.run(14..20);
    assert_eq!(job.exported, [[14, 15], [14, 15]]);
    assert_eq!(job.step_numbers(), [14, 15]);
    assert!(job.sampler.is_complete() && job.was_stopped(0) && job.was_stopped(1));
}

#[test]
fn sequence_numbers_wait_for_a_common_step_and_count_from_the_last_attach() {
    let mut job = Fixture::new(&[with_collectives(10, 0), with_collectives(13, 0)], 0);
    job.report(0, 10..12);
    job.report(1, 13..40);
    assert!(job.sampler.window.is_none());

    job.report(0, 12..16);
    assert_eq!(job.exported, [[14, 15], [14, 15]]);
    assert_eq!(job.step_numbers(), [1, 2]);
    assert_eq!(job.notices(), []);
}

#[test]
fn ends_that_are_skewed_by_a_whole_step_do_not_mislead_ranks_that_have_sequence_numbers() {
    let mut job = Fixture::new(&[with_collectives(10, STEP_TIME), with_collectives(11, 0)], 0);
    job.report(0, 10..12);
    job.report(1, 11..13);
    assert!(job.sampler.window.is_none());

    job.report(0, 12..13);
    job.run(13..16);
    assert_eq!(job.exported, [[12, 13], [12, 13]]);
}

#[test]
fn slightly_skewed_ends_align_ranks_that_have_nothing_else_and_a_note_says_so() {
    let mut job = Fixture::new(&[with_times_only(10, STEP_TIME / 5), with_times_only(12, 0)], 0);
    job.run(10..16);

    assert_eq!(job.exported, [[13, 14], [13, 14]]);
    assert_eq!(job.notices(), [(NoticeKind::StepsAlignedByTime, vec![])]);
}

#[test]
fn sequence_numbers_that_advance_at_different_rates_are_not_trusted() {
    let middle_stage = FakeRank {
        collectives_per_step: 8,
        ..with_collectives(2, 0)
    };
    let mut job = Fixture::new(&[with_collectives(1, 0), middle_stage], 0);
    job.report(0, 1..12);
    job.report(1, 2..12);

    assert_eq!(job.exported, [[3, 4], [3, 4]]);
}

#[test]
fn a_rank_whose_ends_are_skewed_by_half_a_step_is_reported_and_keeps_its_own_numbers() {
    let ranks = [
        with_times_only(10, STEP_TIME / 2),
        with_times_only(11, 0),
        with_times_only(12, 0),
    ];
    let mut job = Fixture::new(&ranks, 0);
    job.run(10..40);

    assert_eq!(job.exported, [[11, 12], [13, 14], [13, 14]]);
    assert_eq!(job.notices()[0], (NoticeKind::StepsNotAligned, vec![0]));
}

#[test]
fn times_are_not_used_if_the_clocks_may_be_off_by_much_of_a_step() {
    let mut job = Fixture::new(&[with_times_only(10, 0), with_times_only(12, 0)], STEP_TIME / 2);
    job.run(10..40);

    assert_eq!(job.notices(), [(NoticeKind::StepsNotAligned, vec![1])]);
}

#[test]
fn a_rank_that_ends_no_step_holds_the_others_up_for_ten_seconds_and_five_steps() {
    let mut job = Fixture::new(&[counting(10), counting(u64::MAX)], 0);
    job.run(10..14);
    let first_report_at = 10 * STEP_TIME;

    job.now = first_report_at + 10 * SECOND + 4 * STEP_TIME;
    job.tick();
    assert!(job.sampler.window.is_none());

    job.now += 2 * STEP_TIME;
    job.tick();
    assert_eq!(job.exported, [vec![11, 12], vec![]]);
    assert!(job.was_stopped(1) && job.sampler.ranks[1].failure.is_some());
}

#[test]
fn after_new_settings_the_window_starts_again_where_every_rank_has_them() {
    let mut job = Fixture::new(&[counting(10), counting(10)], 0);
    let confirm = |job: &mut Fixture, index, own_step| {
        let event = TensorEvent::Python(PythonEvent::CommandReceived { step: own_step });
        job.sampler.on_event(index, event, job.now);
        job.tick();
    };
    job.run(10..11);
    confirm(&mut job, 0, 1);
    confirm(&mut job, 1, 1);
    job.run(11..12);

    job.sampler.change_settings(job.sampler.settings.clone(), false);
    confirm(&mut job, 0, 2);
    job.run(12..13);
    confirm(&mut job, 1, 3);
    job.run(13..20);

    assert_eq!(job.exported, [[11, 14, 15], [11, 14, 15]]);
}
