//! What stacks and counters, where a capture has them, add to a slow rank's cause.

use crate::analysis::advice::system::{CONTENTION_ADVICE, THROTTLING_ADVICE};
use crate::analysis::{Cause, RankSummary, share};
use crate::model::quantity::time;
use crate::model::{Name, Time, counter};

fn lines_of(it: &RankSummary) -> &foldhash::HashMap<Name, (u64, Time)> {
    let idleness = &it.summary.idleness;
    if idleness.lines.0.is_empty() {
        &idleness.busy_lines.0
    } else {
        &idleness.lines.0
    }
}

/// Sentences of evidence, and advice that is better than the cause's own.
pub fn of(
    cause: Cause,
    slow: &RankSummary,
    peers: &[&RankSummary],
    delay: Time,
) -> (Vec<String>, Option<&'static str>) {
    let both = |figure: &dyn Fn(&RankSummary) -> Option<f64>| {
        let mut theirs: Vec<f64> = peers.iter().map(|it| figure(it).unwrap_or(0.0)).collect();
        theirs.sort_by(f64::total_cmp);
        figure(slow).zip(theirs.get(theirs.len() / 2).copied())
    };
    let mean = |name: Name| both(&|it| Some(it.summary.counters.get(&name)?.mean));
    let (mut evidence, mut advice) = (Vec::new(), None);
    if cause == Cause::Copies {
        return (evidence, advice);
    }
    if matches!(cause, Cause::Device | Cause::UnevenWork) {
        if let Some((own, usual)) = mean(counter::CLOCK).filter(|(own, usual)| *own <= 0.95 * usual) {
            let heat =
                mean(counter::TEMPERATURE).map(|(own, usual)| format!(", at {own:.0} C against {usual:.0}"));
            evidence.push(format!(
                "Its clock is {own:.0} MHz against their {usual:.0}{}.",
                heat.unwrap_or_default()
            ));
        }
        return (evidence, advice);
    }

    let step = slow.summary.mean().map_or(0, |it| it.duration) as f64;
    let excess = |figure: &dyn Fn(&RankSummary) -> Option<f64>| {
        both(figure)
            .map(|(own, usual)| ((own - usual) * step) as Time)
            .filter(|it| share(*it, delay) > 0.25)
    };
    if let Some(excess) = excess(&|it| it.summary.counters.throttled()) {
        evidence.push(format!(
            "Its cgroup is throttled for {} more a step.",
            time(excess)
        ));
        advice = Some(THROTTLING_ADVICE);
    } else if let Some((excess, (thread, _))) =
        excess(&|it| Some(it.summary.counters.run_queue()?.1)).zip(slow.summary.counters.run_queue())
    {
        evidence.push(format!(
            "Its thread {thread} waits {} more a step for a core.",
            time(excess)
        ));
        advice = Some(CONTENTION_ADVICE);
    }
    if let Some((own, usual)) = mean(counter::DISK_READ).filter(|(own, usual)| *own > 2.0 * usual + 10.0) {
        evidence.push(format!(
            "It reads {own:.0} MB/s from disk against their {usual:.0}."
        ));
    }
    if let Some((own, usual)) = mean(counter::MAJOR_FAULTS).filter(|(own, usual)| *own > 2.0 * usual + 10.0) {
        evidence.push(format!(
            "It has {own:.0} major page faults a second against their {usual:.0}."
        ));
    }
    let at = |line: &Name| both(&|it| Some(lines_of(it).get(line)?.1 as f64 * it.summary.scale()));
    let lines = lines_of(slow)
        .keys()
        .filter_map(|line| at(line).map(|(own, usual)| ((own - usual) as Time, line)));
    if let Some((excess, line)) = lines.max().filter(|(excess, _)| share(*excess, delay) > 0.25) {
        evidence.push(format!(
            "For {} of that its host is at {line}.",
            time(excess.min(delay))
        ));
    }
    (evidence, advice)
}
