//! Rules for steps that differ from the others. These findings have no cost, because a cost is for the typical step.

use super::extra_time::explain_extra_time;
use super::rank_view::{RankView, Rule};
use super::start_up::start_up_steps;
use crate::analysis::advice;
use crate::analysis::breakdown::Breakdown;
use crate::analysis::finding::{Finding, FindingKind};
use crate::analysis::typical_steps::outlier_indices;
use crate::model::language::{phrase, tr};
use crate::model::quantity::time;
use crate::model::text::{counted, shorten};
use crate::model::{RangeSet, Time};

pub(super) const RULES: &[Rule] = &[skipped_steps, slow_step, evaluation, checkpoint];

const MAX_STEP_LIST_WIDTH: usize = 40;
const PHASE_EVIDENCE: &str = "This time is not training, so it is left out of the costs.";

/// Names some steps, such as `steps 3,7-9`.
fn step_list<'a>(steps: impl Iterator<Item = &'a Breakdown>) -> String {
    let numbers: RangeSet = steps.filter_map(|step| step.step).collect();
    if numbers.is_empty() {
        phrase("the capture").into()
    } else {
        shorten(&numbers.labelled("step"), MAX_STEP_LIST_WIDTH)
    }
}

fn skipped_steps(view: &RankView) -> Option<Finding> {
    let steps = &view.summary.steps;
    let skipped = steps.iter().filter(|step| step.skipped);
    let skipped_count = skipped.clone().count();
    if skipped_count == 0 {
        return None;
    }
    let step_count = steps.iter().filter(|step| step.step.is_some()).count();
    let text = tr!(
        "the job skipped its update in {skipped_count} of {steps}",
        skipped_count,
        steps = counted(step_count, "step")
    );
    let evidence = tr!(
        "The optimizer did not run in {step_list}, as gradients were not finite.",
        step_list = step_list(skipped)
    );
    let advice = phrase(
        "A loss scale sometimes does that. \
        If it goes on, `npu-trace tensors --grads --activations` finds the cause.",
    );
    Some(
        Finding::new(FindingKind::SkippedSteps, text)
            .with_evidence(evidence)
            .with_advice(advice),
    )
}

fn slow_step(view: &RankView) -> Option<Finding> {
    let steps = &view.summary.steps;
    if !start_up_steps(view).is_empty() {
        return None;
    }
    let outliers = outlier_indices(steps);
    let slowest_index = *outliers.iter().max_by_key(|&&index| steps[index].duration)?;
    let slowest = &steps[slowest_index];
    let usual = view.step.duration.max(1);
    let text = tr!(
        "step {step} took {time}, {number} times as long as a typical one",
        step = slowest.step?,
        time = time(slowest.duration),
        number = format_args!("{:.1}", slowest.duration as f64 / usual as f64)
    );

    let mut sentences = vec![tr!("A typical step takes {time}.", time = time(usual))];
    sentences.extend(explain_extra_time(view, slowest_index, slowest.duration - usual));
    if outliers.len() > 1 {
        let list = step_list(outliers.iter().map(|&index| &steps[index]));
        sentences.push(tr!("The slow ones are {list}.", list));
    }
    let advice = advice::slow_step(view.workload);
    Some(
        Finding::new(FindingKind::SlowStep, text)
            .with_evidence(sentences.join(" "))
            .with_advice(advice),
    )
}

/// How long a phase lasted and in which steps, such as `for 2.00 ms, in step 3`.
fn describe_phase(view: &RankView, time_of: fn(&Breakdown) -> Option<Time>) -> Option<String> {
    let steps = view.summary.steps.iter().filter(|step| time_of(step).is_some());
    let total = steps.clone().filter_map(time_of).reduce(Time::saturating_add)?;
    Some(tr!(
        "for {time}, in {step_list}",
        time = time(total),
        step_list = step_list(steps)
    ))
}

fn evaluation(view: &RankView) -> Option<Finding> {
    let when = describe_phase(view, |step| step.phases.evaluation)?;
    Some(
        Finding::new(FindingKind::Evaluation, tr!("the job evaluated {when}", when))
            .with_evidence(phrase(PHASE_EVIDENCE))
            .with_advice(phrase(
                "If that is too long, evaluate less often or on fewer samples.",
            )),
    )
}

fn checkpoint(view: &RankView) -> Option<Finding> {
    let when = describe_phase(view, |step| step.phases.checkpoint)?;
    Some(
        Finding::new(
            FindingKind::Checkpoint,
            tr!("the job saved a checkpoint {when}", when),
        )
        .with_evidence(phrase(PHASE_EVIDENCE))
        .with_advice(phrase("If that is too long, save less often, or asynchronously.")),
    )
}
