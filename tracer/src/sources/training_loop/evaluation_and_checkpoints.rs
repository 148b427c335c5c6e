//! Recognises evaluation and the saving of checkpoints in samples of the training thread's stack.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use tracer_analysis::model::{Frame, Inferred, Name, Slice, Time, phase};

use crate::sources::stacks::PythonReader;
use crate::sources::stacks::python::PythonFrame;

/// The names of functions that evaluate a model.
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
/// The names of functions that save a checkpoint.
const SAVING: [&str; 7] = [
    "save_checkpoint",
    "_save_checkpoint",
    "save_checkpoint_and_time",
    "save_pretrained",
    "save_model",
    "save_state",
    "save_ckpt",
];
/// The files in which any function with `save` in its name writes a checkpoint.
const SAVING_FILES: [&str; 3] = [
    "/torch/serialization.py",
    "/torch/distributed/checkpoint/state_dict_saver.py",
    "/safetensors/torch.py",
];
/// The installed packages in which those names count. In others, such functions check arguments or compute expressions.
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

/// The phases that have been seen, and what is needed to tell them from training.
#[derive(Default)]
pub struct PhaseTracker {
    /// The oldest first. The last may still grow.
    spans: VecDeque<PhaseSpan>,
    /// The models that have been seen in training mode.
    trained: BTreeSet<u64>,
    unconfirmed: Option<UnconfirmedEvaluation>,
    /// Functions that have a phase's name, but in which the job trains.
    misnamed: BTreeSet<Name>,
    last_backward: Time,
    /// The time between the last two backward passes.
    between_backwards: Time,
}

/// A stretch of time that the job spent in one phase.
struct PhaseSpan {
    name: Name,
    /// The function whose name showed the phase. `None` if it was shown by a model in eval mode.
    function: Option<Name>,
    start: Time,
    end: Time,
    /// A shorter span is no phase. A model is also put in eval mode for a moment, to serve in the training of another.
    min_length: Time,
}

/// The last stretch of time in a model in eval mode that has never been seen training. The model may be frozen, or the
/// samples may have missed its short forward passes.
struct UnconfirmedEvaluation {
    model: u64,
    span: PhaseSpan,
}

impl PhaseSpan {
    /// Whether the span lies in this time by more than the error of sampling: by a quarter of the shorter of the two.
    fn overlaps(&self, start: Time, end: Time) -> bool {
        let overlap = self.end.min(end) - self.start.max(start);
        self.start < end && 4 * overlap >= (self.end - self.start).min(end - start)
    }

    /// The part of the span that lies in this time.
    fn slice_within(&self, start: Time, end: Time) -> Slice {
        Slice {
            inferred: Inferred {
                start: true,
                end: true,
                ..Inferred::default()
            },
            ..phase::slice(self.name.clone(), self.start.max(start), self.end.min(end))
        }
    }
}

/// Whether a frame is in the user's own code, or in an installed package that trains.
fn is_training_code(frame: &Frame) -> bool {
    let Some((_, path)) = frame.file.rsplit_once("-packages/") else {
        return frame.is_user_code();
    };
    let package = path.split('/').next().unwrap_or_default();
    frame.is_user_code() && TRAINING_PACKAGES.iter().any(|name| package.contains(name))
}

fn phase_of(frame: &Frame) -> Option<Name> {
    let is_named = |names: &[&str]| names.contains(&frame.bare_function()) && is_training_code(frame);
    let is_writing =
        frame.function.contains("save") && SAVING_FILES.iter().any(|file| frame.file.ends_with(file));
    if is_named(&EVALUATING) {
        Some(phase::EVALUATION)
    } else if is_named(&SAVING) || is_writing {
        Some(phase::CHECKPOINT)
    } else {
        None
    }
}

