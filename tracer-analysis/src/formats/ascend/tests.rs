//! What an export keeps when we read it again.

use super::{Export, Layout};
use crate::formats::import::{Detail, Form, Source};
use crate::model::{CaptureOutcome, Category, DeviceCoverage, Name, Rank, SECOND, Slice, StepData, Track};

/// Its work is launched only after its end, as from a task queue that lags.
fn late_step(step: u64, partial: bool, missing: u64) -> StepData {
    let (start, end) = (step as i64 * SECOND, (step as i64 + 1) * SECOND);
    let (thread, stream) = (
        Track::Thread {
            id: 7,
            name: Name::default(),
        },
        Track::Stream { device: 0, id: 2 },
    );
    let slice = |category, name: &str, track, delay| {
        Slice::new(
            category,
            name.into(),
            track,
            end + delay,
            end + delay + 1000 * step as i64,
        )
    };
    let slices = vec![
        slice(Category::Api, "aclnnMm", thread.clone(), 10_000),
        Slice {
            cause: Some(0),
            ..slice(Category::Kernel, "MatMul", stream, 20_000)
        },
        slice(Category::Api, "HcclAllReduce", thread, 30_000),
        Slice {
            cause: Some(2),
            ..slice(
                Category::Collective,
                "AllReduce",
                Track::Communicator("world".into()),
                40_000,
            )
        },
    ];
    let device = Some(DeviceCoverage {
        missing,
        busy_until: None,
    });
    StepData {
        step: Some(step),
        start,
        end,
        partial,
        device,
        slices,
        ..StepData::default()
    }
}

#[test]
fn a_step_keeps_its_late_work_and_what_it_lacks() {
    let units = [
        late_step(1, false, 0),
        late_step(2, false, 3),
        late_step(3, true, 0),
    ];
    let outline = |unit: &StepData| {
        let mut work: Vec<_> = unit
            .slices
            .iter()
            .filter(|it| it.category.is_work())
            .map(|it| it.start)
            .collect();
        work.sort_unstable();
        (unit.step, unit.partial, unit.device.unwrap().missing, work)
    };
    for layout in [Layout::Text, Layout::Db] {
        let directory = tempfile::tempdir().unwrap();
        let mut export = Export::create(directory.path(), layout).unwrap();
        let rank = export.add_rank(Rank {
            device: Some(0),
            ..Rank::default()
        });
        units.iter().for_each(|unit| export.write(rank, unit).unwrap());
        let path = export.finish(&CaptureOutcome::default()).unwrap().remove(0);

        let read = Source {
            path,
            form: Form::Folder,
        }
        .read(Detail::Figures)
        .unwrap()
        .remove(0);
        assert_eq!(
            read.units.iter().map(outline).collect::<Vec<_>>(),
            units.each_ref().map(outline),
            "{layout:?}"
        );
    }
}
