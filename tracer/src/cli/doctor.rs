//! `npu-trace doctor`.

use anyhow::Result;
use serde_json::json;

use super::progress::Progress;
use super::quantities::parse_time;
use super::target::{TargetArgs, pid_parser};
use super::{Status, terminal};
use crate::capture::{Capture, Job, Options};
use crate::doctor::{self, Check, SelfCheck, State};
use crate::target::Process;
use crate::timeline::Time;

const STEPS: u64 = 3;

#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 if no check failed, else 3. Paste the output into a bug report.")]
pub struct Args {
    /// Also check this trainer, without touching it
    #[arg(short, long, value_parser = pid_parser())]
    pid: Option<u32>,

    /// Also capture three steps, and check that capture against itself
    #[arg(long, requires = "pid")]
    capture: bool,

    /// Stop waiting for those steps after this long
    #[arg(long, value_name = "TIME", value_parser = parse_time, default_value = "60s")]
    timeout: Time,

    #[command(flatten)]
    target: TargetArgs,

    /// Print the checks as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Status> {
    let process = args.pid.map(Process::open).transpose()?;
    let mut checks = doctor::host(process.is_some());
    match process.map(Job::examine) {
        None => {}
        Some(Err(error)) => checks.push(Check::new("job", State::Failed, super::describe(&error))),
        Some(Ok(job)) => {
            let options = Options {
                step_marker: args.target.step_marker.clone(),
                timeout: Some(args.timeout),
                ..Options::default()
            };
            checks.extend(doctor::job(&job, &options));
            if args.capture {
                let options = Options {
                    iterations: Some(STEPS),
                    allow_old_mspti: args.target.allows_old_mspti(&job),
                    ..options
                };
                let failure = |error| vec![Check::new("capture", State::Failed, super::describe(&error))];
                checks.extend(capture(job, &options).unwrap_or_else(failure));
            }
        }
    }

    let version = env!("CARGO_PKG_VERSION");
    terminal::result(&match args.json {
        true => format!("{:#}\n", json!({ "version": version, "checks": checks })),
        false => format!("npu-trace {version}\n{}", checks.iter().map(line).collect::<String>()),
    });
    Ok(if checks.iter().any(|check| check.state == State::Failed) {
        Status::Incomplete
    } else {
        Status::Complete
    })
}

fn capture(job: Job, options: &Options) -> Result<Vec<Check>> {
    let (mut progress, mut self_check) = (Progress::new(options.step_marker.clone())?, SelfCheck::default());
    let (ending, _) = Capture::attach(job, options)?.run(&mut self_check, &mut progress);
    Ok(self_check.checks(&ending))
}

fn line(check: &Check) -> String {
    let state = match check.state {
        State::Ok => "ok",
        State::Warning => "warning",
        State::Failed => "FAILED",
        State::Skipped => "-",
    };
    let head = format!("{state:<8}{:<19} ", terminal::printable(&check.name));
    let text = [Some(&check.text), check.advice.as_ref()]
        .into_iter()
        .flatten()
        .cloned()
        .collect::<Vec<_>>()
        .join("\n");
    format!("{head}{}\n", terminal::wrap(&text, 28, 28, 80))
}
