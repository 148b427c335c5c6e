//! `convert` on a `monitor_output` folder: writes its statistics for TensorBoard, or as a database.

use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::{Result, ensure};
use tracer_analysis::formats::monitor_output::{MonitorOutput, TensorSelection};
use tracer_analysis::formats::output::{self, Output};
use tracer_analysis::model::metrics::{MonitorMessage, RankLabel};
use tracer_analysis::model::{CaptureOutcome, Diagnostic, Time};

use super::overwrite::check_output;
use crate::exporters::{Directory, Exporter, RunsByKind, Sqlite};

/// Writes a run for each rank and kind below `directory`.
pub fn to_tensorboard(
    stored: &MonitorOutput,
    selection: &TensorSelection,
    directory: &Path,
) -> Result<CaptureOutcome> {
    require_statistics(stored)?;
    export(stored, selection, &mut RunsByKind::open(directory)?)
}

/// Writes the table `TENSORS`. If that fails, an earlier file of the same name stays as it was.
pub fn to_database(
    stored: &MonitorOutput,
    selection: &TensorSelection,
    path: &Path,
) -> Result<CaptureOutcome> {
    require_statistics(stored)?;
    check_output(stored.paths(), path, "-o")?;
    let (directory, _) = Directory::of_file(path)?;
    let scratch = tempfile::tempdir_in(directory.pinned("").canonicalize()?)
        .map_err(|error| output::explain(path, &error))?;
    let draft = scratch.path().join("tensors.db");
    let mut database = Sqlite::open(&draft)?;
    let outcome = export(stored, selection, &mut database)?;
    database.mark_as_converted()?;
    drop(database);

    let (output, mut file) = Output::create(path)?;
    if let Err(error) = File::open(&draft).and_then(|mut draft| io::copy(&mut draft, &mut file)) {
        output.discard();
        return Err(output::explain(path, &error));
    }
    output.finish()?;
    Ok(outcome)
}

fn require_statistics(stored: &MonitorOutput) -> Result<()> {
    let advice = "Name the monitor_output folder, which has a folder for each rank.";
    ensure!(
        stored.has_statistics(),
        Diagnostic::new("there are only anomalies, and no statistics").with_advice(advice)
    );
    Ok(())
}

fn export(
    stored: &MonitorOutput,
    selection: &TensorSelection,
    exporter: &mut dyn Exporter,
) -> Result<CaptureOutcome> {
    // The files do not say when a step ran.
    let time = jiff::Timestamp::now().as_nanosecond() as Time;
    let notices = stored.read_steps(selection, |step| {
        exporter.export(&MonitorMessage::Tensors {
            label: RankLabel {
                rank: step.rank,
                ..RankLabel::default()
            },
            step: step.step,
            time,
            rows: step.rows,
        })
    })?;
    exporter.flush()?;
    Ok(CaptureOutcome {
        notices,
        ..CaptureOutcome::default()
    })
}
