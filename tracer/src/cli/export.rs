//! Exporting a capture as soon as it is finished, by msMonitor's options.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::ValueEnum;
use tracer_analysis::formats::ascend::Layout;
use tracer_analysis::merge::{Format, Inputs, Selection, WrittenTrace, export, merge};
use tracer_analysis::model::{Diagnostic, Notice, NoticeKind, Usage};

use super::selectors::MSMONITOR;

#[derive(clap::Args)]
pub struct ExportArgs {
    /// Also write a *_ascend_pt folder for each rank, beside the trace
    #[arg(long, help_heading = MSMONITOR, value_name = "TYPE", ignore_case = true)]
    export_type: Option<ExportType>,

    /// The same, as Text unless --export-type says otherwise
    #[arg(long, help_heading = MSMONITOR)]
    analyse: bool,

    /// Keep only the export: remove the trace after it, unless -o names its file [default: false]
    #[arg(long, help_heading = MSMONITOR, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    data_simplification: Option<bool>,
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "verbatim")]
enum ExportType {
    Text,
    Db,
}

impl ExportArgs {
    fn layout(&self) -> Option<Layout> {
        match self.export_type {
            Some(ExportType::Db) => Some(Layout::Db),
            Some(ExportType::Text) => Some(Layout::Text),
            None => self.analyse.then_some(Layout::Text),
        }
    }

    pub fn check(&self, output: Option<&Path>) -> Result<(), Usage> {
        if self.data_simplification == Some(true) && self.layout().is_none() {
            return Err(Usage::new(
                "--data-simplification keeps only the export, and there is none",
                "Add --analyse or --export-type.",
            ));
        }
        if self.layout().is_some()
            && output.is_some_and(|path| path.exists() && !path.is_file() && !path.is_dir())
        {
            return Err(Usage(
                "the export is made from the trace's file, and -o names none\nName a file or a directory."
                    .into(),
            ));
        }
        Ok(())
    }

    /// A failure costs only the export, so it is a notice.
    pub fn run(&self, recorded: &mut WrittenTrace, is_trace_named: bool) {
        let Some(layout) = self.layout() else { return };
        match write(&recorded.path, layout) {
            Ok(folders) => recorded.exports = folders,
            Err(error) => recorded
                .outcome
                .notices
                .push(Notice::warning(NoticeKind::ExportFailed, Diagnostic::of(&error))),
        }
        if self.data_simplification == Some(true) && !is_trace_named && !recorded.exports.is_empty() {
            recorded.is_removed = fs::remove_file(&recorded.path).is_ok();
        }
    }
}

fn write(trace: &Path, layout: Layout) -> Result<Vec<PathBuf>> {
    let parts = Inputs::find(&[trace.into()], None)?.into_parts()?;
    let (folders, _) = export(
        merge(&parts, &Selection::default())?,
        Format::Ascend(layout),
        trace.parent().unwrap_or(Path::new("")),
    )?;
    Ok(folders)
}
