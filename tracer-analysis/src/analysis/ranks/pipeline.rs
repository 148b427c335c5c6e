//! A pipeline's bubble, and what its stages do over the time of one step.

use std::collections::BTreeMap;

use serde::Serialize;

use super::stage_work::Stage;
use crate::align::CollectiveKind;
use crate::analysis::microseconds::microseconds;
use crate::analysis::replay::{Activity, Durations, Replay};
use crate::analysis::statistics::share;
use crate::model::Time;

/// A wait that is shorter than this fraction of the step is drawn as part of the work around it.
const STEP_PARTS_PER_VISIBLE_WAIT: Time = 100;
/// Bars are merged so that none is shorter than this fraction of the step.
const STEP_PARTS_PER_BAR: Time = 500;

/// What the replay shows of a job's pipeline.
#[derive(Clone, Debug, Serialize)]
pub struct Pipeline {
    /// The number of stages, unless the capture may lack some.
    pub stage_count: Option<u32>,
    /// The captured stages.
    pub stages: Vec<PipelineStage>,
    /// The share of the step in which the mean rank waits for other stages.
    pub bubble: f64,
    /// The same share in the ideal step, which is what the schedule itself costs.
    pub ideal_bubble: f64,
    /// One step of one rank of each stage, as it was measured, and as it would be in the ideal job.
    #[serde(skip)]
    pub pictures: [Vec<StageRow>; 2],
}

/// One stage of a pipeline.
#[derive(Clone, Debug, Serialize)]
pub struct PipelineStage {
    /// Its number. It is not known if the capture lacks ranks and names no stages.
    pub stage: Option<u32>,
    /// Its captured ranks.
    pub ranks: Vec<u32>,
    /// How long its mean rank computes in a step.
    #[serde(rename = "computing_us", serialize_with = "microseconds")]
    pub computing: Time,
    /// How long its mean rank waits for other stages in a step.
    #[serde(rename = "bubble_us", serialize_with = "microseconds")]
    pub bubble: Time,
}

/// What one rank does in one step. It waits for other stages between the bars.
#[derive(Clone, Debug, Default)]
pub struct StageRow {
    /// The rank's number.
    pub rank: u32,
    /// In order of time, which counts from the first work of any stage.
    pub bars: Vec<Bar>,
}

/// A pass, or a collective within the stage.
#[derive(Clone, Copy, Debug)]
pub struct Bar {
    /// When it begins.
    pub start: Time,
    /// When it ends.
    pub end: Time,
    /// It is a collective, and not the rank's own work.
    pub is_communication: bool,
}

/// What one rank sends to another in a mean step. A batch counts in both directions.
#[derive(Clone, Debug)]
pub struct PairTransfers {
    /// The index of the sending rank.
    pub from: usize,
    /// The index of the receiving rank.
    pub to: usize,
    /// The total size, if that of each transfer is known.
    pub bytes: Option<i64>,
    /// The total time, without waiting.
    pub time: Time,
}

/// One replay of a pipeline.
struct Run {
    /// For each lane, the time for which it waits for other stages in the mean step.
    waits: Vec<Time>,
    bubble: f64,
    rows: Vec<StageRow>,
}

impl Pipeline {
    /// Returns `None` unless the capture has several stages.
    pub(super) fn of(replay: &Replay, stages: &[Stage], ideal: &Durations) -> Option<Self> {
        if stages.len() < 2 {
            return None;
        }
        let shown = shown_lanes(replay, stages);
        let measured = Run::of(replay, &replay.durations, &shown);
        let ideal = Run::of(replay, ideal, &shown);
        let describe = |stage: &Stage| PipelineStage {
            stage: replay.stages.are_numbered.then_some(stage.number),
            ranks: stage.lanes.iter().map(|&lane| replay.rank_number(lane)).collect(),
            computing: replay.per_step(stage.work.computing),
            bubble: replay.per_step(
                stage
                    .lanes
                    .iter()
                    .map(|&lane| measured.waits[lane] / stage.lanes.len() as Time)
                    .sum(),
            ),
        };
        Some(Self {
            stage_count: replay
                .membership
                .larger_world_size
                .is_none()
                .then_some(stages.len() as u32),
            stages: stages.iter().map(describe).collect(),
            bubble: measured.bubble,
            ideal_bubble: ideal.bubble,
            pictures: [measured.rows, ideal.rows],
        })
    }
}

/// One lane of each stage. They are of the pipeline that has the busiest lane, as far as that is captured.
fn shown_lanes(replay: &Replay, stages: &[Stage]) -> Vec<usize> {
    let steps = replay.all_steps();
    let busiest_place = |stage: &Stage| {
        let works = stage
            .lanes
            .iter()
            .map(|&lane| replay.mean_own_work(&replay.durations, lane, &steps).total());
        works.zip(0..).max()
    };
    let (_, place): (Time, usize) = stages.iter().filter_map(busiest_place).max().unwrap_or_default();
    stages
        .iter()
        .map(|stage| *stage.lanes.get(place).unwrap_or(&stage.lanes[0]))
        .collect()
}

