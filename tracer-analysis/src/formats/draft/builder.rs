//! Collects what a reader finds, and turns it into one rank for each device.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};
use foldhash::HashMap;

use super::cut::mark_cut_steps;
use super::graphs::{forget_repeated_sequences, unlink_replayed_work};
use super::requests::trace_requests;
use super::slice::{DraftSlice, DraftStep, Link, RequestedSlice, UNKNOWN_DEVICE};
use super::steps::split_into_steps;
use crate::formats::content::bad_copy;
use crate::formats::microseconds::MAX_TIME;
use crate::model::{
    Diagnostic, ImportedDetails, Notice, NoticeKind, Rank, SECOND, Slice, StepData, Time, Track, kernels,
};

/// This is longer than any capture. Times further apart are damaged, and sums of them would overflow.
const MAX_DURATION: Time = 30 * 86_400 * SECOND;

/// How much of each slice a reader keeps. Arguments are most of a timeline, and a report needs few of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Detail {
    /// Only the arguments that the analysis uses.
    ForAnalysis,
    /// Every argument.
    Everything,
}

/// One rank of another profiler's capture.
pub struct ImportedRank {
    pub rank: Rank,
    pub steps: Vec<StepData>,
    pub notices: Vec<Notice>,
}

/// The capture of one process while it is being read. Its slices and steps are in no order.
pub struct Draft {
    pub rank: Rank,
    pub slices: Vec<DraftSlice>,
    pub steps: Vec<DraftStep>,
    pub notices: Vec<Notice>,
    /// The file with the kernels ends early, so some of them may be missing.
    pub is_cut_off: bool,
}

impl Default for Draft {
    fn default() -> Self {
        Self {
            rank: Rank {
                is_rank_inferred: true,
                imported: Some(ImportedDetails::default()),
                ..Rank::default()
            },
            slices: Vec::new(),
            steps: Vec::new(),
            notices: Vec::new(),
            is_cut_off: false,
        }
    }
}

impl Draft {
    /// What the capture says about its rank, beside the slices.
    pub fn imported(&mut self) -> &mut ImportedDetails {
        self.rank.imported.get_or_insert_default()
    }

    /// Sets the rank's number, unless `rank` is `None`.
    pub fn set_rank(&mut self, rank: Option<u32>) {
        if let Some(rank) = rank {
            self.rank.rank = rank;
            self.rank.is_rank_inferred = false;
        }
    }

    /// Adds a slice. The caller may set its step and its origin through the result.
    pub fn push(&mut self, slice: Slice, link: Option<Link>) -> &mut DraftSlice {
        self.slices.push_mut(DraftSlice {
            slice,
            step: None,
            origin: None,
            link,
        })
    }

    /// Notes that the file at `path` ends early, and that the draft has what came before the cut.
    pub fn note_cut(&mut self, path: &Path) {
        self.notices.push(Self::cut_notice(path));
        self.is_cut_off = true;
    }

    /// The notice that the file at `path` ends early.
    pub fn cut_notice(path: &Path) -> Notice {
        let text = format!(
            "{}: it is cut off, so only the events before the cut were read",
            path.display()
        );
        Notice::warning(NoticeKind::CutOff, bad_copy(text))
    }

    /// Whether the draft has a kernel or a collective.
    pub fn has_work(&self) -> bool {
        self.slices.iter().any(DraftSlice::is_work)
    }

    /// Returns a rank for each device, or one rank if there is no device. The host's slices go with the first.
    pub fn finish(mut self) -> Result<Vec<ImportedRank>> {
        ensure!(
            !self.slices.is_empty(),
            "it holds no kernel, and no other event with a duration"
        );
        self.check_times()?;
        if !self.has_work() {
            let notice = Notice::warning(
                NoticeKind::NoDeviceData,
                "the capture has no kernel and no collective",
            )
            .with_advice("Profile with the device among the activities.");
            self.notices.push(notice);
        }
        for draft_slice in &mut self.slices {
            kernels::describe_imported(&mut draft_slice.slice);
        }
        self.resolve_links();
        unlink_replayed_work(&mut self.slices);

        let devices = self.devices();
        let slices_by_device = split_by_device(std::mem::take(&mut self.slices), &devices);
        self.rank.is_rank_inferred |= devices.len() > 1;
        let ranks = slices_by_device
            .into_iter()
            .enumerate()
            .map(|(index, slices)| self.rank_of_device(devices.get(index).copied(), slices));
        Ok(ranks.collect())
    }

