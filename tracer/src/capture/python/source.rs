//! Starts the parts of the Python bridge that a capture needs, and handles their failures.
//!
//! If a part fails that the window depends on, the capture ends. The failure of any other part becomes a
//! notice, and the capture goes on.

use anyhow::Result;
use serde_json::json;
use tracer_analysis::model::{Diagnostic, Name, Notice, NoticeKind, StepRule, Time};

use super::engine_steps::FollowedEngine;
use super::job_counts::JobCounts;
use super::parts::{BridgePart, PartStates};
use super::slices::PythonSlices;
use crate::capture::channel::EngineStatus;
use crate::capture::context::CaptureContext;
use crate::capture::options::{CaptureOptions, PYTHON_MARKER_PREFIX, PythonOptions};
use crate::capture::process::TracedProcess;
use crate::capture::vendor::VendorProfiler;
use crate::sources::bridge::Bridge;

/// Completes "no ..." in the notice of a failure, unless the part that failed has a better description.
const ANY_PYTHON_DATA: &str = "data from the job's Python";

/// The source of all that a capture gets from code in the job's Python interpreter.
#[derive(Default)]
pub struct PythonSource {
    /// `None` if the bridge was not needed, or has gone.
    pub(super) bridge: Option<Bridge>,
    pub(super) options: PythonOptions,
    /// The user has forbidden loading anything into the job.
    no_agent: bool,
    pub(super) parts: PartStates,
    /// The name of the range around each call of the function that marks steps. It is empty if there is no
    /// such function.
    pub(super) marker_range: Name,
    /// `None` unless the job is an inference engine whose steps can be followed.
    pub(super) engine: Option<FollowedEngine>,
    pub(super) job_counts: JobCounts,
    pub(super) slices: PythonSlices,
    pub vendor_profiler: Option<VendorProfiler>,
    /// Why the window cannot be recorded.
    pub failure: Option<Diagnostic>,
    pub dropped_events: u64,
    pub(super) is_job_exiting: bool,
    /// The notices that the next poll hands over.
    pub(super) notices: Vec<Notice>,
}

/// How far the events from the job's Python have come.
pub struct PythonWatermarks {
    /// For the events that end steps.
    pub steps: Time,
    pub all: Time,
}

/// Starting and stopping.
impl PythonSource {
    /// Connects to the job's Python if the options need it, and starts the parts that the window depends on.
    pub fn connect(
        job: &TracedProcess,
        options: &CaptureOptions,
        engine: Option<FollowedEngine>,
        has_several_optimizers: bool,
    ) -> Result<Self> {
        let mut source = Self {
            options: options.python.clone(),
            no_agent: options.no_agent,
            engine,
            ..Self::default()
        };
        if !options.needs_python() && source.engine.is_none() {
            return Ok(source);
        }
        if let Some(profiler) = &options.python.profiler {
            source.vendor_profiler = Some(VendorProfiler::new(job, profiler)?);
        }
        let is_essential = options.python.counts_by_job
            || options.marking_function().is_some()
            || options.python.profiler.is_some()
            || source.engine.as_ref().is_some_and(|engine| engine.is_essential);
        let connect = if source.engine.is_some() {
            Bridge::connect_to_server
        } else {
            Bridge::connect
        };
        match connect(&job.process, &job.maps) {
            Ok(bridge) => source.bridge = Some(bridge),
            Err(error) if is_essential => return Err(error),
            Err(error) => source.on_bridge_failed(Diagnostic::of(&error)),
        }
        // Our code runs in the job anyway, so there is no need to wait and see whether the optimizers take
        // turns.
        if has_several_optimizers && source.bridge.is_some() {
            source.ask_for_steps(job);
        }
        source.start_essential_parts(job, options, has_several_optimizers);
        Ok(source)
    }

