//! `npu-trace convert`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::ValueEnum;
use serde_json::json;

use super::selection::Selection;
use super::terminal::{self, printable};
use super::warnings::Warnings;
use super::{Status, summary};
use crate::error::Usage;
use crate::formats::ascend::Layout;
use crate::recording::{Desk, Format, Inputs, export, is_same_file, merge};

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
    selection: Selection,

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

pub fn run(Args { captures, output, to, selection, json }: Args) -> Result<Status> {
    let format = match to {
        None if output.extension().is_some_and(|it| it == "json") => Some(Format::Chrome),
        None | Some(Target::Perfetto) => None,
        Some(Target::Text) => Some(Format::Ascend(Layout::Text)),
        Some(Target::Db) => Some(Format::Ascend(Layout::Db)),
        Some(Target::Msprof) => Some(Format::Ascend(Layout::Msprof)),
        Some(Target::Chrome) => Some(Format::Chrome),
    };
    let inputs = Inputs::find(&captures, Some(&output))?;
    refuse_to_overwrite(&inputs, &output, "-o")?;
    let (parts, cut) = (inputs.into_parts()?, selection.into());
    let merger = merge(&parts, &cut)?;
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

    let mut desk = Desk::create(&output, u64::MAX, &merger.provenance())?;
    match merger.write(&mut desk) {
        Ok(ending) => Ok(summary::show(&desk.finish(ending)?, &mut Warnings::default(), json)),
        Err(error) => {
            desk.discard();
            Err(error)
        }
    }
}

pub fn describe_export(files: &[impl AsRef<str>], place: &Path) -> String {
    match files {
        [only] => format!("Export: {}", printable(only.as_ref())),
        _ => format!(
            "Export: {} ranks' folders in {}",
            files.len(),
            printable(&Path::new(".").join(place).to_string_lossy())
        ),
    }
}

/// A capture's folder counts with all the files that it holds.
pub fn refuse_to_overwrite(inputs: &Inputs, output: &Path, option: &str) -> Result<()> {
    let is_ours = output.extension().is_some_and(|it| it == "pftrace" || it == "html");
    let real = output.canonicalize().ok().filter(|path| path.is_file() && !is_ours);
    for path in inputs.paths().filter(|path| path.is_file() || real.is_some()) {
        let is_inside = real
            .as_ref()
            .zip(path.canonicalize().ok())
            .is_some_and(|(output, folder)| output.starts_with(folder));
        if is_inside
            || is_same_file(path, output)
            || is_same_file(path, &output.with_added_extension("partial"))
        {
            let shown = if is_inside { output } else { path };
            bail!(Usage(format!(
                "{} would be overwritten\nChoose another name with {option}.",
                shown.display()
            )));
        }
    }
    Ok(())
}
