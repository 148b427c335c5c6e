//! Finds the ranks whose own work takes longer than that of their peers, step after step.
//!
//! A rank's own work is its computing and its idle time. It leaves out all waiting, so a rank that is late only because
//! it waited in another group is not a suspect.

use std::collections::BTreeMap;

use super::cause::{Explanation, find_cause};
use super::limits::MAX_PEERS;
use super::slow_devices::{SlowGroup, slow_groups};
use super::slow_rank::SlowRanks;
use crate::analysis::finding::{Cause, Finding};
use crate::analysis::replay::{Durations, Replay};
use crate::analysis::statistics::{lower_median, lower_quartile, median, scaled, share};
use crate::model::Time;
use crate::model::language::tr;
use crate::model::quantity::percent;

/// A suspect's own work is longer than that of its peers by this share of it, in three of four steps.
const MIN_EXCESS_SHARE: f64 = 0.045;
/// Beside a much slower rank, a rank is a suspect if it is slower by a third as much, or by this share.
const CLEAR_EXCESS_SHARE: f64 = 0.08;
/// A suspect's excess is also this many times the usual change of a rank's own work from step to step.
const MIN_NOISE_RATIO: f64 = 1.5;
/// The same for its computing, which changes with the batches. One rank may get the longest several times by chance.
const MIN_COMPUTING_NOISE_RATIO: f64 = 3.0;
/// Most ranks can be slow only against at least one in so many that are not.
const MAX_RANKS_PER_FAST_ONE: usize = 8;

/// The ranks that are slow in most steps.
pub(super) struct Stragglers {
    pub findings: Vec<Finding>,
    /// The durations with all of these ranks made typical.
    pub without_them: Durations,
}

/// A rank that is slower than its peers.
struct Suspect<'a> {
    lane: usize,
    /// How much longer its own work takes.
    excess: Time,
    explanation: Explanation,
    /// The lanes that it is compared with.
    peers: &'a [usize],
    /// How much longer its kernels take than those of other stages, if it has no normal peer to be compared with.
    rate: Option<f64>,
}

pub(super) fn find_stragglers(replay: &Replay) -> Stragglers {
    let steps = replay.all_steps();
    let slow_by_group: Vec<BTreeMap<usize, Time>> = replay
        .peer_groups
        .iter()
        .map(|lanes| slow_lanes(replay, lanes))
        .collect();
    let normal_of = |(lanes, slow): (&Vec<usize>, &BTreeMap<usize, Time>)| {
        lanes
            .iter()
            .copied()
            .filter(|lane| !slow.contains_key(lane))
            .collect()
    };
    let normal_peers: Vec<Vec<usize>> = replay
        .peer_groups
        .iter()
        .zip(&slow_by_group)
        .map(normal_of)
        .collect();

    let mut by_cause: BTreeMap<Cause, Vec<Suspect>> = BTreeMap::new();
    for (slow, peers) in slow_by_group
        .iter()
        .zip(&normal_peers)
        .filter(|(slow, _)| !slow.is_empty())
    {
        let usual = replay.profile(&replay.durations, peers, &steps);
        for (&lane, &excess) in slow {
            let explanation = find_cause(replay, lane, peers, &usual, &steps);
            by_cause.entry(explanation.cause).or_default().push(Suspect {
                lane,
                excess,
                explanation,
                peers,
                rate: None,
            });
        }
    }
    for group in slow_groups(replay, &normal_peers, by_cause.contains_key(&Cause::Device)) {
        by_cause
            .entry(Cause::Device)
            .or_default()
            .extend(suspects_of_group(replay, &group));
    }

    let mut without_them = replay.durations.clone();
    for suspects in by_cause.values() {
        make_typical(replay, &mut without_them, suspects);
    }
    let joint_saving = if by_cause.is_empty() {
        0
    } else {
        replay.saving(&without_them)
    };
    if !replay.is_costly(joint_saving) {
        return Stragglers {
            findings: Vec::new(),
            without_them: replay.durations.clone(),
        };
    }

    let has_one_cause = by_cause.len() == 1;
    let mut findings = Vec::new();
    for mut suspects in by_cause.into_values() {
        let mut saving = joint_saving;
        if !has_one_cause {
            let mut changed = replay.durations.clone();
            make_typical(replay, &mut changed, &suspects);
            saving = replay.saving(&changed).max(0);
        }
        let lanes: Vec<usize> = suspects.iter().map(|suspect| suspect.lane).collect();
        suspects.sort_by_key(|suspect| suspect.excess);
        let Some(worst) = suspects.pop() else { continue };
        let slow = SlowRanks {
            lanes: &lanes,
            worst: worst.lane,
            peers: worst.peers,
            steps: &steps,
            delay: worst.excess,
            saving,
            explanation: worst.explanation,
        };
        let mut finding = slow.into_finding(replay);
        if joint_saving > 2 * saving && replay.check.is_trusted() {
            finding.evidence += &tr!(
                " Other slow ranks hide its cost. Fixing all saves {time}.",
                time = replay.time(joint_saving)
            );
        }
        findings.push(finding);
    }
    Stragglers {
        findings,
        without_them,
    }
}

