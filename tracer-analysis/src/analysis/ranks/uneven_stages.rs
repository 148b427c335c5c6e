//! Finds the stages of a pipeline that take longer than the others. No rank of such a stage is slow among its peers.

use super::cause::find_cause_of_idle_time;
use super::layers::layers_to_move;
use super::slow_rank::SlowRanks;
use super::stage_work::{Stage, add_idle_time, make_even, mean_of};
use crate::analysis::finding::{Cause, Finding, FindingKind};
use crate::analysis::replay::{OwnWork, Replay};
use crate::analysis::statistics::{median, scaled, share};
use crate::model::language::{phrase, tr};
use crate::model::quantity::percent;
use crate::model::{RangeSet, Time};

/// A stage is heavy only if it takes this much longer than the mean stage.
const MIN_EXCESS_SHARE: f64 = 0.03;

/// The finding for the stages that hold the pipeline up.
pub(super) fn find_slow_stages(replay: &Replay, stages: &[Stage]) -> Option<Finding> {
    let by_computing = heavy_stages(stages, |work| work.computing);
    let by_own_work = heavy_stages(stages, OwnWork::total);
    more_work(replay, stages, &by_computing, &by_own_work)
        .or_else(|| slow_hosts(replay, stages, &by_own_work))
}

/// The finding for the `heavy` stages, which compute longest. `busiest` are those with the most own work.
fn more_work(replay: &Replay, stages: &[Stage], heavy: &[&Stage], busiest: &[&Stage]) -> Option<Finding> {
    let most_computing = heavy.iter().map(|stage| stage.work.computing).max()?;
    let are_busiest = lanes_of(heavy) == lanes_of(busiest);
    if are_busiest && is_mostly_idle(replay, stages, heavy) {
        return None;
    }
    let saving_if_even = |also_idle| {
        let mut durations = replay.durations.clone();
        make_even(replay, &mut durations, stages, also_idle);
        replay.saving(&durations)
    };
    // In a host-bound job, more layers show as more idle time, and the hosts' work moves with them.
    let saving = saving_if_even(false).max(if are_busiest { saving_if_even(true) } else { 0 });
    // With few micro-batches, the lighter stages' longer passes take back much of what the heavy one saves.
    let excess = most_computing - mean_of(stages, |work| work.computing);
    let is_costly = replay.is_costly(saving) || (replay.is_costly(2 * saving) && replay.is_costly(excess));
    is_costly.then(|| uneven_stages(replay, stages, heavy, saving))
}

/// The stages that are above the mean by at least half as much as the heaviest.
fn heavy_stages(stages: &[Stage], time_of: fn(OwnWork) -> Time) -> Vec<&Stage> {
    let mean = mean_of(stages, time_of);
    let excess = |stage: &Stage| time_of(stage.work) - mean;
    let worst = stages.iter().map(excess).max().unwrap_or(0);
    let min_excess = (worst / 2).max(scaled(mean, MIN_EXCESS_SHARE));
    stages.iter().filter(|stage| excess(stage) > min_excess).collect()
}

fn lanes_of(stages: &[&Stage]) -> Vec<usize> {
    stages
        .iter()
        .flat_map(|stage| stage.lanes.iter().copied())
        .collect()
}

fn other_stages<'a>(stages: &'a [Stage], heavy: &[&Stage]) -> Vec<&'a Stage> {
    stages
        .iter()
        .filter(|stage| heavy.iter().all(|heavy| heavy.number != stage.number))
        .collect()
}

