//! The statistics of a server's steps: by kind, by size, by phase and by replica.

use std::collections::BTreeMap;

use serde::Serialize;
use strum::IntoEnumIterator;

use super::replica::Replica;
use crate::analysis::microseconds::microseconds;
use crate::analysis::statistics::{percentile, saturating_sum, share};
use crate::analysis::summary::EngineStep;
use crate::model::Time;
use crate::model::serving::{BatchClass, BatchKind, EnginePhase};

/// Some steps of one kind. There is at least one.
#[derive(Clone, Debug, Serialize)]
pub struct StepGroup {
    /// What their batches need.
    pub kind: BatchKind,
    /// How many they are.
    pub steps: usize,
    /// Their time together.
    #[serde(rename = "total_us", serialize_with = "microseconds")]
    pub total: Time,
    /// The median time of one.
    #[serde(rename = "median_us", serialize_with = "microseconds")]
    pub median: Time,
    /// The 99th percentile of that time.
    #[serde(rename = "p99_us", serialize_with = "microseconds")]
    pub p99: Time,
    /// The fewest requests in one.
    pub min_requests: Option<u32>,
    /// The most requests in one.
    pub max_requests: Option<u32>,
    /// The mean number of requests in one.
    pub mean_requests: Option<f64>,
    /// The mean number of tokens in one.
    pub mean_tokens: Option<f64>,
    /// How many of them replayed a graph.
    pub graph_steps: Option<usize>,
}

/// One phase of the mean step.
#[derive(Clone, Debug, Serialize)]
pub struct PhaseRow {
    /// Which phase it is.
    pub phase: EnginePhase,
    /// The host's time in it.
    #[serde(rename = "host_us", serialize_with = "microseconds")]
    pub on_host: Time,
    /// The time in it for which the device waits for launches.
    #[serde(rename = "device_idle_us", serialize_with = "microseconds")]
    pub device_idle: Option<Time>,
}

/// The load of one replica.
#[derive(Clone, Debug, Serialize)]
pub struct ReplicaLoad {
    /// Its ranks.
    pub ranks: Vec<u32>,
    /// The rank whose steps stand for the replica's.
    #[serde(skip)]
    pub leader: u32,
    /// The number of its steps.
    pub steps: usize,
    /// How many of them are dummy batches.
    pub dummy_steps: usize,
    /// The number of requests that it runs at a time, as a mean over the whole capture.
    pub mean_requests: Option<f64>,
    /// The number of tokens in all its steps.
    pub tokens: Option<u64>,
    /// The share of the capture in which it waits for work.
    pub waiting_share: f64,
}

/// Steps that should take about the same time: their batches are alike, and all or none of them replay a graph.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct StepClass {
    batch: BatchClass,
    is_eager: bool,
}

impl StepClass {
    pub fn of(step: &EngineStep) -> Self {
        Self {
            batch: step.batch.class(),
            is_eager: step.replays_graph == Some(false),
        }
    }
}

fn mean(values: impl Iterator<Item = u32>) -> Option<f64> {
    let (count, sum) = values.fold((0_u64, 0_u64), |(count, sum), value| {
        (count + 1, sum + u64::from(value))
    });
    (count > 0).then(|| sum as f64 / count as f64)
}

impl StepGroup {
    /// Returns `None` if there are no steps.
    pub(super) fn of(steps: &[&EngineStep]) -> Option<Self> {
        let mut durations: Vec<Time> = steps.iter().map(|step| step.duration).collect();
        durations.sort_unstable();
        let requests = || steps.iter().filter_map(|step| step.batch.requests);
        let replays = || steps.iter().filter_map(|step| step.replays_graph);
        Some(Self {
            kind: steps.first()?.batch.kind,
            steps: steps.len(),
            median: percentile(&durations, 50)?,
            p99: percentile(&durations, 99)?,
            total: saturating_sum(durations),
            min_requests: requests().min(),
            max_requests: requests().max(),
            mean_requests: mean(requests()),
            mean_tokens: mean(steps.iter().filter_map(|step| step.batch.tokens)),
            graph_steps: replays()
                .next()
                .map(|_| replays().filter(|replays| *replays).count()),
        })
    }
}

/// Groups steps by a key, in the order of the keys.
pub(super) fn grouped<'a, Key: Ord>(
    steps: &[&'a EngineStep],
    key_of: impl Fn(&EngineStep) -> Key,
) -> BTreeMap<Key, Vec<&'a EngineStep>> {
    let mut groups: BTreeMap<Key, Vec<&EngineStep>> = BTreeMap::new();
    for step in steps {
        groups.entry(key_of(step)).or_default().push(step);
    }
    groups
}

pub(super) fn by_kind(steps: &[&EngineStep]) -> Vec<StepGroup> {
    let groups = grouped(steps, |step| step.batch.kind);
    groups.values().filter_map(|steps| StepGroup::of(steps)).collect()
}

pub(super) fn by_size(steps: &[&EngineStep]) -> Vec<StepGroup> {
    let groups = grouped(steps, StepClass::of);
    groups.values().filter_map(|steps| StepGroup::of(steps)).collect()
}

/// The phases of the mean of these steps, or nothing if there are none.
pub(super) fn phases(steps: &[&EngineStep]) -> Vec<PhaseRow> {
    let mean_time = |times: Vec<Time>| saturating_sum(times.iter().copied()).checked_div(times.len() as Time);
    let row = |phase: EnginePhase| {
        let index = phase as usize;
        Some(PhaseRow {
            phase,
            on_host: mean_time(steps.iter().map(|step| step.on_host[index]).collect())?,
            device_idle: mean_time(
                steps
                    .iter()
                    .filter_map(|step| Some(step.device_idle?[index]))
                    .collect(),
            ),
        })
    };
    EnginePhase::iter().filter_map(row).collect()
}

impl ReplicaLoad {
    pub(super) fn of(replica: Replica) -> Self {
        let engine = &replica.leader().summary.engine;
        let steps = || engine.steps.iter();
        let request_time: Option<f64> = steps()
            .map(|step| Some(f64::from(step.batch.requests?) * step.duration as f64))
            .sum();
        Self {
            ranks: replica.rank_numbers(),
            leader: replica.leader().rank.rank,
            steps: engine.steps.len(),
            dummy_steps: replica.steps_of_kind(BatchKind::Dummy).count(),
            mean_requests: request_time.map(|time| time.abs() / engine.recorded.max(1) as f64),
            tokens: steps().map(|step| step.batch.tokens.map(u64::from)).sum(),
            waiting_share: share(engine.waiting, engine.recorded),
        }
    }
}