/// The suspects of a stage whose devices are all slow.
fn suspects_of_group<'a>(replay: &Replay, group: &SlowGroup<'a>) -> Vec<Suspect<'a>> {
    let steps = replay.all_steps();
    let evidence = tr!(
        "Its kernels take {percent} longer than the same types do in other stages.",
        percent = percent(group.rate)
    );
    let suspect = |&lane: &usize| Suspect {
        lane,
        excess: scaled(
            replay.mean_own_work(&replay.durations, lane, &steps).computing,
            group.rate / (1.0 + group.rate),
        ),
        explanation: Explanation::new(Cause::Device, evidence.clone()),
        peers: group.reference,
        rate: Some(group.rate),
    };
    group.lanes.iter().map(suspect).collect()
}

/// Makes suspects like their normal peers. Work that has to be done by some rank is shared out instead.
fn make_typical(replay: &Replay, durations: &mut Durations, suspects: &[Suspect]) {
    let steps = replay.all_steps();
    let (by_kernels, by_peers): (Vec<&Suspect>, Vec<&Suspect>) =
        suspects.iter().partition(|suspect| suspect.rate.is_some());
    for suspect in by_kernels {
        replay.scale_computing(durations, suspect.lane, 1.0 / (1.0 + suspect.rate.unwrap_or(0.0)));
    }
    for of_group in
        by_peers.chunk_by(|one, next| replay.group_of_lane[one.lane] == replay.group_of_lane[next.lane])
    {
        let normal = of_group[0].peers;
        for suspect in of_group {
            replay.wait_like_peers(durations, suspect.lane, &normal[..normal.len().min(MAX_PEERS)]);
        }
        let mut changed: Vec<usize> = of_group.iter().map(|suspect| suspect.lane).collect();
        let mut target = replay.profile(durations, normal, &steps);
        if of_group.iter().all(|suspect| suspect.explanation.is_shareable) {
            changed.extend(normal);
            let idle = target.work.idle;
            target = replay.profile(durations, &changed, &steps);
            target.work.idle = idle;
            let computing = |&lane: &usize| {
                replay.mean_own_work(durations, lane, &steps).computing / changed.len() as Time
            };
            target.work.computing = changed.iter().map(computing).sum();
        }
        for lane in changed {
            replay.make_like(durations, lane, &target, &steps);
        }
    }
    replay.fuse_like_others(
        durations,
        &Vec::from_iter(suspects.iter().map(|suspect| suspect.lane)),
    );
    if suspects.iter().any(|suspect| suspect.explanation.is_shareable) {
        replay.even_out_sizes(durations);
    }
}

