//! The phases of a step on the host.

use borsh::{BorshDeserialize, BorshSerialize};
use serde::Serialize;

use super::host_activity::{HostActivity, is_framework_range};
use super::microseconds::microseconds;
use crate::model::{Category, Slice, Spans, StepData, Time, phase};

/// How long the host was in each phase of one step.
///
/// The first three leave out the time in evaluation and checkpoints. They are `None` if the framework's ranges were not
/// recorded, and 0 in a step that has no such phase.
#[derive(BorshDeserialize, BorshSerialize, Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Phases {
    /// The time in the data loader.
    #[serde(rename = "data_loading_us", serialize_with = "microseconds")]
    pub data_loading: Option<Time>,
    /// The time in backward passes.
    #[serde(rename = "backward_us", serialize_with = "microseconds")]
    pub backward: Option<Time>,
    /// The time in the optimizer.
    #[serde(rename = "optimizer_us", serialize_with = "microseconds")]
    pub optimizer: Option<Time>,
    /// The time in evaluation, if the step has any.
    #[serde(
        rename = "evaluation_us",
        serialize_with = "microseconds",
        skip_serializing_if = "Option::is_none"
    )]
    pub evaluation: Option<Time>,
    /// The time in saving checkpoints, if the step has any.
    #[serde(
        rename = "checkpoint_us",
        serialize_with = "microseconds",
        skip_serializing_if = "Option::is_none"
    )]
    pub checkpoint: Option<Time>,
}

impl Phases {
    pub(super) fn of(step: &StepData) -> Self {
        let ranges: Vec<&Slice> = step
            .slices
            .iter()
            .filter(|slice| is_framework_range(slice))
            .collect();
        let excluded = phase::evaluation_and_checkpoints(step);
        let time_in_ranges = |is_wanted: fn(&str) -> bool| {
            let wanted = ranges.iter().filter(|range| is_wanted(&range.name));
            let spans: Spans = wanted.map(|range| range.span()).collect();
            (!ranges.is_empty()).then(|| spans.without(&excluded).length())
        };
        let time_in_phase = |name| Some(phase::spans(step, &[name]).length()).filter(|&time| time > 0);
        Self {
            data_loading: time_in_ranges(is_data_loading),
            backward: time_in_ranges(is_backward),
            optimizer: time_in_ranges(|name| name.starts_with("Optimizer.step#")),
            evaluation: time_in_phase(phase::EVALUATION),
            checkpoint: time_in_phase(phase::CHECKPOINT),
        }
    }

    /// Whether the step evaluates the model or saves a checkpoint.
    pub(super) fn evaluates_or_saves(&self) -> bool {
        self.evaluation.is_some() || self.checkpoint.is_some()
    }
}

fn is_data_loading(range: &str) -> bool {
    HostActivity::of(Category::Framework, range) == Some(HostActivity::DataLoading)
}

/// Whether a range of this name is a backward pass, or a part of one.
pub(crate) fn is_backward(range: &str) -> bool {
    range == "backward" || range.starts_with("autograd::engine::evaluate_function")
}
