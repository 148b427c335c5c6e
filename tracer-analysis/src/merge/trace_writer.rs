//! Writes the units of any number of ranks into one trace, sums them up, and matches their collectives.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::{MergeTarget, SummaryBuilder};
use crate::analysis::RankSummary;
use crate::formats::output::{self, Output};
use crate::formats::perfetto::{RankId, Writer};
use crate::model::{CaptureOutcome, Notice, NoticeKind, Provenance, Rank, StepData, Time};

pub struct TraceWriter {
    /// `None` where the trace is sent on, and not stored.
    output: Option<Output>,
    writer: Writer<Box<dyn Write + Send>>,
    max_bytes: u64,
    tally: SummaryBuilder,
    ids: Vec<Option<RankId>>,
    units: usize,
    /// How many of them are surely in the file.
    units_flushed: usize,
    /// Some unit was a whole step, or had an event in it.
    has_content: bool,
    /// A unit was left out, as the file had reached its limit.
    was_over_limit: bool,
    error: Option<io::Error>,
}

#[derive(Default)]
pub struct WrittenTrace {
    pub path: PathBuf,
    pub bytes: u64,
    /// In order of rank.
    pub ranks: Vec<RankSummary>,
    pub outcome: CaptureOutcome,
    /// The folders that it has been exported to.
    pub exports: Vec<PathBuf>,
    /// Only those were wanted.
    pub is_removed: bool,
}

impl TraceWriter {
    /// Writes the file's head, so that a place that cannot be written is found before the job is touched.
    pub fn create(path: &Path, max_bytes: u64, provenance: &Provenance) -> Result<Self> {
        Self::writing(Output::create(path)?, max_bytes, provenance)
    }

    pub fn writing((output, file): (Output, File), max_bytes: u64, provenance: &Provenance) -> Result<Self> {
        match Self::sending(Box::new(file), max_bytes, provenance) {
            Ok(desk) => Ok(Self {
                output: Some(output),
                ..desk
            }),
            Err(error) => {
                let error = output::explain(output.path(), &error);
                output.discard();
                Err(error)
            }
        }
    }

    pub fn sending(out: Box<dyn Write + Send>, max_bytes: u64, provenance: &Provenance) -> io::Result<Self> {
        let writer = Writer::new(out, provenance)?;
        let (output, tally, ids, units, units_flushed, has_content, was_over_limit, error) =
            Default::default();
        Ok(Self {
            output,
            writer,
            max_bytes,
            tally,
            ids,
            units,
            units_flushed,
            has_content,
            was_over_limit,
            error,
        })
    }

    /// To be called for the highest rank before any is added, so that the ranks are shown in order.
    pub fn expect_rank(&mut self, rank: u32) {
        self.writer.highest_rank = self.writer.highest_rank.max(rank);
    }

    /// Returns the number by which its units are given.
    pub fn add_rank(&mut self, rank: Rank) -> usize {
        self.ids.push(None);
        self.tally.add_rank(rank)
    }

    pub fn write(&mut self, index: usize, unit: &StepData) {
        self.was_over_limit |= self.writer.bytes() >= self.max_bytes;
        if self.is_full() {
            return;
        }
        self.error = self
            .rank_id(index, unit.start)
            .and_then(|id| self.writer.write_unit(id, unit))
            .err();
        self.tally.add(index, unit);
        self.units += 1;
        self.has_content |= !unit.slices.is_empty()
            || !unit.counter_values.is_empty()
            || (unit.step.is_some() && !unit.partial);
    }

    /// A rank is described when its first unit comes, as its times are stored as differences from then.
    fn rank_id(&mut self, index: usize, start: Time) -> io::Result<RankId> {
        match self.ids[index] {
            Some(id) => Ok(id),
            None => self
                .writer
                .add_rank(self.tally.rank(index), start)
                .inspect(|id| self.ids[index] = Some(*id)),
        }
    }

    pub fn set_behind(&mut self, is_behind: bool) {
        self.writer.set_behind(is_behind);
    }

    pub fn flush(&mut self) {
        self.error = self.error.take().or_else(|| self.writer.flush().err());
        if self.error.is_none() {
            self.units_flushed = self.units;
        }
    }

    pub fn is_full(&self) -> bool {
        self.error.is_some() || self.was_over_limit
    }

    pub fn max_bytes(&self) -> u64 {
        self.max_bytes
    }

    /// A file with no name, beside the trace if that has a place.
    pub fn scratch_file(&self) -> io::Result<File> {
        self.output
            .as_ref()
            .map_or_else(tempfile::tempfile, Output::scratch_file)
    }

    /// Removes the file: there is nothing to keep.
    pub fn discard(self) {
        self.output.into_iter().for_each(Output::discard);
    }

    /// If the disk has filled, the units that reached it stay under the unfinished name, where they can be opened.
    /// Any notice that this adds comes last in the ending.
    pub fn finish(mut self, mut ending: CaptureOutcome) -> Result<WrittenTrace> {
        self.tally.conclude(&mut ending);
        if self.was_over_limit {
            let text = format!(
                "the trace reached its size limit after {} steps or spans",
                self.units
            );
            ending.notices.push(
                Notice::warning(NoticeKind::SizeLimit, text)
                    .with_advice("Raise --max-size, or use a lower --level."),
            );
        }
        let start = ending
            .notices
            .iter()
            .find_map(|notice| notice.span)
            .map_or(0, |(start, _)| start);
        let outcome = self.error.take().map_or(Ok(()), Err).and_then(|()| {
            (0..self.ids.len()).try_for_each(|index| self.rank_id(index, start).map(drop))?;
            self.writer.finish(&ending)
        });

        let path = match (self.output, outcome) {
            (None, outcome) => outcome.map(|()| PathBuf::new())?,
            (Some(output), Ok(()))
                if !self.has_content
                    && let Some(earlier) = output.superseded_file() =>
            {
                output.discard();
                let causes = ending.notices.iter().filter(|it| it.incomplete).take(3);
                let causes: String = causes.map(|it| format!("; {}", it.diagnostic.text)).collect();
                bail!(
                    "nothing was recorded, so {} stays as it was{causes}",
                    earlier.display()
                )
            }
            (Some(output), Ok(())) => output.finish()?,
            (Some(output), Err(error)) => {
                let mut failure = output.write_failure(&error);
                if self.units_flushed == 0 {
                    output.discard();
                    bail!(failure);
                }
                failure.text += &format!("; the file holds the first {} steps or spans", self.units_flushed);
                ending
                    .notices
                    .push(Notice::warning(NoticeKind::WriteFailed, failure));
                let path = output.unfinished_path().to_owned();
                path
            }
        };
        Ok(WrittenTrace {
            path,
            bytes: self.writer.bytes(),
            ranks: self.tally.into_ranks(),
            outcome: ending,
            ..WrittenTrace::default()
        })
    }
}

impl MergeTarget for TraceWriter {
    fn expect(&mut self, rank: u32) {
        self.expect_rank(rank);
    }

    fn admit(&mut self, rank: Rank) -> Result<usize> {
        Ok(self.add_rank(rank))
    }

    /// A disk that has filled is told of when the desk is finished.
    fn take(&mut self, index: usize, unit: &StepData) -> Result<()> {
        self.write(index, unit);
        Ok(())
    }
}
