//! The options of a capture, which `attach` and `run` share.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{ValueEnum, value_parser};
use tracer_analysis::model::{MILLISECOND, Provenance, SECOND, Time, Usage};

use super::headings::{MSMONITOR, WINDOW};
use super::provenance::{RecordedFlags, value_name};
use super::python::PythonArgs;
use super::quantities::{parse_share, parse_time};
use super::sampling::SamplingArgs;
use super::tracing::TracingArgs;
use crate::capture::{CaptureOptions, SliceFilter};
use crate::os::Clock;
use crate::plan::catalogue;

const DETAIL: &str = "Detail";
/// The number of iterations of a window that does not end after any number of steps.
const ENDLESS: i64 = -1;
/// A start time that is further ahead than a year is probably in the wrong unit.
const MAX_START_DELAY: Time = 366 * 86_400 * SECOND;

/// The flags that say which steps to record, and in how much detail.
#[derive(clap::Args)]
pub struct CaptureArgs {
    /// Start when this many steps have ended; -1, the default, is the next whole step
    #[arg(
        long,
        help_heading = WINDOW,
        value_name = "N",
        allow_negative_numbers = true
    )]
    #[arg(value_parser = value_parser!(i64).range(-1..=u32::MAX.into()))]
    start_step: Option<i64>,

    /// Record this many steps; -1 goes on until the job ends, or until you interrupt it [default: 1]
    #[arg(
        long,
        help_heading = WINDOW,
        value_name = "N",
        allow_negative_numbers = true
    )]
    #[arg(value_parser = parse_iterations)]
    iterations: Option<i64>,

    /// Record for a time instead, such as 5s or 500ms; seconds if there is no unit
    #[arg(long, help_heading = WINDOW, value_name = "TIME", value_parser = parse_time)]
    duration: Option<Time>,

    /// Stop waiting for steps this long after the attach [default: when none has ended for 10m]
    #[arg(long, help_heading = WINDOW, value_name = "TIME", value_parser = parse_time)]
    timeout: Option<Time>,

    #[command(flatten)]
    pub target: TracingArgs,

    /// 0: steps, kernels, collectives, syncs, copies; 1: also operators and ACL calls; 2: also the runtime's calls
    #[arg(long, help_heading = DETAIL, default_value_t = 0, value_parser = parse_level)]
    level: u8,

    /// Also probe the functions that this TOML file lists; may be repeated
    #[arg(long, help_heading = DETAIL, value_name = "FILE")]
    symbols: Vec<PathBuf>,

    /// Drop a probe that costs more than this share of a thread's time
    #[arg(long, help_heading = DETAIL, value_name = "PERCENT", value_parser = parse_share, default_value = "5%")]
    overhead_budget: f64,

    /// Load no agent into the job: the host side only
    #[arg(long, help_heading = DETAIL, conflicts_with = "allow_old_mspti")]
    no_agent: bool,

    #[command(flatten)]
    sampling: SamplingArgs,

    #[command(flatten)]
    python: PythonArgs,

    /// --duration, in milliseconds
    #[arg(long, help_heading = MSMONITOR, value_name = "MS", conflicts_with = "duration")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    duration_ms: Option<u32>,

    /// Count steps, or record, from this time on, in milliseconds since 1970; 0 is now
    #[arg(long, help_heading = MSMONITOR, value_name = "MS")]
    profile_start_time: Option<u64>,

    /// CPU is the framework's ranges, and NPU is CANN's calls and the device [default: CPU,NPU]
    #[arg(long, help_heading = MSMONITOR, value_name = "LIST", value_delimiter = ',', ignore_case = true)]
    activities: Vec<Activity>,

    /// --level; Level_none leaves out CANN's calls and the device's work
    #[arg(long, help_heading = MSMONITOR, value_name = "LEVEL", ignore_case = true, conflicts_with = "level")]
    profiler_level: Option<ProfilerLevel>,

    /// Record mstx markers, as is always done
    #[arg(long, help_heading = MSMONITOR)]
    msprof_tx: bool,

    /// Keep only the markers of these domains
    #[arg(long, help_heading = MSMONITOR, value_name = "LIST", value_delimiter = ',', conflicts_with = "no_agent")]
    mstx_domain_include: Vec<String>,

    /// Leave out the markers of these domains, unless the option above is given
    #[arg(long, help_heading = MSMONITOR, value_name = "LIST", value_delimiter = ',', conflicts_with = "no_agent")]
    mstx_domain_exclude: Vec<String>,
}

/// The values of `--activities`.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
#[value(rename_all = "UPPER")]
enum Activity {
    Cpu,
    Npu,
}

/// The values of `--profiler-level`.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
#[value(rename_all = "verbatim")]
enum ProfilerLevel {
    #[value(name = "Level_none")]
    None,
    Level0,
    Level1,
    Level2,
}

fn parse_iterations(text: &str) -> Result<i64, &'static str> {
    let count = text
        .parse()
        .ok()
        .filter(|count| *count == ENDLESS || (1..=u32::MAX.into()).contains(count));
    count.ok_or("expected 1 or more, or -1")
}

/// The vendor's tools write `level1` or `Level1`.
fn parse_level(text: &str) -> Result<u8, String> {
    let level = text.to_lowercase().trim_start_matches("level").parse().ok();
    let level = level.filter(|level| *level <= catalogue::MAX_LEVEL);
    level.ok_or_else(|| format!("expected a level from 0 to {}", catalogue::MAX_LEVEL))
}

