//! Joins a kernel table to the timeline or the database of the same capture.
//!
//! The timeline has the times and the links, and the table says more about each kernel.

use foldhash::{HashMap, HashSet};

use crate::formats::ascend::names;
use crate::formats::draft::{Draft, DraftSlice};
use crate::model::{Category, MILLISECOND, Name, Notice, NoticeKind, Time, Track, key};

/// A row and its slice start less than this far apart.
pub const MAX_START_DIFFERENCE: u64 = MILLISECOND as u64;
/// This many slices before and after a row's start are tried.
const NEIGHBOURS: usize = 2;

/// A slice of the timeline that a row may belong to. These sort by start.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct JoinCandidate {
    start: Time,
    index: usize,
    is_taken: bool,
}

/// A row goes with the slice of its name that starts nearest to it. A row that has no slice is added.
pub fn join_table(mut draft: Draft, mut table: Draft) -> Draft {
    let mut candidates_by_name = candidates_by_name(&draft.slices);
    let had_work = draft.has_work();
    let was_cut_off = draft.is_cut_off;
    if was_cut_off {
        make_up_for_cut(&mut draft, &table);
    }
    let kept_columns = std::mem::take(&mut table.imported().table_columns);
    if !kept_columns.is_empty() {
        draft.imported().table_columns = kept_columns;
    }
    draft.rank.chip = table.rank.chip.merged(draft.rank.chip);
    let mut added_rows = 0;
    for row in table.slices {
        let candidates = candidates_by_name.get_mut(&row.slice.name);
        match candidates.and_then(|candidates| take_nearest(candidates, row.slice.start)) {
            Some(index) => add_details(&mut draft.slices[index], row),
            None => {
                draft.slices.push(row);
                added_rows += 1;
            }
        }
    }
    if had_work && !was_cut_off && added_rows > 0 {
        let text =
            format!("{added_rows} rows of the kernel table are not in the timeline, and were added to it");
        let notice = Notice::note(NoticeKind::FilesDiffer, text)
            .with_advice("Check that both files are of one capture.");
        draft.notices.push(notice);
    }
    draft
}

/// The table has all the work that a cut timeline lacks. It gives the steps too, unless the timeline has them all.
fn make_up_for_cut(draft: &mut Draft, table: &Draft) {
    draft.is_cut_off = false;
    let known_steps: HashSet<u64> = draft.steps.iter().filter_map(|step| step.number).collect();
    let mut table_steps = table.slices.iter().filter_map(|row| row.step);
    if !table_steps.all(|number| known_steps.contains(&number)) {
        draft.steps.clear();
    }
}

fn candidates_by_name(slices: &[DraftSlice]) -> HashMap<Name, Vec<JoinCandidate>> {
    let mut by_name: HashMap<Name, Vec<JoinCandidate>> = HashMap::default();
    for (index, DraftSlice { slice, .. }) in slices.iter().enumerate() {
        // The timeline does not show of every task on a stream that it is a kernel.
        let may_be_kernel =
            || matches!(slice.track, Track::Stream { .. }) && !names::is_collective(&slice.name);
        if slice.category.is_work() || may_be_kernel() {
            let candidate = JoinCandidate {
                start: slice.start,
                index,
                is_taken: false,
            };
            by_name.entry(slice.name.clone()).or_default().push(candidate);
        }
    }
    for candidates in by_name.values_mut() {
        candidates.sort_unstable();
    }
    by_name
}

/// Returns the index of the nearest slice that no other row has taken.
fn take_nearest(candidates: &mut [JoinCandidate], start: Time) -> Option<usize> {
    let middle = candidates.partition_point(|candidate| candidate.start < start);
    let neighbours = middle.saturating_sub(NEIGHBOURS)..candidates.len().min(middle + NEIGHBOURS);
    let nearest = candidates[neighbours]
        .iter_mut()
        .filter(|candidate| !candidate.is_taken && candidate.start.abs_diff(start) < MAX_START_DIFFERENCE)
        .min_by_key(|candidate| (candidate.start.abs_diff(start), candidate.index))?;
    nearest.is_taken = true;
    Some(nearest.index)
}

fn add_details(target: &mut DraftSlice, row: DraftSlice) {
    target.step = row.step;
    if row.slice.category == Category::Kernel && matches!(target.slice.track, Track::Stream { .. }) {
        target.slice.category = Category::Kernel;
        for (key, value) in row.slice.args {
            target.slice.set(key, value);
        }
    } else if let Some(cells) = row.slice.text(key::TABLE_CELLS) {
        target.slice.set(key::TABLE_CELLS, cells.clone());
    }
}
