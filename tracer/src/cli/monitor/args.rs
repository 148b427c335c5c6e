//! The options of `npu-trace monitor`.

use std::collections::BTreeSet;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use anyhow::Result;
use clap::{ValueEnum, value_parser};
use tracer_analysis::model::{ActivityKind, MILLISECOND, NameFilter, SECOND, Time, Usage};

use crate::cli::quantities::{parse_share, parse_size, parse_time};
use crate::cli::selectors::{MSMONITOR, Selectors};
use crate::cli::target::TargetArgs;
use crate::cli::terminal;
use crate::exporters::{Exporters, Jsonl, PerProcess, Prometheus, Rotation, Sqlite, TensorBoard};
use crate::worker::monitor::{FlightRecorderSettings, LiveSettings, SlowStepRule};

const EXAMPLES: &str = "\
Examples:
  sudo npu-trace monitor --pid 1234
  sudo npu-trace monitor --all --prometheus 9410
  sudo npu-trace monitor --all --on-slow-step 1.5x --on-hang 120s
  sudo npu-trace monitor --status
  sudo npu-trace monitor --update --mspti-activity-kind Kernel,MemCpy

SIGUSR1 writes a dump, as --dump does. `attach` and `hang` work while a monitor runs.
Exit status: 0 done, 1 failed, 2 wrong usage, 3 something was missing or lost.";
const MEASURE: &str = "What to measure";
const SINKS: &str = "Outputs, any number at once";
const FLIGHT: &str = "Flight recorder";
const RUNNING: &str = "A monitor that is running; --pid chooses among several";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    pub selectors: Selectors,

    #[command(flatten)]
    pub target: TargetArgs,

    #[command(flatten)]
    pub tuning: TuningArgs,

    #[command(flatten)]
    pub start: StartArgs,

    /// Show what is running
    #[arg(long, group = "errand", conflicts_with = "TargetArgs", help_heading = RUNNING)]
    pub status: bool,

    /// Change its interval, kinds or filter
    #[arg(long, group = "errand", conflicts_with = "TargetArgs", help_heading = RUNNING)]
    pub update: bool,

    /// Have it write a dump now
    #[arg(long, group = "errand", conflicts_with = "TargetArgs", help_heading = RUNNING)]
    pub dump: bool,

    /// End it
    #[arg(long, visible_alias = "npu-monitor-stop", group = "errand", conflicts_with = "TargetArgs", help_heading = RUNNING)]
    pub stop: bool,

    /// Print a line of JSON for each interval and event, or the status as JSON
    #[arg(long, help_heading = SINKS)]
    pub json: bool,
}

#[derive(clap::Args)]
#[group(conflicts_with_all = ["status", "dump", "stop"])]
pub struct TuningArgs {
    /// How often figures are given [default: 60, and 2 on a terminal]
    #[arg(long, help_heading = MEASURE, value_name = "SECONDS", value_parser = parse_interval)]
    report_interval_s: Option<Time>,

    /// Of Kernel, Communication, Marker, API, Hccl, Memory, MemSet, MemCpy; none is steps alone [default: the first two]
    #[arg(long, help_heading = MEASURE, value_name = "LIST", value_parser = parse_kinds)]
    mspti_activity_kind: Option<BTreeSet<ActivityKind>>,

    /// Count only names that contain these, such as 'Kernel:MatMul,Add;Communication:allReduce'; '' is all
    #[arg(long, help_heading = MEASURE)]
    filter: Option<NameFilter>,
}

/// What is fixed once a monitor runs.
#[derive(clap::Args)]
#[group(conflicts_with = "errand")]
pub struct StartArgs {
    /// End after this long; 0, the default, is never
    #[arg(long, help_heading = MEASURE, value_name = "TIME", value_parser = parse_duration)]
    pub duration: Option<Time>,

    /// Load no agent into the job: the host side only
    #[arg(long, help_heading = MEASURE, conflicts_with = "allow_old_mspti")]
    pub no_agent: bool,

    /// Drop a probe that costs more than this share of a thread's time
    #[arg(long, help_heading = MEASURE, value_name = "PERCENT", value_parser = parse_share, default_value = "5%")]
    pub overhead_budget: f64,

    /// Serve /metrics on this port of loopback, or on ADDRESS:PORT
    #[arg(long, help_heading = SINKS, value_name = "ADDR", value_parser = parse_address)]
    prometheus: Vec<SocketAddr>,