    fn start_essential_parts(
        &mut self,
        job: &TracedProcess,
        options: &CaptureOptions,
        has_several_optimizers: bool,
    ) {
        let function = options.marking_function();
        if options.python.counts_by_job {
            self.start(
                BridgePart::Count,
                json!({ "takes_turns": has_several_optimizers }),
            );
        }
        if let Some(engine) = &self.engine {
            self.start(BridgePart::Engine, engine.settings());
        }
        if let Some(function) = function {
            self.marker_range = format!("{PYTHON_MARKER_PREFIX}{function}").into();
            let settings = json!({
                "function": function,
                "range": self.marker_range,
                "is_probed": job.has_torch(),
            });
            self.start(BridgePart::Marker, settings);
        }
        if let Some(profiler) = &options.python.profiler {
            let settings = json!({
                "metrics": profiler.metrics,
                "l2_cache": profiler.l2_cache,
                "op_attr": profiler.op_attr,
                "level": options.level.max(1),
                "shapes": options.python.shapes,
                "memory": options.python.memory,
                "function": function,
                "engine_functions": self.engine.as_ref().map(|followed| &followed.engine.step.begins),
                "is_kept": profiler.destination.is_none(),
            });
            self.start(BridgePart::Profiler, settings);
        }
    }

    fn start(&mut self, part: BridgePart, settings: serde_json::Value) {
        if let Some(bridge) = &mut self.bridge {
            bridge.start(part.name(), settings);
            self.parts.awaited.insert(part);
        }
    }

    /// Starts the parts that only record.
    pub fn arm(&mut self) {
        if self.options.shapes {
            self.start(BridgePart::Operators, json!({}));
        }
        if self.options.modules {
            self.start(BridgePart::Modules, json!({}));
        }
        if self.options.memory {
            self.start(BridgePart::Memory, json!({}));
        }
    }

    /// Stops the parts that only record. The vendor's profiler is not one of them, as it can stop only at a
    /// step's end.
    pub fn stop(&mut self) {
        let Some(bridge) = &mut self.bridge else { return };
        self.parts.awaited = self
            .parts
            .running
            .iter()
            .copied()
            .filter(|part| part.stops_with_window())
            .collect();
        for part in &self.parts.awaited {
            bridge.stop(part.name());
        }
    }

    /// Asks the Python of a job whose optimizers take turns to report where its steps end.
    pub fn ask_for_steps(&mut self, job: &TracedProcess) {
        if self.no_agent && self.bridge.is_none() {
            self.notices.push(each_turn_is_a_step(
                &"this capture loads no agent into the job".into(),
            ));
            return;
        }
        if self.bridge.is_none() {
            match Bridge::connect(&job.process, &job.maps) {
                Ok(bridge) => self.bridge = Some(bridge),
                Err(error) => self.notices.push(each_turn_is_a_step(&Diagnostic::of(&error))),
            }
        }
        self.start(BridgePart::Turns, json!({ "ranges": StepRule::STEP_END_RANGES }));
    }

    pub(super) fn on_part_failed(&mut self, part: BridgePart, cause: Diagnostic) {
        let was_in_use = self.parts.is_in_use(part);
        self.parts.on_stopped(part);
        match part {
            BridgePart::Count | BridgePart::Marker | BridgePart::Profiler => {
                self.failure.get_or_insert(cause);
            }
            BridgePart::Engine => self.on_engine_lost(cause),
            BridgePart::Turns if was_in_use => self.notices.push(each_turn_is_a_step(&cause)),
            BridgePart::Turns => self.warn_of_missing(ANY_PYTHON_DATA, cause),
            BridgePart::Operators => self.warn_of_missing("operators or shapes", cause),
            BridgePart::Modules => self.warn_of_missing("modules", cause),
            BridgePart::Memory => self.warn_of_missing("memory metrics", cause),
        }
    }

    pub(super) fn on_bridge_failed(&mut self, cause: Diagnostic) {
        let parts = self.parts.take_all();
        let had_turns = parts.contains(&BridgePart::Turns);
        if had_turns {
            self.notices.push(each_turn_is_a_step(&cause));
        }
        let had_engine = self.engine.is_some();
        self.on_engine_lost(cause.clone());
        let had_only_steps = (had_turns || had_engine) && parts.len() <= 1;
        if parts.iter().any(|part| part.is_essential()) {
            self.failure.get_or_insert(cause);
        } else if !had_only_steps {
            self.warn_of_missing(ANY_PYTHON_DATA, cause);
        }
    }

