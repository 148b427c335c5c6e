//! The phases of a step on the host.

use serde::Serialize;

use super::microseconds;
use super::summary::Activity;
use crate::model::{Category, Slice, Spans, StepData, Time, phase};

/// The first three are `None` where the framework's ranges were not recorded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Phases {
    #[serde(rename = "data_loading_us", serialize_with = "microseconds")]
    pub data_loading: Option<Time>,
    #[serde(rename = "backward_us", serialize_with = "microseconds")]
    pub backward: Option<Time>,
    #[serde(rename = "optimizer_us", serialize_with = "microseconds")]
    pub optimizer: Option<Time>,
    /// These two are `None` in a step that has none. The others leave out what happens in them.
    #[serde(
        rename = "evaluation_us",
        serialize_with = "microseconds",
        skip_serializing_if = "Option::is_none"
    )]
    pub evaluation: Option<Time>,
    #[serde(
        rename = "checkpoint_us",
        serialize_with = "microseconds",
        skip_serializing_if = "Option::is_none"
    )]
    pub checkpoint: Option<Time>,
}

impl Phases {
    pub fn of(unit: &StepData) -> Self {
        // Our enqueues are drawn 1 ns long.
        let is_range = |it: &&Slice| it.category == Category::Framework && it.duration() > 1;
        let ranges: Vec<&Slice> = unit.slices.iter().filter(is_range).collect();
        let interludes = phase::interludes(unit);
        let length = |name| Some(phase::spans(unit, &[name]).length()).filter(|it| *it > 0);
        let time = |is_it: fn(&str) -> bool| {
            let spans: Spans = ranges
                .iter()
                .filter(|it| is_it(&it.name))
                .map(|it| (it.start, it.end))
                .collect();
            ranges.first().map(|_| spans.without(&interludes).length())
        };
        Self {
            data_loading: time(|name| Activity::of(Category::Framework, name) == Some(Activity::Loading)),
            backward: time(|name| {
                name == "backward" || name.starts_with("autograd::engine::evaluate_function")
            }),
            optimizer: time(|name| name.starts_with("Optimizer.step#")),
            evaluation: length(phase::EVALUATION),
            checkpoint: length(phase::CHECKPOINT),
        }
    }

    pub fn has_interlude(&self) -> bool {
        self.evaluation.or(self.checkpoint).is_some()
    }
}
