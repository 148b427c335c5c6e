//! The options of `npu-trace monitor`.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::{self, PathBuf};

use anyhow::Result;
use clap::{ValueEnum, value_parser};
use tracer_analysis::model::{ActivityKind, NameFilter, Time, Usage};

use super::values::{
    parse_address, parse_duration, parse_file_count, parse_interval, parse_kinds, parse_slow_step,
};
use crate::cli::headings::MSMONITOR;
use crate::cli::job_selection::JobSelectionArgs;
use crate::cli::quantities::{parse_share, parse_size, parse_time};
use crate::cli::terminal;
use crate::cli::tracing::TracingArgs;
use crate::exporters::{Exporters, FileFormat, Jsonl, PerProcess, Prometheus, Rotation, Sqlite, TensorBoard};
use crate::worker::monitor::{FlightRecorderSettings, LiveSettings, SlowStepRule};

/// msMonitor's default for `--json-rotate-log-lines`, which holds for `--log-file` only.
const DEFAULT_LINES_PER_LOG_FILE: u64 = 10_000;

const EXAMPLES: &str = "\
Examples:
  sudo npu-trace monitor --pid 1234
  sudo npu-trace monitor --all --prometheus 9410
  sudo npu-trace monitor --all --on-slow-step 1.5x --on-hang 120s
  sudo npu-trace monitor --status
  sudo npu-trace monitor --update --mspti-activity-kind Kernel,MemCpy

SIGUSR1 writes a dump, as --dump does. `attach` and `hang` work while a monitor runs.
Exit status: 0 done, 1 failed, 2 wrong usage, 3 something was missing or lost.";

// The headings in the help.
const MEASURE: &str = "What to measure";
const OUTPUTS: &str = "Outputs, any number at once";
const FLIGHT_RECORDER: &str = "Flight recorder";
const RUNNING: &str = "A monitor that is running; --pid chooses among several";

/// The options of `npu-trace monitor`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    pub selectors: JobSelectionArgs,

    #[command(flatten)]
    pub target: TracingArgs,

    #[command(flatten)]
    pub live: LiveArgs,

    #[command(flatten)]
    pub start: StartArgs,

    /// Show what is running
    #[arg(long, group = "control", conflicts_with = "TracingArgs", help_heading = RUNNING)]
    pub status: bool,

    /// Change its interval, kinds or filter
    #[arg(long, group = "control", conflicts_with = "TracingArgs", help_heading = RUNNING)]
    pub update: bool,

    /// Have it write a dump now
    #[arg(long, group = "control", conflicts_with = "TracingArgs", help_heading = RUNNING)]
    pub dump: bool,

    /// End it
    #[arg(long, visible_alias = "npu-monitor-stop", group = "control", conflicts_with = "TracingArgs", help_heading = RUNNING)]
    pub stop: bool,

    /// Print a line of JSON for each interval and event, or the status as JSON
    #[arg(long, help_heading = OUTPUTS)]
    pub json: bool,
}

/// The options that `--update` can change while a monitor runs.
#[derive(clap::Args)]
#[group(conflicts_with_all = ["status", "dump", "stop"])]
pub struct LiveArgs {
    /// How often metrics are reported [default: 60, and 2 on a terminal]
    #[arg(long, help_heading = MEASURE, value_name = "SECONDS", value_parser = parse_interval)]
    report_interval_s: Option<Time>,

    /// Of Kernel, Communication, Marker, API, Hccl, Memory, MemSet, MemCpy; none records only steps [default: the first two]
    #[arg(long, help_heading = MEASURE, value_name = "LIST", value_parser = parse_kinds)]
    mspti_activity_kind: Option<BTreeSet<ActivityKind>>,

    /// Count only names that contain these, such as 'Kernel:MatMul,Add;Communication:allReduce'; '' is all
    #[arg(long, help_heading = MEASURE)]
    filter: Option<NameFilter>,
}

