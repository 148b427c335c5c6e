//! `report`, `compare`, and the vendor's formats in both directions.

mod advice;
mod cluster;
mod compare;
mod damaged;
mod export;
mod faults;
mod kernels;
mod page;
mod real;
mod shape;
mod synthetic;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use harness::{Outcome, Process, Tracer, scratch_directory, settings};
use serde_json::Value;
use tempfile::TempDir;

/// A real capture of one rank, in the vendor's text format.
const TEXT: &str = "alexnet-text-level1/rank0_ascend_pt";
/// A real capture of one rank, in the vendor's database format.
const DB: &str = "alexnet-db-level1/rank0_ascend_pt";
const OUTPUT: &str = "ASCEND_PROFILER_OUTPUT";

/// The path of a capture from a real Ascend machine.
fn real(name: &str) -> PathBuf {
    settings::real_data().unwrap().join(name)
}

/// Copies a real capture so that it may be changed. Returns the directory, which must be kept alive, and the
/// copy's path.
fn copy_of(name: &str) -> (TempDir, PathBuf) {
    let directory = scratch_directory();
    let copy = directory.path().join("capture");
    Process::output_of(
        Command::new("cp")
            .args(["-r", "--no-preserve=mode"])
            .arg(real(name))
            .arg(&copy),
    );
    (directory, copy)
}

/// Runs npu-trace with the paths after the arguments.
fn run(arguments: &str, paths: &[&Path]) -> Outcome {
    paths.iter().fold(Tracer::new(arguments), Tracer::arg).run()
}

#[track_caller]
fn report(path: &Path) -> Value {
    run("report --json", &[path]).expect_status(0).json()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap_or_else(|| panic!("{list} is not a list"))
}

/// The kinds of a report's findings, in order.
fn kinds(report: &Value) -> Vec<&str> {
    items(&report["findings"])
        .iter()
        .map(|finding| finding["kind"].as_str().unwrap())
        .collect()
}

/// The rank and the cause of the first finding, if that is a slow rank.
fn culprit(report: &Value) -> Option<(u64, &str)> {
    let first = &report["findings"][0];
    first["rank"].as_u64().zip(first["cause"].as_str())
}

/// The sorted paths in a directory.
fn entries(directory: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> = fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    paths.sort();
    paths
}

/// The vendor's columns, and our keys.
const STEP_METRICS: [(&str, &str); 8] = [
    ("Computing", "computing_us"),
    ("Communication(Not Overlapped)", "communication_not_overlapped_us"),
    ("Overlapped", "overlapped_us"),
    ("Communication", "communication_us"),
    ("Free", "free_us"),
    ("Stage", "stage_us"),
    ("Bubble", "bubble_us"),
    ("Preparing", "preparing_us"),
];

/// The rows of a CSV file that has no quotes, as objects of strings.
fn rows(text: &str) -> Vec<Value> {
    let mut lines = text.lines().map(|line| line.split(',').map(str::trim));
    let header: Vec<&str> = lines.next().expect("there is a header").collect();
    lines
        .map(|cells| header.iter().copied().zip(cells).collect())
        .collect()
}

/// Asserts that a step of our report has the metrics of the vendor's row, to within a microsecond.
#[track_caller]
fn assert_step_metrics(step: &Value, row: &Value) {
    for (column, key) in STEP_METRICS {
        let reference: f64 = row[column].as_str().unwrap().parse().unwrap();
        assert!(
            (step[key].as_f64().unwrap() - reference).abs() < 1.0,
            "{key}: {} against {reference}",
            step[key]
        );
    }
}

/// What Python's own SQLite makes of a query, as CSV.
fn query(database: &Path, sql: &str) -> String {
    let script = "import csv, sqlite3, sys
rows = sqlite3.connect(f'file:{sys.argv[1]}?immutable=1', uri=True).execute(sys.argv[2])
csv.writer(sys.stdout).writerows([[column[0] for column in rows.description], *rows])";
    Process::output_of(
        Command::new(settings::python())
            .args(["-c", script])
            .arg(database)
            .arg(sql),
    )
}

/// Gives a table of steps the names of the text file's columns.
const STEP_COLUMNS: &str = "step Step, computing Computing, overlapped Overlapped, communication Communication, \
    communication_not_overlapped 'Communication(Not Overlapped)', free Free, stage Stage, bubble Bubble, preparing Preparing";
