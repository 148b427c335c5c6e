//! Decides, before the job is touched, what to probe, what ends a step, and which window to record.
//!
//! The plan follows the options as far as the job's libraries allow. Where it must do with less, it has a
//! notice. It is an error only if there is nothing to trace, or if the user's step marker cannot be used.

use std::hash::{BuildHasher, RandomState};

use anyhow::{Error, Result, bail};
use log::info;
use tracer_analysis::model::event::ProbeRole;
use tracer_analysis::model::{Diagnostic, Notice, NoticeKind, SECOND, StepRule, Time};

use super::assemble::{WindowLength, WindowSpec};
use super::engine;
use super::options::{CaptureOptions, StartMode};
use super::process::TracedProcess;
use crate::plan::{Plan, StepMarker, catalogue};
use crate::sources::probes::{BPF_ADVICE, return_probes_are_safe};
use crate::target::engines::Engine;
use crate::target::{Maps, Scope, discovery};

/// The length of the window, for a job in which no steps can be found.
const FALLBACK_DURATION: Time = 5 * SECOND;
/// The length of a server's default window. One of its steps would say little.
const SERVER_DURATION: Time = 5 * SECOND;
/// How many trainers a piece of advice names.
const MAX_NAMED_TRAINERS: usize = 8;

/// What a capture of one process will do.
pub struct CapturePlan {
    pub probes: Plan,
    pub step_rule: StepRule,
    /// The inference engine whose steps are followed.
    pub engine: Option<&'static Engine>,
    pub window: WindowSpec,
    /// What the capture will lack.
    pub notices: Vec<Notice>,
}

impl CapturePlan {
    pub fn new(job: &TracedProcess, options: &CaptureOptions) -> Result<Self> {
        let found_engine = engine::find(job, options)?;
        let engine = found_engine.filter(|_| !options.no_agent);
        let marker = match found_engine {
            Some(_) => StepMarker::Range(StepRule::ENGINE_RANGE_PREFIX.into()),
            None => parse_step_marker(options.step_marker.as_deref(), &job.maps),
        };
        // A return probe hides its caller from a native stack.
        let may_probe_returns =
            return_probes_are_safe(&job.process.status()?) && !options.sampled.native_frames;
        let user_probes = catalogue::parse_user_files(&options.symbols)?;
        let mut probes = Plan::new(user_probes, options.level, marker.clone(), may_probe_returns)?;
        probes.resolve(&job.maps)?;
        info!(
            "{} functions of the catalogue found; return probes allowed: {may_probe_returns}",
            probes.probes.len()
        );

        // A job that is starting may still load the libraries that it lacks.
        let is_job_starting = options.start == StartMode::AtJobStart;
        let step_rule = match found_engine {
            Some(_) => StepRule::Engine(format!("{:x}", RandomState::new().hash_one(()))),
            None => choose_step_rule(job, &marker, &probes, is_job_starting)?,
        };
        let is_marked_in_python = options.marking_function().is_some();
        if probes.probes.is_empty() && !options.sampled.is_any() && !is_marked_in_python {
            bail!(nothing_to_trace(job));
        }

        let mut notices = missing_probe_notices(job, &marker, &probes);
        let finds_steps = probes.finds_steps() || is_job_starting || is_marked_in_python;
        let window = match found_engine {
            Some(_) => choose_server_window(options, &mut notices),
            None => choose_window(options, finds_steps, &mut notices),
        };
        Ok(Self {
            probes,
            step_rule,
            engine,
            window,
            notices,
        })
    }

    /// Changes the plan for a host on which BPF cannot be used. It fails if the capture is then impossible.
    pub(super) fn do_without_probes(
        &mut self,
        job: &TracedProcess,
        options: &CaptureOptions,
        bpf_error: &Error,
    ) -> Result<()> {
        let cause = format!("BPF cannot be used here ({})", bpf_error.root_cause());
        if options.no_agent {
            let text = format!(
                "{cause}, and without the agent (--no-agent, or --activities CPU) there is no other source"
            );
            bail!(Diagnostic::new(text).with_advice(BPF_ADVICE));
        }
        if self.step_rule == StepRule::Function {
            let text = format!("{cause}, so a function cannot mark steps");
            let advice = format!("Name a range, or use --duration. {BPF_ADVICE}");
            bail!(Diagnostic::new(text).with_advice(advice));
        }
        if !job.has_torch() && options.marking_function().is_none() {
            self.window = choose_window(options, false, &mut Vec::new());
        }
        let text = format!(
            "{cause}, so host calls are missing: \
             synchronisations, copies, collectives' calls and sequence numbers"
        );
        let advice = format!("Steps and the device's work come from the agent. {BPF_ADVICE}");
        self.notices
            .push(Notice::warning(NoticeKind::NoProbes, text).with_advice(advice));
        Ok(())
    }
}

