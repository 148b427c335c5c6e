//! Gives the steps of a large timeline part by part, and reads the next parts on other threads meanwhile.
//!
//! What a step takes over from all the steps before it is carried from part to part here.

use std::collections::VecDeque;
use std::panic;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Result, ensure};

use super::part_reader::{PartReader, several_devices};
use crate::formats::content::WhileReading;
use crate::formats::draft::{Draft, ImportedRank};
use crate::model::{DeviceCoverage, Notice, NoticeKind, StepData, Time};

/// The limit on the text of the parts that are being read at one time. One part is read whatever its size.
const MAX_BYTES_IN_FLIGHT: u64 = 128 << 20;

/// An iterator over the parts of a timeline that have slices. The last has the notices about the whole.
pub struct LargeTimeline {
    reader: Arc<PartReader>,
    /// The index of the next part that is given out.
    next_index: usize,
    /// The threads that read that part and the following ones.
    in_flight: VecDeque<JoinHandle<Result<Option<ImportedRank>>>>,
    /// The part that has been read, and waits until it is known whether it is the last.
    held: Option<ImportedRank>,
    /// The device of the first part that had work.
    device: Option<Option<u32>>,
    busy_until: Option<Time>,
    /// A step lacks work because the file is cut off, so all later steps do.
    has_reached_cut: bool,
    slice_count: u64,
    /// The first notice of each kind that a part had.
    part_notices: Vec<Notice>,
}

impl LargeTimeline {
    /// Reads up to the first part that has a slice.
    pub fn start(reader: PartReader) -> Result<Self> {
        let mut timeline = Self {
            reader: Arc::new(reader),
            next_index: 0,
            in_flight: VecDeque::new(),
            held: None,
            device: None,
            busy_until: None,
            has_reached_cut: false,
            slice_count: 0,
            part_notices: Vec::new(),
        };
        timeline.held = timeline.next_part()?;
        ensure!(timeline.held.is_some(), "it holds no event with a duration");
        Ok(timeline)
    }

    fn next_part(&mut self) -> Result<Option<ImportedRank>> {
        while self.next_index < self.reader.file.parts.len() {
            self.read_ahead();
            let part = match self.in_flight.pop_front() {
                Some(thread) => thread
                    .join()
                    .unwrap_or_else(|payload| panic::resume_unwind(payload)),
                None => self.reader.read(self.next_index),
            };
            self.next_index += 1;
            if let Some(mut part) = part? {
                self.continue_with(&mut part).while_reading(&self.reader.path)?;
                return Ok(Some(part));
            }
        }
        Ok(None)
    }

    /// Starts a thread for each of the next parts, as far as there are cores and memory for them.
    fn read_ahead(&mut self) {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let mut bytes = 0;
        for (ahead, part) in self.reader.file.parts[self.next_index..]
            .iter()
            .enumerate()
            .take(cores)
        {
            bytes += part.bytes;
            if bytes > MAX_BYTES_IN_FLIGHT {
                return;
            }
            if ahead == self.in_flight.len() {
                let reader = Arc::clone(&self.reader);
                let index = self.next_index + ahead;
                self.in_flight
                    .extend(thread::Builder::new().spawn(move || reader.read(index)));
            }
        }
    }

    fn continue_with(&mut self, part: &mut ImportedRank) -> Result<()> {
        if part.steps.iter().any(|step| step.device.is_some()) {
            let device = *self.device.get_or_insert(part.rank.device);
            ensure!(device == part.rank.device, several_devices());
        }
        for step in &mut part.steps {
            self.continue_step(step);
        }
        for notice in part.notices.drain(..) {
            if self.part_notices.iter().all(|known| known.kind != notice.kind) {
                self.part_notices.push(notice);
            }
        }
        Ok(())
    }

    fn continue_step(&mut self, step: &mut StepData) {
        self.slice_count += step.slices.len() as u64;
        self.has_reached_cut |= step.partial && self.reader.file.is_cut_off();
        step.partial |= self.has_reached_cut;
        if self.device.is_some() {
            let missing = step.device.map_or(0, |device| device.missing);
            step.device = Some(DeviceCoverage {
                missing: missing.max(self.has_reached_cut.into()),
                busy_until: self.busy_until,
            });
        }
        let work = step.slices.iter().filter(|slice| slice.category.is_work());
        self.busy_until = self.busy_until.max(work.map(|slice| slice.end).max());
    }

    fn final_notices(&mut self) -> Vec<Notice> {
        let PartReader {
            path,
            file,
            surroundings,
            ..
        } = &*self.reader;
        let mut notices = Vec::from_iter(file.is_cut_off().then(|| Draft::cut_notice(path)));
        notices.extend(surroundings.iter().flat_map(|around| around.notices.clone()));
        let mut has_added_rows = false;
        for mut notice in self.part_notices.drain(..) {
            if notice.kind == NoticeKind::FilesDiffer {
                has_added_rows = true;
                notice.diagnostic = notice.diagnostic.prefixed("in one part of the capture");
            }
            if notice.kind != NoticeKind::NoDeviceData || self.device.is_none() {
                notices.push(notice);
            }
        }

        let expected = file.slice_count();
        if self.slice_count < expected || (self.slice_count > expected && !has_added_rows) {
            let text = format!(
                "{} was read in parts, which have {} events where it has {expected}: some work ran too long after its launch",
                path.display(),
                self.slice_count
            );
            notices.push(Notice::warning(NoticeKind::PartsDiffer, text).with_advice("Capture fewer steps."));
        }
        notices
    }
}

impl Iterator for LargeTimeline {
    type Item = Result<ImportedRank>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut part = self.held.take()?;
        match self.next_part() {
            Ok(Some(next)) => self.held = Some(next),
            Ok(None) => part.notices = self.final_notices(),
            Err(error) => return Some(Err(error)),
        }
        Some(Ok(part))
    }
}
