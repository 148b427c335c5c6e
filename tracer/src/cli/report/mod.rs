//! `npu-trace report`.

mod html;
mod text;

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;

use super::convert::refuse_to_overwrite;
use super::outputs::Force;
use super::selection::Selection;
use super::summary::{self, rank_json};
use super::warnings::Warnings;
use super::{Status, terminal};
use crate::analysis::{Listing, RankSummary, Report, Waiting};
use crate::formats::authorship::Author;
use crate::formats::output::{self, Output};
use crate::recording::Inputs;
use crate::timeline::Ending;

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
    selection: Selection,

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

/// What each form of the report is made from.
struct Subject<'a> {
    ranks: &'a [RankSummary],
    report: &'a Report,
    ending: &'a Ending,
}

const LISTINGS: [(Listing, &str, &str); 7] = [
    (Listing::IdleLines, "idle_lines", summary::IDLE_LINES),
    (Listing::Kernels, "top_kernels", "top kernels"),
    (Listing::OperatorsOnDevice, "top_operators", "top operators, on the device"),
    (Listing::OperatorsOnHost, "top_host_operators", "top operators and ranges, on the host"),
    (Listing::ModulesOnDevice, "top_modules", summary::MODULES),
    (Listing::ModulesOnHost, "top_host_modules", "top modules, on the host"),
    (Listing::Calls, "top_api_calls", "top API calls"),
];

pub fn run(args: Args) -> Result<Status> {
    let inputs = Inputs::find(&args.captures, None)?;
    if let Some(page) = &args.html {
        refuse_to_overwrite(&inputs, page, "--html")?;
        Author::current().check(page)?;
    }
    let (ranks, ending) = inputs.summarize(&args.selection.into())?;
    Warnings::show_all(&ending, ranks.len() > 1);
    let subject = Subject { ranks: &ranks, report: &Report::of(&ranks), ending: &ending };
    terminal::result(&if args.json {
        json(&subject, args.top.unwrap_or(20))
    } else {
        text::render(&subject, args.top.unwrap_or(5))
    });
    if let Some(path) = &args.html {
        save(path, &html::render(&subject, args.top.unwrap_or(20)))?;
        terminal::line(&format!("Page: {}", path.display()));
    }
    let has_finding =
        subject.report.findings.iter().any(|it| !["evaluation", "checkpoint"].contains(&it.kind));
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

fn json(Subject { ranks, report, ending }: &Subject, top: usize) -> String {
    let rank = |((it, waiting), group): ((&RankSummary, &Waiting), &usize)| {
        let mut json = rank_json(it, top);
        (json["waiting"], json["peer_group"]) = (json!(waiting), json!(group));
        (json["peak_allocated_bytes"], json["peak_reserved_bytes"]) = it.peaks().map(|it| json!(it)).into();
        json
    };
    let mut result = json!({
        "complete": ending.is_complete(),
        "notices": ending.notices,
        "verdict": report.verdict,
        "findings": report.findings,
        "ranks": ranks.iter().zip(&report.waiting).zip(&report.groups).map(rank).collect::<Vec<_>>(),
        "communicators": report.communicators,
        "arithmetic": summary::inside::arithmetic_json(ranks),
    });
    LISTINGS.into_iter().for_each(|(listing, key, _)| result[key] = json!(listing.top(ranks, top)));
    format!("{result:#}\n")
}
