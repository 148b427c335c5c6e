//! `convert`: merges captures, or selects a part of one, and writes a trace or an export.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tracer_analysis::formats::authorship::{Author, has_written};
use tracer_analysis::formats::output::Output;
use tracer_analysis::merge::{
    Format, Inputs, Selection, TraceWriter, WrittenTrace, export, export_cluster, merge,
};
use tracer_analysis::model::{CaptureOutcome, Provenance};

use super::overwrite::{check_inputs_survive, input_overwritten};

/// What is to be converted, and into what.
pub struct Convert<'a> {
    pub captures: &'a [PathBuf],
    pub selection: Selection,
    /// The file, or the directory for the ranks' folders.
    pub output: &'a Path,
    pub target: Target,
}

/// What `convert` writes.
#[derive(Clone, Copy)]
pub enum Target {
    /// Our own trace.
    Trace,
    Export(Format),
    /// msprof-analyze's summary of all ranks.
    Cluster,
}

/// What a conversion has written.
#[allow(clippy::large_enum_variant, reason = "there is one for each run")]
pub enum Converted {
    Trace(WrittenTrace),
    /// One file, or a folder for each rank.
    Export {
        files: Vec<PathBuf>,
        outcome: CaptureOutcome,
    },
}

/// If it fails, it leaves no output, and an earlier file of the same name stays as it was.
pub fn run(convert: Convert) -> Result<Converted> {
    let output = convert.output;
    let inputs = Inputs::find(convert.captures, Some(output))?;
    if matches!(convert.target, Target::Cluster) {
        let (folder, outcome) = export_cluster(inputs, &convert.selection, output)?;
        let files = vec![folder];
        return Ok(Converted::Export { files, outcome });
    }
    check_inputs_survive(inputs.paths(), output, "-o")?;
    let is_output_in_input_directory = inputs.holds_output;
    let is_whole_trace = matches!(convert.target, Target::Trace) && convert.selection == Selection::default();
    if is_whole_trace
        && !is_output_in_input_directory
        && let Some(timeline) = inputs.lone_timeline()?
    {
        let provenance = timeline.provenance();
        return write_trace(output, has_written("convert", output), &provenance, |writer| {
            timeline.write(writer)
        });
    }

    let parts = inputs.into_parts()?;
    let merger = merge(&parts, &convert.selection)?;
    let is_earlier_output = has_written("convert", output) || merger.is_source_of(output);
    ensure!(
        is_earlier_output || !is_output_in_input_directory,
        input_overwritten(output, "-o")
    );

    if let Target::Export(format) = convert.target {
        let (files, outcome) = export(merger, format, output)?;
        return Ok(Converted::Export { files, outcome });
    }

    let provenance = merger.provenance();
    write_trace(output, is_earlier_output, &provenance, |writer| {
        merger.write(writer)
    })
}

fn write_trace(
    output: &Path,
    is_earlier_output: bool,
    provenance: &Provenance,
    write: impl FnOnce(&mut TraceWriter) -> Result<CaptureOutcome>,
) -> Result<Converted> {
    let mut author = Author::current().clone();
    author.is_forced |= is_earlier_output;
    let mut writer = TraceWriter::from_output(Output::create_as(author, output)?, u64::MAX, provenance)?;
    match write(&mut writer) {
        Ok(outcome) => Ok(Converted::Trace(writer.finish(outcome)?)),
        Err(error) => {
            writer.discard();
            Err(error)
        }
    }
}
