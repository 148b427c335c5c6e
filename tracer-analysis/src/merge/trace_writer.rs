//! Writes the steps of any number of ranks into one trace, sums them up, and matches their collectives.

use std::fs::File;
use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::overlay::Overlay;
use super::summary_builder::SummaryBuilder;
use super::target::MergeTarget;
use super::written_trace::{WrittenTrace, keep_flushed_steps, publish};
use crate::analysis::{RankSummary, Report};
use crate::formats::authorship::Author;
use crate::formats::output::{self, Output};
use crate::formats::perfetto::{PerfettoWriter, RankId};
use crate::model::{CaptureOutcome, Notice, NoticeKind, Provenance, Rank, StepData, Time};

/// A trace that is being written.
///
/// Writing a step never fails. After an error, or at the size limit, further steps are left out, and [`Self::finish`]
/// reports why.
pub struct TraceWriter {
    writer: PerfettoWriter<Box<dyn Write + Send>>,
    max_bytes: u64,
    /// `None` where the trace is sent on, and not stored.
    output: Option<Output>,
    state: WriteState,
}

/// What has been written so far.
#[derive(Default)]
struct WriteState {
    summaries: SummaryBuilder,
    /// The id in the file of each rank, once the rank has been described there.
    rank_ids: Vec<Option<RankId>>,
    steps_written: usize,
    /// How many of the written steps are surely in the file.
    steps_flushed: usize,
    /// Some step was recorded from start to end, or had an event in it.
    has_content: bool,
    /// A step was left out, as the file had reached its limit.
    was_over_limit: bool,
    error: Option<io::Error>,
}

impl TraceWriter {
    /// Starts a trace at `path`. It writes the file's head, so that a bad path is found before the job is touched.
    pub fn create(path: &Path, max_bytes: u64, provenance: &Provenance) -> Result<Self> {
        Self::from_output(Output::create(path)?, max_bytes, provenance)
    }

    /// Starts a trace in an output that has been created already.
    pub fn from_output(
        (output, file): (Output, File),
        max_bytes: u64,
        provenance: &Provenance,
    ) -> Result<Self> {
        Self::storing(output, Box::new(file), max_bytes, provenance)
    }

    /// Starts a trace that goes to `out`, and is not stored under a name.
    pub fn streaming_to(
        out: Box<dyn Write + Send>,
        max_bytes: u64,
        provenance: &Provenance,
    ) -> io::Result<Self> {
        let writer = PerfettoWriter::new(out, &Author::current().command, provenance)?;
        Ok(Self {
            writer,
            max_bytes,
            output: None,
            state: WriteState::default(),
        })
    }

    /// `out` leads to the file of `output`.
    pub(super) fn storing(
        output: Output,
        out: Box<dyn Write + Send>,
        max_bytes: u64,
        provenance: &Provenance,
    ) -> Result<Self> {
        match Self::streaming_to(out, max_bytes, provenance) {
            Ok(mut writer) => {
                if let Ok(file) = output.scratch_file() {
                    writer.state.summaries.keep_kernels_in(file);
                }
                writer.output = Some(output);
                Ok(writer)
            }
            Err(error) => {
                let error = output::explain(output.path(), &error);
                output.discard();
                Err(error)
            }
        }
    }

    /// Announces a rank. Call it for the highest rank before any is added, so that the ranks are shown in order.
    pub fn expect_rank(&mut self, rank: u32) {
        self.writer.expect_rank(rank);
    }

    /// Adds a rank, and returns the index by which its steps are written.
    pub fn add_rank(&mut self, rank: Rank) -> usize {
        self.state.rank_ids.push(None);
        self.state.summaries.add_rank(rank)
    }

    /// Replaces the description of a rank, for a reader that has learnt more about it from its steps.
    pub(super) fn amend_rank(&mut self, rank_index: usize, rank: Rank) {
        if let Some(id) = self.state.rank_ids[rank_index]
            && *self.state.summaries.rank(rank_index) != rank
            && self.state.error.is_none()
        {
            self.state.error = self.writer.amend_rank(id, &rank).err();
        }
        self.state.summaries.replace_rank(rank_index, rank);
    }

    /// Writes the next step of a rank, unless the trace [is full](Self::is_full).
    pub fn write(&mut self, rank_index: usize, step: &StepData) {
        self.state.was_over_limit |= self.writer.bytes_written() >= self.max_bytes;
        if self.is_full() {
            return;
        }
        let result = self
            .rank_id(rank_index, step.start)
            .and_then(|id| self.writer.write_step(id, step));
        self.state.error = result.err();
        self.state.summaries.add_step(rank_index, step);
        self.state.steps_written += 1;
        self.state.has_content |=
            !step.slices.is_empty() || !step.counter_values.is_empty() || step.whole_step().is_some();
    }

    /// Says whether steps are waiting to be written. While they are, the file is compressed less.
    pub fn set_behind(&mut self, is_behind: bool) {
        self.writer.set_behind(is_behind);
    }

    /// Hands the steps so far to the file, where they can be read even if this process is killed.
    pub fn flush(&mut self) {
        if self.state.error.is_some() {
            return;
        }
        match self.writer.flush() {
            Ok(()) => self.state.steps_flushed = self.state.steps_written,
            Err(error) => self.state.error = Some(error),
        }
    }

