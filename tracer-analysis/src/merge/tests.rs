//! Merging parts, selecting from them, and writing a trace that does not fit.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Write};
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;

use super::{MergeTarget, Selection, TracePart, TraceWriter, merge};
use crate::formats::authorship::Author;
use crate::formats::output::Output;
use crate::formats::perfetto::{TraceItem, TraceReader};
use crate::model::{
    CaptureOutcome, Category, ClockBasis, Diagnostic, MILLISECOND, Notice, NoticeKind, Provenance, RangeSet,
    Rank, SECOND, Slice, StepData, Time, Track, key,
};

const JOB_START: Time = 1_800_000_000 * SECOND;

/// The job's step `job_step`, which lasts a second and ends with a collective. The trace calls it `number`.
fn step(job_step: u64, number: u64, communicator: &str) -> StepData {
    let start = JOB_START + job_step as Time * SECOND;
    let end = start + SECOND;
    let track = Track::Communicator(communicator.into());
    let mut collective = Slice::new(
        Category::Collective,
        "hcom_allReduce_".into(),
        track,
        end - MILLISECOND,
        end,
    );
    collective.set(key::SEQUENCE, job_step);
    StepData {
        step: Some(number),
        start,
        end,
        slices: vec![collective],
        ..StepData::default()
    }
}

/// A trace of one rank on a host of its own. It numbers its steps from 1.
struct Recording {
    rank: u32,
    job_steps: RangeInclusive<u64>,
    communicator: &'static str,
    clock_ahead_by: Time,
    notices: Vec<Notice>,
}

impl Recording {
    fn of(rank: u32, job_steps: RangeInclusive<u64>) -> Self {
        Self {
            rank,
            job_steps,
            communicator: "world",
            clock_ahead_by: 0,
            notices: Vec::new(),
        }
    }

    fn into_part(self) -> TracePart {
        let file = tempfile::tempfile().unwrap();
        let out = Box::new(file.try_clone().unwrap());
        let mut writer = TraceWriter::streaming_to(out, u64::MAX, &Provenance::default()).unwrap();
        let rank_index = writer.add_rank(Rank {
            rank: self.rank,
            host: format!("node{}", self.rank),
            ..Rank::default()
        });
        for (job_step, number) in self.job_steps.zip(1..) {
            let mut step = step(job_step, number, self.communicator);
            step.shift(self.clock_ahead_by);
            writer.write(rank_index, &step);
        }
        writer.flush();
        writer
            .finish(CaptureOutcome {
                notices: self.notices,
                ..CaptureOutcome::default()
            })
            .unwrap();
        TracePart::new(format!("part{}", self.rank), file)
    }
}

/// All that a merge gives.
#[derive(Default)]
struct Merged {
    ranks: Vec<Rank>,
    steps: Vec<Vec<StepData>>,
    outcome: CaptureOutcome,
}

impl MergeTarget for Merged {
    fn on_rank(&mut self, rank: Rank) -> Result<usize> {
        self.ranks.push(rank);
        self.steps.push(Vec::new());
        Ok(self.ranks.len() - 1)
    }

    fn on_step(&mut self, rank_index: usize, step: &StepData) -> Result<()> {
        self.steps[rank_index].push(step.clone());
        Ok(())
    }
}

impl Merged {
    fn of(parts: &[TracePart], selection: &Selection) -> Result<Self> {
        let mut merged = Self::default();
        merged.outcome = merge(parts, selection)?.write(&mut merged)?;
        Ok(merged)
    }

    fn all_of(parts: &[TracePart]) -> Self {
        Self::of(parts, &Selection::default()).unwrap()
    }

    fn step_numbers(&self, rank_index: usize) -> Vec<u64> {
        self.steps[rank_index]
            .iter()
            .filter_map(|step| step.step)
            .collect()
    }

    fn notice_kinds(&self) -> Vec<NoticeKind> {
        self.outcome
            .notices
            .iter()
            .map(|notice| notice.kind.clone())
            .collect()
    }
}

fn two_overlapping_parts() -> [TracePart; 2] {
    [Recording::of(0, 12..=15), Recording::of(1, 10..=13)].map(Recording::into_part)
}

fn range(first: u64, last: u64) -> Option<RangeSet> {
    Some(RangeSet::of_ranges([(first, last)]))
}

