//! What kind of program a rank runs, as far as its capture shows. Advice names only what such a program has.

use super::host_activity::is_graph_launch;
use super::summary::{RankSummary, SliceTotals};
use crate::model::Time;

/// The prefixes of torch's operators and ranges.
const TORCH_RANGES: [&str; 6] = [
    "aten::",
    "c10d::",
    "npu::",
    "autograd::",
    "Optimizer.step#",
    "enumerate(DataLoader)",
];
/// The scopes in the names of MindSpore's kernels.
const MINDSPORE_SCOPES: [&str; 2] = ["Default/", "Gradients/"];
/// The autograd functions of Megatron's layers.
const MEGATRON_RANGES: [&str; 3] = [
    "LinearWithGradAccumulationAndAsyncCommunication",
    "_VocabParallelCrossEntropy",
    "_ReduceFromModelParallelRegion",
];
/// A kernel or an operator with one of these in its name belongs to a backward pass or to an optimizer.
const TRAINING_WORDS: [&str; 9] = [
    "Grad", "wgrad", "dgrad", "Backward", "backward", "Backprop", "Adam", "adam", "Momentum",
];

/// The kind of program that a rank runs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Workload {
    /// It is `None` for a program in C++ or Ascend C, and for a capture that does not show the framework.
    pub framework: Option<Framework>,
    pub is_gpu: bool,
    /// A backward pass or an optimizer was seen.
    pub trains: bool,
    /// The program launches whole graphs.
    pub uses_graphs: bool,
    pub uses_megatron: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Framework {
    Torch,
    MindSpore,
}

impl Workload {
    pub fn of(RankSummary { rank, summary }: &RankSummary) -> Self {
        let has_mindspore_kernels = has_name_with(&summary.by_symbol, &MINDSPORE_SCOPES);
        let framework = if has_mindspore_kernels || rank.versions.contains_key("mindspore") {
            Some(Framework::MindSpore)
        } else if rank.versions.contains_key("torch") || has_name_with(&summary.by_operator, &TORCH_RANGES) {
            Some(Framework::Torch)
        } else {
            None
        };
        let is_positive = |time: Option<Time>| time.is_some_and(|time| time > 0);
        let has_training_phases = summary
            .steps
            .iter()
            .any(|step| is_positive(step.phases.backward) || is_positive(step.phases.optimizer));
        Self {
            framework,
            is_gpu: rank.is_gpu(),
            trains: has_training_phases
                || has_name_with(&summary.by_kernel, &TRAINING_WORDS)
                || has_name_with(&summary.by_operator, &TRAINING_WORDS),
            uses_graphs: summary.by_call.iter().any(|(name, _)| is_graph_launch(name)),
            uses_megatron: has_name_with(&summary.by_operator, &MEGATRON_RANGES),
        }
    }

    pub fn is_torch(self) -> bool {
        self.framework == Some(Framework::Torch)
    }

    /// Whether the settings of torch_npu apply.
    pub fn is_torch_npu(self) -> bool {
        self.is_torch() && !self.is_gpu
    }
}

fn has_name_with(totals: &SliceTotals, words: &[&str]) -> bool {
    totals
        .iter()
        .any(|(name, _)| words.iter().any(|word| name.contains(word)))
}