/// The options that are fixed once a monitor runs.
#[derive(clap::Args)]
#[group(conflicts_with = "control")]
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

    /// Return once the monitor runs. It goes on in the background, and prints to a new file in this directory
    #[arg(long, help_heading = OUTPUTS, value_name = "DIR")]
    pub detach: Option<PathBuf>,

    /// Serve /metrics on this port of loopback, or on ADDRESS:PORT
    #[arg(long, help_heading = OUTPUTS, value_name = "ADDR", value_parser = parse_address)]
    prometheus: Vec<SocketAddr>,

    /// Write TensorBoard's event files
    #[arg(long, alias = "metric_log_dir", help_heading = OUTPUTS, value_name = "DIR")]
    tensorboard: Vec<PathBuf>,

    /// Add every record and interval to this file
    #[arg(long, help_heading = OUTPUTS, value_name = "FILE")]
    jsonl: Vec<PathBuf>,

    /// The same, to this database
    #[arg(long, help_heading = OUTPUTS, value_name = "FILE")]
    sqlite: Vec<PathBuf>,

    /// Replace a file for --jsonl or --sqlite that holds something else
    #[arg(long, help_heading = OUTPUTS)]
    force: bool,

    /// Dump when a step takes this much longer than usual, such as 1.5x, or longer than a time, such as 3s
    #[arg(long, help_heading = FLIGHT_RECORDER, value_name = "LIMIT", value_parser = parse_slow_step)]
    on_slow_step: Option<SlowStepRule>,

    /// Dump, with the verdict of `hang`, when no step has ended for this long
    #[arg(long, help_heading = FLIGHT_RECORDER, value_name = "TIME", value_parser = parse_time)]
    on_hang: Option<Time>,

    /// The steps in a dump
    #[arg(long, help_heading = FLIGHT_RECORDER, value_name = "N", default_value_t = 5, value_parser = value_parser!(u16).range(1..))]
    keep_steps: u16,

    /// Where dumps go, on each host
    #[arg(long, help_heading = FLIGHT_RECORDER, value_name = "DIR", default_value = ".")]
    dump_dir: PathBuf,

    /// The least time between two dumps of a job for one reason
    #[arg(long, help_heading = FLIGHT_RECORDER, value_name = "TIME", value_parser = parse_time, default_value = "1m")]
    dump_interval: Time,

    /// The oldest dumps are removed when all are larger than this
    #[arg(long, help_heading = FLIGHT_RECORDER, value_name = "SIZE", value_parser = parse_size, default_value = "1GiB")]
    max_size: u64,

    /// With no other selector, --all. With --detach, it updates the monitor that it has already started
    #[arg(long, help_heading = MSMONITOR)]
    pub npu_monitor_start: bool,

    /// A directory for a file of records for each process
    #[arg(long, help_heading = MSMONITOR, value_name = "DIR")]
    log_file: Option<PathBuf>,

    /// The format of the --log-file files [default: DB]
    #[arg(long, help_heading = MSMONITOR, value_name = "TYPE", ignore_case = true, requires = "log_file")]
    export_type: Option<ExportType>,

    /// Start a new JSONL file after this many lines [default: 10000 with --log-file, else never]
    #[arg(long, help_heading = MSMONITOR, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    json_rotate_log_lines: Option<u64>,

    /// Keep this many of them; -1, the default, is all
    #[arg(long, help_heading = MSMONITOR, value_name = "N", allow_negative_numbers = true, value_parser = parse_file_count)]
    json_rotate_log_files: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum ExportType {
    #[value(name = "DB")]
    Db,
    #[value(name = "Jsonl")]
    Jsonl,
}

impl Args {
    /// Whether the command is for a monitor that is running, and starts none.
    pub(super) fn is_for_running_monitor(&self) -> bool {
        self.status || self.update || self.dump || self.stop
    }
}

impl LiveArgs {
    pub fn is_any_given(&self) -> bool {
        self.report_interval_s.is_some() || self.mspti_activity_kind.is_some() || self.filter.is_some()
    }

