//! Evaluation and checkpoints, told from samples of the training thread's stack.

use std::collections::{BTreeSet, VecDeque};

use tracer_analysis::model::{Frame, Inferred, Name, Slice, Time, phase};

use crate::sources::stacks::Python;
use crate::sources::stacks::python::Activation;

const EVALUATING: [&str; 16] = [
    "evaluate",
    "_evaluate",
    "evaluation",
    "evaluation_loop",
    "evaluate_and_print_results",
    "evaluate_model",
    "_run_evaluate",
    "do_eval",
    "run_eval",
    "eval_step",
    "estimate_loss",
    "validate",
    "_validate",
    "validation",
    "validation_step",
    "run_validation",
];
const SAVING: [&str; 7] = [
    "save_checkpoint",
    "_save_checkpoint",
    "save_checkpoint_and_time",
    "save_pretrained",
    "save_model",
    "save_state",
    "save_ckpt",
];
const SAVING_FILES: [&str; 3] = [
    "/torch/serialization.py",
    "/torch/distributed/checkpoint/state_dict_saver.py",
    "/safetensors/torch.py",
];
/// Other packages have functions of these names too, which check arguments or compute expressions.
const TRAINING_PACKAGES: [&str; 10] = [
    "transformers",
    "accelerate",
    "trl",
    "deepspeed",
    "megatron",
    "mindspeed",
    "lightning",
    "torchtitan",
    "verl",
    "llamafactory",
];
const MAX_KEPT: usize = 1024;

#[derive(Default)]
pub struct Phases {
    /// The last may still grow.
    found: VecDeque<Stay>,
    /// The models that have been seen in training mode.
    trained: BTreeSet<u64>,
    /// Functions that have a phase's name, but in which the job trains.
    misnamed: BTreeSet<Name>,
    last_backward: Time,
    between_backwards: Time,
}

struct Stay {
    name: Name,
    function: Option<Name>,
    start: Time,
    end: Time,
    /// A model is also put in eval mode for a moment, to serve in the training of another.
    least: Time,
}

fn phase_of(frame: &Frame) -> Option<Name> {
    let package = frame.file.rsplit_once("-packages/").map(|it| it.1);
    let is_trainers = package.is_none_or(|path| {
        TRAINING_PACKAGES
            .iter()
            .any(|it| path.split('/').next().is_some_and(|top| top.contains(it)))
    });
    let is_named = |names: &[&str]| is_trainers && frame.is_users() && names.contains(&frame.bare_function());
    let is_writing =
        frame.function.contains("save") && SAVING_FILES.iter().any(|it| frame.file.ends_with(it));
    is_named(&EVALUATING)
        .then_some(phase::EVALUATION)
        .or((is_named(&SAVING) || is_writing).then_some(phase::CHECKPOINT))
}

impl Phases {
    /// `calls` are the innermost first, and stand for the time from `start` to `end`.
    pub fn add(&mut self, python: &mut Python, calls: &[Activation], (start, end): (Time, Time)) {
        let mut frames = calls
            .iter()
            .rev()
            .map(|it| &it.frame)
            .filter(|it| !self.misnamed.contains(&it.function));
        let named = frames.find_map(|it| Some((phase_of(it)?, Some(it.function.clone()))));
        let found = named.or_else(|| {
            self.runs_model_in_eval_mode(python, calls)
                .then_some((phase::EVALUATION, None))
        });
        let Some((name, function)) = found else { return };
        let start = start.max(self.found.back().map_or(start, |it| it.end));
        match self.found.back_mut().filter(|it| it.name == name) {
            Some(last) if last.end >= self.last_backward => last.end = end,
            _ => {
                let least = if function.is_some() {
                    0
                } else {
                    self.between_backwards
                };
                self.found.push_back(Stay {
                    name,
                    function,
                    start,
                    end,
                    least,
                });
            }
        }
        if calls
            .iter()
            .any(|it| it.frame.file.ends_with("/torch/autograd/graph.py"))
        {
            self.misnamed
                .extend(self.found.pop_back().and_then(|it| it.function));
        }
        self.found.drain(..self.found.len().saturating_sub(MAX_KEPT));
    }

    /// A model that has been training is evaluated. Generating text is something else.
    fn runs_model_in_eval_mode(&mut self, python: &mut Python, calls: &[Activation]) -> bool {
        let is_call = |it: &&Activation| {
            it.frame.bare_function() == "_call_impl" && it.frame.file.ends_with("/torch/nn/modules/module.py")
        };
        let Some(model) = calls
            .iter()
            .rfind(is_call)
            .and_then(|it| python.first_argument(it))
        else {
            return false;
        };
        match python
            .attribute(model, "training")
            .and_then(|it| python.number(it))
        {
            Some(1) if self.trained.len() < MAX_KEPT => _ = self.trained.insert(model),
            Some(0) => {
                return self.trained.contains(&model)
                    && calls.iter().all(|it| it.frame.bare_function() != "generate");
            }
            _ => {}
        }
        false
    }

    pub fn backward_started(&mut self, time: Time) {
        self.between_backwards = time - std::mem::replace(&mut self.last_backward, time);
    }

    pub fn take(&mut self, start: Time, end: Time) -> Vec<Slice> {
        self.found.retain(|it| it.end > start);
        let slice = |it: &Stay| Slice {
            inferred: Inferred {
                start: true,
                end: true,
                ..Inferred::default()
            },
            ..phase::slice(it.name.clone(), it.start.max(start), it.end.min(end))
        };
        // What only just reaches into a step is the error of sampling.
        let is_in = |it: &&Stay| {
            it.start < end
                && 4 * (it.end.min(end) - it.start.max(start)) >= (it.end - it.start).min(end - start)
        };
        let is_phase = |it: &&Stay| {
            it.end - it.start >= it.least && it.function.as_ref().is_none_or(|it| !self.misnamed.contains(it))
        };
        self.found
            .iter()
            .filter(is_in)
            .filter(is_phase)
            .map(slice)
            .collect()
    }
}
