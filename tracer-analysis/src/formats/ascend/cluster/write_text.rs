//! Writes the summary as CSV and JSON.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use indexmap::IndexMap;
use serde::Serialize;

use super::groups::{Groups, as_tuple};
use super::matrix::matrix_of;
use super::rank_tables::{
    COLLECTIVES_FILE, GROUPS_FILE, MATRIX_FILE, OperationId, RankTables, STEPS_FILE, TIME_COLUMNS, Traffic,
    ratio,
};
use super::step_table::{StepTable, Subject, SummaryRow};
use super::totals::totals_of;

const POSITION_COLUMNS: [&str; 3] = ["DP Index", "PP Index", "TP Index"];

/// The entries of a file: by the ranks of a communicator, by step, by operation, and by rank or link.
struct Entries<T>(ByName<ByName<ByName<ByName<T>>>>);

type ByName<T> = IndexMap<String, T>;

impl<T: Serialize> Entries<T> {
    fn of_operation(&mut self, groups: &Groups, id: &OperationId) -> &mut IndexMap<String, T> {
        let steps = self.0.entry(as_tuple(groups.users_of(id))).or_default();
        let operations = steps.entry(id.step.clone()).or_default();
        operations.entry(id.key.clone()).or_default()
    }

    /// A file with no entry is not written.
    fn write(&self, path: &Path) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        write_json(path, &self.0)
    }
}

pub fn write(folder: &Path, ranks: &[RankTables]) -> Result<()> {
    let groups = Groups::of(ranks);
    write_json(&folder.join(GROUPS_FILE), &groups.file())?;
    write_steps(&folder.join(STEPS_FILE), &StepTable::of(ranks, &groups.stages()))?;
    write_collectives(&folder.join(COLLECTIVES_FILE), ranks, &groups)?;
    write_matrix(&folder.join(MATRIX_FILE), ranks, &groups)
}

fn write_json(path: &Path, json: &impl Serialize) -> Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    serde_json::to_writer(&mut file, json)?;
    Ok(file.flush()?)
}

fn write_steps(path: &Path, table: &StepTable) -> Result<()> {
    if table.rows.is_empty() {
        return Ok(());
    }
    // Older profilers lack the last column.
    let has_preparing = table
        .rows
        .iter()
        .any(|row| row.step.times[TIME_COLUMNS.len() - 1].is_some());
    let time_count = TIME_COLUMNS.len() - usize::from(!has_preparing);
    let position_count = if table.has_positions {
        POSITION_COLUMNS.len()
    } else {
        0
    };

    let mut file = csv::WriterBuilder::new()
        .terminator(csv::Terminator::CRLF)
        .from_path(path)?;
    file.write_record(
        [
            &["Step", "Type", "Index"],
            &TIME_COLUMNS[..time_count],
            &POSITION_COLUMNS[..position_count],
        ]
        .concat(),
    )?;
    for SummaryRow { subject, step } in &table.rows {
        let (kind, index, position) = match subject {
            Subject::Rank { rank, position } => ("rank", rank.to_string(), *position),
            Subject::Stage(ranks) => ("stage", as_tuple(ranks), None),
        };
        let mut cells = vec![step.step.clone(), kind.into(), index];
        cells.extend(
            step.times[..time_count]
                .iter()
                .map(|time| format!("{:?}", time.unwrap_or(0.0))),
        );
        cells.extend(
            (0..position_count)
                .map(|axis| position.map_or("NA".into(), |position| position[axis].to_string())),
        );
        file.write_record(cells)?;
    }
    Ok(file.flush()?)
}

fn write_collectives(path: &Path, ranks: &[RankTables], groups: &Groups) -> Result<()> {
    let totals: Vec<_> = ranks
        .iter()
        .map(|tables| totals_of(&tables.collectives))
        .collect::<Result<_>>()?;
    let own = ranks.iter().map(|tables| &tables.collectives);
    let mut entries = Entries(IndexMap::new());
    for (tables, collectives) in ranks.iter().zip(own).chain(ranks.iter().zip(&totals)) {
        for collective in collectives {
            let by_rank = entries.of_operation(groups, &collective.id);
            by_rank.insert(tables.rank.to_string(), &collective.entry);
        }
    }
    entries.write(path)
}

fn write_matrix(path: &Path, ranks: &[RankTables], groups: &Groups) -> Result<()> {
    let mut entries = Entries(IndexMap::new());
    // In this form, msprof-analyze has only the links between captured ranks.
    for (id, cells) in matrix_of(ranks, |_, _| None) {
        let by_link = entries.of_operation(groups, &id);
        for ((from, to), traffic) in cells {
            let traffic = Traffic {
                bandwidth: ratio(traffic.megabytes, traffic.milliseconds),
                collective: Some(traffic.collective.unwrap_or_default()),
                ..traffic
            };
            by_link.insert(format!("{from}-{to}"), traffic);
        }
    }
    entries.write(path)
}
