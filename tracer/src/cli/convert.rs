//! `npu-trace convert`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde_json::json;
use tracer_analysis::formats::ascend::Layout;
use tracer_analysis::formats::authorship::{Author, has_written};
use tracer_analysis::formats::output::{Output, is_partial_of};
use tracer_analysis::merge::{Format, Inputs, TraceWriter, export, is_same_file, merge};
use tracer_analysis::render::summary::describe_export;

use super::outputs::{Force, check_name_of_trace, has_ending, input_overwritten};
use super::selection::SelectionArgs;
use super::terminal::{self};
use super::warnings::Warnings;
use super::{Status, summary};

const EXAMPLES: &str = "\
Examples:
  npu-trace convert node1.pftrace node2.pftrace -o all.pftrace
  npu-trace convert all.pftrace --ranks 0,17 --steps 11 -o part.pftrace
  npu-trace convert profiling/ -o profiling.pftrace
  npu-trace convert all.pftrace --to text -o export/

Exit status: 0 complete, 1 failed, 2 wrong usage, 3 written but incomplete.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Traces, other profilers' captures, or directories of them
    #[arg(required = true, value_name = "CAPTURE")]
    captures: Vec<PathBuf>,

    /// The file to write, or the directory for the ranks' folders
    #[arg(short, long, value_name = "PATH")]
    output: PathBuf,

    /// The format to write [default: chrome if the name ends in .json, else perfetto]
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    to: Option<Target>,

    #[command(flatten)]
    selection: SelectionArgs,

    #[command(flatten)]
    force: Force,

    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Target {
    /// Our own trace
    #[value(alias = "pftrace")]
    Perfetto,
    /// *_ascend_pt folders of CSV and JSON, for msprof-analyze and MindStudio Insight
    #[value(aliases = ["ascend", "ascend-text"])]
    Text,
    /// The same as SQLite
    #[value(alias = "ascend-db")]
    Db,
    /// PROF_* folders with op_summary, op_statistic and api_statistic
    #[value(alias = "csv")]
    Msprof,
    /// Chrome's trace events, in one JSON file
    #[value(alias = "json")]
    Chrome,
}

pub fn run(
    Args {
        captures,
        output,
        to,
        selection,
        json,
        ..
    }: Args,
) -> Result<Status> {
    let format = match to {
        None if has_ending(&output, &["json"]) => Some(Format::Chrome),
        None => {
            let remedy = "End the name in .pftrace or .json. For tables or a database, name a directory and add --to text or --to db.";
            check_name_of_trace(&output, remedy).map(|()| None)?
        }
        Some(Target::Perfetto) => None,
        Some(Target::Text) => Some(Format::Ascend(Layout::Text)),
        Some(Target::Db) => Some(Format::Ascend(Layout::Db)),
        Some(Target::Msprof) => Some(Format::Ascend(Layout::Msprof)),
        Some(Target::Chrome) => Some(Format::Chrome),
    };
    let inputs = Inputs::find(&captures, Some(&output))?;
    refuse_to_overwrite(&inputs, &output, "-o")?;
    let holds_output = inputs.holds_output;
    let (parts, cut) = (inputs.into_parts()?, selection.into());
    let merger = merge(&parts, &cut)?;
    let is_own = has_written("convert", &output) || merger.has_made(&output);
    ensure!(is_own || !holds_output, input_overwritten(&output, "-o"));
    if let Some(format) = format {
        let (files, ending) = export(merger, format, &output)?;
        Warnings::show_all(&ending, files.len() > 1);
        let files: Vec<_> = files.iter().map(|it| it.to_string_lossy()).collect();
        terminal::result(&match json {
            true => format!(
                "{:#}\n",
                json!({ "files": files, "complete": ending.is_complete(), "notices": ending.notices })
            ),
            false => describe_export(&files, &output) + "\n",
        });
        return Ok(Status::of(ending.is_complete()));
    }

    let mut author = Author::current().clone();
    author.is_forced |= is_own;
    let mut desk = TraceWriter::writing(
        Output::create_as(author, &output)?,
        u64::MAX,
        &merger.provenance(),
    )?;
    match merger.write(&mut desk) {
        Ok(ending) => Ok(summary::show(
            &desk.finish(ending)?,
            &mut Warnings::default(),
            json,
        )),
        Err(error) => {
            desk.discard();
            Err(error)
        }
    }
}

/// A capture's folder counts with all the files that it holds, but for this command's own.
pub fn refuse_to_overwrite(inputs: &Inputs, output: &Path, option: &str) -> Result<()> {
    let is_own = |path: &Path| has_written(&Author::current().command, path);
    let real = output
        .canonicalize()
        .ok()
        .filter(|path| path.is_file() && !is_own(path));
    for path in inputs.paths() {
        let is_inside = real
            .as_ref()
            .is_some_and(|real| path.canonicalize().is_ok_and(|folder| real.starts_with(folder)));
        ensure!(!is_inside, input_overwritten(output, option));
        let is_beside = || is_same_file(path, &output.with_file_name(path.file_name().unwrap_or_default()));
        let is_superseded = is_partial_of(path, output) && is_beside() && is_own(path);
        let is_output = path.is_file() && is_same_file(path, output);
        ensure!(!is_output && !is_superseded, input_overwritten(path, option));
    }
    Ok(())
}
