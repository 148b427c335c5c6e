//! What a capture is asked to do.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tracer_analysis::model::rl::RlPhase;
use tracer_analysis::model::{ActivityKind, Category, MILLISECOND, Rank, SECOND, Slice, StepData, Time, key};

use crate::sources::agent::Activities;
use crate::sources::sampler::SamplingOptions;
use crate::target::engines::phase_of;

/// A step marker that begins with this names a Python function.
pub const PYTHON_MARKER_PREFIX: &str = "py:";
/// A step marker that begins with this names an engine of the catalogue.
const ENGINE_MARKER_PREFIX: &str = "engine:";
/// How many launches the device may leave unanswered in a job's whole life, before MSPTI is no longer started
/// in it.
const MAX_LOST_LAUNCHES: u64 = 500_000;
/// A monitor gives up earlier, so that someone who has removed the cause can still make a capture.
const MONITOR_MAX_LOST_LAUNCHES: u64 = 30_000;
const MIN_STATUS_INTERVAL: Time = 100 * MILLISECOND;
const MAX_STATUSES_PER_SECOND: Time = 5000;

/// The settings of one rank's capture.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct CaptureOptions {
    /// The first step to record. `None` means the next whole step, or for a timed window, now.
    pub start_step: Option<u64>,
    /// How many steps to record.
    pub iterations: Option<u64>,
    /// How long to record, in place of a number of steps.
    pub duration: Option<Time>,
    /// Nothing is counted or recorded before this time.
    pub start_time: Option<Time>,
    /// What ends a step: a range's name, `LIBRARY:SYMBOL`, `py:FUNCTION` or `engine:NAME`.
    pub step_marker: Option<String>,
    /// How long to wait for the window's steps.
    pub timeout: Option<Time>,
    /// A higher level probes more functions.
    pub level: u8,
    /// The text of each of the user's lists of probes.
    pub symbols: Vec<String>,
    /// The share of a thread's time above which a probe is dropped. `None` keeps all probes.
    pub overhead_budget: Option<f64>,
    /// Nothing may be loaded into the job.
    pub no_agent: bool,
    /// The user accepts that loading the libmspti of CANN 8 cannot be undone.
    pub allow_old_mspti: bool,
    pub filter: SliceFilter,
    pub sampled: SamplingOptions,
    pub python: PythonOptions,
    pub start: StartMode,
    /// The job also trains. Its servers record for as long as its other ranks do.
    pub servers_follow: bool,
    /// How many ranks are captured together.
    pub group_size: usize,
    /// It is set for a monitor's capture, which records only what these kinds need. With no kinds, that is
    /// steps alone.
    pub monitored_kinds: Option<BTreeSet<ActivityKind>>,
}

/// The settings that need the bridge to the job's Python.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct PythonOptions {
    /// [`CaptureOptions::start_step`] is by the job's own count.
    pub counts_by_job: bool,
    /// Record each operator, with the shapes of its inputs.
    pub shapes: bool,
    /// Work out each operator's FLOPs from those shapes.
    pub flops: bool,
    /// Record the calls of torch's modules.
    pub modules: bool,
    /// Record the use of device memory.
    pub memory: bool,
    pub profiler: Option<ProfilerOptions>,
}

/// The settings of torch_npu's own profiler, which then runs in place of MSPTI.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct ProfilerOptions {
    /// The group of AI Core counters to record.
    pub metrics: String,
    pub l2_cache: bool,
    pub op_attr: bool,
    /// Where its folder is moved to. With `None`, as on another host, the folder stays where the job wrote
    /// it.
    pub destination: Option<PathBuf>,
}

impl PythonOptions {
    /// Whether kernels must be linked to the operators that launched them.
    pub fn follows_operators(&self) -> bool {
        self.shapes || self.modules
    }
}

impl CaptureOptions {
    /// How often a capture sends its status. The group gets about as many from a large job as from a middling one.
    pub fn status_interval(&self) -> Time {
        MIN_STATUS_INTERVAL.max(self.group_size as Time * SECOND / MAX_STATUSES_PER_SECOND)
    }

    /// Whether this rank follows the others from the start.
    pub fn is_follower(&self, rank: &Rank) -> bool {
        self.servers_follow && rank.is_server()
    }

    /// The options for one rank. A follower's have nothing that is about the steps of the other ranks.
    pub fn for_rank(&self, rank: &Rank) -> Self {
        let mut options = self.clone();
        if self.is_follower(rank) {
            options.start = StartMode::Following;
            options.step_marker = None;
            options.start_step = None;
            options.python.counts_by_job = false;
        }
        options
    }

