//! `npu-trace open`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use tracer_analysis::render::open::{self as render, ServedTrace};
use tracer_analysis::render::summary::MAX_BROWSER_SLICES;

use super::status::Status;
use super::terminal;
use super::warnings::Warnings;
use crate::commands::open;

const EXAMPLES: &str = "\
Examples:
  npu-trace open job.pftrace
  npu-trace open job.pftrace --finding 2
  npu-trace open job.pftrace --ui /opt/perfetto-ui

It serves the trace on 127.0.0.1 until Ctrl-C, and only to those who have the address that it prints.

Exit status: 0 done; 1 failed; 2 wrong usage; 3 done, but the capture is incomplete.";

/// The arguments of `open`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A trace, or a directory that holds one
    #[arg(value_name = "FILE")]
    trace: PathBuf,

    /// The finding to open at, counted from 1 [default: the first]
    #[arg(long, value_name = "N")]
    finding: Option<NonZeroUsize>,

    /// A folder with a copy of the Perfetto UI, which needs no internet, or the address of a copy
    #[arg(long, value_name = "DIR|URL", default_value = open::PUBLIC_UI)]
    ui: PathBuf,

    /// Only print the address. No browser is started anyway as root, through ssh or without a display
    #[arg(long)]
    no_browser: bool,

    /// Print the address and the findings as JSON, and start no browser
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Status> {
    let opened = open::run(&args.trace, args.finding.map(NonZeroUsize::get), &args.ui)?;
    let trace = &opened.trace;
    Warnings::show_all(&trace.outcome, trace.ranks.len() > 1);
    if trace.slices > MAX_BROWSER_SLICES {
        terminal::note(&format!(
            "the trace has {} slices, which may be too many for a browser\n\
             `npu-trace convert` with --ranks and --steps makes a smaller one.",
            trace.slices
        ));
    }

    let served = ServedTrace {
        trace,
        finding: opened.finding.as_ref(),
        url: &opened.url,
        port: opened.port,
        ssh: opened.ssh.as_deref(),
    };
    if args.json {
        terminal::result(&render::json(&served));
    } else {
        terminal::result(&render::text(&served, terminal::result_width()));
    }
    // Nobody could use a server whose address has not been shown.
    terminal::check_results()?;

    let mut launch_page = None;
    if !args.no_browser && !args.json && opened.ssh.is_none() {
        match open::start_browser(&opened.url) {
            Ok(page) => launch_page = page,
            Err(error) => terminal::note(&format!("cannot start a browser: {error}")),
        }
    }
    terminal::line("Serving until Ctrl-C.");
    opened.server.run_until_ctrl_c();
    drop(launch_page);
    Ok(Status::of(trace.outcome.is_complete()))
}