fn has_role(plan: &Plan, role: ProbeRole) -> bool {
    plan.probes.iter().any(|probe| probe.role == role)
}

/// Names of ranges contain colons too, as in `aten::mm`. So `A:B` is a function only if `A` is, or looks
/// like, a file.
fn parse_step_marker(text: Option<&str>, maps: &Maps) -> StepMarker {
    let Some(text) = text else {
        return StepMarker::Optimizer;
    };
    if let Some((library, symbol)) = text.split_once(':') {
        let is_symbol = !symbol.is_empty() && !symbol.starts_with(':');
        let is_library = library != "py" && (library.contains(".so") || maps.find(library).is_some());
        if is_symbol && is_library {
            return StepMarker::Function {
                library: library.into(),
                symbol: symbol.into(),
            };
        }
    }
    StepMarker::Range(text.into())
}

fn choose_step_rule(
    job: &TracedProcess,
    marker: &StepMarker,
    plan: &Plan,
    is_job_starting: bool,
) -> Result<StepRule> {
    match marker {
        StepMarker::Function { library, symbol } => {
            let may_be_loaded_later = is_job_starting && job.maps.find(library).is_none();
            if !may_be_loaded_later
                && let Some(reason) = plan.why_not_probed(std::slice::from_ref(library), symbol)
            {
                let text = format!("cannot use the step marker {reason}");
                let advice = "Give the file's name, and the symbol as `nm` prints it.";
                bail!(Diagnostic::new(text).with_advice(advice));
            }
            Ok(StepRule::Function)
        }
        StepMarker::Range(name) => Ok(StepRule::Range(name.clone())),
        StepMarker::Optimizer => {
            let sees_backward_passes = [ProbeRole::Backward, ProbeRole::Gradient, ProbeRole::Graph]
                .into_iter()
                .any(|role| has_role(plan, role));
            if sees_backward_passes || (is_job_starting && !job.has_torch()) {
                Ok(StepRule::Optimizer)
            } else {
                Ok(StepRule::Range(StepRule::OPTIMIZER_RANGE.into()))
            }
        }
    }
}

/// Says what the capture will lack because some functions cannot be probed.
fn missing_probe_notices(job: &TracedProcess, marker: &StepMarker, plan: &Plan) -> Vec<Notice> {
    let has = |role| has_role(plan, role);
    let mut notices = Vec::new();
    for reason in plan.missing_user_symbols() {
        notices.push(Notice::warning(
            NoticeKind::SymbolMissing,
            format!("no probe on {reason}"),
        ));
    }
    if has(ProbeRole::RangeOpen) && !has(ProbeRole::RangeClose) {
        let text = "libtorch_cpu.so is stripped, so ranges have no ends, \
            and a step ends where its marker begins";
        notices.push(Notice::warning(NoticeKind::NoRangeEnds, text));
    }
    if *marker == StepMarker::Optimizer && has(ProbeRole::RangeOpen) && !has(ProbeRole::Backward) {
        let text = "backward passes cannot be probed in this torch, \
            so each optimizer of a chain counts as a step";
        notices.push(Notice::note(NoticeKind::NoBackward, text));
    }
    let has_torch_npu = job.maps.find("libtorch_npu.so").is_some();
    if has_torch_npu && !has(ProbeRole::Sequence) && !has(ProbeRole::SequenceAndEnqueue) {
        let text = "this torch_npu does not show its collectives' sequence numbers";
        let advice = "2.1.0.post17, 2.5.1.post1 and all releases from 2.6 on do.";
        notices.push(Notice::note(NoticeKind::NoSequenceNumbers, text).with_advice(advice));
    }
    notices
}

