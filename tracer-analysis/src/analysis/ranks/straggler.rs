//! Finds the rank that the others wait for, and why.
//!
//! All ranks take the same time for a step, so the one that spends least of it in exposed communication is the one
//! whose own part is longest. That holds across groups: a rank that is late in one because it waited in another has
//! waited as long as anyone. The collectives then confirm that the others really do wait for it.
//!
//! Fused kernels count as exposed communication here: on like ranks they compute alike, so they differ by their waiting.

use std::collections::{BTreeMap, BTreeSet};

use super::{SIGNIFICANT, Waiting, circumstances};
use crate::analysis::summary::{Activity, Idleness};
use crate::analysis::{Breakdown, Cause, Finding, FindingKind, RankSummary, lower_median, median, share};
use crate::model::quantity::{percent, time};
use crate::model::{MICROSECOND, Time};

/// A rank must stand out this many times as far as its peers typically differ.
const STANDS_OUT: Time = 4;
/// A delay that is not in most steps counts if it takes this share of one.
const STALL: f64 = 0.25;
/// More slow ranks than this with one cause are one finding.
const MAX_APART: usize = 4;

/// `None` stands for the whole of a capture that has no steps.
type Step = Option<u64>;

/// How much less exposed communication a rank has than its typical peer, and how far the peers differ.
pub type Lateness = BTreeMap<Step, (Time, Time)>;

/// The steps whose figures can be trusted. A few missing kernels change little.
fn figures(RankSummary { rank, summary }: &RankSummary) -> Vec<(Step, Breakdown)> {
    let steps: Vec<_> = match summary.whole_steps().next() {
        Some(_) if !rank.has_own_steps => summary.whole_steps().map(|it| (it.step, it.clone())).collect(),
        _ => summary.mean().map(|it| (None, it)).into_iter().collect(),
    };
    let most_missing = summary.kernels / 100 / summary.steps.len().max(1) as u64;
    steps
        .into_iter()
        .filter(|(_, it)| it.in_exchanges().is_some() && it.missing_device_records <= most_missing)
        .collect()
}

/// For each rank. It is empty for one that has no peer to be held against.
pub fn lateness(ranks: &[RankSummary], groups: &[Vec<usize>]) -> Vec<Lateness> {
    let mut all = vec![Lateness::new(); ranks.len()];
    // One rank often saves for all.
    let units = ranks.iter().flat_map(|it| &it.summary.steps);
    let interludes: BTreeSet<u64> = units
        .filter(|it| it.phases.has_interlude())
        .filter_map(|it| it.step)
        .collect();
    for group in groups {
        let mut steps: BTreeMap<Step, Vec<(usize, Time)>> = BTreeMap::new();
        for &place in group {
            for (step, it) in figures(&ranks[place])
                .into_iter()
                .filter(|it| it.0.is_none_or(|step| !interludes.contains(&step)))
            {
                steps
                    .entry(step)
                    .or_default()
                    .extend(it.in_exchanges().map(|time| (place, time)));
            }
        }
        for (step, peers) in steps.into_iter().filter(|(_, peers)| peers.len() > 1) {
            let usual = median(peers.iter().map(|(_, time)| *time)).unwrap_or(0);
            let spread = lower_median(peers.iter().map(|(_, time)| (usual - time).abs())).unwrap_or(0);
            peers
                .into_iter()
                .for_each(|(place, time)| _ = all[place].insert(step, (usual - time, spread)));
        }
    }
    all
}

pub fn slow_ranks(
    ranks: &[RankSummary],
    groups: &[Vec<usize>],
    lateness: &[Lateness],
    waits: &[Waiting],
) -> Vec<Finding> {
    let mut by_cause: BTreeMap<Option<Cause>, Vec<Finding>> = BTreeMap::new();
    for group in groups {
        let fused = |place: &usize| {
            ranks[*place]
                .summary
                .mean()
                .and_then(|step| step.fused)
                .unwrap_or(0)
        };
        let usual_fused = median(group.iter().map(fused)).unwrap_or(0);
        let slow: Vec<_> = group
            .iter()
            .filter_map(|it| {
                Some((
                    *it,
                    judge(
                        &ranks[*it],
                        &lateness[*it],
                        &waits[*it],
                        (usual_fused - fused(it)).max(0),
                    )?,
                ))
            })
            .collect();
        // Enough of the others to give a median.
        let peers = group
            .iter()
            .filter(|place| slow.iter().all(|it| it.0 != **place))
            .take(31);
        let peers: Vec<&RankSummary> = peers.map(|place| &ranks[*place]).collect();
        for (place, delay) in slow {
            let lastness = match 2 * delay.in_fused > delay.cost {
                true => format!(
                    "The others spend {} more in kernels that compute and communicate.",
                    time(delay.in_fused)
                ),
                false => lastness(place, waits),
            };
            let finding = describe(&ranks[place], &peers, &delay, lastness, groups.len() > 1);
            by_cause.entry(finding.cause).or_default().push(finding);
        }
    }
    let gather = |alike: Vec<Finding>| {
        if alike.len() > MAX_APART {
            Vec::from_iter(Finding::merged(alike))
        } else {
            alike
        }
    };
    by_cause.into_values().flat_map(gather).collect()
}

