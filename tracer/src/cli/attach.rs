//! `npu-trace attach`.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::value_parser;

use super::progress::Progress;
use super::quantities::{parse_share, parse_size, parse_time};
use super::target::{TargetArgs, pid_parser};
use super::{Status, summary, terminal};
use crate::capture::{Capture, Cutoff, Job, Observer, Options, Recorder};
use crate::plan::catalogue;
use crate::target::Process;
use crate::timeline::assemble::{Extent, Length};
use crate::timeline::{Provenance, Time};

const EXAMPLES: &str = "\
Examples:
  sudo npu-trace attach --pid 1234
  sudo npu-trace attach --pid 1234 --start-step 10 --iterations 2
  sudo npu-trace attach --pid 1234 --duration 5s --level 1 -o serve.pftrace

Exit status: 0 complete, 1 failed, 2 wrong usage, 3 written but incomplete.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The trainer's process id
    #[arg(short, long, value_parser = pid_parser())]
    pid: u32,

    /// Start when this many steps have ended since the attach; -1, the default, is the next whole step
    #[arg(long, help_heading = "Window", value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = value_parser!(i64).range(-1..=u32::MAX.into()))]
    start_step: Option<i64>,

    /// Record this many steps [default: 1]
    #[arg(long, help_heading = "Window", value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    iterations: Option<u32>,

    /// Record for a time instead, such as 5s or 500ms; seconds if there is no unit
    #[arg(long, help_heading = "Window", value_name = "TIME", value_parser = parse_time, conflicts_with = "iterations")]
    duration: Option<Time>,

    /// Stop waiting for steps this long after the attach [default: when none has ended for 10m]
    #[arg(long, help_heading = "Window", value_name = "TIME", value_parser = parse_time)]
    timeout: Option<Time>,

    #[command(flatten)]
    target: TargetArgs,

    /// 0: steps, kernels, collectives, syncs, copies; 1: also operators and ACL calls; 2: also the runtime's calls
    #[arg(long, help_heading = "Detail", default_value_t = 0)]
    #[arg(value_parser = value_parser!(u8).range(0..=catalogue::MAX_LEVEL.into()))]
    level: u8,

    /// Also probe the functions that this TOML file lists; may be repeated
    #[arg(long, help_heading = "Detail", value_name = "FILE")]
    symbols: Vec<PathBuf>,

    /// Drop a probe that costs more than this share of a thread's time
    #[arg(long, help_heading = "Detail", value_name = "PERCENT", value_parser = parse_share, default_value = "5%")]
    overhead_budget: f64,

    /// Load nothing into the job and stop no thread: the host side only
    #[arg(long, help_heading = "Detail", conflicts_with = "allow_old_mspti")]
    no_agent: bool,

    /// The trace, or a directory for it [default: npu-trace-HOST-TIME.pftrace]
    #[arg(short, long, help_heading = "Output", value_name = "FILE")]
    output: Option<PathBuf>,

    /// End the capture when the trace has reached this size
    #[arg(long, help_heading = "Output", value_name = "SIZE", value_parser = parse_size, default_value = "2GiB")]
    max_size: u64,

    /// Print the summary as JSON
    #[arg(long, help_heading = "Output")]
    json: bool,
}

