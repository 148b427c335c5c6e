//! `npu-trace report`.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use tracer_analysis::analysis::Peak;
use tracer_analysis::model::Usage;
use tracer_analysis::model::language::in_chosen_language;
use tracer_analysis::render;

use super::documents::{self, DocumentArgs};
use super::status::Status;
use super::stored_tensors::{Presentation, TensorReportArgs};
use super::terminal;
use super::trace_selection::TraceSelectionArgs;
use super::warnings::Warnings;
use crate::commands::report;

const DEFAULT_TOP_IN_TEXT: usize = 5;
const DEFAULT_TOP_IN_JSON_AND_HTML: usize = 20;

/// A larger peak is probably in FLOP/s.
const PEAK_TFLOPS: RangeInclusive<f64> = 0.001..=1e6;

const NO_FLOPS: &str = "There is no MFU, because the capture has no FLOPs. Capture with --with-flops, \
                        or use the vendor's profiler at Level1.";

const EXAMPLES: &str = "\
Examples:
  npu-trace report job.pftrace
  npu-trace report profiling/ --html report.html
  npu-trace report rank0_ascend_pt --steps 50 --top 20 --json
  npu-trace report monitor_output --alert turbulence=0.5 --html norms.html

Exit status: 0 done, whatever was found; 1 failed; 2 wrong usage; 3 done, but the capture is incomplete;
4 a finding, with --fail-on-finding.";

/// The arguments of `report`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Traces, *_ascend_pt, *_ascend_ms or PROF_* folders, kernel tables, Chrome JSON, directories of them, cluster_analysis_output or monitor_output
    #[arg(required = true, value_name = "CAPTURE")]
    captures: Vec<PathBuf>,

    #[command(flatten)]
    selection: TraceSelectionArgs,

    /// How many kernels, operators, calls and communicators to list [default: 5, and 20 in JSON and HTML], or anomalies [8]
    #[arg(long, value_name = "N")]
    top: Option<usize>,

    /// The peak of one device in TFLOP/s, for the MFU [default: that of the capture's chip]
    #[arg(long, value_name = "N", value_parser = parse_peak)]
    peak_tflops: Option<f64>,

    #[command(flatten)]
    documents: DocumentArgs,

    /// Exit with status 4 if there is a finding, other than start-up, an evaluation or a checkpoint
    #[arg(long)]
    fail_on_finding: bool,

    /// Print the report as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    tensors: TensorReportArgs,
}

fn parse_peak(text: &str) -> Result<f64, String> {
    let peak = text.parse().ok().filter(|peak| PEAK_TFLOPS.contains(peak));
    peak.ok_or_else(|| "give the TFLOP/s of one device as a number, such as 294.9".into())
}

pub fn run(args: Args) -> Result<Status> {
    let documents = args.documents.documents()?;
    if let Some(tensors) = args.tensors.find(&args.captures, &args.selection)? {
        ensure!(
            documents.table.is_none() && args.peak_tflops.is_none(),
            Usage::new(
                "--csv and --peak-tflops are for captures, and this is a monitor_output folder",
                "Leave them out."
            )
        );
        let presentation = Presentation {
            top: args.top,
            page: documents.page.as_deref(),
            json: args.json,
            fail_on_finding: args.fail_on_finding,
        };
        return args.tensors.report(&tensors, &presentation);
    }
    let mut capture = report::run(&args.captures, &args.selection.into(), &documents)?;
    Warnings::show_all(&capture.outcome, capture.ranks.len() > 1);
    if let Some(teraflops) = args.peak_tflops {
        if capture.report.shape.mfu.is_none() {
            terminal::line(NO_FLOPS);
        }
        capture.report.update(|report| {
            if let Some(mfu) = &mut report.shape.mfu {
                mfu.peak = Some(Peak::Given(teraflops * 1e12));
            }
        });
    }

    let top_in_text = args.top.unwrap_or(DEFAULT_TOP_IN_TEXT);
    let top_in_json_and_html = args.top.unwrap_or(DEFAULT_TOP_IN_JSON_AND_HTML);
    if args.json {
        terminal::result(&render::report::json(&capture, top_in_json_and_html));
    } else {
        terminal::result(&in_chosen_language(|| {
            render::report::text(&capture, top_in_text, terminal::result_width())
        }));
    }
    documents::save(
        &documents,
        || in_chosen_language(|| render::report::html(&capture, top_in_json_and_html)),
        || in_chosen_language(|| render::report::csv(&capture)),
    )?;

    let fails = args.fail_on_finding && report::has_problem(&capture.report);
    Ok(Status::of(capture.outcome.is_complete()).or_finding(fails))
}
