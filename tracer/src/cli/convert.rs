//! `npu-trace convert`.

use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;
use tracer_analysis::formats::ascend::Layout;
use tracer_analysis::merge::Format;
use tracer_analysis::model::Usage;

use super::outputs::{Force, check_name_of_trace, has_extension};
use super::status::Status;
use super::stored_tensors::{self, TensorSelectionArgs};
use super::trace_selection::TraceSelectionArgs;
use super::warnings::Warnings;
use super::{export_result, summary};
use crate::commands::convert::{self, Convert, Converted, Target};

const EXAMPLES: &str = "\
Examples:
  npu-trace convert node1.pftrace node2.pftrace -o all.pftrace
  npu-trace convert all.pftrace --ranks 0,17 --steps 11 -o part.pftrace
  npu-trace convert profiling/ -o profiling.pftrace
  npu-trace convert all.pftrace --to text -o export/
  npu-trace convert profiling/ --to cluster -o profiling/
  npu-trace convert monitor_output --to tensorboard -o board

Exit status: 0 complete, 1 failed, 2 wrong usage, 3 written but incomplete.";

/// The arguments of `convert`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Traces, other profilers' captures, directories of them, or monitor_output
    #[arg(required = true, value_name = "CAPTURE")]
    captures: Vec<PathBuf>,

    /// The file to write, or the directory for the ranks' folders
    #[arg(short, long, value_name = "PATH")]
    output: PathBuf,

    /// The format to write [default: chrome if the name ends in .json, else perfetto]
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    to: Option<FormatName>,

    #[command(flatten)]
    selection: TraceSelectionArgs,

    #[command(flatten)]
    force: Force,

    /// Print the summary as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    tensors: TensorSelectionArgs,
}

/// The values of `--to`.
#[derive(Clone, Copy, ValueEnum)]
enum FormatName {
    /// Our own trace
    #[value(alias = "pftrace")]
    Perfetto,
    /// *_ascend_pt folders of CSV and JSON, for msprof-analyze and MindStudio Insight
    #[value(aliases = ["ascend", "ascend-text"])]
    Text,
    /// The same as SQLite; for monitor_output, one database with the table TENSORS
    #[value(aliases = ["ascend-db", "sqlite"])]
    Db,
    /// PROF_* folders with msprof's timeline, database and tables
    #[value(alias = "csv")]
    Msprof,
    /// cluster_analysis_output, as msprof-analyze writes it for MindStudio Insight
    Cluster,
    /// Chrome's trace events, in one JSON file
    #[value(alias = "json")]
    Chrome,
    /// For monitor_output: a TensorBoard run for each rank and kind
    Tensorboard,
}

pub fn run(args: Args) -> Result<Status> {
    let is_for_tensorboard = matches!(args.to, Some(FormatName::Tensorboard));
    if let Some(tensors) = args
        .tensors
        .find(&args.captures, &args.selection, is_for_tensorboard)?
    {
        return stored_tensors::convert(&tensors, &args.output, args.wants_database()?, args.json);
    }
    let target = args.target()?;
    let converted = convert::run(Convert {
        captures: &args.captures,
        selection: args.selection.into(),
        output: &args.output,
        target,
    })?;
    match converted {
        Converted::Trace(trace) => Ok(summary::show(&trace, &mut Warnings::default(), args.json)),
        Converted::Export { files, outcome } => {
            Ok(export_result::show(&files, &args.output, &outcome, args.json))
        }
    }
}

impl Args {
    /// Whether the statistics of tensors become a database, and not TensorBoard's files.
    fn wants_database(&self) -> Result<bool, Usage> {
        match self.to {
            Some(FormatName::Db) => Ok(true),
            Some(FormatName::Tensorboard) => Ok(false),
            None if has_extension(&self.output, &["db", "sqlite", "sqlite3"]) => Ok(true),
            _ => Err(Usage::new(
                "a monitor_output folder has statistics of tensors, and no timeline",
                "Convert it with --to tensorboard or --to db.",
            )),
        }
    }

    /// The format that `--to` or the output's name asks for.
    fn target(&self) -> Result<Target, Usage> {
        let name = match self.to {
            Some(name) => name,
            None if has_extension(&self.output, &["json"]) => FormatName::Chrome,
            None => {
                let advice = "End the name in .pftrace or .json. \
                              For tables or a database, name a directory and add --to text or --to db.";
                check_name_of_trace(&self.output, advice)?;
                FormatName::Perfetto
            }
        };
        Ok(match name {
            FormatName::Perfetto => Target::Trace,
            FormatName::Text => Target::Export(Format::Ascend(Layout::Text)),
            FormatName::Db => Target::Export(Format::Ascend(Layout::Db)),
            FormatName::Msprof => Target::Export(Format::Ascend(Layout::Msprof)),
            FormatName::Cluster => Target::Cluster,
            FormatName::Chrome => Target::Export(Format::Chrome),
            FormatName::Tensorboard => {
                return Err(Usage::new(
                    "--to tensorboard is for a monitor_output folder",
                    "Choose another format.",
                ));
            }
        })
    }
}
