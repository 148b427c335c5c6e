//! Where a capture's trace goes, and how its summary is printed.

use std::path::{Path, PathBuf};

use anyhow::Result;
use tracer_analysis::formats::output;
use tracer_analysis::merge::{TraceWriter, WrittenTrace};
use tracer_analysis::model::{CaptureOutcome, Diagnose, Diagnostic, Provenance};

use super::export::ExportArgs;
use super::outputs::{Force, check_name_of_trace};
use super::quantities::parse_size;
use super::selectors::MSMONITOR;
use crate::capture::CaptureOptions;

#[derive(clap::Args)]
pub struct DestinationArgs {
    /// The trace, or a directory for it [default: npu-trace-HOST-TIME.pftrace]
    #[arg(short, long, help_heading = "Output", value_name = "FILE")]
    output: Option<PathBuf>,

    /// End the capture when the trace has reached this size
    #[arg(long, help_heading = "Output", value_name = "SIZE", value_parser = parse_size, default_value = "2GiB")]
    max_size: u64,

    #[command(flatten)]
    force: Force,

    /// Print the summary as JSON
    #[arg(long, help_heading = "Output")]
    pub json: bool,

    /// A directory for the trace, which is made if it is not there
    #[arg(long, help_heading = MSMONITOR, value_name = "DIR", conflicts_with = "output")]
    pub log_file: Option<PathBuf>,

    #[command(flatten)]
    export: ExportArgs,
}

impl DestinationArgs {
    pub fn check(&self) -> Result<()> {
        let remedy = "End the name in .pftrace. `npu-trace convert` makes other formats from that.";
        self.output
            .iter()
            .try_for_each(|path| check_name_of_trace(path, remedy))?;
        Ok(self.export.check(self.output.as_deref())?)
    }

    /// What else a capture writes goes beside the trace.
    pub fn complete(&self, options: &mut CaptureOptions) {
        let trace = path(self.output.as_deref(), "");
        let directory = self
            .log_file
            .as_deref()
            .or(trace.parent())
            .filter(|it| *it != Path::new("/dev"));
        options
            .python
            .profiler
            .iter_mut()
            .for_each(|it| it.destination = Some(directory.unwrap_or(Path::new("")).into()));
    }

    /// Finishes the trace, and exports it if that was asked for.
    pub fn finish(&self, desk: TraceWriter, ending: CaptureOutcome) -> Result<WrittenTrace> {
        let mut recorded = desk.finish(ending)?;
        log::info!("file finished");
        self.export.run(
            &mut recorded,
            self.output.as_ref().is_some_and(|path| !path.is_dir()),
        );
        Ok(recorded)
    }

    pub fn open(&self, host: &str, provenance: &Provenance) -> Result<TraceWriter> {
        if let Some(directory) = &self.log_file {
            output::create_directories(directory).diagnose(|| {
                Diagnostic::new(format!("cannot make the directory {}", directory.display()))
                    .with_advice("Name another with --log-file.")
            })?;
        }
        TraceWriter::create(
            &path(self.output.as_deref().or(self.log_file.as_deref()), host),
            self.max_size,
            provenance,
        )
    }
}

/// The file that the user named, or else a new name in the directory that they named or are in.
pub fn path(named: Option<&Path>, host: &str) -> PathBuf {
    if let Some(file) = named.filter(|path| !path.is_dir()) {
        return file.into();
    }
    let time = jiff::Zoned::now().strftime("%Y%m%d-%H%M%S").to_string();
    let host = host.replace(|c: char| !c.is_ascii_alphanumeric() && !"-.".contains(c), "_");
    let path = |suffix: &str| {
        named
            .unwrap_or(Path::new(""))
            .join(format!("npu-trace-{host}-{time}{suffix}.pftrace"))
    };
    // Captures that run side by side can start within the same second.
    let is_free = |path: &PathBuf| !path.exists() && !path.with_added_extension("partial").exists();
    std::iter::once(path(""))
        .chain((2..).map(|nth| path(&format!("-{nth}"))))
        .find(is_free)
        .unwrap_or_default()
}
