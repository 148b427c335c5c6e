//! Writes the steps of any number of ranks into one trace, sums them up, and matches their collectives.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::summary_builder::SummaryBuilder;
use super::target::MergeTarget;
use crate::analysis::RankSummary;
use crate::formats::authorship::Author;
use crate::formats::output::{self, Output};
use crate::formats::perfetto::{PerfettoWriter, RankId};
use crate::model::{CaptureOutcome, Diagnostic, Notice, NoticeKind, Provenance, Rank, StepData, Time};

/// The error for an empty capture quotes at most this many of its warnings.
const MAX_QUOTED_WARNINGS: usize = 3;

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

/// A finished trace, and the summary of what is in it.
#[derive(Default)]
pub struct WrittenTrace {
    /// Where the trace is. It is empty for a trace that was sent on.
    pub path: PathBuf,
    /// The size of the trace.
    pub bytes: u64,
    /// The summary of each rank, in order of rank.
    pub ranks: Vec<RankSummary>,
    /// How the capture ended, with the notices that writing has added.
    pub outcome: CaptureOutcome,
    /// The folders that the trace has been exported to.
    pub exports: Vec<PathBuf>,
    /// The trace has been removed, as only the exports were wanted.
    pub is_removed: bool,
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
            Ok(writer) => Ok(Self {
                output: Some(output),
                ..writer
            }),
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
    /// If the disk has filled, the steps that reached it stay under the unfinished name, where they can be opened.
    pub fn finish(mut self, mut outcome: CaptureOutcome) -> Result<WrittenTrace> {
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
        let result = self.write_end(&outcome);
        let path = match (self.output, result) {
            (None, Ok(())) => PathBuf::new(),
            (None, Err(error)) => return Err(error.into()),
            (Some(output), Ok(())) => publish(output, self.state.has_content, &outcome)?,
            (Some(output), Err(error)) => {
                keep_flushed_steps(output, &error, self.state.steps_flushed, &mut outcome)?
            }
        };
        Ok(WrittenTrace {
            path,
            bytes: self.writer.bytes_written(),
            ranks: self.state.summaries.into_ranks(),
            outcome,
            ..WrittenTrace::default()
        })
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
        self.writer.finish(outcome)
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

/// Gives the file its name. A trace with nothing in it never replaces an earlier file.
fn publish(output: Output, has_content: bool, outcome: &CaptureOutcome) -> Result<PathBuf> {
    if !has_content && let Some(earlier) = output.superseded_file() {
        output.discard();
        let mut text = format!("nothing was recorded, so {} stays as it was", earlier.display());
        let warnings = outcome.notices.iter().filter(|notice| notice.incomplete);
        for warning in warnings.take(MAX_QUOTED_WARNINGS) {
            text += &format!("; {}", warning.diagnostic.text);
        }
        bail!(Diagnostic::new(text));
    }
    output.finish()
}

/// After a failure to write, returns the unfinished file and adds a warning. It is an error if no step is in the file.
fn keep_flushed_steps(
    output: Output,
    error: &io::Error,
    steps_flushed: usize,
    outcome: &mut CaptureOutcome,
) -> Result<PathBuf> {
    let mut failure = output.write_failure(error);
    if steps_flushed == 0 {
        output.discard();
        bail!(failure);
    }
    failure.text += &format!("; the file holds the first {steps_flushed} steps or spans");
    outcome
        .notices
        .push(Notice::warning(NoticeKind::WriteFailed, failure));
    Ok(output.unfinished_path().into())
}