    fn on_engine_lost(&mut self, cause: Diagnostic) {
        match self.engine.take() {
            Some(engine) if engine.is_essential => drop(self.failure.get_or_insert(cause)),
            Some(_) => self.warn_of_missing("steps of the server", cause),
            None => {}
        }
    }

    pub(super) fn warn_of_missing(&mut self, what: &str, cause: Diagnostic) {
        self.notices.push(Notice::warning(
            NoticeKind::NoPythonData,
            cause.prefixed(format!("no {what}")),
        ));
    }
}

/// State.
impl PythonSource {
    /// Whether the job's Python reports where its steps end, or has been asked to.
    pub fn reports_steps(&self) -> bool {
        self.bridge.is_some() && self.parts.is_in_use(BridgePart::Turns)
    }

    pub fn tell_whether_it_reports_steps(&self, context: &mut CaptureContext) {
        let reports_steps = self.reports_steps();
        context
            .assembler
            .change(move |assembler| assembler.set_python_reports_steps(reports_steps));
    }

    /// Whether our code runs in the job's Python.
    pub fn is_connected(&self) -> bool {
        self.bridge.is_some()
    }

    /// What the job's inference engine is doing, if its steps are followed.
    pub fn engine_status(&self, now: Time) -> Option<EngineStatus> {
        self.engine.as_ref().map(|engine| engine.status(now))
    }

    /// Whether a part has not yet confirmed that it has started or stopped.
    pub fn is_awaited(&self) -> bool {
        !self.parts.awaited.is_empty()
    }

    /// Whether kernels must be linked to the operators that launched them.
    pub fn follows_operators(&self) -> bool {
        self.options.follows_operators()
    }

    /// The Python function that marks steps.
    pub fn marking_function(&self) -> Option<&str> {
        self.marker_range.strip_prefix(PYTHON_MARKER_PREFIX)
    }

    /// Whether the vendor's profiler has not yet handed over what it recorded.
    pub fn is_profiling(&self) -> bool {
        self.bridge.is_some()
            && self.failure.is_none()
            && self
                .vendor_profiler
                .as_ref()
                .is_some_and(VendorProfiler::is_running)
    }

    pub fn watermarks(&self, context: &CaptureContext) -> PythonWatermarks {
        let reported_until = self.bridge.as_ref().and_then(|bridge| bridge.until);
        let all = reported_until.map_or(Time::MAX, |time| context.clock.of_wall(time));
        // With torch, the marking function opens a torch range, which does not come through the bridge.
        let ends_steps = !self.marker_range.is_empty() && !context.job.has_torch();
        PythonWatermarks {
            steps: if ends_steps { all } else { Time::MAX },
            all,
        }
    }
}

/// The notice that the job's Python cannot report its steps, because of `cause`.
fn each_turn_is_a_step(cause: &Diagnostic) -> Notice {
    let text = format!(
        "the job's optimizers take turns, and each turn counts as a step: {}",
        cause.text
    );
    Notice::note(NoticeKind::StepsInferred, text).with_advice("Name what ends a step with --step-marker.")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_that_only_records_fails_with_a_notice_that_keeps_the_advice() {
        let mut source = PythonSource::default();
        source.on_part_failed(
            BridgePart::Modules,
            Diagnostic::new("no model was found").with_advice("Try again later."),
        );

        let expected = Diagnostic::new("no modules: no model was found").with_advice("Try again later.");
        assert_eq!(source.notices[0].diagnostic, expected);
        assert_eq!(source.failure, None);
    }

    #[test]
    fn a_lost_bridge_ends_the_capture_if_the_window_depends_on_it() {
        let mut source = PythonSource::default();
        source.parts.on_started(BridgePart::Marker);
        source.on_bridge_failed("the bridge has gone".into());

        assert_eq!(source.failure, Some("the bridge has gone".into()));
        assert_eq!(source.notices, []);
    }
}
