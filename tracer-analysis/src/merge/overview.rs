//! Reads what a viewer needs to know of one trace: its ranks, its extent and the places of its findings.

use std::fs::File;
use std::io::{BufReader, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::inputs::Inputs;
use super::overlay::Overlay;
use super::selection::Selection;
use crate::analysis::Report;
use crate::formats::import::{self, InputFile};
use crate::formats::perfetto::{StoredFinding, TraceItem, TraceReader};
use crate::model::text::quoted;
use crate::model::{CaptureOutcome, Diagnostic, Span};

/// One of our traces, which has been read to its end.
pub struct TraceOverview {
    /// Where the trace is.
    pub path: PathBuf,
    /// Its content, which is unpacked if it was gzipped.
    pub file: File,
    /// Its ranks.
    pub ranks: Vec<DrawnRank>,
    /// From the start of its first step or slice to the end of its last.
    pub span: Option<Span>,
    /// The number of slices in its steps.
    pub slices: u64,
    /// The findings that it stores. If it stores none, they are those of its report.
    pub findings: Vec<StoredFinding>,
    /// Whether the findings and the critical path are tracks in the file.
    pub(super) has_overlay: bool,
    /// How its capture ended.
    pub outcome: CaptureOutcome,
}

/// A rank, and the process that it is drawn as.
#[derive(Clone, Copy, Debug)]
pub struct DrawnRank {
    /// The rank's number.
    pub rank: u32,
    /// The pid under which the Perfetto UI has it.
    pub pid: i32,
}

impl TraceOverview {
    /// `path` is a trace, or a directory that holds one trace and no other capture.
    pub fn read(path: &Path) -> Result<Self> {
        let Ok([InputFile::Trace(path, file)]) = <[InputFile; 1]>::try_from(import::find(path)?.inputs)
        else {
            let advice = format!(
                "Make one first: npu-trace convert {} -o job.pftrace",
                quoted(&path.to_string_lossy())
            );
            let text = format!("{} is not a single trace of npu-trace's", path.display());
            bail!(Diagnostic::new(text).with_advice(advice));
        };
        let context = format!("cannot read {}", path.display());
        let mut overview = Self::scan(path, file).context(context)?;
        if !overview.has_overlay {
            let inputs = Inputs::find(std::slice::from_ref(&overview.path), None)?;
            let (ranks, outcome) = inputs.summarize(&Selection::default())?;
            overview.findings = Overlay::of(&Report::of(&ranks), &ranks, &ranks).findings;
            overview.outcome = outcome;
        }
        Ok(overview)
    }

    fn scan(path: PathBuf, mut file: File) -> Result<Self> {
        file.rewind()?;
        let mut reader = TraceReader::new(BufReader::new(file.try_clone()?));
        let mut ranks = Vec::new();
        let mut span: Option<Span> = None;
        let mut slices = 0;
        let mut outcome = CaptureOutcome::default();
        for item in &mut reader {
            match item? {
                TraceItem::Rank(id, rank) => ranks.push((id, rank.rank)),
                TraceItem::Step(_, step) => {
                    slices += step.slices.len() as u64;
                    let ends = step.slices.iter().map(|slice| slice.end);
                    let (start, end) = span.unwrap_or((step.start, step.end));
                    span = Some((start.min(step.start), ends.fold(end.max(step.end), Ord::max)));
                }
                TraceItem::Outcome(stored) => outcome = stored,
                TraceItem::Provenance(_) | TraceItem::AmendedRank(..) => {}
            }
        }
        let drawn = |(id, rank)| {
            let pid = reader.drawn_pid(id)?;
            Some(DrawnRank { rank, pid })
        };
        Ok(Self {
            path,
            file,
            ranks: ranks.into_iter().filter_map(drawn).collect(),
            span,
            slices,
            has_overlay: reader.findings().is_some(),
            findings: reader.findings().unwrap_or_default().to_vec(),
            outcome,
        })
    }
}
