//! Writes the units of any number of ranks into one trace, sums them up, and matches their collectives.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::analysis::Summary;
use crate::formats::output::{self, Output};
use crate::formats::perfetto::{RankId, Writer};
use crate::timeline::ranks::Matcher;
use crate::timeline::{Ending, Matching, Notice, Provenance, Rank, Time, Unit};

/// The kinds of notice that are about the ranks together, and so are found anew whenever ranks are put together.
pub const JOINT_NOTICES: [&str; 3] = ["collectives_unmatched", "ranks_inferred", "ranks_repeated"];

pub struct Desk {
    /// `None` where the trace is sent on, and not stored.
    output: Option<Output>,
    writer: Writer<Box<dyn Write + Send>>,
    max_bytes: u64,
    ranks: Vec<(RecordedRank, Option<RankId>)>,
    matcher: Matcher,
    units: usize,
    /// How many of them are surely in the file.
    units_flushed: usize,
    /// A unit was left out, as the file had reached its limit.
    was_over_limit: bool,
    error: Option<io::Error>,
}

pub struct Recorded {
    pub path: PathBuf,
    pub bytes: u64,
    /// In order of rank.
    pub ranks: Vec<RecordedRank>,
    pub ending: Ending,
}

pub struct RecordedRank {
    pub rank: Rank,
    pub summary: Summary,
}

impl Desk {
    /// Writes the file's head, so that a place that cannot be written is found before the job is touched.
    pub fn create(path: &Path, max_bytes: u64, provenance: &Provenance) -> Result<Self> {
        let (output, file) = Output::create(path)?;
        match Self::sending(Box::new(file), max_bytes, provenance) {
            Ok(desk) => Ok(Self { output: Some(output), ..desk }),
            Err(error) => {
                output.discard();
                Err(output::explain(path, &error))
            }
        }
    }

    pub fn sending(out: Box<dyn Write + Send>, max_bytes: u64, provenance: &Provenance) -> io::Result<Self> {
        let writer = Writer::new(out, provenance)?;
        let (output, ranks, matcher, units, units_flushed, was_over_limit, error) = Default::default();
        Ok(Self { output, writer, max_bytes, ranks, matcher, units, units_flushed, was_over_limit, error })
    }

    /// To be called for the highest rank before any is added, so that the ranks are shown in order.
    pub fn expect_rank(&mut self, rank: u32) {
        self.writer.highest_rank = self.writer.highest_rank.max(rank);
    }

    /// Returns the number by which its units are given.
    pub fn add_rank(&mut self, rank: Rank) -> usize {
        self.matcher.add_rank();
        self.ranks.push((RecordedRank { rank, summary: Summary::default() }, None));
        self.ranks.len() - 1
    }

    pub fn write(&mut self, index: usize, unit: &Unit) {
        self.was_over_limit |= self.writer.bytes() >= self.max_bytes;
        if self.is_full() {
            return;
        }
        self.error = self.rank_id(index, unit.start).and_then(|id| self.writer.write_unit(id, unit)).err();
        let RecordedRank { rank, summary } = &mut self.ranks[index].0;
        summary.add(unit);
        self.matcher.add_unit(index, unit, !rank.has_own_steps);
        self.units += 1;
    }

    /// A rank is described when its first unit comes, as its times are stored as differences from then.
    fn rank_id(&mut self, index: usize, start: Time) -> io::Result<RankId> {
        match &mut self.ranks[index] {
            (_, Some(id)) => Ok(*id),
            (recorded, id) => self.writer.add_rank(&recorded.rank, start).inspect(|new| *id = Some(*new)),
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
        self.output.as_ref().map_or_else(tempfile::tempfile, Output::scratch_file)
    }

    /// Removes the file: there is nothing to keep.
    pub fn discard(self) {
        self.output.into_iter().for_each(Output::discard);
    }

    /// If the disk has filled, the units that reached it stay under the unfinished name, where they can be opened.
    /// Any notice that this adds comes last in the ending.
    pub fn finish(mut self, mut ending: Ending) -> Result<Recorded> {
        if self.ranks.len() > 1 {
            let matching = std::mem::take(&mut self.matcher).finish();
            ending.notices.extend(joint_notices(self.ranks.iter().map(|(it, _)| &it.rank), &matching));
            ending.collectives = Some(matching);
        }
        if self.was_over_limit {
            let text = format!("the trace reached its size limit after {} steps or spans", self.units);
            ending.notices.push(
                Notice::missing("size_limit", text).advise("Raise --max-size, or use a lower --level."),
            );
        }
        let start = ending.notices.iter().find_map(|notice| notice.span).map_or(0, |(start, _)| start);
        let outcome = self.error.take().map_or(Ok(()), Err).and_then(|()| {
            (0..self.ranks.len()).try_for_each(|index| self.rank_id(index, start).map(drop))?;
            self.writer.finish(&ending)
        });

        let path = match (self.output, outcome) {
            (None, outcome) => outcome.map(|()| PathBuf::new())?,
            (Some(output), Ok(())) => output.finish()?,
            (Some(output), Err(error)) => {
                let (path, whole) = (output.unfinished_path(), self.units_flushed);
                let explanation = output::explain(&path, &error);
                if whole == 0 {
                    output.discard();
                    return Err(explanation);
                }
                let text = explanation.to_string();
                let (cause, remedy) = text.rsplit_once('\n').unwrap_or((&text, ""));
                let text = format!("{cause}; the file holds the first {whole} steps or spans");
                ending.notices.push(Notice::missing("write_failed", text).advise(remedy));
                path
            }
        };
        let mut ranks: Vec<RecordedRank> = self.ranks.into_iter().map(|(recorded, _)| recorded).collect();
        ranks.sort_by_key(|it| (it.rank.rank, it.rank.pid));
        Ok(Recorded { path, bytes: self.writer.bytes(), ranks, ending })
    }
}

fn joint_notices<'a>(ranks: impl Iterator<Item = &'a Rank>, matching: &Matching) -> Vec<Notice> {
    let [unmatched, inferred, repeated] = JOINT_NOTICES;
    let mut notices = Vec::new();
    if let Some(example) = &matching.example {
        let text = format!(
            "{} collectives could not be matched across ranks; the first: {example}",
            matching.unmatched
        );
        notices.push(Notice::remark(unmatched, text));
    }
    let mut numbers: Vec<(u32, bool)> = ranks.map(|rank| (rank.rank, rank.is_rank_inferred)).collect();
    numbers.sort_unstable();
    let guessed = numbers.iter().filter(|(_, is_inferred)| *is_inferred).map(|(number, _)| *number);
    let twice = numbers.array_windows().filter(|[a, b]| a.0 == b.0).map(|[a, _]| a.0);
    let found = [
        Notice::remark(
            inferred,
            "the job's variables name no rank, so this is the highest in its communicators",
        )
        .concerning(guessed),
        Notice::remark(repeated, "several processes have this number")
            .advise("They may be of different jobs, or of one that was restarted.")
            .concerning(twice),
    ];
    notices.extend(found.into_iter().filter(|notice| !notice.ranks.is_empty()));
    notices
}