impl Run {
    fn of(replay: &Replay, durations: &Durations, shown: &[usize]) -> Self {
        let step_count = replay.steps.len() as Time;
        let shown_step = replay.steps.len() / 2;
        let mut waits = vec![0; replay.ranks.len()];
        let mut bars: BTreeMap<usize, BarBuilder> =
            shown.iter().map(|&lane| (lane, BarBuilder::default())).collect();
        let totals = replay.run(durations, |step, lane, activity, (start, end)| {
            let mut crosses_stages = false;
            if let Activity::Wait { call, met } = activity {
                let call = replay.steps[step].call(call);
                crosses_stages = call.crosses_stages;
                // All of a transfer whose peer was not captured counts as waiting.
                let waited_until = if call.is_matched {
                    met.clamp(start, end)
                } else {
                    end
                };
                waits[lane] += if crosses_stages {
                    (waited_until - start) / step_count
                } else {
                    0
                };
            }
            if let Some(builder) = bars.get_mut(&lane).filter(|_| step == shown_step) {
                builder.add(activity, crosses_stages, (start, end), replay.check.measured);
            }
        });

        let origin = bars
            .values()
            .filter_map(|builder| Some(builder.bars.first()?.start))
            .min()
            .unwrap_or(0);
        let row = |&lane: &usize| StageRow {
            rank: replay.rank_number(lane),
            bars: bars[&lane]
                .bars
                .iter()
                .map(|bar| Bar {
                    start: bar.start - origin,
                    end: bar.end - origin,
                    ..*bar
                })
                .collect(),
        };
        let mean = |times: &[Time]| times.iter().map(|time| time / times.len() as Time).sum::<Time>();
        Self {
            bubble: share(mean(&waits), mean(&totals) / step_count),
            rows: shown.iter().map(row).collect(),
            waits,
        }
    }
}

/// Joins what a lane does between two waits for other stages.
#[derive(Default)]
struct BarBuilder {
    bars: Vec<Bar>,
    is_open: bool,
}

impl BarBuilder {
    fn add(&mut self, activity: Activity, crosses_stages: bool, (start, end): (Time, Time), step_time: Time) {
        if crosses_stages {
            self.is_open = false;
            return;
        }
        let is_short = |start: Time, end: Time| (end - start) * STEP_PARTS_PER_BAR < step_time;
        let is_communication = matches!(activity, Activity::Wait { .. })
            && (end - start) * STEP_PARTS_PER_VISIBLE_WAIT > step_time;
        match self.bars.last_mut() {
            Some(last) if self.is_open && last.is_communication == is_communication => last.end = end,
            Some(last) if is_short(last.start, start) => {
                *last = Bar {
                    start: last.start,
                    end,
                    is_communication,
                }
            }
            _ => self.bars.push(Bar {
                start,
                end,
                is_communication,
            }),
        }
        self.is_open = true;
    }
}

/// The matched sends, receives and batches between each two ranks.
pub(super) fn pair_transfers(replay: &Replay) -> Vec<PairTransfers> {
    let mut by_pair: BTreeMap<(usize, usize), (Option<f64>, f64)> = BTreeMap::new();
    for (graph, durations) in replay.steps.iter().zip(&replay.durations) {
        for meeting in &graph.meetings {
            let is_sender = |&&id: &&u32| {
                matches!(
                    graph.call(id).what.kind,
                    CollectiveKind::Send | CollectiveKind::Batch
                )
            };
            // Each batch that has several peers is the first call of a meeting of its own.
            let is_own_meeting = meeting.released_count == 1
                && graph.call(meeting.calls[0]).what.kind == CollectiveKind::Batch;
            let senders = if is_own_meeting {
                &meeting.calls[..1]
            } else {
                &meeting.calls[..]
            };
            if meeting.calls.len() > 3 {
                continue;
            }
            for &sender in senders.iter().filter(is_sender) {
                let call = graph.call(sender);
                for &receiver in meeting.calls.iter().filter(|&&id| id != sender) {
                    let pair = (call.lane(), graph.call(receiver).lane());
                    let (bytes, time) = by_pair.entry(pair).or_insert((Some(0.0), 0.0));
                    *bytes = bytes.zip(call.what.bytes).map(|(sum, bytes)| sum + bytes as f64);
                    *time += durations.transfer[sender as usize] as f64;
                }
            }
        }
    }
    let per_step = |sum: f64| replay.per_step((sum / replay.steps.len() as f64) as Time);
    let pairs = by_pair
        .into_iter()
        .map(|((from, to), (bytes, time))| PairTransfers {
            from: replay.rank_indices[from],
            to: replay.rank_indices[to],
            bytes: bytes.map(per_step),
            time: per_step(time),
        });
    pairs.collect()
}
