//! Where a capture's trace goes, and how its summary is printed.

use std::path::{Path, PathBuf};

use anyhow::Result;
use tracer_analysis::formats::fs::linux::create_directories;
use tracer_analysis::merge::TraceWriter;
use tracer_analysis::model::{Diagnose, Diagnostic, Provenance, Usage};

use super::export::ExportArgs;
use super::headings::{MSMONITOR, OUTPUT};
use super::outputs::{Force, check_name_of_trace};
use super::quantities::parse_size;
use crate::capture::CaptureOptions;
use crate::commands::finish::ExportRequest;

/// The flags for the output of `attach` and `run`.
#[derive(clap::Args)]
pub struct DestinationArgs {
    /// The trace, or a directory for it [default: npu-trace-HOST-TIME.pftrace]
    #[arg(short, long, help_heading = OUTPUT, value_name = "FILE")]
    output: Option<PathBuf>,

    /// End the capture when the trace has reached this size
    #[arg(long, help_heading = OUTPUT, value_name = "SIZE", value_parser = parse_size, default_value = "2GiB")]
    max_size: u64,

    #[command(flatten)]
    force: Force,

    /// Print the summary as JSON
    #[arg(long, help_heading = OUTPUT)]
    pub json: bool,

    /// A directory for the trace, which is made if it is not there
    #[arg(long, help_heading = MSMONITOR, value_name = "DIR", conflicts_with = "output")]
    pub log_file: Option<PathBuf>,

    #[command(flatten)]
    export: ExportArgs,
}

impl DestinationArgs {
    pub fn check(&self) -> Result<(), Usage> {
        if let Some(path) = &self.output {
            let advice = "End the name in .pftrace. `npu-trace convert` makes other formats from that.";
            check_name_of_trace(path, advice)?;
        }
        self.export.check(self.output.as_deref())
    }

    /// Makes the vendor's profiler, if it is used, write its files beside the trace.
    pub fn set_profiler_directory(&self, options: &mut CaptureOptions) {
        let Some(profiler) = &mut options.python.profiler else {
            return;
        };
        let trace = trace_path(self.output.as_deref(), "");
        // With `-o /dev/null`, they go into the current directory.
        let directory = self
            .log_file
            .as_deref()
            .or(trace.parent())
            .filter(|directory| *directory != Path::new("/dev"));
        profiler.destination = Some(directory.unwrap_or(Path::new("")).into());
    }

    pub fn export_request(&self) -> Option<ExportRequest> {
        self.export.request(self.output.as_deref())
    }

    /// Creates the trace's file. `host` becomes a part of its name, unless the user has named the file.
    pub fn open(&self, host: &str, provenance: &Provenance) -> Result<TraceWriter> {
        if let Some(directory) = &self.log_file {
            create_directories(directory).diagnose(|| {
                Diagnostic::new(format!("cannot make the directory {}", directory.display()))
                    .with_advice("Name another with --log-file.")
            })?;
        }
        let named = self.output.as_deref().or(self.log_file.as_deref());
        TraceWriter::create(&trace_path(named, host), self.max_size, provenance)
    }
}

/// The file that the user named, or else a new name in the directory that they named or are in.
fn trace_path(named: Option<&Path>, host: &str) -> PathBuf {
    let directory = match named {
        Some(file) if !file.is_dir() => return file.into(),
        Some(directory) => directory,
        None => Path::new(""),
    };
    let time = jiff::Zoned::now().strftime("%Y%m%d-%H%M%S").to_string();
    let is_unusual = |character: char| !character.is_ascii_alphanumeric() && !"-.".contains(character);
    let stem = format!("npu-trace-{}-{time}", host.replace(is_unusual, "_"));

    // Captures that run side by side can start within the same second.
    let mut path = directory.join(format!("{stem}.pftrace"));
    let mut number = 1;
    while path.exists() || path.with_added_extension("partial").exists() {
        number += 1;
        path = directory.join(format!("{stem}-{number}.pftrace"));
    }
    path
}
