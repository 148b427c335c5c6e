//! `npu-trace report`.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tracer_analysis::analysis::{FindingKind, Report};
use tracer_analysis::formats::authorship::Author;
use tracer_analysis::formats::output::{self, Output};
use tracer_analysis::merge::Inputs;
use tracer_analysis::render::report::{Subject, html, json, text};

use super::convert::refuse_to_overwrite;
use super::outputs::Force;
use super::selection::SelectionArgs;
use super::warnings::Warnings;
use super::{Status, terminal};

const EXAMPLES: &str = "\
Examples:
  npu-trace report job.pftrace
  npu-trace report profiling/ --html report.html
  npu-trace report rank0_ascend_pt --steps 50 --top 20 --json

Exit status: 0 done, whatever was found; 1 failed; 2 wrong usage; 3 done, but the capture is incomplete;
4 a finding, with --fail-on-finding.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Traces, *_ascend_pt, *_ascend_ms or PROF_* folders, kernel tables, Chrome JSON, or directories of them
    #[arg(required = true, value_name = "CAPTURE")]
    captures: Vec<PathBuf>,

    #[command(flatten)]
    selection: SelectionArgs,

    /// How many kernels, operators, calls and communicators to list [default: 5, and 20 in JSON and HTML]
    #[arg(long, value_name = "N")]
    top: Option<usize>,

    /// Also write one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    #[command(flatten)]
    force: Force,

    /// Exit with status 4 if there is a finding, other than an evaluation or a checkpoint
    #[arg(long)]
    fail_on_finding: bool,

    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Status> {
    let inputs = Inputs::find(&args.captures, None)?;
    if let Some(page) = &args.html {
        refuse_to_overwrite(&inputs, page, "--html")?;
        Author::current().check(page)?;
    }
    let (ranks, ending) = inputs.summarize(&args.selection.into())?;
    Warnings::show_all(&ending, ranks.len() > 1);
    let subject = Subject {
        ranks: &ranks,
        report: &Report::of(&ranks),
        outcome: &ending,
    };
    terminal::result(&if args.json {
        json(&subject, args.top.unwrap_or(20))
    } else {
        text::render(&subject, args.top.unwrap_or(5), terminal::result_width())
    });
    if let Some(path) = &args.html {
        save(path, &html::render(&subject, args.top.unwrap_or(20)))?;
        terminal::line(&format!("Page: {}", path.display()));
    }
    let has_finding = subject
        .report
        .findings
        .iter()
        .any(|it| ![FindingKind::Evaluation, FindingKind::Checkpoint].contains(&it.kind));
    Ok(Status::of(ending.is_complete()).or_finding(args.fail_on_finding && has_finding))
}

fn save(path: &Path, page: &str) -> Result<()> {
    let explain = |error: anyhow::Error| {
        anyhow::anyhow!(
            error
                .to_string()
                .replace("with -o", "with --html")
                .replace(", such as -o /var/tmp/job.pftrace", "")
        )
    };
    let (output, mut file) = Output::create(path).map_err(explain)?;
    if let Err(error) = file.write_all(page.as_bytes()) {
        output.discard();
        return Err(explain(output::explain(path, &error)));
    }
    output.finish().map(drop)
}
