//! Finds the ranks whose hosts take longer for each launch.
//!
//! Their devices need not be idle for longer than others, because a host catches up while its device waits. The time
//! for a launch does not depend on the stage, so all ranks are compared.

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

/// A rank whose delay has another cause among the `findings` so far is left to that finding.
pub(super) fn find_slow_launches(replay: &Replay, findings: &[Finding]) -> Option<Finding> {
    let steps = replay.all_steps();
    let lane_paces = |lane: usize| {
        replay
            .steps
            .iter()
            .map(move |graph| graph.lanes[lane].launch_pace)
            .filter(|&pace| pace > 0)
    };
    let paces: Vec<Option<Time>> = (0..replay.ranks.len())
        .map(|lane| lower_quartile(lane_paces(lane)))
        .collect();
    let usual_pace = lower_median(paces.iter().flatten().copied())?;
    let slowdown = |lane: usize| share(paces[lane].unwrap_or(0), usual_pace);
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
            let launch_count =
                replay.steps[step].lanes[lane].kernel_count + replay.steps[step].lanes[lane].calls.len();
            let extra = scaled(usual_pace, 2.0 * (slowdown(lane) - 1.0) * launch_count as f64);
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
        time = time(paces[worst]?),
        other_time = time(usual_pace),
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
