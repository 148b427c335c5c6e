//! The process to trace, examined without touching it, and the plan for it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Error, Result, bail, ensure};
use log::info;
use tracer_analysis::model::event::Role;
use tracer_analysis::model::{Diagnose, Diagnostic, Notice, NoticeKind, Rank, SECOND, StepRule, Time};

use super::assemble::{WindowLength, WindowSpec};
use super::{CaptureOptions, Start};
use crate::plan::{Plan, StepMarker, catalogue};
use crate::sources::probes::{BPF_REMEDY, return_probes_are_safe};
use crate::target::cann::{self, Install, Mspti};
use crate::target::{Environment, Maps, Process, Scope, Trainer, discovery, identity};

/// The window of a job in which no steps can be found.
const FALLBACK_DURATION: Time = 5 * SECOND;

pub const OLD_MSPTI_COST: &str = "on CANN 8, loading libmspti cannot be undone: until the job restarts, \
    torch_npu.profiler and msprof would lack its host-side records. Training is not affected";

pub struct TracedProcess {
    pub process: Process,
    pub maps: Maps,
    pub environment: Environment,
    pub install: Option<Install>,
    pub rank: Rank,
    /// Tied to the address space that it was opened on, so it tells of an `exec` too.
    memory: File,
    /// The size of its libraries' code, as the kernel last gave it.
    code_size: String,
}

impl TracedProcess {
    pub fn examine(process: Process) -> Result<Self> {
        let memory = process.memory().diagnose(|| {
            Diagnostic::new(format!("may not look into process {}", process.pid()))
                .with_advice("In a container, npu-trace needs CAP_SYS_PTRACE")
        })?;
        let maps = Maps::read(&process)?;
        let environment = Environment::read(&process, &maps);
        let install = Install::find(&process, &maps);
        let rank = identity::identify(&process, &maps, &environment, install.as_ref());
        Ok(Self {
            process,
            maps,
            environment,
            install,
            rank,
            memory,
            code_size: String::new(),
        })
    }

    /// The process that was found, under the names by which it was.
    pub fn of(trainer: &Trainer) -> Result<Self> {
        let process = Process::open(trainer.rank.pid)?;
        ensure!(
            process.start_time() == trainer.start_time,
            "process {} has exited",
            trainer.rank.pid
        );
        Ok(Self {
            rank: trainer.rank.clone(),
            ..Self::examine(process)?
        })
    }

    /// Whether it has mapped or unmapped code since the last call.
    pub fn has_loaded_code(&mut self) -> bool {
        let size = self
            .process
            .status()
            .ok()
            .and_then(|status| status.field("VmLib").map(String::from));
        size.is_some_and(|size| std::mem::replace(&mut self.code_size, size) != self.code_size)
    }

    pub fn refresh_maps(&mut self) -> Result<()> {
        Maps::read(&self.process).map(|maps| self.maps = maps)
    }

    /// Whether it has exited, or replaced itself with another program.
    pub fn has_ended(&self) -> bool {
        // A live address space answers a read of nothing mapped with an error, and a dead one with no bytes.
        matches!(self.memory.read_at(&mut [0], 0), Ok(0))
    }

    /// The libmspti to drive, or why there is none.
    pub fn usable_mspti(&self, allow_old: bool) -> Result<Mspti, Notice> {
        let install = self.install.as_ref().ok_or_else(cann::not_loaded)?;
        let mspti = install.mspti(&self.process, &self.maps, &self.environment)?;
        if mspti.is_old_generation && !mspti.is_loaded && !allow_old {
            return Err(cann::unusable(
                OLD_MSPTI_COST,
                "Add --allow-old-mspti to accept that, or --no-agent to do without.",
            ));
        }
        Ok(mspti)
    }

    /// Whether only the user's consent stands between this job and its device's data.
    pub fn needs_consent(&self) -> bool {
        self.install.is_some()
            && self
                .usable_mspti(true)
                .is_ok_and(|mspti| mspti.is_old_generation && !mspti.is_loaded)
    }