/// Whether the heavy stages' extra time is idle time that their extra kernels do not explain.
fn is_mostly_idle(replay: &Replay, stages: &[Stage], heavy: &[&Stage]) -> bool {
    let others = other_stages(stages, heavy);
    let usual =
        |value_of: &dyn Fn(&Stage) -> Time| median(others.iter().map(|stage| value_of(stage))).unwrap_or(0);
    let kernel_count = |stage: &Stage| replay.steps[0].lanes[stage.lanes[0]].kernel_count as Time;
    heavy.iter().all(|stage| {
        let explained_idle = scaled(
            usual(&|stage| stage.work.idle),
            share(kernel_count(stage), usual(&kernel_count)),
        );
        let extra = stage.work.total() - usual(&|stage| stage.work.total());
        2 * (stage.work.idle - explained_idle) > extra
            && share(kernel_count(stage), usual(&kernel_count)) < 1.2
    })
}

fn uneven_stages(replay: &Replay, stages: &[Stage], heavy: &[&Stage], saving: Time) -> Finding {
    let lanes = lanes_of(heavy);
    let numbers: RangeSet = heavy.iter().map(|stage| u64::from(stage.number)).collect();
    let (name, verb) = match (replay.stages.are_numbered, heavy.len()) {
        (true, count) => (
            format!("{} ({})", numbers.labelled("stage"), replay.rank_list(&lanes)),
            if count == 1 { "has" } else { "have" },
        ),
        (false, _) => (
            tr!("the stage of {rank_list}", rank_list = replay.rank_list(&lanes)),
            "has",
        ),
    };
    let text = tr!(
        "{name} {verb} more work than the pipeline's other stages",
        name,
        verb
    );

    let heaviest = heavy
        .iter()
        .max_by_key(|stage| stage.work.computing)
        .unwrap_or(&heavy[0]);
    let others = other_stages(stages, heavy);
    let times = || others.iter().map(|stage| stage.work.computing);
    let (least, most) = (
        replay.time(times().min().unwrap_or(0)),
        replay.time(times().max().unwrap_or(0)),
    );
    let range = if least == most {
        least
    } else {
        tr!("{least} to {most}", least, most)
    };
    let mean = mean_of(stages, |work| work.computing);
    let evidence = tr!(
        "It computes for {time} in a step, and the others for {range}. Even stages would each compute for {other_time}.",
        time = replay.time(heaviest.work.computing),
        range,
        other_time = replay.time(mean)
    );
    let excess_share = share(heaviest.work.computing - mean, heaviest.work.computing);
    let amount = layers_to_move(replay, stages, heaviest, mean)
        .unwrap_or_else(|| tr!("{percent} of its work", percent = percent(excess_share)));
    let source = if replay.stages.are_numbered {
        format!("stage {}", heaviest.number)
    } else {
        phrase("that stage").into()
    };
    let finding = Finding {
        cause: Some(Cause::UnevenWork),
        rank: Some(replay.rank_number(heaviest.lanes[0])),
        ..Finding::new(FindingKind::UnevenStages, text)
    };
    replay
        .priced(finding, &lanes, saving)
        .with_evidence(evidence)
        .with_advice(tr!(
            "Move {amount} from {source} to the lighter stages.",
            amount,
            source
        ))
}

/// The finding for stages that take longest because their devices are idle.
fn slow_hosts(replay: &Replay, stages: &[Stage], heavy: &[&Stage]) -> Option<Finding> {
    let others = other_stages(stages, heavy);
    let usual_idle = median(others.iter().map(|stage| stage.work.idle))?;
    let worst = heavy.iter().max_by_key(|stage| stage.work.idle)?;
    let mut durations = replay.durations.clone();
    for stage in heavy {
        for &lane in &stage.lanes {
            add_idle_time(
                replay,
                &mut durations,
                lane,
                (usual_idle - stage.work.idle).min(0),
            );
        }
    }
    let saving = replay.saving(&durations);
    let peers = lanes_of(&others);
    let delay = worst.work.idle - usual_idle;
    let slow = SlowRanks {
        lanes: &lanes_of(heavy),
        worst: worst.lanes[0],
        peers: &peers,
        steps: &replay.all_steps(),
        delay,
        saving,
        explanation: find_cause_of_idle_time(replay, worst.lanes[0], &peers, delay),
    };
    replay.is_costly(saving).then(|| slow.into_finding(replay))
}
