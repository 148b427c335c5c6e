//! Drawing a report into a trace, and finding it there again.

use std::fs;
use std::path::{Path, PathBuf};

use super::overlay::Overlay;
use super::summary_builder::SummaryBuilder;
use super::{Inputs, Selection, TraceOverview, TraceWriter};
use crate::analysis::{RankSummary, Report};
use crate::model::{
    CaptureOutcome, Category, DeviceCoverage, MILLISECOND, Provenance, Rank, SECOND, Slice, StepData, Time,
    Track,
};

const JOB_START: Time = 1_800_000_000 * SECOND;
const RANKS: [u32; 4] = [0, 1, 2, 3];
const SLOW_RANK: u32 = 2;
/// The slow rank is slowest in this step.
const WORST_STEP: u64 = 3;

fn step_start(number: u64) -> Time {
    JOB_START + number as Time * 100 * MILLISECOND
}

/// Steps of 100 ms, whose lengths differ by some nanoseconds as real ones do.
fn steps_of(rank: u32) -> impl Iterator<Item = StepData> {
    (1..=4).map(move |number| {
        let start = step_start(number);
        let end = step_start(number + 1) - number as Time;
        let computing = match (rank, number) {
            (SLOW_RANK, WORST_STEP) => 95,
            (SLOW_RANK, _) => 90,
            _ => 60,
        };
        let arrival = start + computing * MILLISECOND;
        let stream = Track::Stream { device: 0, id: 1 };
        let world = Track::Communicator("world".into());
        StepData {
            step: Some(number),
            start,
            end,
            device: Some(DeviceCoverage::default()),
            slices: vec![
                Slice::new(Category::Kernel, "MatMul".into(), stream, start, arrival),
                Slice::new(
                    Category::Collective,
                    "hcom_allReduce_".into(),
                    world,
                    arrival,
                    end,
                ),
            ],
            ..StepData::default()
        }
    })
}

fn described(rank: u32) -> Rank {
    Rank {
        rank,
        pid: 100 + rank,
        ..Rank::default()
    }
}

fn writer_of(path: &Path, ranks: &[u32], first_step: u64) -> TraceWriter {
    let mut writer = TraceWriter::create(path, u64::MAX, &Provenance::default()).unwrap();
    for &rank in ranks {
        let index = writer.add_rank(described(rank));
        for step in steps_of(rank).filter(|step| step.step >= Some(first_step)) {
            writer.write(index, &step);
        }
    }
    writer
}

/// The summaries of all ranks, each on a clock of its own.
fn summaries_from_other_hosts() -> Vec<RankSummary> {
    let mut summaries = SummaryBuilder::default();
    for rank in RANKS {
        let index = summaries.add_rank(described(rank));
        for mut step in steps_of(rank) {
            step.shift(Time::from(rank + 1) * SECOND);
            summaries.add_step(index, &step);
        }
    }
    summaries.into_ranks()
}

fn part_with_whole_report(directory: &Path, ranks: &[u32], first_step: u64) -> TraceOverview {
    let summaries = summaries_from_other_hosts();
    let writer = writer_of(&directory.join("part.pftrace"), ranks, first_step);
    let outcome = CaptureOutcome::default();
    let trace = writer.finish_with_report(outcome, &Report::of(&summaries), &summaries);
    TraceOverview::read(&trace.unwrap().path).unwrap()
}

fn whole_trace(directory: &Path) -> PathBuf {
    let writer = writer_of(&directory.join("job.pftrace"), &[3, 2, 1, 0], 1);
    writer.finish(CaptureOutcome::default()).unwrap().path
}

#[test]
fn a_finding_is_drawn_in_its_worst_step_and_is_no_part_of_the_capture_when_read_back() {
    let directory = tempfile::tempdir().unwrap();
    let path = whole_trace(directory.path());

    let overview = TraceOverview::read(&path).unwrap();
    assert!(overview.has_overlay);
    assert_eq!(overview.findings[0].kind, "slow_rank");
    let place = overview.findings[0].place.unwrap();
    assert_eq!((place.rank, place.step), (SLOW_RANK, Some(WORST_STEP)));
    assert_eq!(place.start, step_start(WORST_STEP));
    assert!(place.peer.is_some_and(|peer| peer != SLOW_RANK));

    let inputs = Inputs::find(&[path], None).unwrap();
    let (ranks, _) = inputs.summarize(&Selection::default()).unwrap();
    assert!(ranks.iter().all(|rank| rank.summary.slices == 8));
}

#[test]
fn a_report_from_elsewhere_is_drawn_on_the_traces_ranks_at_the_traces_times() {
    let directory = tempfile::tempdir().unwrap();
    let overview = part_with_whole_report(directory.path(), &[SLOW_RANK, 3], 2);

    let place = overview.findings[0].place.unwrap();
    assert_eq!((place.rank, place.peer), (SLOW_RANK, Some(3)));
    assert_eq!(place.start, step_start(WORST_STEP));
}

#[test]
fn a_finding_about_a_rank_that_the_trace_lacks_keeps_its_number_and_has_no_place() {
    let directory = tempfile::tempdir().unwrap();
    let overview = part_with_whole_report(directory.path(), &[0, 1], 1);

    let first = &overview.findings[0];
    assert_eq!(
        (first.number, &first.ranks[..], first.place),
        (1, &[SLOW_RANK][..], None)
    );
}

#[test]
fn a_trace_that_ends_within_these_tracks_is_whole_and_gets_the_same_findings_from_its_steps() {
    let directory = tempfile::tempdir().unwrap();
    let path = whole_trace(directory.path());
    let whole = TraceOverview::read(&path).unwrap();
    let bytes = fs::read(&path).unwrap();
    fs::write(&path, &bytes[..bytes.len() - 1]).unwrap();

    let cut = TraceOverview::read(&path).unwrap();
    assert!(!cut.has_overlay);
    assert!(cut.outcome.is_complete());
    assert_eq!(cut.findings, whole.findings);
}

#[test]
fn the_critical_path_of_a_report_from_elsewhere_is_moved_to_the_traces_clock() {
    let directory = tempfile::tempdir().unwrap();
    let writer = writer_of(&directory.path().join("part.pftrace"), &[SLOW_RANK], 3);
    let traced = writer.finish(CaptureOutcome::default()).unwrap().ranks;
    let summaries = summaries_from_other_hosts();

    let slices = Overlay::of(&Report::of(&summaries), &summaries, &traced).slices;
    let own_work = slices
        .iter()
        .filter(|slice| slice.name.as_str() == "rank 2: own work");
    assert_eq!(
        own_work.map(Slice::span).collect::<Vec<_>>(),
        [
            (step_start(3), step_start(3) + 95 * MILLISECOND),
            (step_start(4), step_start(4) + 90 * MILLISECOND)
        ]
    );
}
