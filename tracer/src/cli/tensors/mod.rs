//! `npu-trace tensors`.

mod args;
mod json;
mod progress;
mod text;

use anyhow::{Result, bail};
use tracer_analysis::model::Usage;
use tracer_analysis::model::language::in_chosen_language;

pub use self::args::Args;
pub use self::progress::TensorProgress;
use self::progress::show_notice;
use super::root::require_root;
use super::status::Status;
use super::terminal;
use super::warnings::Warnings;
use crate::commands::tensors::PreparedRun;
use crate::os::signals::Interruptions;

pub fn run(args: Args) -> Result<Status> {
    if !args.selectors.names_any() {
        let advice = "Name it with --pid, --all, --hosts, --slurm-job or --kube.";
        bail!(Usage::new("which job?", advice));
    }
    let options = args.options()?;
    for notice in options.config_file.iter().flat_map(|file| &file.notices) {
        show_notice(notice);
    }
    if !args.selectors.is_remote() {
        require_root("tensors --pid PID")?;
    }
    let prepared = PreparedRun::new(args.selectors.find()?, options)?;

    let interruptions = Interruptions::default();
    interruptions.catch()?;
    let result = prepared.run(&mut TensorProgress::new(interruptions))?;

    Warnings::show_all(&result.outcome, result.samples.ranks.len() > 1);
    if args.json {
        terminal::result(&json::render(&result));
    } else {
        terminal::result(&in_chosen_language(|| {
            text::render(&result, terminal::result_width())
        }));
    }
    let has_finding = args.fail_on_finding && result.samples.alerts.count > 0;
    Ok(Status::of(result.outcome.is_complete()).or_finding(has_finding))
}
