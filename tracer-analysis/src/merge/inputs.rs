//! What the user names to be read: traces of ours, other profilers' captures, or directories of either.

use std::fs::File;
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::imports::{Steps, import_all};
use super::lone_timeline::LoneTimeline;
use super::merger::merge;
use super::outline::{PartOutline, RankOutline};
use super::part::TracePart;
use super::selection::Selection;
use super::summary_builder::SummaryBuilder;
use crate::align::SyncPointFinder;
use crate::analysis::{RankSummary, Summary};
use crate::formats::ascend::cluster::{SummarisedRank, read_summary};
use crate::formats::authorship::Author;
use crate::formats::fs::is_same_file;
use crate::formats::import::{self, CaptureForm, Detail, ForeignCapture, InputFile};
use crate::formats::perfetto::PerfettoWriter;
use crate::model::{CaptureOutcome, Diagnose, Diagnostic, Notice, RangeSet, Rank};

/// The captures that were found at the named paths. None of them has been read yet.
#[derive(Default)]
pub struct Inputs {
    traces: Vec<OpenTrace>,
    foreign: Vec<ForeignCapture>,
    passed_over: Vec<Notice>,
    /// The main file of each summary by msprof-analyze that is named in place of captures.
    cluster_summaries: Vec<PathBuf>,
    /// A named directory holds the output as one of its captures.
    pub holds_output: bool,
}

struct OpenTrace {
    path: PathBuf,
    file: File,
}

/// What a report needs of an imported rank.
struct SummarizedSteps {
    /// The summary of the selected steps.
    summary: Summary,
    /// The numbers of all steps, selected or not.
    step_numbers: Vec<u64>,
}

impl Inputs {
    /// Finds the captures at `paths`. An earlier `output` in a named directory is not taken.
    pub fn find(paths: &[PathBuf], output: Option<&Path>) -> Result<Self> {
        let mut inputs = Self::default();
        for named in paths {
            let found = import::find(named)?;
            inputs.passed_over.extend(found.passed_over);
            inputs.cluster_summaries.extend(found.summary);
            for input in found.inputs {
                if output.is_some_and(|output| is_earlier_export(&input, output, named)) {
                    continue;
                }
                if output.is_some_and(|output| is_earlier_output_file(input.path(), output, named)) {
                    inputs.holds_output = true;
                    continue;
                }
                match input {
                    InputFile::Trace(path, file) => inputs.traces.push(OpenTrace { path, file }),
                    InputFile::Foreign(capture) => inputs.foreign.push(capture),
                }
            }
        }
        ensure!(
            inputs.paths().next().is_some(),
            Diagnostic::new(format!("{} holds nothing but the output", paths[0].display()))
                .with_advice("Name the captures to read.")
        );
        Ok(inputs)
    }

    /// The path of each capture.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        let traces = self.traces.iter().map(|trace| trace.path.as_path());
        let foreign = self.foreign.iter().map(|capture| capture.path.as_path());
        traces
            .chain(foreign)
            .chain(self.cluster_summaries.iter().map(PathBuf::as_path))
    }

    /// The folders of the vendor's profilers.
    pub(super) fn folders(&self) -> impl Iterator<Item = &Path> {
        let folders = self
            .foreign
            .iter()
            .filter(|capture| capture.form == CaptureForm::Folder);
        folders.map(|capture| capture.path.as_path())
    }

    /// The notices about what was found and will not be read.
    pub(super) fn into_notices(self) -> Vec<Notice> {
        self.passed_over
    }

    /// Starts to read the only capture, if there is only one and it is a large timeline.
    pub fn lone_timeline(&self) -> Result<Option<LoneTimeline>> {
        let ([capture], 1) = (&self.foreign[..], self.paths().count()) else {
            return Ok(None);
        };
        let steps = capture.read_if_large(Detail::Everything)?;
        Ok(steps.map(|steps| LoneTimeline {
            steps,
            passed_over: self.passed_over.clone(),
        }))
    }

    /// Prepares the captures for merging. Each imported rank is written to a temporary trace.
    pub fn into_parts(self) -> Result<Vec<TracePart>> {
        if let Some(summary) = self.cluster_summaries.first() {
            bail!(
                Diagnostic::new(format!("{} is msprof-analyze's summary, which has no kernels", summary.display()))
                    .with_advice("Name the ranks' own captures. `report` and `compare` read a summary, if it is named alone.")
            );
        }
        let imports = import_all(
            &self.foreign,
            self.passed_over,
            Detail::Everything,
            |rank, steps| write_temporary_trace(rank, steps).diagnose(Diagnostic::no_temporary_file),
        )?;
        let mut parts = Vec::new();
        for imported in imports.ranks {
            let (file, outline) = imported.reduced;
            let mut part = TracePart::new(imported.path.display().to_string(), file);
            // Another profiler's steps have the job's own numbers.
            part.has_aligned_steps = true;
            part.outcome.notices = imported.notices;
            part.imported = Some(RankOutline {
                rank: imported.rank,
                ..outline
            });
            parts.push(part);
        }
        for OpenTrace { path, file } in self.traces {
            parts.push(TracePart::new(path.display().to_string(), file));
        }
        // The notices about all the inputs go with the first part.
        if let Some(first) = parts.first_mut() {
            first.outcome.notices.extend(imports.notices);
        }
        Ok(parts)
    }

    /// Returns the summaries of the selected ranks and steps, in order of rank, and the outcome of them all.
    pub fn summarize(self, selection: &Selection) -> Result<(Vec<RankSummary>, CaptureOutcome)> {
        if let [summary] = &self.cluster_summaries[..]
            && self.paths().count() == 1
        {
            return summarize_totals(summary, selection);
        }
        if self.traces.is_empty() && self.cluster_summaries.is_empty() {
            return self.summarize_foreign(selection);
        }
        let parts = self.into_parts()?;
        let mut summaries = SummaryBuilder::default();
        let mut outcome = merge(&parts, selection)?.write(&mut summaries)?;
        summaries.add_cross_rank_results(&mut outcome);
        Ok((summaries.into_ranks(), outcome))
    }

    /// Another profiler's steps have the job's own numbers, so its ranks are summed up without a merge.
    fn summarize_foreign(self, selection: &Selection) -> Result<(Vec<RankSummary>, CaptureOutcome)> {
        let imports = import_all(
            &self.foreign,
            self.passed_over,
            Detail::ForAnalysis,
            |_, steps| Ok(SummarizedSteps::new(steps, selection)),
        )?;
        let mut ranks = imports.ranks;
        let present_ranks: RangeSet = ranks.iter().map(|imported| imported.rank.rank.into()).collect();
        ranks.retain(|imported| selection.keeps_rank(imported.rank.rank));
        let step_numbers = ranks.iter().flat_map(|imported| &imported.reduced.step_numbers);
        let present_steps: RangeSet = step_numbers.copied().collect();

        let mut outcome = CaptureOutcome {
            notices: imports.notices,
            ..CaptureOutcome::default()
        };
        outcome
            .notices
            .extend(selection.check(&present_ranks, &present_steps)?);
        let mut summaries = Vec::new();
        for imported in ranks {
            outcome.merge(CaptureOutcome {
                notices: imported.notices,
                ..CaptureOutcome::default()
            });
            summaries.push(RankSummary {
                rank: imported.rank,
                summary: imported.reduced.summary,
            });
        }
        Ok((summaries, outcome))
    }
}

