//! Reads a rank's tables from the folder that Ascend PyTorch Profiler or MindSpore wrote.

use std::path::Path;

use anyhow::{Context, Result};
use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::rank_tables::{
    Collective, Link, OperationId, RankTables, StepRow, TIME_COLUMNS, Traffic, parse_ends,
};
use crate::formats::ascend::read::csv_table::{CsvTable, column_key, missing_column};
use crate::formats::ascend::read::files::{FolderFile, FolderFiles, rank_in_info_name, root_of};
use crate::formats::ascend::schema::{COMMUNICATION_FILE, MATRIX_FILE, METADATA_FILE, OUTPUT_FOLDER};
use crate::formats::content::{WhileReading, explain_json_error, read_json, read_text};

/// The entries of a file by step, by `collective` or `p2p`, and by operation.
type ByOperation<T> = IndexMap<String, IndexMap<String, IndexMap<String, T>>>;

/// Where a table has a step and its times.
pub(super) struct StepColumns {
    step: Option<usize>,
    times: [Option<usize>; 9],
}

impl RankTables {
    /// Returns `None` if the folder is not of those profilers, or does not say which rank it is.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let root = root_of(path);
        let files = FolderFiles::list(&root);
        let rank = files.iter().find_map(|file| rank_in_info_name(&file.name));
        let Some(rank) = rank.filter(|_| root.join(OUTPUT_FOLDER).is_dir()) else {
            return Ok(None);
        };
        let mut tables = Self {
            rank,
            ..Self::default()
        };
        for FolderFile { name, path } in files.iter() {
            let result = match name.as_str() {
                METADATA_FILE => read_json(path).map(|json| tables.metadata = json),
                "step_trace_time.csv" => read_steps(path).map(|steps| tables.steps = steps),
                COMMUNICATION_FILE => read_collectives(path).map(|all| tables.collectives = all),
                MATRIX_FILE => read_links(path).map(|links| tables.links = links),
                _ => Ok(()),
            };
            result.while_reading(path)?;
        }
        // A profiler that wrote both forms is summarised by its databases, as by msprof-analyze.
        #[cfg(feature = "sqlite")]
        if let Some(from_databases) = super::read_database::read_rank(&root, &files, &tables)? {
            return Ok(Some(from_databases));
        }
        Ok(Some(tables))
    }
}

impl StepColumns {
    /// Opens a table of steps.
    pub fn open(text: &str) -> Result<(CsvTable<'_>, Self)> {
        let table = CsvTable::open(text, &["computing"]).ok_or_else(|| missing_column("Computing"))?;
        let columns = Self {
            step: table.column(&["step"]),
            times: TIME_COLUMNS.map(|name| table.column(&[&column_key(name)])),
        };
        Ok((table, columns))
    }

    pub fn read_row(&self, table: &CsvTable) -> Result<StepRow> {
        let mut times = [None; 9];
        for (time, column) in times.iter_mut().zip(self.times) {
            if let Some(column) = column.filter(|column| table.text(Some(*column)).is_some()) {
                // The time in nanoseconds says what is wrong with a cell, and the number has all of its digits.
                let nanoseconds = table.time(column)?;
                *time = table.number(Some(column)).or(Some(nanoseconds as f64 / 1e3));
            }
        }
        let step: Option<u64> = table.integer(self.step);
        Ok(StepRow {
            step: step.map(|number| number.to_string()).unwrap_or_default(),
            times,
        })
    }
}

fn read_steps(path: &Path) -> Result<Vec<StepRow>> {
    let text = read_text(path)?;
    let (mut table, columns) = StepColumns::open(&text)?;
    let mut steps = Vec::new();
    while table.advance()? {
        if !table.has_summary_label() {
            steps.push(columns.read_row(&table)?);
        }
    }
    Ok(steps)
}

/// The entries of a file, in its order and without its sums.
fn read_operations<T: DeserializeOwned>(path: &Path) -> Result<Vec<(OperationId, T)>> {
    let steps: ByOperation<T> = serde_json::from_str(&read_text(path)?).map_err(explain_json_error)?;
    let mut operations = Vec::new();
    for (step, lists) in steps {
        for (kind, list) in lists {
            for (key, entry) in list.into_iter().filter(|(key, _)| !key.starts_with("Total")) {
                let id = OperationId {
                    step: step.clone(),
                    is_p2p: kind == "p2p",
                    key,
                };
                operations.push((id, entry));
            }
        }
    }
    Ok(operations)
}

fn read_collectives(path: &Path) -> Result<Vec<Collective>> {
    let mut collectives = Vec::new();
    for (id, entry) in read_operations::<Box<RawValue>>(path)? {
        let collective = Collective { id, entry };
        collective
            .measures()
            .with_context(|| format!("in its entry {}", collective.id.key))?;
        collectives.push(collective);
    }
    Ok(collectives)
}

fn read_links(path: &Path) -> Result<Vec<Link>> {
    let mut links = Vec::new();
    for (id, by_ends) in read_operations::<IndexMap<String, Traffic>>(path)? {
        for (ends, traffic) in by_ends {
            links.extend(parse_ends(&ends).map(|ends| Link {
                id: id.clone(),
                ends,
                traffic,
            }));
        }
    }
    Ok(links)
}
