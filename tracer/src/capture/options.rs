//! What a capture is asked for.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tracer_analysis::model::{ActivityKind, Category, Slice, StepData, Time, Value, key};

use crate::sources::agent::Activities;
use crate::sources::sampler::SamplingOptions;

/// Limits on the launches that the device may leave unanswered in a job's life. A capture that is left on stops early,
/// so that someone who has removed the cause can still make one.
const MAX_LOST_UNATTENDED: u64 = 30_000;
const MAX_LOST_BY_REQUEST: u64 = 500_000;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct CaptureOptions {
    /// `None` is the next whole step, or for a timed window, now.
    pub start_step: Option<u64>,
    pub iterations: Option<u64>,
    pub duration: Option<Time>,
    /// Nothing is counted or recorded before this time.
    pub start_time: Option<Time>,
    /// A range's name, or `LIBRARY:SYMBOL`.
    pub step_marker: Option<String>,
    pub timeout: Option<Time>,
    pub level: u8,
    /// The text of each of the user's lists of probes.
    pub symbols: Vec<String>,
    /// The share of a thread's time above which a probe is dropped. `None` keeps them all.
    pub overhead_budget: Option<f64>,
    pub no_agent: bool,
    /// The user accepts that loading the libmspti of CANN 8 cannot be undone.
    pub allow_old_mspti: bool,
    pub filter: Filter,
    pub sampled: SamplingOptions,
    pub python: PythonOptions,
    pub start: Start,
    /// Set for a capture that is left on, which records only what these kinds need. With none, that is steps alone.
    pub monitored_kinds: Option<BTreeSet<ActivityKind>>,
}

/// What needs the bridge to the job's Python.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct PythonOptions {
    /// [`CaptureOptions::start_step`] is by the job's own count.
    pub counts_by_job: bool,
    pub shapes: bool,
    pub flops: bool,
    pub modules: bool,
    pub memory: bool,
    pub profiler: Option<Profiler>,
}

/// torch_npu's, in place of MSPTI.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Profiler {
    pub metrics: String,
    pub l2_cache: bool,
    pub op_attr: bool,
    /// Where its folder is moved to. On another host, it stays where the job wrote it.
    pub destination: Option<PathBuf>,
}

impl PythonOptions {
    /// Whether kernels are to be led back to what asked for them.
    pub fn follows_operators(&self) -> bool {
        self.shapes || self.modules
    }
}

impl CaptureOptions {
    /// The Python function that marks steps.
    pub fn marking_function(&self) -> Option<&str> {
        self.step_marker.as_deref()?.strip_prefix("py:")
    }

    pub fn needs_python(&self) -> bool {
        let PythonOptions {
            counts_by_job,
            memory,
            profiler,
            ..
        } = &self.python;
        *counts_by_job
            || *memory
            || profiler.is_some()
            || self.python.follows_operators()
            || self.marking_function().is_some()
    }

    /// No more is asked of MSPTI than will be shown.
    pub fn activities(&self) -> Activities {
        let Some(kinds) = &self.monitored_kinds else {
            return Activities {
                device_work: !self.filter.drops_cann,
                markers: true,
                collective_markers: self
                    .filter
                    .included_domains
                    .iter()
                    .any(|it| it == "communication"),
                most_lost_launches: MAX_LOST_BY_REQUEST,
            };
        };
        let may_be_marked_by_mstx = self.step_marker.is_some() && self.marking_function().is_none();
        Activities {
            device_work: kinds
                .iter()
                .any(|kind| kind.needs_mspti() && *kind != ActivityKind::Marker),
            markers: kinds.contains(&ActivityKind::Marker) || may_be_marked_by_mstx,
            collective_markers: false,
            most_lost_launches: MAX_LOST_UNATTENDED,
        }
    }

    pub fn has_window(&self) -> bool {
        self.start_step.is_some() || self.iterations.is_some() || self.duration.is_some()
    }
}

/// How a capture comes to its first step.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub enum Start {
    /// The job is under way, and this is the only rank.
    #[default]
    Alone,
    /// The window opens where the ranks agree.
    Agreed,
    /// The job has made no step yet. With no window asked for, all of it is recorded.
    AtBirth,
    /// The same was asked for, but the job got going before we came.
    AfterBirth,
}

impl Start {
    pub fn is_of_new_job(self) -> bool {
        matches!(self, Self::AtBirth | Self::AfterBirth)
    }
}

/// What the user wants left out of the trace.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Filter {
    pub drops_framework: bool,
    /// CANN's calls, and the device's work.
    pub drops_cann: bool,
    /// If there are any, only markers of these domains are kept.
    pub included_domains: Vec<String>,
    pub excluded_domains: Vec<String>,
}

impl Filter {
    pub fn apply(&self, mut unit: StepData) -> StepData {
        let has_domains = !(self.included_domains.is_empty() && self.excluded_domains.is_empty());
        if self.drops_framework || self.drops_cann || has_domains {
            unit.retain(|slice| self.keeps(slice));
            unit.device.take_if(|_| self.drops_cann);
        }
        unit
    }

    fn keeps(&self, slice: &Slice) -> bool {
        match (slice.category, slice.arg(key::DOMAIN)) {
            (Category::Framework, _) => !self.drops_framework,
            (Category::Api | Category::Kernel | Category::Collective, _) => !self.drops_cann,
            (Category::Marker, Some(Value::Text(domain))) => {
                let is_in = |list: &[String]| list.iter().any(|name| name == &**domain);
                is_in(&self.included_domains)
                    || (self.included_domains.is_empty() && !is_in(&self.excluded_domains))
            }
            _ => true,
        }
    }
}