    /// Returns `base` with the options that the user gave. It prints a note if the filter leaves a kind empty.
    pub fn apply_to(&self, base: LiveSettings, has_agent: bool) -> Result<LiveSettings, Usage> {
        let settings = LiveSettings {
            interval: self.report_interval_s.unwrap_or(base.interval),
            kinds: self.mspti_activity_kind.clone().unwrap_or(base.kinds),
            filter: self.filter.clone().unwrap_or(base.filter),
        };
        for kind in [ActivityKind::Kernel, ActivityKind::Communication] {
            if !has_agent && settings.kinds.contains(&kind) {
                let text = format!("{kind} comes from the agent");
                return Err(Usage::new(text, "Start the monitor without --no-agent."));
            }
        }
        let empty_kinds = settings
            .kinds
            .iter()
            .filter(|kind| settings.filter.keeps_none_of(**kind));
        let empty_kinds: Vec<String> = empty_kinds.map(ActivityKind::to_string).collect();
        if !empty_kinds.is_empty() {
            let kinds = empty_kinds.join(", ");
            terminal::note(&format!(
                "the filter keeps nothing of a kind that it does not name: {kinds}"
            ));
        }
        Ok(settings)
    }
}

impl StartArgs {
    pub fn flight_recorder(&self) -> FlightRecorderSettings {
        FlightRecorderSettings {
            keep_steps: self.keep_steps.into(),
            slow_step: self.on_slow_step,
            no_step_timeout: self.on_hang,
            directory: self.dump_dir.clone(),
            min_dump_interval: self.dump_interval,
            max_bytes: self.max_size,
        }
    }

    /// Refuses options for the outputs that do not fit together.
    pub fn check(&self) -> Result<(), Usage> {
        if self.export_type != Some(ExportType::Jsonl) {
            self.check_rotation_of_jsonl()?;
        }
        let files = self.jsonl.iter().chain(&self.sqlite);
        let files: Vec<PathBuf> = files.filter_map(|file| path::absolute(file).ok()).collect();
        if BTreeSet::from_iter(&files).len() < files.len() {
            return Err(Usage::new("two outputs name the same file", "Give each its own."));
        }
        Ok(())
    }

    fn check_rotation_of_jsonl(&self) -> Result<(), Usage> {
        let limits_lines = self.json_rotate_log_lines.is_some();
        let limits_files = self.json_rotate_log_files.is_some();
        if (limits_lines || limits_files) && self.jsonl.is_empty() {
            let advice = "Add --jsonl FILE, or --log-file DIR --export-type Jsonl.";
            return Err(Usage::new("there is no JSONL file to rotate", advice));
        }
        if limits_files && !limits_lines {
            return Err(Usage::new(
                "the file is never rotated",
                "Add --json-rotate-log-lines.",
            ));
        }
        Ok(())
    }

    /// Starts the exporters that the options name, and prints the address of each Prometheus server.
    pub fn open_exporters(&self, has_remote_hosts: bool) -> Result<Exporters> {
        let mut exporters = Exporters::default();
        for address in &self.prometheus {
            let server = Prometheus::open(*address)?;
            terminal::line(&format!("Metrics: http://{}/metrics", server.address));
            exporters.add(format!("--prometheus {}", server.address), server)?;
        }
        for path in &self.tensorboard {
            let tensorboard = TensorBoard::open(path, has_remote_hosts)?;
            exporters.add(format!("--tensorboard {}", path.display()), tensorboard)?;
        }
        for path in &self.jsonl {
            let jsonl = Jsonl::open(path, self.rotation())?;
            exporters.add(format!("--jsonl {}", path.display()), jsonl)?;
        }
        for path in &self.sqlite {
            exporters.add(format!("--sqlite {}", path.display()), Sqlite::open(path)?)?;
        }
        if let Some(path) = &self.log_file {
            let files = PerProcess::open(path, self.log_file_format())?;
            exporters.add(format!("--log-file {}", path.display()), files)?;
        }
        Ok(exporters)
    }

    fn rotation(&self) -> Rotation {
        Rotation {
            max_lines: self.json_rotate_log_lines,
            max_files: self.json_rotate_log_files,
        }
    }

    fn log_file_format(&self) -> FileFormat {
        match self.export_type {
            Some(ExportType::Jsonl) => FileFormat::Jsonl(Rotation {
                max_lines: self.json_rotate_log_lines.or(Some(DEFAULT_LINES_PER_LOG_FILE)),
                ..self.rotation()
            }),
            Some(ExportType::Db) | None => FileFormat::Sqlite,
        }
    }
}