fn summarize_totals(file: &Path, selection: &Selection) -> Result<(Vec<RankSummary>, CaptureOutcome)> {
    let (mut ranks, mut notices) = read_summary(file)?;
    let present_ranks = RangeSet::of_ranks(ranks.iter().map(|summarised| summarised.rank.rank));
    ranks.retain(|summarised| selection.keeps_rank(summarised.rank.rank));
    let steps = ranks.iter().flat_map(|summarised| &summarised.steps);
    notices.extend(selection.check(&present_ranks, &steps.filter_map(|step| step.step).collect())?);

    let summaries = ranks.into_iter().map(|SummarisedRank { rank, mut steps }| {
        steps.retain(|step| selection.keeps_step(step.step));
        RankSummary {
            rank,
            summary: Summary::of_totals(steps),
        }
    });
    let outcome = CaptureOutcome {
        notices,
        ..CaptureOutcome::default()
    };
    Ok((summaries.collect(), outcome))
}

impl SummarizedSteps {
    fn new(steps: Steps, selection: &Selection) -> Self {
        let mut summary = Summary::default();
        let mut step_numbers = Vec::new();
        for step in steps {
            step_numbers.extend(step.step);
            if selection.keeps_step(step.step) {
                summary.add(&step);
            }
        }
        Self {
            summary,
            step_numbers,
        }
    }
}

/// Whether the input is an export in the directory `output`, where that directory is below the named one.
fn is_earlier_export(input: &InputFile, output: &Path, named: &Path) -> bool {
    let InputFile::Foreign(capture) = input else {
        return false;
    };
    let parents = capture.path.ancestors().skip(1);
    let mut parents_below_named = parents.take_while(|parent| *parent != named && parent.starts_with(named));
    parents_below_named.any(|parent| is_same_file(parent, output)) && capture.is_export()
}

/// Whether a file that was found in the named directory is the output.
fn is_earlier_output_file(path: &Path, output: &Path, named: &Path) -> bool {
    path != named && !path.is_dir() && is_same_file(path, output)
}

fn write_temporary_trace(rank: &Rank, steps: Steps) -> io::Result<(File, RankOutline)> {
    let file = tempfile::tempfile()?;
    let provenance = PartOutline::provenance_of_import();
    let out = BufWriter::new(file.try_clone()?);
    let mut writer = PerfettoWriter::new(out, &Author::current().command, &provenance)?;
    // The file is soon removed, so speed matters more than size.
    writer.set_behind(true);
    let mut steps = steps.peekable();
    let id = writer.add_rank(rank, steps.peek().map_or(0, |step| step.start))?;
    let mut outline = RankOutline::new(rank.clone());
    let mut sync_points = SyncPointFinder::default();
    for step in steps {
        writer.write_step(id, &step)?;
        outline.add_step(&step, &mut sync_points);
    }
    writer.flush()?;
    Ok((file, outline))
}