/// The window that the options ask for. If that needs steps and none can be found, a timed window takes its
/// place.
fn choose_window(options: &CaptureOptions, finds_steps: bool, notices: &mut Vec<Notice>) -> WindowSpec {
    if options.start == StartMode::Following || (options.start.is_of_new_job() && !options.has_window()) {
        return WindowSpec::OPEN_ENDED;
    }
    // Step 0 is under way at the attach, so step 1 is the first that can be recorded whole.
    let can_open_at_once = options.duration.is_some() || options.start == StartMode::AtJobStart;
    let first_step = options.start_step.unwrap_or(if can_open_at_once { 0 } else { 1 });
    let length = match options.duration {
        Some(duration) => WindowLength::Time(duration),
        None => WindowLength::Steps(options.iterations.unwrap_or(1)),
    };
    let requested = WindowSpec { first_step, length };
    if finds_steps || requested.is_by_time() {
        return requested;
    }

    let duration = options.duration.unwrap_or(FALLBACK_DURATION);
    let text = format!(
        "the job shows no steps, as it uses neither PyTorch nor MindSpore: recording {} s instead",
        duration as f64 / SECOND as f64
    );
    let advice =
        "Name a function that is called once a step with --step-marker LIBRARY:SYMBOL, or use --duration.";
    let asked_for_steps =
        options.start_step.is_some() || options.iterations.is_some() || options.step_marker.is_some();
    notices.push(Notice {
        incomplete: asked_for_steps,
        ..Notice::note(NoticeKind::NoSteps, text).with_advice(advice)
    });
    WindowSpec {
        first_step: 0,
        length: WindowLength::Time(duration),
    }
}

/// A server's steps are found by code in its Python. Without the agent, only a timed window is possible.
fn choose_server_window(options: &CaptureOptions, notices: &mut Vec<Notice>) -> WindowSpec {
    if options.no_agent {
        let text = "a server's steps are found by the agent, which this capture does not load";
        notices.push(Notice {
            incomplete: options.start_step.is_some() || options.iterations.is_some(),
            ..Notice::note(NoticeKind::NoSteps, text)
                .with_advice("Leave out --no-agent, and record the device.")
        });
    }
    if options.start == StartMode::Following || (options.has_window() && !options.no_agent) {
        return choose_window(options, true, notices);
    }
    WindowSpec {
        first_step: 0,
        length: WindowLength::Time(options.duration.unwrap_or(SERVER_DURATION)),
    }
}

fn nothing_to_trace(job: &TracedProcess) -> Diagnostic {
    let pid = job.process.pid();
    let status = job.process.status();
    let name = status.as_ref().map_or("?", |status| status.name());
    let text = format!(
        "nothing to trace in pid {pid} ({name}): \
         neither it nor a child has loaded CANN (libascendcl.so) or PyTorch"
    );
    let no_trainers = "No other process here uses CANN. \
        If the job is still starting, try again once it has imported torch.";
    Diagnostic::new(text).with_advice(advice_naming_trainers().unwrap_or_else(|| no_trainers.into()))
}

/// Advice that names the trainers on this host, if there are any.
pub fn advice_naming_trainers() -> Option<String> {
    let trainers = discovery::find(&Scope::Host).ok()?;
    let first_pid = trainers.first()?.rank.pid;
    let named: Vec<String> = trainers
        .iter()
        .take(MAX_NAMED_TRAINERS)
        .map(|trainer| format!("{} ({})", trainer.rank.pid, trainer.command))
        .collect();
    let more = if trainers.len() > named.len() {
        " and more"
    } else {
        ""
    };
    Some(format!(
        "On this host, these use CANN: {}{more}.\n\
         Try: npu-trace attach --pid {first_pid}, or see them all with: npu-trace list",
        named.join(", ")
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn by_default_the_window_is_the_next_whole_step() {
        let window = choose_window(&CaptureOptions::default(), true, &mut Vec::new());
        assert_eq!(
            window,
            WindowSpec {
                first_step: 1,
                length: WindowLength::Steps(1)
            }
        );
    }

    #[test]
    fn a_job_without_steps_gets_a_timed_window_and_is_incomplete_if_steps_were_asked_for() {
        let options = CaptureOptions {
            iterations: Some(3),
            ..CaptureOptions::default()
        };
        let mut notices = Vec::new();

        let window = choose_window(&options, false, &mut notices);

        assert_eq!(window.length, WindowLength::Time(FALLBACK_DURATION));
        assert_eq!(notices[0].kind, NoticeKind::NoSteps);
        assert!(notices[0].incomplete);
    }
}
