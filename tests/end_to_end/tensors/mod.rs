//! `tensors`, on real torch with real numbers.

mod alerts;
mod config;
mod mindspore;
mod statistics;
mod stored;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use harness::{Host, Job, Outcome, Stream, Tracer, require};
use serde_json::{Value, json};

use crate::support::assert_untouched;

/// Identifies one value in the CSV files of a rank.
#[derive(Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct StatisticKey {
    /// The kind of tensor, such as `grad_reduced`.
    pub kind: String,
    pub step: i64,
    /// The name of the parameter, module or collective.
    pub name: String,
    /// Empty if the file has no such column.
    pub micro_batch: String,
    /// The column, such as `norm`.
    pub statistic: String,
}

/// All the values in the CSV files of a rank.
pub type StatisticsTable = BTreeMap<StatisticKey, f64>;

/// `npu-trace tensors --json` on a job.
pub fn tensors(job: &Job, arguments: &str) -> Tracer {
    Tracer::new(&format!("tensors --json --pid {} {arguments}", job.pid()))
}

/// One rank's CSV files, ours or msprobe's. Shapes and types come last, and are left out.
fn read_table(root: &Path, rank: u32) -> StatisticsTable {
    let paths = |folder: &Path| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let folder = paths(root)
        .find(|path| path.to_string_lossy().contains(&format!("-rank{rank}-")))
        .unwrap();
    let mut table = StatisticsTable::new();
    for file in
        paths(&folder).filter(|path| path.extension().unwrap() == "csv" && !path.ends_with("stack_info.csv"))
    {
        let text = fs::read_to_string(&file).unwrap();
        let file_name = file.file_name().unwrap().to_str().unwrap();
        let (kind, _) = file_name.rsplit_once('_').unwrap();
        let header: Vec<&str> = text
            .lines()
            .next()
            .unwrap()
            .split(',')
            .take_while(|column| *column != "shape")
            .collect();
        assert_eq!(header[..3], ["vpp_stage", "name", "step"]);
        for line in text.lines().skip(1) {
            let cells: Vec<&str> = line.split(',').collect();
            let batch = if header[3] == "micro_step" { cells[3] } else { "" };
            for (column, cell) in header
                .iter()
                .zip(&cells)
                .skip(3)
                .filter(|(column, _)| **column != "micro_step")
            {
                let key = StatisticKey {
                    kind: kind.into(),
                    step: cells[2].parse().unwrap(),
                    name: cells[1].into(),
                    micro_batch: batch.into(),
                    statistic: column.to_string(),
                };
                table.insert(key, cell.parse().unwrap());
            }
        }
    }
    table
}

/// Reads the statistics that `tensors` wrote for a rank.
pub fn table_of(outcome: &Outcome, rank: u32) -> StatisticsTable {
    read_table(&outcome.directory().join("monitor_output"), rank)
}