    pub fn plan(&self, options: &CaptureOptions) -> Result<(Plan, StepRule, WindowSpec, Vec<Notice>)> {
        let marker = self.step_marker(options.step_marker.as_deref());
        // A return probe hides its caller from a native stack.
        let may_probe_returns =
            return_probes_are_safe(&self.process.status()?) && !options.sampled.native_frames;
        let mut plan = Plan::new(
            catalogue::users(&options.symbols)?,
            options.level,
            marker.clone(),
            may_probe_returns,
        )?;
        plan.resolve(&self.maps)?;
        info!(
            "{} functions of the catalogue found; return probes allowed: {may_probe_returns}",
            plan.probes.len()
        );

        let has = |role| plan.probes.iter().any(|probe| probe.role == role);
        // What a new job has not loaded yet, it may still load.
        let is_early = options.start == Start::AtBirth;
        let rule = match &marker {
            StepMarker::Function { library, .. } if is_early && self.maps.find(library).is_none() => {
                StepRule::Function
            }
            StepMarker::Function { library, symbol } => {
                if let Some(reason) = plan.why_not(std::slice::from_ref(library), symbol) {
                    bail!(
                        Diagnostic::new(format!("cannot use the step marker {reason}"))
                            .with_advice("Give the file's name, and the symbol as `nm` prints it.")
                    );
                }
                StepRule::Function
            }
            StepMarker::Range(name) => StepRule::Range(name.clone()),
            StepMarker::Optimizer
                if has(Role::Backward)
                    || has(Role::Gradient)
                    || has(Role::Graph)
                    || (is_early && !self.has_torch()) =>
            {
                StepRule::Optimizer
            }
            StepMarker::Optimizer => StepRule::Range(StepRule::OPTIMIZER_RANGE.into()),
        };
        let is_marked_in_python = options.marking_function().is_some();
        if plan.probes.is_empty() && !options.sampled.is_any() && !is_marked_in_python {
            bail!(self.nothing_to_trace());
        }

        let missed = |reason| Notice::warning(NoticeKind::SymbolMissing, format!("no probe on {reason}"));
        let mut notices: Vec<Notice> = plan.users_misses().into_iter().map(missed).collect();
        if has(Role::RangeOpen) && !has(Role::RangeClose) {
            let text = "libtorch_cpu.so is stripped, so ranges have no ends, and a step ends where its marker begins";
            notices.push(Notice::warning(NoticeKind::NoRangeEnds, text));
        }
        if marker == StepMarker::Optimizer && has(Role::RangeOpen) && !has(Role::Backward) {
            let text = "backward passes cannot be probed in this torch, so each optimizer of a chain counts as a step";
            notices.push(Notice::note(NoticeKind::NoBackward, text));
        }
        if self.maps.find("libtorch_npu.so").is_some()
            && !has(Role::Sequence)
            && !has(Role::SequenceAndEnqueue)
        {
            notices.push(
                Notice::note(
                    NoticeKind::NoSequenceNumbers,
                    "this torch_npu does not show its collectives' sequence numbers",
                )
                .with_advice("2.1.0.post17, 2.5.1.post1 and all releases from 2.6 on do."),
            );
        }
        let extent = window(
            options,
            plan.finds_steps() || is_early || is_marked_in_python,
            &mut notices,
        );
        Ok((plan, rule, extent, notices))
    }

    pub fn has_torch(&self) -> bool {
        self.rank.versions.contains_key("torch")
    }

