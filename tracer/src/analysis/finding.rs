//! What a report says: the findings, and its answer to which rank is slow.

use serde::Serialize;

use super::microseconds;
use crate::timeline::{Numbers, Time};

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Finding {
    /// A stable word for programs, such as `slow_rank`.
    pub kind: &'static str,
    /// The one that it costs most, whose figures these are.
    pub rank: Option<u32>,
    /// All that show it.
    pub ranks: Vec<u32>,
    /// Only a slow rank has one.
    pub cause: Option<Cause>,
    /// In a typical step, or with no steps, in the whole capture. `None` if it cannot be told.
    #[serde(rename = "cost_us", serialize_with = "microseconds")]
    pub cost: Option<Time>,
    /// The cost over that step's time.
    pub share: Option<f64>,
    pub text: String,
    pub evidence: String,
    pub advice: String,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Device,
    Host,
    DataLoading,
    GarbageCollection,
    Link,
    UnevenWork,
    Copies,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Verdict {
    /// `slow_rank`, `nobody`, `host_bound` or `not_enough_data`.
    pub kind: &'static str,
    pub text: String,
}

impl Finding {
    pub(super) fn new(
        kind: &'static str,
        cost: impl Into<Option<Time>>,
        text: String,
        evidence: String,
        advice: &str,
    ) -> Self {
        Self { kind, cost: cost.into(), text, evidence, advice: advice.into(), ..Self::default() }
    }

    pub fn numbers(&self) -> Numbers {
        self.ranks.iter().map(|rank| u64::from(*rank)).collect()
    }

    /// Takes in the same finding on other ranks, and keeps the figures of the dearest.
    pub(super) fn merged(findings: impl IntoIterator<Item = Self>) -> Option<Self> {
        findings.into_iter().reduce(|mut all, mut next| {
            all.ranks.append(&mut next.ranks);
            if next.cost > all.cost { Self { ranks: all.ranks, ..next } } else { all }
        })
    }
}
