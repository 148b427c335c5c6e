//! msMonitor's flags that export a capture as soon as it is finished.

use std::path::Path;

use clap::ValueEnum;
use tracer_analysis::formats::ascend::Layout;
use tracer_analysis::model::Usage;

use super::headings::MSMONITOR;
use crate::commands::finish::ExportRequest;

/// The flags that ask for an export beside the trace.
#[derive(clap::Args)]
pub struct ExportArgs {
    /// Also write a *_ascend_pt folder for each rank, or with Msprof a PROF_* folder, beside the trace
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
    Msprof,
}

impl ExportArgs {
    fn layout(&self) -> Option<Layout> {
        match self.export_type {
            Some(ExportType::Db) => Some(Layout::Db),
            Some(ExportType::Msprof) => Some(Layout::Msprof),
            Some(ExportType::Text) => Some(Layout::Text),
            None => self.analyse.then_some(Layout::Text),
        }
    }

    fn keeps_only_export(&self) -> bool {
        self.data_simplification == Some(true)
    }

    /// `output` is the value of `-o`.
    pub fn check(&self, output: Option<&Path>) -> Result<(), Usage> {
        if self.keeps_only_export() && self.layout().is_none() {
            return Err(Usage::new(
                "--data-simplification keeps only the export, and there is none",
                "Add --analyse or --export-type.",
            ));
        }
        let is_special_file = output.is_some_and(|path| path.exists() && !path.is_file() && !path.is_dir());
        if self.layout().is_some() && is_special_file {
            return Err(Usage::new(
                "the export is made from the trace's file, and -o names none",
                "Name a file or a directory.",
            ));
        }
        Ok(())
    }

    /// `output` is the value of `-o`. A trace whose file the user has named is never removed.
    pub fn request(&self, output: Option<&Path>) -> Option<ExportRequest> {
        let is_trace_named = output.is_some_and(|path| !path.is_dir());
        Some(ExportRequest {
            layout: self.layout()?,
            removes_trace: self.keeps_only_export() && !is_trace_named,
        })
    }
}
