//! Writes one large timeline straight to a trace. There is nothing to align it with, so it needs no temporary trace.

use std::collections::BTreeSet;

use anyhow::Result;

use super::outline::PartOutline;
use super::trace_writer::TraceWriter;
use crate::formats::import::RankStream;
use crate::model::{CaptureOutcome, Notice, Provenance, Rank};

/// The only capture among some inputs, whose steps are still to be read.
pub struct LoneTimeline {
    pub(super) steps: RankStream,
    /// The notices about the files that were found beside it.
    pub(super) passed_over: Vec<Notice>,
}

impl LoneTimeline {
    /// The provenance of the trace that is made of it.
    pub fn provenance(&self) -> Provenance {
        PartOutline::provenance_of_import()
    }

    /// Writes the rank and its steps. Returns the outcome to finish the trace with.
    pub fn write(mut self, writer: &mut TraceWriter) -> Result<CaptureOutcome> {
        let rank_index = writer.add_rank(numbered(self.steps.rank.clone()));
        for step in self.steps.by_ref() {
            writer.write(rank_index, &step);
        }
        let (rank, mut notices) = self.steps.finish()?;
        let rank = numbered(rank);
        for notice in &mut notices {
            notice.ranks = BTreeSet::from([rank.rank]);
        }
        writer.amend_rank(rank_index, rank);

        notices.extend(self.passed_over);
        let mut outcome = CaptureOutcome::default();
        outcome.merge(CaptureOutcome {
            notices,
            ..CaptureOutcome::default()
        });
        Ok(outcome)
    }
}

/// A capture that names no rank gets the lowest free number.
fn numbered(rank: Rank) -> Rank {
    Rank {
        rank: if rank.is_rank_inferred { 0 } else { rank.rank },
        is_rank_inferred: false,
        ..rank
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::{Path, PathBuf};

    use serde_json::{Value, json};

    use super::*;
    use crate::analysis::RankSummary;
    use crate::formats::import::{CaptureForm, ForeignCapture};
    use crate::merge::{Inputs, Selection};

    /// Twenty steps. The clock rate falls in each, so no single part has the lowest and the highest.
    fn write_timeline(path: &Path) {
        let label =
            |pid, name| json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}});
        let slice = |name: &str, pid, start: u64, length: u64| json!({"ph": "X", "name": name, "pid": pid, "tid": 1, "ts": start, "dur": length, "args": {"Task Type": "AI_CORE"}});
        let mut events: Vec<Value> = vec![label(1, "Python"), label(2, "Ascend Hardware")];
        for step in 1..=20 {
            let start = step * 1_000_000;
            events.push(slice(&format!("ProfilerStep#{step}"), 1, start, 999_999));
            events.push(json!({"ph": "C", "name": "AI Core Freq", "pid": 3, "ts": start, "args": {"MHz": 1900 - step}}));
            events.extend((1..50).map(|index| slice("MatMul1", 2, start + 10_000 * index, 900 + step)));
        }
        fs::write(path, serde_json::to_vec(&events).unwrap()).unwrap();
    }

    fn summarize(path: PathBuf) -> (RankSummary, CaptureOutcome) {
        let inputs = Inputs::find(&[path], None).unwrap();
        let (mut ranks, outcome) = inputs.summarize(&Selection::default()).unwrap();
        (ranks.remove(0), outcome)
    }

    #[test]
    fn the_trace_has_what_the_timeline_has_and_also_what_only_its_last_part_says_about_the_rank() {
        let directory = tempfile::tempdir().unwrap();
        let capture = ForeignCapture {
            path: directory.path().join("trace_view.json"),
            form: CaptureForm::Json,
        };
        write_timeline(&capture.path);
        let timeline = LoneTimeline {
            steps: capture.read_in_parts_of(10 << 10).unwrap(),
            passed_over: Vec::new(),
        };
        let first_description = timeline.steps.rank.imported.clone();

        let trace = directory.path().join("job.pftrace");
        let mut writer = TraceWriter::create(&trace, u64::MAX, &timeline.provenance()).unwrap();
        let outcome = timeline.write(&mut writer).unwrap();
        let written = writer.finish(outcome).unwrap();

        let (expected, expected_outcome) = summarize(capture.path);
        let (stored, stored_outcome) = summarize(trace);
        assert_ne!(first_description, expected.rank.imported);
        assert_eq!(written.ranks[0].rank, expected.rank);
        assert_eq!(stored.rank, expected.rank);
        assert_eq!(stored.summary.steps, expected.summary.steps);
        assert_eq!(stored_outcome, expected_outcome);
    }
}