impl PhaseTracker {
    /// Adds a sample that stands for a span of time. `calls` are the innermost first.
    pub fn add(&mut self, python: &mut PythonReader, calls: &[PythonFrame], time: Range<Time>) {
        self.confirm_evaluation(python);
        let by_name = calls
            .iter()
            .rev()
            .map(|call| &call.frame)
            .filter(|frame| !self.misnamed.contains(&frame.function))
            .find_map(|frame| Some((phase_of(frame)?, frame.function.clone())));
        if let Some((name, function)) = by_name {
            self.extend_or_start(name, Some(function), time);
        } else if let Some(model) = self.model_in_eval_mode(python, calls) {
            if !self.trained.contains(&model) {
                return self.note_unconfirmed(model, time);
            }
            self.extend_or_start(phase::EVALUATION, None, time);
        } else {
            return;
        }

        let is_in_backward = calls
            .iter()
            .any(|call| call.frame.file.ends_with("/torch/autograd/graph.py"));
        if is_in_backward && let Some(span) = self.spans.pop_back() {
            self.misnamed.extend(span.function);
        }
        self.spans.drain(..self.spans.len().saturating_sub(MAX_KEPT));
    }

    /// The last span grows if it is of the same phase, and no backward pass has started since.
    fn extend_or_start(&mut self, name: Name, function: Option<Name>, time: Range<Time>) {
        if let Some(last) = self.spans.back_mut()
            && last.name == name
            && last.end >= self.last_backward
        {
            last.end = time.end;
            return;
        }
        self.spans.push_back(self.new_span(name, function, time));
    }

    fn new_span(&self, name: Name, function: Option<Name>, time: Range<Time>) -> PhaseSpan {
        let start = self
            .spans
            .back()
            .map_or(time.start, |last| last.end.max(time.start));
        let min_length = if function.is_some() {
            0
        } else {
            self.between_backwards
        };
        PhaseSpan {
            name,
            function,
            start,
            end: time.end,
            min_length,
        }
    }

    fn note_unconfirmed(&mut self, model: u64, time: Range<Time>) {
        match &mut self.unconfirmed {
            Some(last) if last.model == model && last.span.end >= self.last_backward => {
                last.span.end = time.end
            }
            _ => {
                let span = self.new_span(phase::EVALUATION, None, time);
                self.unconfirmed = Some(UnconfirmedEvaluation { model, span });
            }
        }
    }

    /// Accepts the unconfirmed evaluation once its model is in training mode. The model need not be running for that.
    fn confirm_evaluation(&mut self, python: &mut PythonReader) {
        let is_training =
            |last: &mut UnconfirmedEvaluation| python.number_attribute(last.model, "training") == Some(1);
        let Some(UnconfirmedEvaluation { model, mut span }) = self.unconfirmed.take_if(is_training) else {
            return;
        };
        self.note_trained(model);
        // A phase that has been seen since, such as a checkpoint, keeps its time.
        let index = self.spans.partition_point(|other| other.start <= span.start);
        if let Some(next) = self.spans.get(index) {
            span.end = span.end.min(next.start);
        }
        self.spans.insert(index, span);
    }

    fn note_trained(&mut self, model: u64) {
        if self.trained.len() < MAX_KEPT {
            self.trained.insert(model);
        }
    }

    /// The model that is running, if it is in eval mode. Generating text does not count.
    fn model_in_eval_mode(&mut self, python: &mut PythonReader, calls: &[PythonFrame]) -> Option<u64> {
        let outermost = calls.iter().rfind(|call| call.frame.is_module_call())?;
        let model = python.first_argument(outermost)?;
        let is_generating = calls.iter().any(|call| call.frame.bare_function() == "generate");
        match python.number_attribute(model, "training")? {
            0 if !is_generating => Some(model),
            1 => {
                self.note_trained(model);
                None
            }
            _ => None,
        }
    }

    pub fn backward_started(&mut self, time: Time) {
        self.between_backwards = time - self.last_backward;
        self.last_backward = time;
    }

    /// The phases from `start` to `end`, as slices. Earlier ones are forgotten.
    pub fn take(&mut self, start: Time, end: Time) -> Vec<Slice> {
        self.spans.retain(|span| span.end > start);
        self.spans
            .iter()
            .filter(|span| span.overlaps(start, end) && self.is_phase(span))
            .map(|span| span.slice_within(start, end))
            .collect()
    }

    fn is_phase(&self, span: &PhaseSpan) -> bool {
        let is_misnamed = span
            .function
            .as_ref()
            .is_some_and(|function| self.misnamed.contains(function));
        span.end - span.start >= span.min_length && !is_misnamed
    }
}
