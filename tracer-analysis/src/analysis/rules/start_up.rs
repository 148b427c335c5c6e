//! The rule for time that a program spends only once. The finding has no cost, because a cost is for the typical step.

use super::extra_time::explain_extra_time;
use super::rank_view::{RankView, Rule};
use crate::analysis::finding::{Finding, FindingKind};
use crate::analysis::host_activity::HostActivity;
use crate::analysis::typical_steps::{MAX_NORMAL_IDLE_SHARE, outlier_indices};
use crate::model::language::{phrase, tr};
use crate::model::quantity::time;
use crate::model::text::counted;
use crate::model::{RangeSet, Time};

pub(super) const RULES: &[Rule] = &[start_up];

const WARM_UP_ADVICE: &str = "To measure the job without it, let the profiler skip the first steps.";

fn start_up(view: &RankView) -> Option<Finding> {
    if view.summary.steps.iter().all(|step| step.step.is_none()) {
        around_the_work(view)
    } else {
        slow_first_steps(view).or_else(|| set_up_in_steps(view))
    }
}

/// The indices of the slow steps, if they are the first ones of an imported capture and no later step is slow.
///
/// A live capture usually begins in a job that has long been running. More computing and a garbage collection are not
/// start-up either.
pub(super) fn start_up_steps(view: &RankView) -> Vec<usize> {
    let steps = &view.summary.steps;
    let outliers = outlier_indices(steps);
    let whole = (0..steps.len()).filter(|&index| steps[index].whole_step().is_some());
    let is_start_up = |index: usize| {
        let more_computing = steps[index].computing.unwrap_or(0) - view.step.computing.unwrap_or(0);
        let idleness = &view.summary.idleness.by_step[index];
        let collecting = idleness.activity(HostActivity::GarbageCollection).idle;
        more_computing.max(collecting) < extra_time(view, index) / 2
    };
    let are_first = whole.take(outliers.len()).eq(outliers.iter().copied());
    if view.rank.imported.is_some() && are_first && outliers.iter().copied().all(is_start_up) {
        outliers
    } else {
        Vec::new()
    }
}

fn extra_time(view: &RankView, step_index: usize) -> Time {
    view.summary.steps[step_index].period() - view.step.period()
}

fn slow_first_steps(view: &RankView) -> Option<Finding> {
    let indices = start_up_steps(view);
    let &first = indices.first()?;
    let extra: Time = indices.iter().map(|&index| extra_time(view, index)).sum();
    let numbers: RangeSet = indices
        .iter()
        .filter_map(|&index| view.summary.steps[index].step)
        .collect();
    let text = tr!(
        "start-up took {time}, once, in {steps}",
        time = time(extra),
        steps = numbers.labelled("step")
    );
    let mut sentences = vec![tr!(
        "Only the capture's beginning is slow, and a later step takes {time}.",
        time = time(view.step.period())
    )];
    sentences.extend(explain_extra_time(view, first, extra_time(view, first)));
    Some(
        Finding::new(FindingKind::StartUp, text)
            .with_evidence(sentences.join(" "))
            .with_advice(phrase(WARM_UP_ADVICE)),
    )
}

/// Set-up in a step that is not known to be slow, such as the only step of a capture.
fn set_up_in_steps(view: &RankView) -> Option<Finding> {
    let idle = view.idleness.iter().map(|step| step.one_off).max()?;
    if view.share_of_step(idle) <= MAX_NORMAL_IDLE_SHARE {
        return None;
    }
    let text = tr!(
        "set-up left the device idle for {time} in one step",
        time = time(idle)
    );
    Some(
        Finding::new(FindingKind::StartUp, text)
            .with_evidence(describe_longest_set_up(view, 0)?)
            .with_advice(phrase(WARM_UP_ADVICE)),
    )
}

/// The start, the exit and the single long gaps of a program that has no steps.
fn around_the_work(view: &RankView) -> Option<Finding> {
    let idle = view.typical_value(|step| step.one_off) as Time;
    if view.rank.imported.is_none() || view.share_of_step(idle) <= MAX_NORMAL_IDLE_SHARE {
        return None;
    }
    let one_offs = &view.summary.idleness.one_offs;
    let first_runs = counted(one_offs.first_runs.count as usize, "kernel");
    let long_gaps = counted(one_offs.long_gaps.count as usize, "long gap");
    let parts = [
        (one_offs.before, phrase("before the first kernel").into()),
        (
            one_offs.first_runs.time,
            tr!("before the first run of {first_runs}", first_runs),
        ),
        (one_offs.long_gaps.time, tr!("in {long_gaps}", long_gaps)),
        (one_offs.after, phrase("after the last kernel").into()),
    ];
    let listed: Vec<String> = parts
        .into_iter()
        .filter(|&(part, _)| part > idle / 100)
        .map(|(part, words)| format!("{} {words}", time(part)))
        .collect();
    let mut sentences = Vec::new();
    if !listed.is_empty() {
        sentences.push(tr!("The program spends {listed}.", listed = listed.join(", ")));
    }
    sentences.extend(describe_longest_set_up(view, idle / 10));
    let text = tr!(
        "start-up, exit and other work that does not recur leave the device idle for {time}",
        time = time(idle)
    );
    let advice = phrase("To measure the kernels without it, run them in a loop, and profile only that loop.");
    Some(
        Finding::new(FindingKind::StartUp, text)
            .with_evidence(sentences.join(" "))
            .with_advice(advice),
    )
}

fn describe_longest_set_up(view: &RankView, min_duration: Time) -> Option<String> {
    let call = view.summary.idleness.one_offs.longest_set_up.as_ref()?;
    (call.duration >= min_duration).then(|| {
        tr!(
            "{name} takes {time}.",
            name = call.name,
            time = time(call.duration)
        )
    })
}
