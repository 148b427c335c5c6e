//! The options of a capture that need the bridge to the job's Python.

use clap::builder::PossibleValuesParser;
use clap::value_parser;

use super::headings::WINDOW;
use super::provenance::RecordedFlags;
use crate::capture::{ProfilerOptions, PythonOptions};

const HEADING: &str = "Inside the framework; these run Python in the job";
const NO_METRICS: &str = "AiCoreNone";
/// The sets of AI Core counters, as torch_npu spells them.
const METRICS: [&str; 9] = [
    NO_METRICS,
    "PipeUtilization",
    "ArithmeticUtilization",
    "Memory",
    "MemoryL0",
    "MemoryUB",
    "ResourceConflictRatio",
    "L2Cache",
    "MemoryAccess",
];

/// The flags that run Python code inside the job.
#[derive(clap::Args)]
#[group(conflicts_with = "no_agent")]
pub struct PythonArgs {
    /// Start when this many steps have finished by the job's own count, which then labels the steps
    #[arg(long, help_heading = WINDOW, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    #[arg(conflicts_with_all = ["start_step", "step_marker", "profile_start_time"])]
    pub at_step: Option<u32>,

    /// torch's operators, with their inputs' shapes and types, and arrows to their kernels
    #[arg(long, help_heading = HEADING)]
    record_shapes: bool,

    /// The same, with the FLOPs of matrix products, convolutions and attention
    #[arg(long, help_heading = HEADING)]
    with_flops: bool,

    /// Each call of an nn.Module
    #[arg(long, help_heading = HEADING)]
    with_modules: bool,

    /// The allocator's metrics, its largest blocks, and the lines that keep memory
    #[arg(long, help_heading = HEADING)]
    profile_memory: bool,

    /// AI Core counters. This and the next two run torch_npu's profiler in place of MSPTI
    #[arg(long, help_heading = HEADING, value_name = "SET", ignore_case = true, value_parser = PossibleValuesParser::new(METRICS))]
    aic_metrics: Option<String>,

    /// L2 cache counters
    #[arg(long, help_heading = HEADING)]
    l2_cache: bool,

    /// Operators' attributes
    #[arg(long, help_heading = HEADING)]
    op_attr: bool,
}

impl PythonArgs {
    pub fn options(&self) -> PythonOptions {
        PythonOptions {
            counts_by_job: self.at_step.is_some(),
            shapes: self.record_shapes || self.with_flops,
            flops: self.with_flops,
            modules: self.with_modules,
            memory: self.profile_memory,
            profiler: self.profiler(),
        }
    }

    /// The settings of torch_npu's profiler, if a flag needs it.
    fn profiler(&self) -> Option<ProfilerOptions> {
        let typed = self.aic_metrics.as_deref().unwrap_or(NO_METRICS);
        let metrics = METRICS
            .into_iter()
            .find(|name| name.eq_ignore_ascii_case(typed))
            .unwrap_or(NO_METRICS);
        let is_needed = metrics != NO_METRICS || self.l2_cache || self.op_attr;
        is_needed.then(|| ProfilerOptions {
            metrics: metrics.into(),
            l2_cache: self.l2_cache,
            op_attr: self.op_attr,
            destination: None,
        })
    }

    pub fn record(&self, flags: &mut RecordedFlags) {
        flags.value("at-step", self.at_step);
        flags.switch("record-shapes", self.record_shapes);
        flags.switch("with-flops", self.with_flops);
        flags.switch("with-modules", self.with_modules);
        flags.switch("profile-memory", self.profile_memory);
        flags.value("aic-metrics", self.aic_metrics.as_ref());
        flags.switch("l2-cache", self.l2_cache);
        flags.switch("op-attr", self.op_attr);
    }
}