pub fn run(args: Args) -> Result<Status> {
    let extra_probes =
        args.symbols.iter().map(|path| catalogue::load(path)).collect::<Result<Vec<_>>>()?.concat();
    let mut options = Options {
        start_step: args.start_step.and_then(|step| step.try_into().ok()),
        iterations: args.iterations.map(u64::from),
        duration: args.duration,
        step_marker: args.target.step_marker.clone(),
        timeout: args.timeout,
        level: args.level,
        extra_probes,
        overhead_budget: Some(args.overhead_budget),
        no_agent: args.no_agent,
        allow_old_mspti: false,
    };
    let process = Process::open(args.pid)?;
    ensure!(
        nix::unistd::geteuid().is_root(),
        "npu-trace must run as root to probe another process\nTry: sudo npu-trace attach --pid {}",
        args.pid
    );
    let job = Job::examine(process)?;
    options.allow_old_mspti = !args.no_agent && args.target.allows_old_mspti(&job);
    let mut progress = Progress::new(args.target.step_marker.clone())?;
    let mut recorder = Recorder::create(
        &args.output_path(&job.rank.host),
        args.max_size,
        &args.provenance(),
        job.rank.clone(),
    )?;

    let mut capture = match Capture::attach(job, &options) {
        Ok(capture) => capture,
        Err(error) => {
            recorder.discard();
            return Err(error);
        }
    };
    announce(&capture, args.target.step_marker.as_deref());
    let (ending, cutoff) = capture.run(&mut recorder, &mut progress);
    if let Some(advice) = progress.advice.as_ref().filter(|_| cutoff == Some(Cutoff::TimedOut)) {
        recorder.discard();
        bail!("the window never opened, so there is no trace\n{advice}To wait longer, raise --timeout.");
    }

    let told = ending.notices.len();
    let recorded = recorder.finish(ending)?;
    log::info!("file finished");
    recorded.ending.notices[told..].iter().for_each(|notice| progress.notice(notice));
    terminal::result(&if args.json { summary::json(&recorded) } else { summary::text(&recorded) });
    Ok(if recorded.ending.is_complete() { Status::Complete } else { Status::Incomplete })
}

fn announce(capture: &Capture, marker: Option<&str>) {
    let rank = &capture.job().rank;
    let versions = rank.versions.iter().map(|(name, version)| format!(", {name} {version}"));
    terminal::line(&terminal::printable(&format!(
        "Attached to pid {}: rank {}{}",
        rank.pid,
        rank.rank,
        versions.collect::<String>()
    )));
    if !matches!(capture.extent(), Extent { first_step: 0, length: Length::Time(_) }) {
        let marker = terminal::printable(marker.unwrap_or("the optimizer's step"));
        terminal::line(&format!("Steps end with {marker}, and are counted from now: this is step 0."));
    }
}

impl Args {
    fn output_path(&self, host: &str) -> PathBuf {
        match &self.output {
            Some(path) if !path.is_dir() => path.clone(),
            directory => {
                let time = jiff::Zoned::now().strftime("%Y%m%d-%H%M%S").to_string();
                let host = host.replace(|c: char| !c.is_ascii_alphanumeric() && !"-.".contains(c), "_");
                let path = |suffix: String| {
                    directory.clone().unwrap_or_default().join(format!("npu-trace-{host}-{time}{suffix}"))
                };
                // Ranks that are traced side by side start within the same second.
                let is_free = |suffix: &String| {
                    !path(suffix.clone()).exists() && !path(format!("{suffix}.partial")).exists()
                };
                let mut suffixes = std::iter::once(String::new())
                    .chain((2..).map(|nth| format!("-{nth}")))
                    .map(|nth| nth + ".pftrace");
                path(suffixes.find(is_free).unwrap_or_default())
            }
        }
    }

    fn provenance(&self) -> Provenance {
        let seconds = |time: Time| format!("{}s", time as f64 / 1e9);
        let symbols: Vec<_> = self.symbols.iter().map(|path| path.to_string_lossy()).collect();
        let options = [
            ("start-step", self.start_step.map(|step| step.to_string())),
            ("iterations", self.iterations.map(|count| count.to_string())),
            ("duration", self.duration.map(seconds)),
            ("step-marker", self.target.step_marker.clone()),
            ("timeout", self.timeout.map(seconds)),
            ("level", Some(self.level.to_string())),
            ("symbols", (!symbols.is_empty()).then(|| symbols.join(", "))),
            ("overhead-budget", Some(format!("{}%", 100.0 * self.overhead_budget))),
            ("no-agent", self.no_agent.then(|| "true".into())),
        ];
        let options = options.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect();
        Provenance { tool_version: env!("CARGO_PKG_VERSION").into(), options }
    }
}