/// The slow lanes of one peer group, each with its excess in the median step.
fn slow_lanes(replay: &Replay, lanes: &[usize]) -> BTreeMap<usize, Time> {
    let step_count = replay.steps.len();
    let own_work = |&lane: &usize| -> Vec<Time> {
        (0..step_count)
            .map(|step| replay.own_work(&replay.durations, lane, step).total())
            .collect()
    };
    let works: Vec<Vec<Time>> = lanes.iter().map(own_work).collect();
    let excesses_over = |references: &[usize]| -> Vec<Vec<Time>> {
        let usual =
            |step: usize| lower_median(references.iter().map(|&index| works[index][step])).unwrap_or(0);
        let usual: Vec<Time> = (0..step_count).map(usual).collect();
        let excess = |work: &Vec<Time>| work.iter().zip(&usual).map(|(own, usual)| own - usual).collect();
        works.iter().map(excess).collect()
    };
    let level = |excesses: &Vec<Time>| lower_median(excesses.iter().copied()).unwrap_or(0);
    let usual_work = lower_median(works.iter().map(level)).unwrap_or(0);

    let everybody: Vec<usize> = (0..lanes.len()).collect();
    let mut excesses = excesses_over(&everybody);
    if let Some(fast) = fast_minority(&excesses.iter().map(level).collect::<Vec<_>>(), usual_work) {
        excesses = excesses_over(&fast);
    }
    let computing: Vec<Vec<Time>> = lanes
        .iter()
        .map(|&lane| {
            (0..step_count)
                .map(|step| replay.own_work(&replay.durations, lane, step).computing)
                .collect()
        })
        .collect();
    let noise =
        (MIN_COMPUTING_NOISE_RATIO * usual_change(&computing)).max(MIN_NOISE_RATIO * usual_change(&works));

    let steady_excesses: Vec<Time> = excesses
        .iter()
        .map(|excesses| lower_quartile(excesses.iter().copied()).unwrap_or(0))
        .collect();
    let worst = steady_excesses.iter().copied().max().unwrap_or(0);
    let min_excess = (worst / 3)
        .min(scaled(usual_work, CLEAR_EXCESS_SHARE))
        .max(scaled(usual_work, MIN_EXCESS_SHARE))
        .max(noise as Time);
    let slow = everybody
        .into_iter()
        .filter(|&index| steady_excesses[index] > min_excess);
    slow.map(|index| (lanes[index], level(&excesses[index])))
        .collect()
}

/// The median change of a lane's time from one step to the next, apart from the change that all lanes have.
fn usual_change(times_by_lane: &[Vec<Time>]) -> f64 {
    let step_count = times_by_lane[0].len();
    let usual: Vec<Time> = (0..step_count)
        .map(|step| lower_median(times_by_lane.iter().map(|times| times[step])).unwrap_or(0))
        .collect();
    let mut changes = Vec::new();
    for times in times_by_lane {
        let excess = |step: usize| times[step] - usual[step];
        changes.extend((1..step_count).map(|step| (excess(step) - excess(step - 1)).abs()));
    }
    median(changes.into_iter().filter(|&change| change > 0)).unwrap_or(0) as f64
}

/// The indices of the fast lanes, if most lanes are clearly slower than these. `levels` are relative to the median.
fn fast_minority(levels: &[Time], usual_work: Time) -> Option<Vec<usize>> {
    let mut order: Vec<usize> = (0..levels.len()).collect();
    order.sort_by_key(|&index| levels[index]);
    let gap_before = |&count: &usize| levels[order[count]] - levels[order[count - 1]];
    let counts = levels.len().div_ceil(MAX_RANKS_PER_FAST_ONE)..levels.len().div_ceil(2);
    let count = counts.max_by_key(gap_before)?;
    let gap = gap_before(&count);
    order.truncate(count);
    (share(gap, usual_work) > MIN_EXCESS_SHARE).then_some(order)
}
