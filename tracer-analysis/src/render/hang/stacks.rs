//! The threads of one rank and their stacks, as text.

use std::collections::BTreeMap;

use crate::model::Frame;
use crate::model::language::{phrase, tr};
use crate::model::snapshot::{RankSnapshot, ThreadSnapshot};
use crate::render::table::{Column, Table};

/// What the lines under a title start with.
pub(super) const INDENT: &str = "  ";
/// How many frames of a stack are shown without `--threads`.
const MAX_FRAMES: usize = 8;
/// How many kinds of other thread are listed without `--threads`.
const MAX_THREAD_KINDS: usize = 6;

/// What threads that are listed together have in common. Those with Python frames sort first.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct ThreadKind {
    is_native_only: bool,
    description: String,
}

/// The stack of the thread that trains, and then the rank's worker processes and other threads.
///
/// With `in_full`, every thread has its whole stack.
pub(super) fn lines(rank: &RankSnapshot, in_full: bool) -> Vec<String> {
    let max_frames = if in_full { usize::MAX } else { MAX_FRAMES };
    let max_workers = if in_full { usize::MAX } else { 1 };
    let other_threads = &rank.threads[1..];

    let mut lines = stack(rank.main_thread(), max_frames);
    for worker in rank.workers.iter().take(max_workers) {
        lines.extend(titled_stack("worker", worker, max_frames));
    }
    if in_full {
        for thread in other_threads {
            lines.extend(titled_stack(phrase("thread"), thread, max_frames));
        }
    } else {
        lines.extend(count_by_kind(other_threads));
    }
    lines
}

/// A table with no titles, whose first column labels the rows.
fn labelled_list() -> Table {
    Table::new([Column::left("").width(8), Column::left("")])
}

fn titled_stack(title: &str, thread: &ThreadSnapshot, max_frames: usize) -> Vec<String> {
    let mut lines = vec![format!(
        "{title} {} {} {}",
        thread.tid,
        thread.name,
        thread.description()
    )];
    lines.extend(stack(thread, max_frames).iter().map(|line| format!("  {line}")));
    lines
}

fn stack(thread: &ThreadSnapshot, max_frames: usize) -> Vec<String> {
    let mut table = labelled_list();
    push_frames(&mut table, "native", &thread.native, thread, max_frames);
    push_frames(&mut table, "python", &thread.python, thread, max_frames);
    table.lines()
}

fn push_frames(table: &mut Table, label: &str, frames: &[Frame], thread: &ThreadSnapshot, max_frames: usize) {
    let mut hidden = 0;
    for (depth, frame) in frames.iter().enumerate() {
        // The frame in the job's own code is shown however deep it is.
        let is_in_job_code = Some(frame) == thread.location();
        if depth >= max_frames && !is_in_job_code {
            hidden += 1;
            continue;
        }
        table.push([if depth == 0 { label } else { "" }, &frame.to_string()]);
        if is_in_job_code && let Some(source) = &thread.source {
            table.push(["", &format!("  > {source}")]);
        }
    }
    if hidden > 0 {
        table.push(["", &tr!("({hidden} more)", hidden)]);
    }
}

/// One line for all threads that have the same name and do the same.
fn count_by_kind(threads: &[ThreadSnapshot]) -> Vec<String> {
    let mut counts: BTreeMap<ThreadKind, usize> = BTreeMap::new();
    for thread in threads {
        *counts.entry(ThreadKind::of(thread)).or_default() += 1;
    }
    let mut table = labelled_list();
    for (kind, count) in counts.iter().take(MAX_THREAD_KINDS) {
        let label = if table.is_empty() { phrase("threads") } else { "" };
        let description = match count {
            1 => kind.description.clone(),
            _ => format!("{count} x {}", kind.description),
        };
        table.push([label, &description]);
    }
    if counts.len() > MAX_THREAD_KINDS {
        table.push([
            "",
            &tr!("({number} more)", number = counts.len() - MAX_THREAD_KINDS),
        ]);
    }
    table.lines()
}

impl ThreadKind {
    fn of(thread: &ThreadSnapshot) -> Self {
        let call = thread
            .blocked
            .as_ref()
            .map_or(phrase("running"), |blocked| &blocked.call);
        let mut description = format!("{}: {call}", thread.name);
        let python_location = thread.location().filter(|_| !thread.python.is_empty());
        if let Some(location) = python_location {
            description += &tr!(", at {location}", location);
        }
        Self {
            is_native_only: python_location.is_none(),
            description,
        }
    }
}
