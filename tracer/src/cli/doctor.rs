//! `npu-trace doctor`.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use serde_json::json;
use tracer_analysis::model::text::{padded, printable, wrap};
use tracer_analysis::model::{RangeSet, Time, Usage};
use unicode_width::UnicodeWidthStr;

use super::job_selection::JobSelectionArgs;
use super::progress::Progress;
use super::quantities::parse_time;
use super::status::Status;
use super::terminal;
use super::tracing::TracingArgs;
use crate::capture::CaptureOptions;
use crate::commands::doctor;
use crate::worker::doctor::{Check, CheckState};

const CAPTURED_STEPS: u64 = 3;
/// More hosts than this that pass a check are counted, and not named.
const MAX_NAMED_HOSTS: usize = 4;

const STATE_WIDTH: usize = 8;
/// The column at which the text of a check starts, after its state and its name.
const TEXT_COLUMN: usize = 28;
/// The width does not depend on the terminal, because the output is pasted into bug reports.
const LINE_WIDTH: usize = 80;

const AFTER_HELP: &str = "With no option, it checks this host. A job is not touched without --capture.

Exit status: 0 if no check failed, else 3. Paste the output into a bug report.";

/// The arguments of `doctor`.
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// Also capture three steps of the job, and check that capture against itself
    #[arg(long)]
    capture: bool,

    /// Stop waiting for those steps after this long
    #[arg(long, value_name = "TIME", value_parser = parse_time, default_value = "60s")]
    timeout: Time,

    /// Print the checks as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    selectors: JobSelectionArgs,

    #[command(flatten)]
    target: TracingArgs,
}

pub fn run(args: Args) -> Result<Status> {
    let checks = examine(&args)?;
    let version = env!("CARGO_PKG_VERSION");
    if args.json {
        terminal::result(&format!(
            "{:#}\n",
            json!({ "version": version, "checks": checks })
        ));
    } else {
        terminal::result(&format!("npu-trace {version}\n{}", text(&checks)));
    }
    let has_failure = checks.iter().any(|check| check.state == CheckState::Failed);
    Ok(Status::of(!has_failure))
}

fn examine(args: &Args) -> Result<Vec<Check>> {
    let mut options = CaptureOptions {
        step_marker: args.target.step_marker.clone(),
        timeout: Some(args.timeout),
        iterations: args.capture.then_some(CAPTURED_STEPS),
        allow_old_mspti: args.target.allow_old_mspti,
        ..CaptureOptions::default()
    };
    let names_job = args.selectors.names_any();
    if args.capture && !names_job {
        bail!(Usage::new(
            "--capture needs a job",
            "Name one with --pid or --all."
        ));
    }
    let mut found = args.selectors.find()?;
    if !names_job {
        found.jobs.clear();
        found.notices.clear();
    }
    let trainers = if args.capture {
        found.one_job()?.to_vec()
    } else {
        found.trainers()
    };
    let mut progress = Progress::new(&options);
    if args.capture {
        if found.hosts.is_local() {
            options.allow_old_mspti = args.target.allows_old_mspti(&trainers);
        }
        progress.catch_interruptions()?;
    }
    doctor::run(&found, &trainers, &options, args.capture, &mut progress)
}

fn text(checks: &[Check]) -> String {
    let has_many_ranks = ranks_of(checks).count() > 1;
    group_alike(checks)
        .iter()
        .map(|group| entry(group[0], &subject(group, has_many_ranks)))
        .collect()
}

/// Groups the checks that several ranks or hosts have in common, so that each is shown once. Hosts come first.
fn group_alike(checks: &[Check]) -> Vec<Vec<&Check>> {
    let mut groups: Vec<Vec<&Check>> = Vec::new();
    for check in checks {
        match groups.iter_mut().find(|group| are_alike(group[0], check)) {
            Some(group) => group.push(check),
            None => groups.push(vec![check]),
        }
    }
    groups.sort_by_key(|group| group[0].rank.is_some());
    groups
}

/// Ranks that pass a check are alike even if their texts differ.
fn are_alike(first: &Check, second: &Check) -> bool {
    let is_of_rank = first.rank.is_some();
    let is_same_result =
        first.name == second.name && first.state == second.state && is_of_rank == second.rank.is_some();
    let is_passed_by_rank = is_of_rank && first.state == CheckState::Ok;
    is_same_result && (is_passed_by_rank || first.diagnostic.text == second.diagnostic.text)
}

fn ranks_of<'a>(checks: impl IntoIterator<Item = &'a Check>) -> RangeSet {
    checks
        .into_iter()
        .filter_map(|check| check.rank.map(u64::from))
        .collect()
}

/// The ranks or hosts of a group, as a prefix for its text. It is empty if there is only one that it could be.
fn subject(group: &[&Check], has_many_ranks: bool) -> String {
    let first = group[0];
    if first.rank.is_some() {
        if !has_many_ranks {
            return String::new();
        }
        let ranks = ranks_of(group.iter().copied()).labelled("rank");
        let do_texts_differ = group
            .iter()
            .any(|check| check.diagnostic.text != first.diagnostic.text);
        return if do_texts_differ {
            format!("{ranks}, as in: ")
        } else {
            format!("{ranks}: ")
        };
    }
    let hosts: BTreeSet<&str> = group.iter().filter_map(|check| check.host.as_deref()).collect();
    if hosts.is_empty() {
        String::new()
    } else if hosts.len() > MAX_NAMED_HOSTS && first.state == CheckState::Ok {
        format!("{} hosts: ", hosts.len())
    } else {
        format!("{}: ", Vec::from_iter(hosts).join(", "))
    }
}

/// The lines of one check. After a name that is too long for its column, the text starts on a new line.
fn entry(check: &Check, subject: &str) -> String {
    let state = match check.state {
        CheckState::Ok => "ok",
        CheckState::Warning => "warning",
        CheckState::Failed => "FAILED",
        CheckState::Skipped => "-",
    };
    let label = format!("{state:<STATE_WIDTH$}{} ", printable(&check.name));
    let label = if label.width() > TEXT_COLUMN {
        format!("{label}\n{}", " ".repeat(TEXT_COLUMN))
    } else {
        padded(&label, TEXT_COLUMN)
    };
    let text = format!("{subject}{}", terminal::with_advice(&check.diagnostic));
    format!("{label}{}\n", wrap(&text, TEXT_COLUMN, TEXT_COLUMN, LINE_WIDTH))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_after_a_chinese_name_starts_in_the_same_column() {
        let lines = |name: &str| text(&[Check::new(name, CheckState::Ok, "found")]);
        assert_eq!(lines("name"), "ok      name                found\n");
        assert_eq!(lines("算子"), "ok      算子                found\n");
        assert_eq!(
            lines("十个汉字就有二十列宽"),
            "ok      十个汉字就有二十列宽 \n                            found\n"
        );
    }

    #[test]
    fn ranks_that_pass_a_check_share_one_line() {
        let check = |rank: u32| Check {
            rank: Some(rank),
            ..Check::new("process", CheckState::Ok, format!("pid 10{rank}").as_str())
        };
        assert_eq!(
            text(&[check(0), check(1), check(2)]),
            "ok      process             ranks 0-2, as in: pid 100\n"
        );
    }
}
