//! Reads the phase that one process of an RL job is in.

use foldhash::HashMap;
use tracer_analysis::model::rl::RlPhase;
use tracer_analysis::model::{Frame, Name};

use crate::sources::stacks::PythonReader;
use crate::sources::stacks::python::PythonFrame;
use crate::target::engines::phase_of;
use crate::target::{CommandLine, Maps, Process};

const TITLE_PREFIX: &str = "ray::";
/// A controller whose innermost frame is in one of these waits, and runs no code of its own.
const WAITING_FILES: [&str; 3] = ["/ray/", "/selectors.py", "/threading.py"];
const MAX_KNOWN_FUNCTIONS: usize = 1 << 14;

/// What one process was doing at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Reading {
    pub phase: Option<RlPhase>,
    /// The thread that is in the phase, if a stack has shown it.
    pub tid: Option<u32>,
    /// The address of the innermost module of torch that this thread runs.
    pub module: Option<u64>,
}

/// The reader of one process.
pub(super) struct PhaseReader {
    pub process: Process,
    /// Without it, only the title is read.
    python: Option<PythonReader>,
    is_controller: bool,
    /// The method in the title at the last look.
    method: Option<String>,
    /// What the catalogue says of each function and file.
    known: HashMap<(Name, Name), Option<RlPhase>>,
}

/// The phase of a thread, from the phases of its calls, of which the outermost comes first.
///
/// The outermost decides, except that generation may have other phases inside it.
fn phase_of_calls(phases: impl Iterator<Item = RlPhase>) -> Option<RlPhase> {
    let mut phases = phases.skip_while(|phase| *phase == RlPhase::Waiting);
    match phases.next()? {
        RlPhase::Generation => phases
            .find(|phase| *phase != RlPhase::Generation)
            .or(Some(RlPhase::Generation)),
        outermost => Some(outermost),
    }
}

impl PhaseReader {
    pub fn open(process: Process, is_controller: bool) -> Self {
        let python = Maps::read(&process).and_then(|maps| PythonReader::open(&process, &maps));
        Self {
            process,
            python: python.ok(),
            is_controller,
            method: None,
            known: HashMap::default(),
        }
    }

    /// The phases that the methods of the process's actor stand for. It is `None` if they cannot be read.
    pub fn phases_of_actor(&mut self) -> Option<Vec<RlPhase>> {
        let python = self.python.as_mut()?;
        let (_, main_thread) = python.threads().pop()?;
        let calls = python.calls(main_thread)?;
        let main_loop = calls
            .iter()
            .rfind(|call| call.frame.bare_function() == "main_loop")?;
        let worker = python.first_argument(main_loop)?;
        let actors = python.attribute(worker, "actors")?;
        let actor = *python.items(actors).first()?;
        let methods = python.class_attribute_names(actor);
        Some(methods.iter().filter_map(|name| phase_of(name, None)).collect())
    }

    /// Looks at the title, which is `ray::CLASS.METHOD` during a call. Returns whether the method has changed.
    pub fn read_title(&mut self) -> bool {
        let title = CommandLine::read(self.process.pid()).title();
        let method = title
            .strip_prefix(TITLE_PREFIX)
            .and_then(|name| name.trim_end_matches("()").rsplit('.').next());
        let has_changed = method != self.method.as_deref();
        self.method = method.map(Into::into);
        has_changed
    }

    /// Looks at the stacks. Returns `None` if one kept changing while it was read, and no other shows a phase.
    pub fn read(&mut self) -> Option<Reading> {
        let threads = self.python.as_ref().map(PythonReader::threads);
        let mut is_complete = true;
        let mut main_runs_own_code = false;
        // The main thread comes last.
        for (tid, state) in threads.unwrap_or_default() {
            let Some(calls) = self.python.as_mut()?.calls(state) else {
                is_complete = false;
                continue;
            };
            let phases = calls
                .iter()
                .rev()
                .filter_map(|call| self.phase_of_frame(&call.frame));
            if let Some(phase) = phase_of_calls(phases) {
                return Some(Reading {
                    phase: Some(phase),
                    tid: Some(tid),
                    module: self.innermost_module(&calls),
                });
            }
            main_runs_own_code = calls
                .first()
                .is_some_and(|call| !WAITING_FILES.iter().any(|file| call.frame.file.contains(file)));
        }

        let by_title = self.method.as_deref().and_then(|method| phase_of(method, None));
        let is_controlling = self.is_controller && main_runs_own_code;
        is_complete.then(|| Reading {
            phase: by_title.or(is_controlling.then_some(RlPhase::Controller)),
            ..Reading::default()
        })
    }

    fn phase_of_frame(&mut self, frame: &Frame) -> Option<RlPhase> {
        if self.known.len() == MAX_KNOWN_FUNCTIONS {
            self.known.clear();
        }
        *self
            .known
            .entry((frame.function.clone(), frame.file.clone()))
            .or_insert_with(|| phase_of(frame.bare_function(), Some(&frame.file)))
    }

    fn innermost_module(&self, calls: &[PythonFrame]) -> Option<u64> {
        let call = calls.iter().find(|call| call.frame.is_module_call())?;
        self.python.as_ref()?.first_argument(call)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The phase of a stack of `file:function`, with the outermost call first.
    fn phase_at(stack: &[&str]) -> Option<RlPhase> {
        phase_of_calls(stack.iter().filter_map(|call| {
            let (file, function) = call.split_once(':').unwrap();
            phase_of(function, Some(&format!("/site-packages/{file}")))
        }))
    }

    #[test]
    fn generation_in_a_trainer_has_the_weight_transfer_and_the_final_wait_inside_it() {
        let generate = "verl/workers/fsdp_workers.py:generate_sequences";
        let inner_calls = [
            "verl/workers/sharding_manager/fsdp_vllm.py:__enter__",
            "verl/workers/fsdp_workers.py:rollout_mode",
            "verl/workers/rollout/vllm_rollout/vllm_rollout_spmd.py:generate_sequences",
            "torch/autograd/grad_mode.py:__enter__",
            "verl/utils/profiler/performance.py:reduce_timing",
        ];
        use RlPhase::{Generation, Waiting, WeightTransfer};
        assert_eq!(
            inner_calls.map(|inner| phase_at(&[generate, inner])),
            [WeightTransfer, WeightTransfer, Generation, Generation, Waiting].map(Some)
        );
    }

    #[test]
    fn any_other_phase_includes_what_it_calls() {
        let barrier = "torch/distributed/distributed_c10d.py:barrier";
        let stacks: [&[&str]; 4] = [
            &[
                "verl/trainer/ppo/ray_trainer.py:_validate",
                "a.py:generate_sequences",
            ],
            &["a.py:compute_ref_log_prob", "a.py:compute_log_prob"],
            &["a.py:update_actor", barrier],
            &["yaml/schema.py:_validate", barrier],
        ];
        use RlPhase::{Evaluation, Reference, Update};
        assert_eq!(
            stacks.map(phase_at),
            [Some(Evaluation), Some(Reference), Some(Update), None]
        );
    }

    #[test]
    fn only_the_policy_has_a_method_that_updates_it() {
        let methods = [
            "actor_rollout_ref_update_actor",
            "ref_update_actor",
            "critic_train_mini_batch",
            "train_mini_batch",
        ];
        assert_eq!(
            methods.map(|method| phase_of(method, None)),
            [Some(RlPhase::Update), None, Some(RlPhase::CriticUpdate), None]
        );
    }
}
