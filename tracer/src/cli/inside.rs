//! The options of a capture that need the bridge to the job's Python.

use clap::builder::PossibleValuesParser;
use clap::value_parser;

use crate::capture::{Profiler, PythonOptions};

const HEADING: &str = "Inside the framework; these run Python in the job";
const METRICS: [&str; 9] = [
    "AiCoreNone",
    "PipeUtilization",
    "ArithmeticUtilization",
    "Memory",
    "MemoryL0",
    "MemoryUB",
    "ResourceConflictRatio",
    "L2Cache",
    "MemoryAccess",
];

#[derive(clap::Args)]
#[group(conflicts_with = "no_agent")]
pub struct InsideArgs {
    /// Start when this many steps have finished by the job's own count, which then labels the steps
    #[arg(long, help_heading = "Window", value_name = "N", value_parser = value_parser!(u32).range(1..))]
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

    /// The allocator's figures, and its largest blocks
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

impl InsideArgs {
    pub fn wanted(&self) -> PythonOptions {
        let is_named = |it: &&str| {
            self.aic_metrics
                .as_ref()
                .is_some_and(|name| name.eq_ignore_ascii_case(it))
        };
        let (metrics, l2_cache, op_attr) = (
            METRICS.into_iter().find(is_named).unwrap_or(METRICS[0]),
            self.l2_cache,
            self.op_attr,
        );
        let profiler = Profiler {
            metrics: metrics.into(),
            l2_cache,
            op_attr,
            destination: None,
        };
        PythonOptions {
            counts_by_job: self.at_step.is_some(),
            shapes: self.record_shapes || self.with_flops,
            flops: self.with_flops,
            modules: self.with_modules,
            memory: self.profile_memory,
            profiler: (metrics != METRICS[0] || l2_cache || op_attr).then_some(profiler),
        }
    }

    /// By the option's long name.
    pub fn provenance(&self) -> [(&'static str, Option<String>); 8] {
        let flag = |is_set: bool| is_set.then(|| "true".into());
        [
            ("at-step", self.at_step.map(|it| it.to_string())),
            ("record-shapes", flag(self.record_shapes)),
            ("with-flops", flag(self.with_flops)),
            ("with-modules", flag(self.with_modules)),
            ("profile-memory", flag(self.profile_memory)),
            ("aic-metrics", self.aic_metrics.clone()),
            ("l2-cache", flag(self.l2_cache)),
            ("op-attr", flag(self.op_attr)),
        ]
    }
}
