//! Finds the ranks whose hosts take longer for each launch.
//!
//! Their devices need not be idle for longer than others, because a host catches up while its device waits. The time
//! for a launch does not depend on the stage, so all ranks are compared.
//!
//! That time is measured in two ways, and the smaller slowdown counts. The median is too short where the task queue's
//! thread launches in bursts, and the mean is too long where the host pauses.

use std::cmp::min_by;

use super::cause::Explanation;
use super::slow_rank::SlowRanks;
use crate::analysis::finding::{Cause, Finding, FindingKind};
use crate::analysis::replay::Replay;
use crate::analysis::statistics::{lower_median, lower_quartile, scaled, share};
use crate::model::Time;
use crate::model::language::tr;
use crate::model::quantity::time;

/// A host is slow if a launch takes it this many times as long as the median host, in three of four steps.
const MIN_SLOWDOWN: f64 = 1.4;

/// The time that a lane's host takes for a launch, and the time that the median host takes.
#[derive(Clone, Copy)]
struct Pace {
    own: Time,
    usual: Time,
}

impl Pace {
    fn slowdown(self) -> f64 {
        share(self.own, self.usual)
    }

    /// One for each lane, if `time_of` knows any.
    fn of_lanes(replay: &Replay, time_of: fn(&Replay, usize) -> Option<Time>) -> Option<Vec<Self>> {
        let times: Vec<Option<Time>> = (0..replay.ranks.len())
            .map(|lane| time_of(replay, lane))
            .collect();
        let usual = lower_median(times.iter().flatten().copied())?;
        let pace = |time: Option<Time>| Self {
            own: time.unwrap_or(0),
            usual,
        };
        Some(times.into_iter().map(pace).collect())
    }
}

fn median_launch_time(replay: &Replay, lane: usize) -> Option<Time> {
    let times = replay.steps.iter().map(|graph| graph.lanes[lane].launch_pace);
    lower_quartile(times.filter(|&time| time > 0))
}

fn mean_launch_time(replay: &Replay, lane: usize) -> Option<Time> {
    let times = replay
        .steps
        .iter()
        .zip(&replay.durations)
        .map(|(graph, durations)| {
            let lane = &graph.lanes[lane];
            let work: Time = durations.host[lane.pieces.clone()].iter().sum();
            work / lane.launch_count().max(1) as Time
        });
    lower_quartile(times.filter(|&time| time > 0))
}

/// A rank whose delay has another cause among the `findings` so far is left to that finding.
pub(super) fn find_slow_launches(replay: &Replay, findings: &[Finding]) -> Option<Finding> {
    let steps = replay.all_steps();
    let medians = Pace::of_lanes(replay, median_launch_time)?;
    let means = Pace::of_lanes(replay, mean_launch_time)?;
    let pace = |lane: usize| {
        min_by(medians[lane], means[lane], |one, other| {
            one.slowdown().total_cmp(&other.slowdown())
        })
    };
    let slowdown = |lane: usize| pace(lane).slowdown();
    let (mut slow, normal): (Vec<usize>, Vec<usize>) =
        (0..replay.ranks.len()).partition(|&lane| slowdown(lane) > MIN_SLOWDOWN);
    let has_other_cause =
        |finding: &&Finding| finding.kind == FindingKind::SlowRank && finding.cause != Some(Cause::Host);
    for finding in findings.iter().filter(has_other_cause) {
        slow.retain(|&lane| !finding.ranks.contains(&replay.rank_number(lane)));
    }
    let idle = |lane: usize| replay.mean_own_work(&replay.durations, lane, &steps).idle;
    let worst = slow.iter().copied().max_by_key(|&lane| idle(lane))?;

    let usual_idle = lower_median(normal.iter().map(|&lane| idle(lane)))?;
    let mut durations = replay.durations.clone();
    for &lane in &slow {
        for (step, durations) in durations.iter_mut().enumerate() {
            let own_idle = replay.own_work(&replay.durations, lane, step).idle;
            // Slow launches cannot explain a pause, so at most twice their extra time is removed.
            let launch_count = replay.steps[step].lanes[lane].launch_count();
            let extra = 2 * (pace(lane).own - pace(lane).usual) * launch_count as Time;
            replay.set_idle(
                durations,
                lane,
                step,
                own_idle.min(usual_idle).max(own_idle - extra),
            );
            for piece in replay.steps[step].lanes[lane].pieces.clone() {
                durations.host[piece] = scaled(replay.durations[step].host[piece], 1.0 / slowdown(lane));
            }
        }
    }
    let saving = replay.saving(&durations);
    let evidence = tr!(
        "Its host launches a kernel every {time} against their {other_time}, and its device is idle for {idle_time} against their {usual_idle_time}.",
        time = time(pace(worst).own),
        other_time = time(pace(worst).usual),
        idle_time = replay.time(idle(worst)),
        usual_idle_time = replay.time(usual_idle)
    );
    let slow_ranks = SlowRanks {
        lanes: &slow,
        worst,
        peers: &normal,
        steps: &steps,
        delay: idle(worst) - usual_idle,
        saving,
        explanation: Explanation::new(Cause::Host, evidence),
    };
    replay.is_costly(saving).then(|| slow_ranks.into_finding(replay))
}
