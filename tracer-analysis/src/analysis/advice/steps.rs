//! The steps that are not like the others. They are in no cost, as that is of a typical step.

use super::{Rule, Subject};
use crate::analysis::summary::Activity;
use crate::analysis::{Breakdown, Finding, FindingKind};
use crate::model::quantity::time;
use crate::model::text::{counted, shorten};
use crate::model::{RangeSet, Time};

pub const RULES: [Rule; 4] = [skipped_steps, slow_step, evaluation, checkpoint];

fn numbers<'a>(units: impl Iterator<Item = &'a Breakdown>) -> String {
    let steps: RangeSet = units.filter_map(|it| it.step).collect();
    if steps.is_empty() {
        "the capture".into()
    } else {
        shorten(&steps.labelled("step"), 40)
    }
}

fn skipped_steps(it: &Subject) -> Option<Finding> {
    let skipped = || it.summary.steps.iter().filter(|unit| unit.skipped);
    let (count @ 1.., all) = (
        skipped().count(),
        it.summary.steps.iter().filter(|it| it.step.is_some()).count(),
    ) else {
        return None;
    };
    let text = format!(
        "the job skipped its update in {count} of {}",
        counted(all, "step")
    );
    let evidence = format!(
        "The optimizer did not run in {}, as gradients were not finite.",
        numbers(skipped())
    );
    let advice = "A loss scale does that now and then. If it goes on, `npu-trace tensors --grads --activations` finds the cause.";
    Some(Finding::new(
        FindingKind::SkippedSteps,
        None,
        text,
        evidence,
        advice,
    ))
}

fn slow_step(it: &Subject) -> Option<Finding> {
    let outliers = Breakdown::outliers(&it.summary.steps);
    let place = *outliers
        .iter()
        .max_by_key(|place| it.summary.steps[**place].duration)?;
    let (step, idleness) = (&it.summary.steps[place], &it.summary.idleness.by_unit[place]);
    let (own, usual) = (step.duration, it.step.duration.max(1));
    let text = format!(
        "step {} took {}, {:.1} times as long as a typical one",
        step.step?,
        time(own),
        own as f64 / usual as f64
    );
    let more = |figure: fn(&Breakdown) -> Option<Time>| {
        figure(step).zip(figure(&it.step)).map(|(own, usual)| own - usual)
    };
    let parts = [
        (
            Some(idleness.idle[Activity::Collecting as usize]),
            "in garbage collections",
        ),
        (more(|it| it.phases.data_loading), "in the data loader"),
        (
            Some(idleness.idle[Activity::Compiling as usize]),
            "while operators compile",
        ),
        (more(|it| it.computing), "computing"),
        (more(|it| it.exposed_communication), "in collectives"),
        (more(|it| it.fused), "in kernels that compute and communicate"),
        (more(|it| it.copying), "copying"),
        (more(|it| it.idle), "with the device idle"),
    ];
    let part = parts
        .into_iter()
        .find_map(|(part, what)| Some((part.filter(|it| *it > (own - usual) / 2)?, what)));
    let mut evidence = format!("A typical step takes {}.", time(usual));
    if let Some((part, what)) = part {
        let during = idleness
            .worst
            .as_ref()
            .and_then(|it| it.during.as_ref())
            .filter(|_| what.ends_with("idle"));
        let during = during.map(|name| format!(", during {name}")).unwrap_or_default();
        evidence += &format!(
            " Of the rest, {} is spent {what}{during}.",
            time(part.min(own - usual))
        );
    }
    if outliers.len() > 1 {
        evidence += &format!(
            " The slow ones are {}.",
            numbers(outliers.iter().map(|place| &it.summary.steps[*place]))
        );
    }
    let advice = "Open the trace at that step. `npu-trace monitor --on-slow-step 2x` catches the next one.";
    Some(Finding::new(FindingKind::SlowStep, None, text, evidence, advice))
}

fn phase(it: &Subject, length: fn(&Breakdown) -> Option<Time>) -> Option<(String, String)> {
    let units = || it.summary.steps.iter().filter(|unit| length(unit).is_some());
    let total: Time = units().filter_map(length).reduce(Time::saturating_add)?;
    Some((time(total), numbers(units())))
}

const PHASE_EVIDENCE: &str = "That is no part of training, so it is left out of the costs.";

fn evaluation(it: &Subject) -> Option<Finding> {
    let (length, steps) = phase(it, |unit| unit.phases.evaluation)?;
    let advice = "If that is too long, evaluate less often or on fewer samples.";
    Some(Finding::new(
        FindingKind::Evaluation,
        None,
        format!("the job evaluated for {length}, in {steps}"),
        PHASE_EVIDENCE.into(),
        advice,
    ))
}

fn checkpoint(it: &Subject) -> Option<Finding> {
    let (length, steps) = phase(it, |unit| unit.phases.checkpoint)?;
    let (text, advice) = (
        format!("the job saved a checkpoint for {length}, in {steps}"),
        "If that is too long, save less often, or asynchronously.",
    );
    Some(Finding::new(
        FindingKind::Checkpoint,
        None,
        text,
        PHASE_EVIDENCE.into(),
        advice,
    ))
}