    /// Whether further steps are left out, because of an error or the size limit.
    pub fn is_full(&self) -> bool {
        self.state.error.is_some() || self.state.was_over_limit
    }

    /// The size limit.
    pub fn max_bytes(&self) -> u64 {
        self.max_bytes
    }

    /// Makes a file with no name, on the trace's disk if the trace is stored.
    pub fn scratch_file(&self) -> io::Result<File> {
        match &self.output {
            Some(output) => output.scratch_file(),
            None => tempfile::tempfile(),
        }
    }

    /// Removes the file, when there is nothing to keep.
    pub fn discard(self) {
        if let Some(output) = self.output {
            output.discard();
        }
    }

    /// Ends the trace, and gives the file its name. Any notice that this adds comes last in the outcome.
    ///
    /// A trace that is stored gets the findings and the critical path of [its report](WrittenTrace::report) as tracks.
    /// If the disk has filled, the steps that reached it stay under the unfinished name, where they can be opened.
    pub fn finish(self, outcome: CaptureOutcome) -> Result<WrittenTrace> {
        self.finish_with_overlay(outcome, |trace| {
            Overlay::of(trace.report(), &trace.ranks, &trace.ranks)
        })
    }

    /// Like [`Self::finish`], but draws a report that was made from `summaries`, as far as the trace has its ranks and steps.
    ///
    /// A rank must have the same number and pid in both, and a step in common. Its clock may differ.
    pub fn finish_with_report(
        self,
        outcome: CaptureOutcome,
        report: &Report,
        summaries: &[RankSummary],
    ) -> Result<WrittenTrace> {
        self.finish_with_overlay(outcome, |trace| Overlay::of(report, summaries, &trace.ranks))
    }

    fn finish_with_overlay(
        mut self,
        mut outcome: CaptureOutcome,
        overlay_of: impl FnOnce(&WrittenTrace) -> Overlay,
    ) -> Result<WrittenTrace> {
        self.state.summaries.add_cross_rank_results(&mut outcome);
        if self.state.was_over_limit {
            let text = format!(
                "the trace reached its size limit after {} steps or spans",
                self.state.steps_written
            );
            let notice = Notice::warning(NoticeKind::SizeLimit, text)
                .with_advice("Raise --max-size, or use a lower --level.");
            outcome.notices.push(notice);
        }
        // The capture is whole in the file before the analysis begins, which takes long for a large job.
        let mut result = self.write_end(&outcome);
        let mut trace = WrittenTrace {
            ranks: std::mem::take(&mut self.state.summaries).into_ranks(),
            outcome,
            ..WrittenTrace::default()
        };
        // A panic in the analysis must not cost the capture. The trace then only lacks these tracks.
        if result.is_ok()
            && self.output.is_some()
            && let Ok(overlay) = panic::catch_unwind(AssertUnwindSafe(|| overlay_of(&trace)))
        {
            result = self.writer.write_report(&overlay.slices, &overlay.findings);
        }

        trace.bytes = self.writer.bytes_written();
        trace.path = match (self.output, result) {
            (None, Ok(())) => PathBuf::new(),
            (None, Err(error)) => return Err(error.into()),
            (Some(output), Ok(())) => publish(output, self.state.has_content, &trace.outcome)?,
            (Some(output), Err(error)) => {
                keep_flushed_steps(output, &error, self.state.steps_flushed, &mut trace.outcome)?
            }
        };
        Ok(trace)
    }

    /// A rank is described in the file when its first step comes, as its times are stored as differences from then.
    fn rank_id(&mut self, rank_index: usize, start: Time) -> io::Result<RankId> {
        if let Some(id) = self.state.rank_ids[rank_index] {
            return Ok(id);
        }
        let id = self
            .writer
            .add_rank(self.state.summaries.rank(rank_index), start)?;
        self.state.rank_ids[rank_index] = Some(id);
        Ok(id)
    }

    /// Writes the ranks that had no step, and the outcome. It returns an earlier error too.
    fn write_end(&mut self, outcome: &CaptureOutcome) -> io::Result<()> {
        if let Some(error) = self.state.error.take() {
            return Err(error);
        }
        let first_span = outcome.notices.iter().find_map(|notice| notice.span);
        let start = first_span.map_or(0, |(start, _)| start);
        for rank_index in 0..self.state.rank_ids.len() {
            self.rank_id(rank_index, start)?;
        }
        self.writer.finish(outcome)?;
        self.state.steps_flushed = self.state.steps_written;
        Ok(())
    }
}

impl MergeTarget for TraceWriter {
    fn on_rank_expected(&mut self, rank: u32) {
        self.expect_rank(rank);
    }

    fn on_rank(&mut self, rank: Rank) -> Result<usize> {
        Ok(self.add_rank(rank))
    }

    /// A full disk is reported only by [`TraceWriter::finish`].
    fn on_step(&mut self, rank_index: usize, step: &StepData) -> Result<()> {
        self.write(rank_index, step);
        Ok(())
    }
}
