//! The options of a capture, which `attach` and `run` share.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{ValueEnum, value_parser};
use tracer_analysis::model::{MILLISECOND, Provenance, SECOND, Time, Usage};

use super::inside::InsideArgs;
use super::quantities::{parse_share, parse_time};
use super::sampling::SamplingArgs;
use super::selectors::MSMONITOR;
use super::target::TargetArgs;
use crate::capture::{CaptureOptions, Filter};
use crate::os::Clock;
use crate::plan::catalogue;

#[derive(clap::Args)]
pub struct CaptureArgs {
    /// Start when this many steps have ended; -1, the default, is the next whole step
    #[arg(
        long,
        help_heading = "Window",
        value_name = "N",
        allow_negative_numbers = true
    )]
    #[arg(value_parser = value_parser!(i64).range(-1..=u32::MAX.into()))]
    start_step: Option<i64>,

    /// Record this many steps [default: 1]
    #[arg(
        long,
        help_heading = "Window",
        value_name = "N",
        allow_negative_numbers = true
    )]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    iterations: Option<u32>,

    /// Record for a time instead, such as 5s or 500ms; seconds if there is no unit
    #[arg(long, help_heading = "Window", value_name = "TIME", value_parser = parse_time, conflicts_with = "iterations")]
    duration: Option<Time>,

    /// Stop waiting for steps this long after the attach [default: when none has ended for 10m]
    #[arg(long, help_heading = "Window", value_name = "TIME", value_parser = parse_time)]
    timeout: Option<Time>,

    #[command(flatten)]
    pub target: TargetArgs,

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

    /// Load no agent into the job: the host side only
    #[arg(long, help_heading = "Detail", conflicts_with = "allow_old_mspti")]
    no_agent: bool,

    #[command(flatten)]
    sampling: SamplingArgs,

    #[command(flatten)]
    inside: InsideArgs,

    /// --duration, in milliseconds
    #[arg(long, help_heading = MSMONITOR, value_name = "MS", conflicts_with_all = ["iterations", "duration"])]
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

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
#[value(rename_all = "UPPER")]
enum Activity {
    Cpu,
    Npu,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
#[value(rename_all = "verbatim")]
enum ProfilerLevel {
    #[value(name = "Level_none")]
    None,
    Level0,
    Level1,
    Level2,
}

impl CaptureArgs {
    pub fn options(&self) -> Result<CaptureOptions> {
        let lacks = |activity| !self.activities.is_empty() && !self.activities.contains(&activity);
        let names = |list: &[String]| {
            list.iter()
                .map(|name| name.trim().into())
                .filter(|name: &String| !name.is_empty())
                .collect()
        };
        let filter = Filter {
            drops_framework: lacks(Activity::Cpu),
            drops_cann: lacks(Activity::Npu) || self.profiler_level == Some(ProfilerLevel::None),
            included_domains: names(&self.mstx_domain_include),
            excluded_domains: names(&self.mstx_domain_exclude),
        };
        // Only MSPTI knows a marker's domain, and its time on the device.
        let wants_markers =
            self.msprof_tx || !(filter.included_domains.is_empty() && filter.excluded_domains.is_empty());
        let at_step = self.inside.at_step.map(u64::from);
        let options =
            CaptureOptions {
                start_step: at_step.or(self.start_step.and_then(|step| step.try_into().ok())),
                iterations: self.iterations.map(u64::from).or(((self.start_step.is_some()
                    || at_step.is_some())
                    && self.duration().is_none())
                .then_some(1)),
                duration: self.duration(),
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
                sampled: self.sampling.wanted()?,
                python: self.inside.wanted(),
                ..CaptureOptions::default()
            };
        if self.no_agent && options.needs_python() {
            bail!(Usage::new(
                "a Python function is marked through the agent",
                "Leave out --no-agent."
            ));
        } else if options.python.profiler.is_some()
            && options.step_marker.is_some()
            && options.marking_function().is_none()
        {
            let cause = "the vendor's profiler starts in the optimizer's step, or in a Python function";
            bail!(Usage::new(
                cause,
                "Leave out --step-marker, or give it py:FUNCTION."
            ));
        }
        Ok(options)
    }

    fn duration(&self) -> Option<Time> {
        self.duration
            .or(self.duration_ms.map(|ms| Time::from(ms) * MILLISECOND))
    }

    fn level(&self) -> u8 {
        let level = match self.profiler_level {
            Some(ProfilerLevel::Level1) => 1,
            Some(ProfilerLevel::Level2) => 2,
            _ => self.level,
        };
        level.max(self.inside.wanted().follows_operators().into())
    }

    fn start_time(&self) -> Result<Option<Time>, Usage> {
        let Some(ms) = self.profile_start_time.filter(|ms| *ms > 0) else {
            return Ok(None);
        };
        let (time, now) = (
            Time::try_from(ms)
                .unwrap_or(Time::MAX)
                .saturating_mul(MILLISECOND),
            Clock::start().now(),
        );
        if (now..now + 366 * 86_400 * SECOND).contains(&time) {
            return Ok(Some(time));
        }
        let (fault, now) = (
            if time < now {
                "has passed"
            } else {
                "is over a year ahead"
            },
            now / MILLISECOND,
        );
        Err(Usage::new(
            format!("--profile-start-time {ms} {fault}"),
            format!("It is in milliseconds since 1970, and now is {now}."),
        ))
    }

    pub fn provenance(&self) -> Provenance {
        let seconds = |time: Time| format!("{}s", time as f64 / 1e9);
        let list = |items: Vec<String>| (!items.is_empty()).then(|| items.join(", "));
        let options = [
            ("start-step", self.start_step.map(|step| step.to_string())),
            ("iterations", self.iterations.map(|count| count.to_string())),
            ("duration", self.duration().map(seconds)),
            ("step-marker", self.target.step_marker.clone()),
            ("timeout", self.timeout.map(seconds)),
            ("level", Some(self.level().to_string())),
            (
                "symbols",
                list(
                    self.symbols
                        .iter()
                        .map(|path| path.to_string_lossy().into())
                        .collect(),
                ),
            ),
            (
                "overhead-budget",
                Some(format!("{}%", 100.0 * self.overhead_budget)),
            ),
            ("no-agent", self.no_agent.then(|| "true".into())),
            (
                "profile-start-time",
                self.profile_start_time.map(|ms| ms.to_string()),
            ),
            (
                "activities",
                list(
                    self.activities
                        .iter()
                        .map(|it| format!("{it:?}").to_uppercase())
                        .collect(),
                ),
            ),
            (
                "profiler-level",
                self.profiler_level
                    .and_then(|it| Some(it.to_possible_value()?.get_name().into())),
            ),
            ("mstx-domain-include", list(self.mstx_domain_include.clone())),
            ("mstx-domain-exclude", list(self.mstx_domain_exclude.clone())),
        ];
        let options = options
            .into_iter()
            .chain(self.sampling.provenance())
            .chain(self.inside.provenance());
        let options = options
            .filter_map(|(name, value)| Some((name.into(), value?)))
            .collect();
        Provenance {
            tool_version: env!("CARGO_PKG_VERSION").into(),
            options,
        }
    }
}
