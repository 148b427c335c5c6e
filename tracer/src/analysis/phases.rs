//! The phases of a step on the host.

use serde::Serialize;

use super::microseconds;
use super::summary::Activity;
use crate::timeline::{Category, Slice, Spans, Time, Unit};

/// All are `None` where the framework's ranges were not recorded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Phases {
    #[serde(rename = "data_loading_us", serialize_with = "microseconds")]
    pub data_loading: Option<Time>,
    #[serde(rename = "backward_us", serialize_with = "microseconds")]
    pub backward: Option<Time>,
    #[serde(rename = "optimizer_us", serialize_with = "microseconds")]
    pub optimizer: Option<Time>,
}

impl Phases {
    pub fn of(unit: &Unit) -> Self {
        // Our enqueues are drawn 1 ns long.
        let is_range = |it: &&Slice| it.category == Category::Framework && it.duration() > 1;
        let ranges: Vec<&Slice> = unit.slices.iter().filter(is_range).collect();
        let time = |is_it: fn(&str) -> bool| {
            let spans: Spans =
                ranges.iter().filter(|it| is_it(&it.name)).map(|it| (it.start, it.end)).collect();
            ranges.first().map(|_| spans.length())
        };
        Self {
            data_loading: time(|name| Activity::of(Category::Framework, name) == Some(Activity::Loading)),
            backward: time(|name| {
                name == "backward" || name.starts_with("autograd::engine::evaluate_function")
            }),
            optimizer: time(|name| name.starts_with("Optimizer.step#")),
        }
    }
}
