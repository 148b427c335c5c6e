//! What an export keeps when it is read again.

use super::read::read_folder;
use super::{AscendExport, Layout};
use crate::formats::draft::{Detail, unnamed_thread};
use crate::model::{CaptureOutcome, Category, DeviceCoverage, Rank, SECOND, Slice, StepData, Time, Track};

/// What must be the same before and after.
#[derive(Debug, PartialEq)]
struct StepOutline {
    number: Option<u64>,
    partial: bool,
    missing: u64,
    work_starts: Vec<Time>,
}

fn outline(step: &StepData) -> StepOutline {
    let work = step.slices.iter().filter(|slice| slice.category.is_work());
    let mut work_starts: Vec<Time> = work.map(|slice| slice.start).collect();
    work_starts.sort_unstable();
    StepOutline {
        number: step.step,
        partial: step.partial,
        missing: step.device.unwrap().missing,
        work_starts,
    }
}

/// A step whose work is launched only after its end, as from a task queue that lags.
fn late_step(number: u64, partial: bool, missing: u64) -> StepData {
    let start = number as Time * SECOND;
    let end = start + SECOND;
    let slice = |category, name: &str, track, delay, cause| Slice {
        cause,
        ..Slice::new(
            category,
            name.into(),
            track,
            end + delay,
            end + delay + 1000 * number as Time,
        )
    };
    let stream = Track::Stream { device: 0, id: 2 };
    let communicator = Track::Communicator("world".into());
    StepData {
        step: Some(number),
        start,
        end,
        partial,
        device: Some(DeviceCoverage {
            missing,
            busy_until: None,
        }),
        slices: vec![
            slice(Category::Api, "aclnnMm", unnamed_thread(7), 10_000, None),
            slice(Category::Kernel, "MatMul", stream, 20_000, Some(0)),
            slice(Category::Api, "HcclAllReduce", unnamed_thread(7), 30_000, None),
            slice(Category::Collective, "AllReduce", communicator, 40_000, Some(2)),
        ],
        ..StepData::default()
    }
}

fn check_round_trip(layout: Layout) {
    let steps = [
        late_step(1, false, 0),
        late_step(2, false, 3),
        late_step(3, true, 0),
    ];
    let directory = tempfile::tempdir().unwrap();
    let mut export = AscendExport::create(directory.path(), layout).unwrap();
    let rank_index = export.add_rank(Rank {
        device: Some(0),
        ..Rank::default()
    });
    for step in &steps {
        export.write(rank_index, step).unwrap();
    }
    let folders = export.finish(&CaptureOutcome::default()).unwrap();

    let ranks = read_folder(&folders[0], Detail::ForAnalysis)
        .unwrap()
        .finish()
        .unwrap();
    let outlines: Vec<StepOutline> = ranks[0].steps.iter().map(outline).collect();
    assert_eq!(outlines, steps.each_ref().map(outline));
}

#[test]
fn a_step_keeps_its_late_work_and_what_it_lacks_in_text_files() {
    check_round_trip(Layout::Text);
}

#[cfg(feature = "sqlite")]
#[test]
fn a_step_keeps_its_late_work_and_what_it_lacks_in_a_database() {
    check_round_trip(Layout::Db);
}
