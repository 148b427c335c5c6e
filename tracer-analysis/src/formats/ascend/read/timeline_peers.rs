//! Finds the tasks of each send and receive in a timeline, where a communicator's row is followed by its planes' rows.

use std::collections::BTreeSet;

use super::peers::{TaskEnds, set_peer};
use crate::formats::chrome::{Document, TraceEvent};
use crate::formats::draft::Draft;
use crate::model::Time;

/// A row of the timeline. Rows sort as they are shown.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
struct Row<'a> {
    pid: &'a str,
    tid: Option<i64>,
}

/// A task between two ranks. These sort by their communicator's row, and then by start.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct LinkTask<'a> {
    communicator: Row<'a>,
    start: Time,
    ends: TaskEnds,
}

/// A send or a receive, with its index among the draft's slices.
pub struct TransferEvent<'d, 'a> {
    pub event: &'d TraceEvent<'a>,
    pub index: usize,
}

impl<'a> Row<'a> {
    fn of(event: &TraceEvent<'a>) -> Self {
        Self {
            pid: event.pid.unquoted(),
            tid: event.tid.number(),
        }
    }
}

/// Sets the peer of each transfer whose tasks are in the timeline.
pub fn find_peers<'a>(document: &Document<'a>, transfers: &[TransferEvent<'_, 'a>], draft: &mut Draft) {
    if transfers.is_empty() {
        return;
    }
    let tasks = link_tasks(document);
    for TransferEvent { event, index } in transfers {
        let transfer = &mut draft.slices[*index].slice;
        let count_before = |time: Time| {
            tasks.partition_point(|task| (task.communicator, task.start) < (Row::of(event), time))
        };
        let own_tasks = tasks.get(count_before(transfer.start)..count_before(transfer.end));
        set_peer(transfer, own_tasks.into_iter().flatten().map(|task| task.ends));
    }
}

fn link_tasks<'a>(document: &Document<'a>) -> Vec<LinkTask<'a>> {
    let communicators: BTreeSet<Row> = document
        .labels("thread_name", "name")
        .filter(|(_, name)| name.contains("Communication"))
        .map(|(event, _)| Row::of(event))
        .collect();
    let task_of = |event: &TraceEvent<'a>| {
        let source = document.number_arg(event, "src rank")?;
        let row = Row::of(event);
        let above = communicators.range(..=row).next_back();
        Some(LinkTask {
            communicator: *above.filter(|above| above.pid == row.pid)?,
            start: document.time(event).ok()?,
            ends: TaskEnds::new(Some(source), document.number_arg(event, "dst rank"))?,
        })
    };
    let mut tasks: Vec<LinkTask> = document.events().iter().filter_map(task_of).collect();
    tasks.sort_unstable();
    tasks
}