    /// Whether the step marker is the function that updates a policy, so that its steps are those of reinforcement
    /// learning.
    pub fn marks_updates(&self) -> bool {
        let name = self
            .marking_function()
            .and_then(|function| function.rsplit(['.', ':']).next());
        name.is_some_and(|name| phase_of(name, None) == Some(RlPhase::Update))
    }

    /// Whether the user has left it to us what a step is. The job's own count and the vendor's profiler go by the
    /// optimizer.
    pub fn may_have_rl_steps(&self) -> bool {
        self.step_marker.is_none() && !self.python.counts_by_job && self.python.profiler.is_none()
    }

    /// The Python function that marks steps.
    pub fn marking_function(&self) -> Option<&str> {
        self.step_marker.as_deref()?.strip_prefix(PYTHON_MARKER_PREFIX)
    }

    /// The inference engine whose steps the user has asked for.
    pub fn marking_engine(&self) -> Option<&str> {
        self.step_marker.as_deref()?.strip_prefix(ENGINE_MARKER_PREFIX)
    }

    /// Whether the user's step marker is a range or a native function.
    pub fn has_probed_marker(&self) -> bool {
        self.step_marker.is_some() && self.marking_function().is_none() && self.marking_engine().is_none()
    }

    /// Whether the capture needs the bridge to the job's Python from its start.
    pub fn needs_python(&self) -> bool {
        let python = &self.python;
        python.counts_by_job
            || python.memory
            || python.profiler.is_some()
            || python.follows_operators()
            || self.marking_function().is_some()
            || self.marking_engine().is_some()
    }

    /// What MSPTI is asked to record, which is no more than will be shown.
    pub fn activities(&self) -> Activities {
        let Some(kinds) = &self.monitored_kinds else {
            let domains = &self.filter.included_domains;
            return Activities {
                device_work: !self.filter.drops_cann,
                markers: true,
                collective_markers: domains.iter().any(|domain| domain == "communication"),
                max_lost_launches: MAX_LOST_LAUNCHES,
            };
        };
        Activities {
            device_work: kinds
                .iter()
                .any(|kind| kind.needs_mspti() && *kind != ActivityKind::Marker),
            markers: kinds.contains(&ActivityKind::Marker) || self.has_probed_marker(),
            collective_markers: false,
            max_lost_launches: MONITOR_MAX_LOST_LAUNCHES,
        }
    }

    /// Whether the user has said where the window starts, or how long it is.
    pub fn has_window(&self) -> bool {
        self.start_step.is_some() || self.iterations.is_some() || self.duration.is_some()
    }
}

/// How a capture comes to its first step.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub enum StartMode {
    /// The job is running, and this rank opens its window without regard to others.
    #[default]
    Alone,
    /// The job is running, and the window opens where the ranks agree.
    Agreed,
    /// The job is running, and this rank records for as long as the others do.
    Following,
    /// The job has made no step yet. If no window is asked for, the whole job is recorded.
    AtJobStart,
    /// The job was to be recorded from its start, but it was already running when we found it.
    AfterJobStart,
}

impl StartMode {
    /// Whether the job was started by `npu-trace run`.
    pub fn is_of_new_job(self) -> bool {
        matches!(self, Self::AtJobStart | Self::AfterJobStart)
    }
}

/// What the user wants left out of the trace.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct SliceFilter {
    /// Leave out the framework's ranges and operators.
    pub drops_framework: bool,
    /// Leave out CANN's calls, and the device's work.
    pub drops_cann: bool,
    /// If there are any, only the markers of these domains are kept.
    pub included_domains: Vec<String>,
    /// The markers of these domains are left out, unless they are also included.
    pub excluded_domains: Vec<String>,
}

impl SliceFilter {
    pub fn apply(&self, mut step: StepData) -> StepData {
        let has_domains = !self.included_domains.is_empty() || !self.excluded_domains.is_empty();
        if self.drops_framework || self.drops_cann || has_domains {
            step.retain(|slice| self.keeps(slice));
        }
        if self.drops_cann {
            step.device = None;
        }
        step
    }

    fn keeps(&self, slice: &Slice) -> bool {
        match slice.category {
            Category::Framework => !self.drops_framework,
            Category::Api | Category::Kernel | Category::Collective => !self.drops_cann,
            Category::Marker => slice
                .text(key::DOMAIN)
                .is_none_or(|domain| self.keeps_domain(domain)),
            _ => true,
        }
    }

    fn keeps_domain(&self, domain: &str) -> bool {
        let is_in = |domains: &[String]| domains.iter().any(|listed| listed == domain);
        if self.included_domains.is_empty() {
            !is_in(&self.excluded_domains)
        } else {
            is_in(&self.included_domains)
        }
    }
}