    fn check_times(&self) -> Result<()> {
        let slice_spans = self
            .slices
            .iter()
            .map(|DraftSlice { slice, .. }| (slice.start, slice.end));
        let step_spans = self.steps.iter().map(|step| (step.start, step.end));
        let mut first = Time::MAX;
        let mut last = Time::MIN;
        for (start, end) in slice_spans.chain(step_spans) {
            first = first.min(start);
            last = last.max(end);
        }
        ensure!(
            first >= 0 && last <= MAX_TIME && last - first <= MAX_DURATION,
            Diagnostic::new(format!(
                "its times are negative or over 30 days apart, from {first} to {last} ns"
            ))
            .with_advice("It is damaged, or they are not in microseconds.")
        );
        Ok(())
    }

    /// Sets the cause of each slice from its link.
    fn resolve_links(&mut self) {
        let mut causes: HashMap<Link, u32> = HashMap::default();
        for (draft_slice, index) in self.slices.iter().zip(0..) {
            if let Some(link @ (Link::Launch(_) | Link::Enqueue(_))) = draft_slice.link {
                causes.insert(link, index);
            }
        }
        for DraftSlice { slice, link, .. } in &mut self.slices {
            slice.cause = match *link {
                Some(Link::Launched(id)) => causes.get(&Link::Launch(id)).copied(),
                Some(Link::Dequeue(id)) => causes.get(&Link::Enqueue(id)).copied(),
                _ => None,
            };
        }
    }

    /// The devices that have work, in order.
    fn devices(&self) -> Vec<u32> {
        let work = self.slices.iter().filter(|slice| slice.is_work());
        let mut devices: BTreeSet<u32> = work.filter_map(DraftSlice::device).collect();
        // Work that names no device goes with the first that is named.
        if devices.len() > 1 {
            devices.remove(&UNKNOWN_DEVICE);
        }
        devices.into_iter().collect()
    }

    fn rank_of_device(&self, device: Option<u32>, slices: Vec<RequestedSlice>) -> ImportedRank {
        let rank = Rank {
            device: device
                .filter(|device| *device != UNKNOWN_DEVICE)
                .or(self.rank.device),
            ..self.rank.clone()
        };
        let mut steps = split_into_steps(slices, &self.steps, device.is_some());
        forget_repeated_sequences(&mut steps);
        if self.is_cut_off {
            mark_cut_steps(&mut steps, &rank);
        }
        for slice in steps.iter_mut().flat_map(|step| &mut step.slices) {
            if let Track::Stream { device, .. } = &mut slice.track
                && *device == UNKNOWN_DEVICE
            {
                *device = rank.device.unwrap_or(0);
            }
        }
        ImportedRank {
            rank,
            steps,
            notices: self.notices.clone(),
        }
    }
}

/// Returns a list for each of `devices`, and at least one. The first also has the slices that are of no device.
fn split_by_device(mut slices: Vec<DraftSlice>, devices: &[u32]) -> Vec<Vec<RequestedSlice>> {
    let request_times = trace_requests(&mut slices);
    let mut lists: Vec<Vec<RequestedSlice>> = Vec::new();
    lists.resize_with(devices.len().max(1), Vec::new);
    lists[0].reserve(slices.len());
    for ((draft_slice, requested_at), draft_index) in slices.into_iter().zip(request_times).zip(0..) {
        let list = draft_slice
            .device()
            .and_then(|device| devices.binary_search(&device).ok());
        lists[list.unwrap_or(0)].push(RequestedSlice {
            slice: draft_slice.slice,
            step: draft_slice.step,
            requested_at,
            draft_index,
        });
    }
    lists
}