    /// Write TensorBoard's event files
    #[arg(long, alias = "metric_log_dir", help_heading = SINKS, value_name = "DIR")]
    tensorboard: Vec<PathBuf>,

    /// Add every record and interval to this file
    #[arg(long, help_heading = SINKS, value_name = "FILE")]
    jsonl: Vec<PathBuf>,

    /// The same, to this database
    #[arg(long, help_heading = SINKS, value_name = "FILE")]
    sqlite: Vec<PathBuf>,

    /// Replace a file for --jsonl or --sqlite that holds something else
    #[arg(long, help_heading = SINKS)]
    force: bool,

    /// Dump when a step takes this much longer than usual, such as 1.5x, or longer than a time, such as 3s
    #[arg(long, help_heading = FLIGHT, value_name = "LIMIT", value_parser = parse_slowness)]
    on_slow_step: Option<SlowStepRule>,

    /// Dump, with the verdict of `hang`, when no step has ended for this long
    #[arg(long, help_heading = FLIGHT, value_name = "TIME", value_parser = parse_time)]
    on_hang: Option<Time>,

    /// The steps in a dump
    #[arg(long, help_heading = FLIGHT, value_name = "N", default_value_t = 5, value_parser = value_parser!(u16).range(1..))]
    keep_steps: u16,

    /// Where dumps go, on each host
    #[arg(long, help_heading = FLIGHT, value_name = "DIR", default_value = ".")]
    dump_dir: PathBuf,

    /// The least time between two dumps of a job for one reason
    #[arg(long, help_heading = FLIGHT, value_name = "TIME", value_parser = parse_time, default_value = "1m")]
    dump_interval: Time,

    /// The oldest dumps are removed when all are larger than this
    #[arg(long, help_heading = FLIGHT, value_name = "SIZE", value_parser = parse_size, default_value = "1GiB")]
    max_size: u64,

    /// With no other selector, --all
    #[arg(long, help_heading = MSMONITOR)]
    pub npu_monitor_start: bool,

    /// A directory for a file of records for each process
    #[arg(long, help_heading = MSMONITOR, value_name = "DIR")]
    log_file: Option<PathBuf>,

    /// Of those files [default: DB]
    #[arg(long, help_heading = MSMONITOR, value_name = "TYPE", ignore_case = true, requires = "log_file")]
    export_type: Option<ExportType>,

    /// Start a new JSONL file after this many lines [default: 10000 with --log-file, else never]
    #[arg(long, help_heading = MSMONITOR, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    json_rotate_log_lines: Option<u64>,

    /// Keep this many of them; -1, the default, is all
    #[arg(long, help_heading = MSMONITOR, value_name = "N", allow_negative_numbers = true, value_parser = parse_files)]
    json_rotate_log_files: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum ExportType {
    #[value(name = "DB")]
    Db,
    #[value(name = "Jsonl")]
    Jsonl,
}

fn parse_interval(text: &str) -> Result<Time, &'static str> {
    let time = parse_time(text)
        .ok()
        .filter(|it| (100 * MILLISECOND..=3600 * SECOND).contains(it));
    time.ok_or("expected 0.1 to 3600 seconds")
}

fn parse_duration(text: &str) -> Result<Time, String> {
    if text.trim().parse() == Ok(0.0) {
        Ok(0)
    } else {
        parse_time(text)
    }
}

fn parse_kinds(text: &str) -> Result<BTreeSet<ActivityKind>, String> {
    if text.trim().eq_ignore_ascii_case("none") {
        Ok(BTreeSet::new())
    } else {
        text.split(',').map(str::parse).collect()
    }
}

fn parse_files(text: &str) -> Result<usize, &'static str> {
    let count = if text == "-1" {
        Some(usize::MAX)
    } else {
        text.parse().ok().filter(|count| *count >= 2)
    };
    count.ok_or("expected 2 or more, or -1 for all")
}

fn parse_slowness(text: &str) -> Result<SlowStepRule, &'static str> {
    let text = text.trim();
    let slowness = match text.strip_suffix(['x', 'X', '×']) {
        Some(factor) => factor
            .trim()
            .parse()
            .ok()
            .filter(|it| *it > 1.0 && *it < 1e6)
            .map(SlowStepRule::TimesTheMedian),
        None => parse_time(text)
            .ok()
            .filter(|_| text.ends_with(char::is_alphabetic))
            .map(SlowStepRule::LongerThan),
    };
    slowness.ok_or("expected a factor above 1 with an x, such as 1.5x, or a time with its unit, such as 3s")
}

fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    let on_loopback = text
        .trim_start_matches(':')
        .parse()
        .ok()
        .map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
    let address = on_loopback.or_else(|| text.to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6));
    address.ok_or("expected a port, such as 9410, or an address with one, such as 0.0.0.0:9410")
}

impl TuningArgs {
    pub fn names_any(&self) -> bool {
        self.report_interval_s.is_some() || self.mspti_activity_kind.is_some() || self.filter.is_some()
    }

    /// What the user gave, over `base`.
    pub fn over(&self, base: LiveSettings, has_agent: bool) -> Result<LiveSettings, Usage> {
        let tuning = LiveSettings {
            interval: self.report_interval_s.unwrap_or(base.interval),
            kinds: self.mspti_activity_kind.clone().unwrap_or(base.kinds),
            filter: self.filter.clone().unwrap_or(base.filter),
        };
        if let Some(kind) = [ActivityKind::Kernel, ActivityKind::Communication]
            .iter()
            .find(|it| !has_agent && tuning.kinds.contains(it))
        {
            return Err(Usage::new(
                format!("{kind} comes from the agent"),
                "Start the monitor without --no-agent.",
            ));
        }
        let emptied: Vec<String> = tuning
            .kinds
            .iter()
            .filter(|it| tuning.filter.keeps_none_of(**it))
            .map(ActivityKind::to_string)
            .collect();
        if !emptied.is_empty() {
            terminal::note(&format!(
                "the filter keeps nothing of a kind that it does not name: {}",
                emptied.join(", ")
            ));
        }
        Ok(tuning)
    }
}

impl StartArgs {
    pub fn flight(&self) -> FlightRecorderSettings {
        FlightRecorderSettings {
            keep_steps: self.keep_steps.into(),
            slow_step: self.on_slow_step,
            hang: self.on_hang,
            directory: self.dump_dir.clone(),
            pause: self.dump_interval,
            max_bytes: self.max_size,
        }
    }

    pub fn check(&self) -> Result<(), Usage> {
        let per_process = self.export_type == Some(ExportType::Jsonl);
        let refuse = |text: &str| Err(Usage(text.into()));
        let files: Vec<_> = self
            .jsonl
            .iter()
            .chain(&self.sqlite)
            .filter_map(|it| std::path::absolute(it).ok())
            .collect();
        if (self.json_rotate_log_lines.is_some() || self.json_rotate_log_files.is_some())
            && !per_process
            && self.jsonl.is_empty()
        {
            refuse(
                "there is no JSONL file to rotate\nAdd --jsonl FILE, or --log-file DIR --export-type Jsonl.",
            )
        } else if self.json_rotate_log_files.is_some() && self.json_rotate_log_lines.is_none() && !per_process
        {
            refuse("the file is never rotated\nAdd --json-rotate-log-lines.")
        } else if BTreeSet::from_iter(&files).len() < files.len() {
            refuse("two outputs name the same file\nGive each its own.")
        } else {
            Ok(())
        }
    }

    pub fn open(&self, has_hosts: bool) -> Result<Exporters> {
        let mut outlets = Exporters::default();
        let rotation = Rotation {
            lines: self.json_rotate_log_lines,
            files: self.json_rotate_log_files,
        };
        for address in &self.prometheus {
            let server = Prometheus::open(*address)?;
            terminal::line(&format!("Metrics: http://{}/metrics", server.address));
            outlets.add(format!("--prometheus {}", server.address), server)?;
        }
        for path in &self.tensorboard {
            outlets.add(
                format!("--tensorboard {}", path.display()),
                TensorBoard::open(path, has_hosts)?,
            )?;
        }
        for path in &self.jsonl {
            outlets.add(
                format!("--jsonl {}", path.display()),
                Jsonl::open(path, rotation)?,
            )?;
        }
        for path in &self.sqlite {
            outlets.add(format!("--sqlite {}", path.display()), Sqlite::open(path)?)?;
        }
        if let Some(path) = &self.log_file {
            let rotation = Rotation {
                lines: rotation.lines.or(Some(10_000)),
                ..rotation
            };
            let files = PerProcess::open(
                path,
                (self.export_type == Some(ExportType::Jsonl)).then_some(rotation),
            )?;
            outlets.add(format!("--log-file {}", path.display()), files)?;
        }
        Ok(outlets)
    }
}
