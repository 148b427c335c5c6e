//! `npu-trace convert`.

use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;
use tracer_analysis::formats::ascend::Layout;
use tracer_analysis::merge::Format;
use tracer_analysis::model::Usage;
use tracer_analysis::render::export;

use super::outputs::{Force, check_name_of_trace, has_extension};
use super::status::Status;
use super::trace_selection::TraceSelectionArgs;
use super::warnings::Warnings;
use super::{summary, terminal};
use crate::commands::convert::{self, Convert, Converted};

const EXAMPLES: &str = "\
Examples:
  npu-trace convert node1.pftrace node2.pftrace -o all.pftrace
  npu-trace convert all.pftrace --ranks 0,17 --steps 11 -o part.pftrace
  npu-trace convert profiling/ -o profiling.pftrace
  npu-trace convert all.pftrace --to text -o export/

Exit status: 0 complete, 1 failed, 2 wrong usage, 3 written but incomplete.";

/// The arguments of `convert`.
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
    to: Option<FormatName>,

    #[command(flatten)]
    selection: TraceSelectionArgs,

    #[command(flatten)]
    force: Force,

    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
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

pub fn run(args: Args) -> Result<Status> {
    let format = args.export_format()?;
    let converted = convert::run(Convert {
        captures: &args.captures,
        selection: args.selection.into(),
        output: &args.output,
        format,
    })?;
    match converted {
        Converted::Trace(trace) => Ok(summary::show(&trace, &mut Warnings::default(), args.json)),
        Converted::Export { files, outcome } => {
            Warnings::show_all(&outcome, files.len() > 1);
            if args.json {
                terminal::result(&export::json(&files, &outcome));
            } else {
                terminal::result(&(export::line(&files, &args.output) + "\n"));
            }
            Ok(Status::of(outcome.is_complete()))
        }
    }
}

impl Args {
    /// The format that `--to` or the output's name asks for. `None` is our own trace.
    fn export_format(&self) -> Result<Option<Format>, Usage> {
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
            FormatName::Perfetto => None,
            FormatName::Text => Some(Format::Ascend(Layout::Text)),
            FormatName::Db => Some(Format::Ascend(Layout::Db)),
            FormatName::Msprof => Some(Format::Ascend(Layout::Msprof)),
            FormatName::Chrome => Some(Format::Chrome),
        })
    }
}
