//! `postmortem` on simulated jobs, on consoles of several launchers, and on real logs.

mod consoles;
mod planted;
mod real;
mod set_up;
mod simulation;
mod wording;

use std::path::Path;

use tracer_analysis::analysis::postmortem::{Party, Postmortem, Run, examine_runs};
use tracer_analysis::formats::logs::LogReader;

use crate::simulation::Files;

fn examine_path(path: &Path) -> Vec<Run> {
    let mut reader = LogReader::default();
    reader.read_path(path).unwrap();
    examine_runs(reader.finish())
}

fn examine_files(files: &Files) -> Vec<Run> {
    let folder = tempfile::tempdir().unwrap();
    for (path, text) in files {
        let path = folder.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    examine_path(folder.path())
}

fn examine_bytes(name: &str, bytes: &[u8]) -> Vec<Run> {
    let mut reader = LogReader::default();
    reader.read_stream(name, bytes).unwrap();
    examine_runs(reader.finish())
}

fn default_run(runs: &[Run]) -> &Postmortem {
    &runs[Run::default_among(runs)].postmortem
}

/// The verdict in one line, such as `Found signal: rank 1`. Suspects have a question mark.
fn outline(runs: &[Run]) -> String {
    let postmortem = default_run(runs);
    let suspects = postmortem
        .suspects
        .iter()
        .map(|suspect| suspect.short_name() + "?");
    let names: Vec<String> = postmortem
        .culprits
        .iter()
        .map(Party::short_name)
        .chain(suspects)
        .collect();
    let cause = postmortem
        .cause
        .map(|cause| cause.to_string())
        .unwrap_or_default();
    format!("{:?} {cause}: {}", postmortem.verdict, names.join(", "))
        .trim_end()
        .into()
}
