//! Reads npu-trace's export as Chrome JSON back.

use anyhow::{Context, Result};
use foldhash::HashMap;

use super::document::Document;
use super::export::{ExportHeader, HEADER_KEY};
use super::parser::{RawJson, TraceEvent, phase};
use crate::formats::draft::{Draft, DraftStep, Link};
use crate::formats::perfetto::layout::{self, annotation};
use crate::model::{Category, Names, Notice, Rank, Time, Track};

struct ExportReader<'d, 'a> {
    document: &'d Document<'a>,
    names: Names,
    tracks_by_tid: HashMap<RawJson<'a>, Track>,
    /// The index of each slice in its draft, by its thread and its start. An arrow knows a slice by these two.
    slice_indices: HashMap<(RawJson<'a>, Time), usize>,
    /// The index of the slice that each arrow starts at, by the arrow's id.
    flow_starts: HashMap<RawJson<'a>, Option<usize>>,
}

/// Whether npu-trace wrote the file.
pub fn is_export(document: &Document) -> bool {
    document.field(HEADER_KEY).is_some()
}

/// Returns a draft for each rank that has a slice.
pub fn read_export(document: &Document) -> Result<Vec<Draft>> {
    let header = document.field(HEADER_KEY).and_then(RawJson::parse);
    let ExportHeader { ranks, notices } = header.context("its list of ranks is damaged")?;
    let mut drafts: Vec<Draft> = ranks
        .into_iter()
        .map(|rank| empty_draft(rank, &notices))
        .collect();
    let mut reader = ExportReader {
        document,
        names: Names::default(),
        tracks_by_tid: document
            .labels("thread_name", "name")
            .filter_map(|(event, name)| Some((event.tid, layout::parse_track(&name)?)))
            .collect(),
        slice_indices: HashMap::default(),
        flow_starts: HashMap::default(),
    };
    for event in document.events() {
        let rank_index = event.pid.number::<usize>().and_then(|pid| pid.checked_sub(1));
        if let Some(draft) = rank_index.and_then(|index| drafts.get_mut(index)) {
            reader.read_event(event, draft)?;
        }
    }
    drafts.retain(|draft| !draft.slices.is_empty());
    Ok(drafts)
}

fn empty_draft(rank: Rank, all_notices: &[Notice]) -> Draft {
    let notices = all_notices
        .iter()
        .filter(|notice| notice.ranks.is_empty() || notice.ranks.contains(&rank.rank))
        .cloned()
        .collect();
    Draft {
        rank,
        notices,
        ..Draft::default()
    }
}

impl<'a> ExportReader<'_, 'a> {
    fn read_event(&mut self, event: &TraceEvent<'a>, draft: &mut Draft) -> Result<()> {
        match event.phase {
            phase::COMPLETE => {
                let category = layout::parse_category(event.category.unquoted());
                match category.zip(self.tracks_by_tid.get(&event.tid).cloned()) {
                    Some((category, track)) => self.read_slice(event, category, track, draft)?,
                    None => self.read_step(event, draft)?,
                }
            }
            phase::FLOW_START => {
                let cause = self.slice_at(event)?;
                self.flow_starts.insert(event.id, cause);
            }
            phase::FLOW_END => self.read_flow_end(event, draft)?,
            _ => {}
        }
        Ok(())
    }

    fn read_slice(
        &mut self,
        event: &TraceEvent<'a>,
        category: Category,
        track: Track,
        draft: &mut Draft,
    ) -> Result<()> {
        let mut slice = self.document.slice(event, category, track, &mut self.names)?;
        // The analysis needs our own arguments, so they are copied at any level of detail.
        if slice.args.is_empty() {
            self.document.copy_args(event, &mut slice, &mut self.names);
        }
        if let Some(inferred) = self.document.arg(event, &annotation::INFERRED) {
            slice.inferred = layout::parse_inferred(inferred.unquoted());
        }
        self.slice_indices
            .insert((event.tid, slice.start), draft.slices.len());
        draft.push(slice, None).step = self.document.number_arg(event, &annotation::STEP);
        Ok(())
    }

    /// A step that was inferred is left out, and is inferred again when the draft is finished.
    fn read_step(&mut self, event: &TraceEvent, draft: &mut Draft) -> Result<()> {
        if self.document.arg(event, &annotation::INFERRED).is_none() {
            let slice = self
                .document
                .slice(event, Category::Framework, Track::Health, &mut self.names)?;
            let step = DraftStep::spanning(&slice, self.document.number_arg(event, &annotation::STEP));
            draft.steps.push(self.document.with_completeness(event, step));
        }
        Ok(())
    }

    fn read_flow_end(&mut self, event: &TraceEvent<'a>, draft: &mut Draft) -> Result<()> {
        let cause = self.flow_starts.remove(&event.id).flatten();
        let effect = self.slice_at(event)?;
        if let Some((cause, effect)) = cause.zip(effect)
            && cause.max(effect) < draft.slices.len()
        {
            let id = cause as i64;
            draft.slices[cause].link.get_or_insert(Link::Launch(id));
            draft.slices[effect].link = Some(Link::Launched(id));
        }
        Ok(())
    }

    /// The index of the slice that an arrow's event points at.
    fn slice_at(&self, event: &TraceEvent<'a>) -> Result<Option<usize>> {
        let time = self.document.time(event)?;
        Ok(self.slice_indices.get(&(event.tid, time)).copied())
    }
}