#[test]
fn steps_are_aligned_by_their_collectives_and_the_earliest_part_keeps_its_numbers() {
    let merged = Merged::all_of(&two_overlapping_parts());
    assert_eq!(merged.step_numbers(0), [3, 4, 5, 6]);
    assert_eq!(merged.step_numbers(1), [1, 2, 3, 4]);
    assert_eq!(merged.notice_kinds(), []);
}

#[test]
fn steps_that_were_agreed_during_the_capture_keep_their_numbers() {
    let mut parts = two_overlapping_parts();
    for part in &mut parts {
        part.has_aligned_steps = true;
    }
    assert_eq!(Merged::all_of(&parts).step_numbers(0), [1, 2, 3, 4]);
}

#[test]
fn a_clock_that_is_ahead_is_set_back_by_the_collectives() {
    let ahead = Recording {
        clock_ahead_by: 37 * SECOND,
        ..Recording::of(1, 10..=13)
    };
    let merged = Merged::all_of(&[Recording::of(0, 10..=13).into_part(), ahead.into_part()]);
    assert_eq!(merged.steps[1], merged.steps[0]);
    assert_eq!(merged.outcome.clocks[1].offset_ns, -37 * SECOND);
    assert_eq!(merged.outcome.clocks[1].basis, ClockBasis::Collectives);
}

#[test]
fn parts_that_share_no_collective_are_said_to_be_unaligned() {
    let other = Recording {
        communicator: "other",
        ..Recording::of(1, 10..=13)
    };
    let merged = Merged::all_of(&[Recording::of(0, 10..=13).into_part(), other.into_part()]);
    assert!(merged.ranks.iter().any(|rank| rank.has_own_steps));
    assert_eq!(
        merged.notice_kinds(),
        [NoticeKind::StepsNotAligned, NoticeKind::ClocksNotAligned]
    );
}

#[test]
fn a_clock_that_no_collective_ties_is_set_by_its_connection() {
    let other = Recording {
        communicator: "other",
        ..Recording::of(1, 10..=13)
    };
    let mut parts = [Recording::of(0, 10..=13).into_part(), other.into_part()];
    parts[0].clock = Some((100, 1));
    parts[1].clock = Some((-400, 2));
    let clocks = Merged::all_of(&parts).outcome.clocks;
    assert_eq!(clocks[1].offset_ns, -500);
    assert_eq!(clocks[1].error_ns, Some(3));
    assert_eq!(clocks[1].basis, ClockBasis::Connection);
}

#[test]
fn a_process_in_two_parts_is_refused() {
    let parts = [Recording::of(0, 1..=2), Recording::of(0, 3..=4)].map(Recording::into_part);
    let error = Merged::of(&parts, &Selection::default()).err().unwrap();
    assert_eq!(
        error.to_string(),
        "rank 0 (pid 0 on node0) is in both part0 and part0"
    );
}

#[test]
fn a_part_that_was_cut_off_gives_its_steps_and_a_warning() {
    let part = Recording::of(0, 1..=2).into_part();
    part.file
        .set_len(part.file.metadata().unwrap().len() - 1)
        .unwrap();
    let merged = Merged::all_of(&[part]);
    assert_eq!(merged.step_numbers(0), [1, 2]);
    assert_eq!(merged.notice_kinds(), [NoticeKind::CutOff]);
}

#[test]
fn steps_are_selected_by_their_merged_numbers() {
    let selection = Selection {
        ranks: None,
        steps: range(4, 5),
    };
    let merged = Merged::of(&two_overlapping_parts(), &selection).unwrap();
    assert_eq!(merged.step_numbers(0), [4, 5]);
    assert_eq!(merged.step_numbers(1), [4]);
}

#[test]
fn a_rank_that_is_not_selected_is_left_out_with_its_notices() {
    let notices = vec![Notice::warning(NoticeKind::EventsLost, "lost").for_ranks([0])];
    let parts = [
        Recording {
            notices,
            ..Recording::of(0, 1..=2)
        },
        Recording::of(1, 1..=2),
    ]
    .map(Recording::into_part);
    let merged = Merged::of(
        &parts,
        &Selection {
            ranks: range(1, 1),
            steps: None,
        },
    )
    .unwrap();
    assert_eq!(merged.ranks.len(), 1);
    assert_eq!(merged.ranks[0].rank, 1);
    assert_eq!(merged.notice_kinds(), []);
}