impl CaptureArgs {
    /// Checks the flags, and reads the files that they name.
    pub fn options(&self) -> Result<CaptureOptions> {
        if self.iterations > Some(0) && self.duration().is_some() {
            bail!(Usage::new(
                "--iterations cannot be used with a duration",
                "Choose steps or time."
            ));
        }
        let filter = self.filter();
        // Only MSPTI knows a marker's domain, and its time on the device.
        let wants_markers =
            self.msprof_tx || !filter.included_domains.is_empty() || !filter.excluded_domains.is_empty();
        let options = CaptureOptions {
            start_step: self.first_step(),
            iterations: self.iterations(),
            duration: self
                .duration()
                .or((self.iterations == Some(ENDLESS)).then_some(Time::MAX)),
            start_time: self.start_time()?,
            step_marker: self.target.step_marker.clone(),
            timeout: self.timeout,
            level: self.level(),
            symbols: self
                .symbols
                .iter()
                .map(|path| catalogue::load(path))
                .collect::<Result<_>>()?,
            overhead_budget: Some(self.overhead_budget),
            no_agent: self.no_agent || (filter.drops_cann && !wants_markers),
            allow_old_mspti: self.target.allow_old_mspti,
            filter,
            sampled: self.sampling.options()?,
            python: self.python.options(),
            ..CaptureOptions::default()
        };
        self.check_step_marker(&options)?;
        Ok(options)
    }

    fn check_step_marker(&self, options: &CaptureOptions) -> Result<(), Usage> {
        if self.no_agent && options.needs_python() {
            return Err(Usage::new(
                "a Python function is marked through the agent",
                "Leave out --no-agent.",
            ));
        }
        let has_non_python_marker = options.has_probed_marker();
        if options.python.profiler.is_some() && has_non_python_marker {
            return Err(Usage::new(
                "the vendor's profiler starts in the optimizer's step, or in a Python function",
                "Leave out --step-marker, or give it py:FUNCTION.",
            ));
        }
        Ok(())
    }

    fn filter(&self) -> SliceFilter {
        let is_left_out = |activity| !self.activities.is_empty() && !self.activities.contains(&activity);
        let trimmed = |names: &[String]| {
            let names = names.iter().map(|name| name.trim());
            names.filter(|name| !name.is_empty()).map(String::from).collect()
        };
        SliceFilter {
            drops_framework: is_left_out(Activity::Cpu),
            drops_cann: is_left_out(Activity::Npu) || self.profiler_level == Some(ProfilerLevel::None),
            included_domains: trimmed(&self.mstx_domain_include),
            excluded_domains: trimmed(&self.mstx_domain_exclude),
        }
    }

    /// `None` is the next whole step, which is also what `--start-step -1` means.
    fn first_step(&self) -> Option<u64> {
        match self.python.at_step {
            Some(step) => Some(step.into()),
            None => self.start_step?.try_into().ok(),
        }
    }

    /// A window with a first step and no length is one step long.
    fn iterations(&self) -> Option<u64> {
        let has_first_step = self.start_step.is_some() || self.python.at_step.is_some();
        match self.iterations {
            Some(count) => count.try_into().ok(),
            None if has_first_step && self.duration().is_none() => Some(1),
            None => None,
        }
    }

    fn duration(&self) -> Option<Time> {
        let from_milliseconds = self
            .duration_ms
            .map(|milliseconds| Time::from(milliseconds) * MILLISECOND);
        self.duration.or(from_milliseconds)
    }

    fn level(&self) -> u8 {
        let level = match self.profiler_level {
            Some(ProfilerLevel::Level1) => 1,
            Some(ProfilerLevel::Level2) => 2,
            _ => self.level,
        };
        // Level 1 has the probes that link an operator to its kernels.
        if self.python.options().follows_operators() {
            level.max(1)
        } else {
            level
        }
    }

    fn start_time(&self) -> Result<Option<Time>, Usage> {
        let Some(milliseconds @ 1..) = self.profile_start_time else {
            return Ok(None);
        };
        let time = Time::try_from(milliseconds)
            .unwrap_or(Time::MAX)
            .saturating_mul(MILLISECOND);
        let now = Clock::start().now();
        if (now..now + MAX_START_DELAY).contains(&time) {
            return Ok(Some(time));
        }
        let problem = if time < now {
            "has passed"
        } else {
            "is over a year ahead"
        };
        Err(Usage::new(
            format!("--profile-start-time {milliseconds} {problem}"),
            format!(
                "It is in milliseconds since 1970, and now is {}.",
                now / MILLISECOND
            ),
        ))
    }

    /// The version of npu-trace and these flags, as the trace stores them.
    pub fn provenance(&self) -> Provenance {
        let in_seconds = |time: Time| format!("{}s", time as f64 / SECOND as f64);
        let mut flags = RecordedFlags::default();
        flags.value("start-step", self.start_step);
        flags.value("iterations", self.iterations);
        flags.value("duration", self.duration().map(in_seconds));
        flags.value("step-marker", self.target.step_marker.as_ref());
        flags.value("timeout", self.timeout.map(in_seconds));
        flags.value("level", Some(self.level()));
        flags.list("symbols", self.symbols.iter().map(|path| path.display()));
        flags.value(
            "overhead-budget",
            Some(format!("{}%", 100.0 * self.overhead_budget)),
        );
        flags.switch("no-agent", self.no_agent);
        flags.value("profile-start-time", self.profile_start_time);
        flags.list("activities", self.activities.iter().map(value_name));
        flags.value("profiler-level", self.profiler_level.as_ref().map(value_name));
        flags.list("mstx-domain-include", &self.mstx_domain_include);
        flags.list("mstx-domain-exclude", &self.mstx_domain_exclude);
        self.sampling.record(&mut flags);
        self.python.record(&mut flags);
        flags.into_provenance()
    }
}