struct Delay {
    /// The mean over its steps.
    own: Time,
    /// As much of that as the others wait for.
    cost: Time,
    /// How much longer than its own its peers' fused kernels take.
    in_fused: Time,
    step_time: Time,
    /// The step that has most of it, if it is not in most.
    stall: Option<(u64, Time)>,
}

fn judge(rank: &RankSummary, lateness: &Lateness, waiting: &Waiting, in_fused: Time) -> Option<Delay> {
    let step_time = rank.summary.mean()?.period();
    let clear = || {
        lateness
            .iter()
            .map(|(step, &(late, spread))| (*step, if late > STANDS_OUT * spread { late } else { 0 }))
    };
    let own = lateness
        .values()
        .map(|(late, _)| late)
        .sum::<Time>()
        .checked_div(lateness.len() as Time)?;
    let cost = own.min(waiting.waited_for + in_fused);
    let is_steady = share(lower_median(clear().map(|(_, late)| late))?, step_time) > SIGNIFICANT;
    let (step, worst) = clear().max_by_key(|(_, late)| *late)?;
    let stall = step
        .zip(Some(worst))
        .filter(|_| !is_steady && share(worst, step_time) > STALL);
    (share(cost, step_time) > SIGNIFICANT && (is_steady || stall.is_some())).then_some(Delay {
        own,
        cost,
        in_fused,
        step_time,
        stall,
    })
}

/// One long wait lines the ranks up for the collectives after it, so the count alone says little.
fn lastness(place: usize, waits: &[Waiting]) -> String {
    let partners = || {
        waits
            .iter()
            .filter_map(|it| Some((*it.waited_by_rank.get(&place)?, it.waited)))
    };
    let part = share(partners().map(|it| it.0).sum(), partners().map(|it| it.1).sum());
    let Waiting {
        last_into, shared, ..
    } = waits[place];
    format!(
        "It is last into {last_into} of {shared} collectives, which hold {} of their members' waiting.",
        percent(part)
    )
}

fn describe(
    slow: &RankSummary,
    peers: &[&RankSummary],
    delay: &Delay,
    lastness: String,
    has_stages: bool,
) -> Finding {
    let (cause, why) = find_cause(slow, peers, delay.own);
    let (reason, advice) = match cause {
        Cause::Device => (
            "its device is slower",
            "Check the card with npu-smi: its clock, temperature, power and ECC errors. Then swap it, or move the rank.",
        ),
        Cause::UnevenWork => (
            "it has more work",
            "Balance the work: sequence lengths or batch sizes across ranks, or the experts' load.",
        ),
        Cause::DataLoading => (
            "it waits for its data",
            "Check this rank's shard, its storage and its loader workers. Raise num_workers or prefetch_factor.",
        ),
        Cause::GarbageCollection => (
            "Python collects garbage",
            "Call gc.freeze() after start-up, or turn the collector off and run it on all ranks in the same step.",
        ),
        Cause::Copies => (
            "its copies of memory take longer",
            "Look for what only it copies, and check its card's PCIe link and the NUMA node of its memory.",
        ),
        Cause::Host | Cause::Link => (
            "its host is slow to launch",
            "Look for what competes for its cores, and for logging or saving that only it does. --with-stack --host-sys cpu --gc-detect-threshold 1 shows which.",
        ),
    };
    let whom = if has_stages {
        "the others of its stage"
    } else {
        "the others"
    };
    let text = match delay.stall {
        Some((step, stall)) => {
            format!(
                "rank {} held {whom} up by {} in step {step}: {reason}",
                slow.rank.rank,
                time(stall)
            )
        }
        None => format!(
            "rank {} holds {whom} up by {}: {reason}",
            slow.rank.rank,
            time(delay.cost)
        ),
    };
    let (more, better_advice) = circumstances::of(cause, slow, peers, delay.own);
    let (evidence, advice) = (
        [vec![lastness, why], more].concat().join(" "),
        better_advice.unwrap_or(advice),
    );
    Finding {
        rank: Some(slow.rank.rank),
        ranks: vec![slow.rank.rank],
        cause: Some(cause),
        share: Some(share(delay.cost, delay.step_time)),
        ..Finding::new(FindingKind::SlowRank, delay.cost, text, evidence, advice)
    }
}

