//! Finishes the trace of `attach` or `run`, and exports it if the user asked for that.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tracer_analysis::formats::ascend::Layout;
use tracer_analysis::merge::{Format, Inputs, Selection, TraceWriter, WrittenTrace, export, merge};
use tracer_analysis::model::{CaptureOutcome, Diagnostic, Notice, NoticeKind};

/// An export that is made from a trace as soon as that is finished. Its folders go beside the trace.
#[derive(Clone, Copy)]
pub struct ExportRequest {
    pub layout: Layout,
    /// Whether the trace is removed once the export has succeeded.
    pub removes_trace: bool,
}

/// Gives the trace its final name. If only the export fails, the trace stays and gets a notice.
pub fn finish_trace(
    writer: TraceWriter,
    outcome: CaptureOutcome,
    export: Option<ExportRequest>,
) -> Result<WrittenTrace> {
    let mut trace = writer.finish(outcome)?;
    log::info!("file finished");
    let Some(request) = export else {
        return Ok(trace);
    };
    match export_beside(&trace.path, request.layout) {
        Ok(folders) => trace.exports = folders,
        Err(error) => {
            let notice = Notice::warning(NoticeKind::ExportFailed, Diagnostic::of(&error));
            trace.outcome.notices.push(notice);
        }
    }
    if request.removes_trace && !trace.exports.is_empty() {
        trace.is_removed = fs::remove_file(&trace.path).is_ok();
    }
    Ok(trace)
}

/// Returns the ranks' folders.
fn export_beside(trace: &Path, layout: Layout) -> Result<Vec<PathBuf>> {
    let parts = Inputs::find(&[trace.into()], None)?.into_parts()?;
    let everything = Selection::default();
    let directory = trace.parent().unwrap_or(Path::new(""));
    let (folders, _) = export(merge(&parts, &everything)?, Format::Ascend(layout), directory)?;
    Ok(folders)
}
