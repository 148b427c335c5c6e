//! `npu-trace doctor`.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use serde_json::json;
use tracer_analysis::model::{RangeSet, Time, Usage};

use super::progress::Progress;
use super::quantities::parse_time;
use super::selectors::Selectors;
use super::target::TargetArgs;
use super::{Status, terminal};
use crate::capture::CaptureOptions;
use crate::commands::doctor;
use crate::worker::doctor::{Check, CheckState};

const STEPS: u64 = 3;
const AFTER_HELP: &str = "With no option, it checks this host. A job is not touched without --capture.

Exit status: 0 if no check failed, else 3. Paste the output into a bug report.";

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
    selectors: Selectors,

    #[command(flatten)]
    target: TargetArgs,
}

pub fn run(args: Args) -> Result<Status> {
    let checks = examine(&args)?;
    let version = env!("CARGO_PKG_VERSION");
    terminal::result(&match args.json {
        true => format!("{:#}\n", json!({ "version": version, "checks": checks })),
        false => format!("npu-trace {version}\n{}", lines(&checks)),
    });
    Ok(Status::of(
        checks.iter().all(|check| check.state != CheckState::Failed),
    ))
}

fn examine(args: &Args) -> Result<Vec<Check>> {
    let mut options = CaptureOptions {
        step_marker: args.target.step_marker.clone(),
        timeout: Some(args.timeout),
        iterations: args.capture.then_some(STEPS),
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

/// What several ranks or hosts have in common is said once.
fn lines(checks: &[Check]) -> String {
    let mut groups: Vec<Vec<&Check>> = Vec::new();
    for check in checks {
        let is_like = |group: &&mut Vec<&Check>| {
            let first = group[0];
            (&first.name, first.state, first.rank.is_some())
                == (&check.name, check.state, check.rank.is_some())
                && (first.diagnostic.text == check.diagnostic.text
                    || (check.state == CheckState::Ok && check.rank.is_some()))
        };
        match groups.iter_mut().find(is_like) {
            Some(group) => group.push(check),
            None => groups.push(vec![check]),
        }
    }
    groups.sort_by_key(|group| group[0].rank.is_some());

    let ranks = |checks: &mut dyn Iterator<Item = &Check>| {
        checks
            .filter_map(|it| it.rank.map(u64::from))
            .collect::<RangeSet>()
    };
    let has_ranks = ranks(&mut checks.iter()).count() > 1;
    let whose = |group: &[&Check]| {
        let hosts: Vec<&str> = BTreeSet::from_iter(group.iter().filter_map(|it| it.host.as_deref()))
            .into_iter()
            .collect();
        let is_sample = group
            .iter()
            .any(|check| check.diagnostic.text != group[0].diagnostic.text);
        match (group[0].rank, hosts.len()) {
            (Some(_), _) if has_ranks => {
                format!(
                    "{}{} ",
                    ranks(&mut group.iter().copied()).labelled("rank"),
                    if is_sample { ", as in:" } else { ":" }
                )
            }
            (Some(_), _) | (None, 0) => String::new(),
            (None, count) if count > 4 && group[0].state == CheckState::Ok => format!("{count} hosts: "),
            (None, _) => format!("{}: ", hosts.join(", ")),
        }
    };
    groups.iter().map(|group| line(group[0], &whose(group))).collect()
}

fn line(check: &Check, whose: &str) -> String {
    let state = match check.state {
        CheckState::Ok => "ok",
        CheckState::Warning => "warning",
        CheckState::Failed => "FAILED",
        CheckState::Skipped => "-",
    };
    let head = format!("{state:<8}{:<19} ", terminal::printable(&check.name));
    let text = format!(
        "{whose}{}\n{}",
        check.diagnostic.text,
        check.diagnostic.advice.as_deref().unwrap_or_default()
    );
    let gap = if head.chars().count() > 28 {
        format!("\n{:28}", "")
    } else {
        String::new()
    };
    format!("{head}{gap}{}\n", terminal::wrap(&text, 28, 28, 80))
}