/// A rank's own part of a step is computing, copying and idleness, so its delay is in one of those.
fn find_cause(slow: &RankSummary, peers: &[&RankSummary], delay: Time) -> (Cause, String) {
    let both = |figure: &dyn Fn(&RankSummary) -> Time| {
        (
            figure(slow),
            median(peers.iter().map(|it| figure(it))).unwrap_or(0),
        )
    };
    let scaled = |total: f64, it: &RankSummary| (total * it.summary.scale()) as Time;
    let (computing, usual) = both(&|it| it.summary.mean().and_then(|step| step.computing).unwrap_or(0));
    if computing - usual >= delay / 2 {
        let longer = format!(
            "It computes for {} against their {}",
            time(computing),
            time(usual)
        );
        let is_more = |(own, usual): (Time, Time)| usual > 0 && share(own - usual, usual) > SIGNIFICANT;
        let counts = both(&|it| scaled(it.summary.kernels as f64, it));
        let elements = both(&|it| scaled(it.summary.patterns.elements.min(1e18), it));
        return if is_more(counts) {
            (
                Cause::UnevenWork,
                format!("{longer}, in {} kernels against {}.", counts.0, counts.1),
            )
        } else if is_more(elements) {
            (
                Cause::UnevenWork,
                format!(
                    "{longer}, on inputs that are {} larger.",
                    percent(share(elements.0 - elements.1, elements.1))
                ),
            )
        } else if elements.1 > 0 {
            (
                Cause::Device,
                format!("{longer}, in the same kernels on inputs of the same size."),
            )
        } else if let Some((slower, all)) = peers
            .first()
            .map(|peer| slower_kernels(slow, peer))
            .filter(|(slower, all)| 3 * slower < *all)
        {
            (
                Cause::UnevenWork,
                format!(
                    "{longer}, but only {slower} of its {all} longer kernels are slower, as larger inputs would make them."
                ),
            )
        } else {
            (
                Cause::Device,
                format!(
                    "{longer}, in the same kernels. The capture has no shapes, so larger inputs would look the same."
                ),
            )
        };
    }

    let idle = delay - (computing - usual);
    let (copying, usual) = both(&|it| it.summary.mean().and_then(|step| step.copying).unwrap_or(0));
    if copying - usual > idle / 2 {
        return (
            Cause::Copies,
            format!("It copies for {} against their {}.", time(copying), time(usual)),
        );
    }
    let excess = |activity| {
        let (own, usual) = both(&|it| scaled(it.summary.idleness.total(activity) as f64, it));
        own - usual
    };
    let longer = format!("Its device is idle for {} more than theirs", time(idle));
    let suspects = [
        (Activity::Collecting, "in garbage collections"),
        (Activity::Loading, "in the data loader"),
        (Activity::Compiling, "while operators compile"),
        (Activity::Allocating, "in calls that allocate memory"),
    ];
    match suspects
        .map(|(activity, place)| (excess(activity), activity, place))
        .into_iter()
        .max_by_key(|it| it.0)
        .filter(|it| it.0 > idle / 2)
    {
        Some((excess, activity, place)) => {
            let cause = match activity {
                Activity::Collecting => Cause::GarbageCollection,
                Activity::Loading => Cause::DataLoading,
                _ => Cause::Host,
            };
            (
                cause,
                format!("{longer}, {} of it {place}.", time(excess.min(idle))),
            )
        }
        None => {
            let range =
                Idleness::worst_of(slow.summary.idleness.by_unit.iter()).and_then(|it| it.during.as_ref());
            (
                Cause::Host,
                format!(
                    "{longer}{}.",
                    range
                        .map(|name| format!(", longest during {name}"))
                        .unwrap_or_default()
                ),
            )
        }
    }
}

/// Of the kernels that are long enough to time, how many take a tenth longer than on the peer, and how many there are.
fn slower_kernels(slow: &RankSummary, peer: &RankSummary) -> (usize, usize) {
    let means = slow.summary.by_symbol.iter().filter_map(|(name, own)| {
        let theirs = peer.summary.by_symbol.get(name)?;
        Some((own.time / own.count as Time, theirs.time / theirs.count as Time))
            .filter(|it| it.1 >= 5 * MICROSECOND)
    });
    (
        means
            .clone()
            .filter(|(own, theirs)| *own > theirs + theirs / 10)
            .count(),
        means.count(),
    )
}