#[test]
fn a_selection_that_is_partly_absent_warns_and_one_that_is_wholly_absent_fails() {
    let parts = two_overlapping_parts();
    let partly_absent = Selection {
        ranks: range(1, 2),
        steps: None,
    };
    assert_eq!(
        Merged::of(&parts, &partly_absent).unwrap().notice_kinds(),
        [NoticeKind::NotFound]
    );

    let wholly_absent = Selection {
        ranks: None,
        steps: range(9, 9),
    };
    let error = Merged::of(&parts, &wholly_absent).err().unwrap();
    let expected = Diagnostic::new("there is no step 9").with_advice("There are steps 1-6.");
    assert_eq!(Diagnostic::of(&error), expected);
}

/// A file on a disk that the test can fill.
struct FileOnSmallDisk {
    file: File,
    is_full: Arc<AtomicBool>,
}

impl Write for FileOnSmallDisk {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.is_full.load(Ordering::Relaxed) {
            return Err(ErrorKind::StorageFull.into());
        }
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Starts a trace of one rank. Returns it with the switch that fills its disk.
fn start_trace(path: &Path, max_bytes: u64) -> (TraceWriter, Arc<AtomicBool>) {
    let author = Author {
        is_forced: true,
        ..Author::default()
    };
    let (output, file) = Output::create_as(author, path).unwrap();
    let is_full = Arc::new(AtomicBool::new(false));
    let out = Box::new(FileOnSmallDisk {
        file,
        is_full: is_full.clone(),
    });
    let mut writer = TraceWriter::storing(output, out, max_bytes, &Provenance::default()).unwrap();
    writer.add_rank(Rank::default());
    (writer, is_full)
}

fn write_and_flush(writer: &mut TraceWriter, numbers: RangeInclusive<u64>) {
    for number in numbers {
        writer.write(0, &step(number, number, "world"));
        writer.flush();
    }
}

fn count_steps_in(path: &Path) -> usize {
    let reader = TraceReader::new(BufReader::new(File::open(path).unwrap()));
    reader
        .filter(|item| matches!(item, Ok(TraceItem::Step(..))))
        .count()
}

#[test]
fn at_the_size_limit_later_steps_are_left_out_and_the_trace_is_still_finished() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("job.pftrace");
    let (mut writer, _) = start_trace(&path, 2000);
    write_and_flush(&mut writer, 1..=100);
    assert!(writer.is_full());

    let written = writer.finish(CaptureOutcome::default()).unwrap();
    let steps = count_steps_in(&path);
    assert!((1..100).contains(&steps));
    let notice = written.outcome.notices.last().unwrap();
    assert_eq!(notice.kind, NoticeKind::SizeLimit);
    assert!(notice.diagnostic.text.contains(&format!("after {steps} steps")));
}

#[test]
fn a_full_disk_leaves_the_flushed_steps_under_the_unfinished_name_with_advice() {
    let directory = tempfile::tempdir().unwrap();
    let (mut writer, is_full) = start_trace(&directory.path().join("job.pftrace"), u64::MAX);
    write_and_flush(&mut writer, 1..=2);
    is_full.store(true, Ordering::Relaxed);
    write_and_flush(&mut writer, 3..=4);
    assert!(writer.is_full());

    let written = writer.finish(CaptureOutcome::default()).unwrap();
    assert_eq!(written.path, directory.path().join("job.pftrace.partial"));
    assert_eq!(count_steps_in(&written.path), 2);
    let Diagnostic { text, advice } = &written.outcome.notices.last().unwrap().diagnostic;
    assert!(text.ends_with("the disk is full; the file holds the first 2 steps or spans"));
    assert!(advice.as_ref().unwrap().starts_with("Free some space"));
}

#[test]
fn a_disk_that_is_full_before_the_first_step_is_an_error_and_leaves_no_file() {
    let directory = tempfile::tempdir().unwrap();
    let (mut writer, is_full) = start_trace(&directory.path().join("job.pftrace"), u64::MAX);
    is_full.store(true, Ordering::Relaxed);
    write_and_flush(&mut writer, 1..=1);

    let error = writer.finish(CaptureOutcome::default()).err().unwrap();
    assert!(Diagnostic::of(&error).advice.is_some());
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_trace_with_nothing_in_it_does_not_replace_an_earlier_file() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("job.pftrace");
    std::fs::write(&path, "earlier").unwrap();
    let (writer, _) = start_trace(&path, u64::MAX);

    let error = writer.finish(CaptureOutcome::default()).err().unwrap();
    assert!(error.to_string().starts_with("nothing was recorded"));
    assert_eq!(std::fs::read_to_string(&path).unwrap(), "earlier");
}
