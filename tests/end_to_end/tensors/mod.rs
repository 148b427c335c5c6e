//! `tensors`, on real torch with real numbers.

mod alerts;
mod config;
mod numbers;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use harness::{Host, Job, Outcome, Stream, Tracer, require};
use serde_json::{Value, json};

use crate::support::assert_untouched;

/// By kind, step, name, micro-batch and statistic.
pub type Table = BTreeMap<(String, i64, String, String, String), f64>;

pub fn tensors(job: &Job, arguments: &str) -> Tracer {
    Tracer::new(&format!("tensors --json --pid {} {arguments}", job.pid()))
}

/// One rank's CSV files, ours or msprobe's. Shapes and types come last, and are left out.
fn read_table(root: &Path, rank: u32) -> Table {
    let paths = |folder: &Path| fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
    let folder = paths(root)
        .find(|it| it.to_string_lossy().contains(&format!("-rank{rank}-")))
        .unwrap();
    let mut table = Table::new();
    for file in
        paths(&folder).filter(|it| it.extension().unwrap() == "csv" && !it.ends_with("stack_info.csv"))
    {
        let (text, kind) = (
            fs::read_to_string(&file).unwrap(),
            file.file_name()
                .unwrap()
                .to_str()
                .unwrap()
                .rsplit_once('_')
                .unwrap()
                .0,
        );
        let head: Vec<&str> = text
            .lines()
            .next()
            .unwrap()
            .split(',')
            .take_while(|it| *it != "shape")
            .collect();
        assert_eq!(head[..3], ["vpp_stage", "name", "step"]);
        for cells in text
            .lines()
            .skip(1)
            .map(|line| line.split(',').collect::<Vec<_>>())
        {
            let batch = if head[3] == "micro_step" { cells[3] } else { "" };
            for (column, cell) in head.iter().zip(&cells).skip(3).filter(|it| *it.0 != "micro_step") {
                let key = (
                    kind.into(),
                    cells[2].parse().unwrap(),
                    cells[1].into(),
                    batch.into(),
                    column.to_string(),
                );
                table.insert(key, cell.parse().unwrap());
            }
        }
    }
    table
}

pub fn table_of(outcome: &Outcome, rank: u32) -> Table {
    read_table(&outcome.directory().join("monitor_output"), rank)
}