    /// What a capture lacks where BPF cannot be used for `reason`, or why there can be none.
    pub(super) fn do_without_probes(
        &self,
        reason: &Error,
        options: &CaptureOptions,
        rule: &StepRule,
        extent: &mut WindowSpec,
    ) -> Result<Notice> {
        let cause = format!("BPF cannot be used here ({})", reason.root_cause());
        ensure!(
            !options.no_agent,
            Diagnostic::new(format!("{cause}, and --no-agent leaves no other source"))
                .with_advice(BPF_REMEDY)
        );
        ensure!(
            *rule != StepRule::Function,
            Diagnostic::new(format!("{cause}, so a function cannot mark steps"))
                .with_advice(format!("Name a range, or use --duration. {BPF_REMEDY}"))
        );
        if !self.has_torch() && options.marking_function().is_none() {
            *extent = window(options, false, &mut Vec::new());
        }
        let text = format!(
            "{cause}, so host calls are missing: synchronisations, copies, collectives' calls and sequence numbers"
        );
        Ok(Notice::warning(NoticeKind::NoProbes, text).with_advice(format!(
            "Steps and the device's work come from the agent. {BPF_REMEDY}"
        )))
    }

    /// Range names contain colons too, as in `aten::mm`, so `A:B` is a function only if `A` is or looks like a file.
    fn step_marker(&self, text: Option<&str>) -> StepMarker {
        let Some(text) = text else {
            return StepMarker::Optimizer;
        };
        match text
            .split_once(':')
            .filter(|(_, symbol)| !symbol.is_empty() && !symbol.starts_with(':'))
        {
            Some((library, symbol))
                if library != "py" && (library.contains(".so") || self.maps.find(library).is_some()) =>
            {
                StepMarker::Function {
                    library: library.into(),
                    symbol: symbol.into(),
                }
            }
            _ => StepMarker::Range(text.into()),
        }
    }

    fn nothing_to_trace(&self) -> String {
        let (pid, status) = (self.process.pid(), self.process.status());
        let name = status.as_ref().map_or("?", |status| status.name());
        let advice = point_to_trainers().unwrap_or_else(|| {
            "No other process here uses CANN. If the job is still starting, try again once it has imported torch.".into()
        });
        format!(
            "nothing to trace in pid {pid} ({name}): neither it nor a child has loaded CANN (libascendcl.so) or PyTorch\n{advice}"
        )
    }
}

/// Advice that names the host's trainers, if it has any.
pub fn point_to_trainers() -> Option<String> {
    let trainers = discovery::find(&Scope::Host).ok()?;
    let named: Vec<String> = trainers
        .iter()
        .take(8)
        .map(|it| format!("{} ({})", it.rank.pid, it.command))
        .collect();
    let more = if trainers.len() > named.len() {
        " and more"
    } else {
        ""
    };
    Some(format!(
        "On this host, these use CANN: {}{more}.\nTry: npu-trace attach --pid {}, or see them all with: npu-trace list",
        named.join(", "),
        trainers.first()?.rank.pid
    ))
}

fn window(options: &CaptureOptions, finds_steps: bool, notices: &mut Vec<Notice>) -> WindowSpec {
    if options.start.is_of_new_job() && !options.has_window() {
        return WindowSpec {
            first_step: 0,
            length: WindowLength::WHOLE_JOB,
        };
    }
    let first_step = options
        .start_step
        .unwrap_or((options.duration.is_none() && options.start != Start::AtBirth).into());
    let length = options.duration.map_or(
        WindowLength::Steps(options.iterations.unwrap_or(1)),
        WindowLength::Time,
    );
    if finds_steps || (first_step == 0 && options.duration.is_some()) {
        return WindowSpec { first_step, length };
    }
    let duration = options.duration.unwrap_or(FALLBACK_DURATION);
    let text = format!(
        "the job shows no steps, as it uses neither PyTorch nor MindSpore: recording {} s instead",
        duration as f64 / 1e9
    );
    let incomplete =
        options.start_step.is_some() || options.iterations.is_some() || options.step_marker.is_some();
    let advice =
        "Name a function that is called once a step with --step-marker LIBRARY:SYMBOL, or use --duration.";
    notices.push(Notice {
        incomplete,
        ..Notice::note(NoticeKind::NoSteps, text).with_advice(advice)
    });
    WindowSpec {
        first_step: 0,
        length: WindowLength::Time(duration),
    }
}
