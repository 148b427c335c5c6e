//! Makes msprof-analyze's summary of any captures.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::inputs::Inputs;
use super::merger::merge;
use super::selection::Selection;
use super::target::MergeTarget;
use crate::formats::ascend::cluster::{ComputedTables, RankTables, write_summary};
use crate::formats::parallel::map_in_parallel;
use crate::model::{CaptureOutcome, Diagnostic, RangeSet, Rank, StepData};

/// Writes `cluster_analysis_output` in `directory`. Returns its path, and the notices about the captures.
///
/// The captures themselves are read only if one of them lacks the vendor's table of steps.
pub fn export_cluster(
    inputs: Inputs,
    selection: &Selection,
    directory: &Path,
) -> Result<(PathBuf, CaptureOutcome)> {
    let folders: Vec<&Path> = inputs.folders().collect();
    let tables = map_in_parallel(&folders, |folder| RankTables::read(folder));
    let mut measured: Vec<RankTables> = tables
        .into_iter()
        .filter_map(Result::transpose)
        .collect::<Result<_>>()?;
    measured.sort_by_key(|tables| tables.rank);
    // Several captures of one rank are joined, and may then get other step numbers than their tables have.
    if measured
        .array_windows()
        .any(|[first, next]| first.rank == next.rank)
    {
        measured.clear();
    }

    let has_all_tables =
        measured.len() == inputs.paths().count() && measured.iter().all(|tables| !tables.steps.is_empty());
    let (ranks, outcome) = if has_all_tables {
        let mut outcome = CaptureOutcome {
            notices: inputs.into_notices(),
            ..CaptureOutcome::default()
        };
        let present_ranks = RangeSet::of_ranks(measured.iter().map(|tables| tables.rank));
        let present_steps = measured.iter().flat_map(RankTables::step_numbers).collect();
        outcome
            .notices
            .extend(selection.check(&present_ranks, &present_steps)?);
        (select(measured, selection), outcome)
    } else {
        compute(inputs, selection, select(measured, selection))?
    };
    ensure!(
        ranks.iter().any(|tables| !tables.steps.is_empty()),
        Diagnostic::new("no step has all of the device's records, and the summary is made of those")
            .with_advice("Name a capture that has kernels.")
    );
    Ok((write_summary(directory, &ranks)?, outcome))
}

fn select(mut ranks: Vec<RankTables>, selection: &Selection) -> Vec<RankTables> {
    ranks.retain(|tables| selection.keeps_rank(tables.rank));
    for tables in &mut ranks {
        tables.retain_steps(|step| selection.keeps_step(step));
    }
    ranks
}

fn compute(
    inputs: Inputs,
    selection: &Selection,
    measured: Vec<RankTables>,
) -> Result<(Vec<RankTables>, CaptureOutcome)> {
    let mut computed = ComputedTables::default();
    let outcome = merge(&inputs.into_parts()?, selection)?.write(&mut computed)?;
    let mut ranks = computed.ranks;
    ranks.sort_by_key(|tables| tables.rank);
    if let Some([first, _]) = ranks
        .array_windows()
        .find(|[first, next]| first.rank == next.rank)
    {
        let text = format!(
            "several processes are rank {}, and the summary has each rank once",
            first.rank
        );
        return Err(Diagnostic::new(text)
            .with_advice("Name the captures of one job.")
            .into());
    }
    for tables in measured {
        if let Ok(index) = ranks.binary_search_by_key(&tables.rank, |computed| computed.rank) {
            ranks[index].prefer(tables);
        }
    }
    Ok((ranks, outcome))
}

impl MergeTarget for ComputedTables {
    fn on_rank(&mut self, rank: Rank) -> Result<usize> {
        Ok(self.add_rank(&rank))
    }

    fn on_step(&mut self, rank_index: usize, step: &StepData) -> Result<()> {
        self.add_step(rank_index, step)
    }
}
