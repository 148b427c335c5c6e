//! Rules for copies and kernels that should not be there.

use super::rank_view::{RankView, Rule, StepTotal};
use crate::analysis::advice;
use crate::analysis::copies::CopyVolume;
use crate::analysis::finding::{Finding, FindingKind};
use crate::analysis::statistics::share;
use crate::analysis::summary::SliceTotal;
use crate::analysis::typical_steps::typical_indices;
use crate::model::language::{phrase, tr};
use crate::model::quantity::{percent, size};
use crate::model::text::shorten;
use crate::model::{MICROSECOND, Name, Time, kernels};

pub(super) const RULES: &[Rule] = &[copies, ai_cpu, format_conversion, fusible_run];

fn copies(view: &RankView) -> Option<Finding> {
    const MIN_COST_SHARE: f64 = 0.05;

    let cost = view.step.copying? - view.typical_value(|step| step.one_off_copying) as Time;
    if !view.shows_pattern() || view.share_of_step(cost) <= MIN_COST_SHARE {
        return None;
    }
    let per_step = |value_of: fn(&CopyVolume) -> f64| {
        let total: f64 = view.summary.copies.iter().map(value_of).sum();
        (total * view.per_step_factor).round() as u64
    };
    let count = per_step(|volume| volume.count as f64);
    let blocking = per_step(|volume| volume.blocking as f64);
    let moved = match per_step(|volume| volume.bytes as f64) {
        0 => String::new(),
        bytes => tr!(" move {size}, and", size = size(bytes)),
    };
    let evidence = tr!(
        "{count} large copies{moved} run with no kernel beside them. {blocking} of them block the host.",
        count,
        moved,
        blocking
    );
    let remedy = advice::copies(view.workload, 2 * blocking > count);
    Some(
        Finding::new(
            FindingKind::Copies,
            phrase("the device waits for copies of memory"),
        )
        .with_cost(cost)
        .with_evidence(evidence)
        .with_advice(tr!("{remedy} Keep on the device what need not move.", remedy)),
    )
}

fn ai_cpu(view: &RankView) -> Option<Finding> {
    const MIN_DURATION: Time = 20 * MICROSECOND;
    const MIN_COUNT_WITHOUT_STEPS: u64 = 3;
    /// These kernels take batches from the host's queue, and exist only on the AI CPU.
    const QUEUE_KERNELS: [&str; 2] = ["GetNext", "InitData"];

    let summary = view.summary;
    let typical = typical_indices(&summary.steps);
    // What only the first of several steps does is start-up.
    let later_steps = &typical[usize::from(typical.len() > 1)..];
    if !later_steps
        .iter()
        .any(|&index| summary.patterns.uses_ai_cpu[index])
    {
        return None;
    }
    let is_fallback = |name: &Name, total: &SliceTotal| {
        let recurs = summary.has_whole_steps() || total.count >= MIN_COUNT_WITHOUT_STEPS.min(summary.kernels);
        total.longest >= MIN_DURATION && recurs && !QUEUE_KERNELS.iter().any(|kernel| name.contains(kernel))
    };
    let StepTotal {
        count,
        time: cost,
        costliest,
    } = view.total_per_step(&summary.on_ai_cpu, is_fallback)?;
    let evidence = tr!(
        "{count} of them, with most of the time in {costliest}.",
        count,
        costliest
    );
    let advice = phrase(
        "Give these operators a type that the AI Core has, \
        such as int32 or float32 for int64 or float64, or use others.",
    );
    Some(
        Finding::new(FindingKind::AiCpu, phrase("kernels fall back to the AI CPU"))
            .with_cost(cost)
            .with_evidence(evidence)
            .with_advice(advice),
    )
}

/// Whether a kernel only changes the layout of a tensor. A transposed convolution does more.
fn is_format_conversion(kernel: &str) -> bool {
    let op_type = kernels::type_in(kernel).to_ascii_lowercase();
    let without_digits = op_type.trim_end_matches(|last: char| last.is_ascii_digit());
    op_type.contains("transdata") || (without_digits.ends_with("transpose") && !op_type.contains("conv"))
}

/// The operator that spends the most time in kernels of a type, if the kernels' names show it.
fn main_operator<'a>(view: &RankView<'a>, op_type: &str) -> Option<&'a str> {
    let launches = view.total_per_step(&view.summary.by_symbol, |name, _| {
        kernels::launch_parts(name).is_some_and(|(_, launched_type)| launched_type == op_type)
    })?;
    let (operator, _) = kernels::launch_parts(launches.costliest)?;
    Some(operator)
}

fn format_conversion(view: &RankView) -> Option<Finding> {
    const MIN_COMPUTING_SHARE: f64 = 0.05;

    let StepTotal {
        count,
        time: cost,
        costliest,
    } = view.total_per_step(&view.summary.by_kernel, |name, _| is_format_conversion(name))?;
    let computing_share = share(cost, view.step.computing?);
    if computing_share <= MIN_COMPUTING_SHARE {
        return None;
    }
    let operator = main_operator(view, costliest)
        .map(|operator| tr!(", above all for {operator}", operator))
        .unwrap_or_default();
    let evidence = tr!(
        "{count} TransData and Transpose kernels are {percent} of the computing, most of it {costliest}{operator}.",
        count,
        percent = percent(computing_share),
        costliest,
        operator
    );
    let text = phrase("tensors keep being converted between formats");
    let advice = advice::format_conversion(view.workload);
    Some(
        Finding::new(FindingKind::FormatConversion, text)
            .with_cost(cost)
            .with_evidence(evidence)
            .with_advice(advice),
    )
}

fn fusible_run(view: &RankView) -> Option<Finding> {
    const MIN_COST_SHARE: f64 = 0.01;
    /// The name of a kernel on a GPU may be a whole C++ signature.
    const MAX_NAME_WIDTH: usize = 80;

    let run = view.summary.patterns.worst_run.as_ref()?;
    let cost = run.idle.min(view.recurring_idle_time().unwrap_or(run.idle));
    if !view.shows_pattern() || view.share_of_step(cost) <= MIN_COST_SHARE {
        return None;
    }
    let evidence = tr!(
        "{count} kernels from {name} to {other_name} come {other_count} times, with the device under 40% busy.",
        count = run.op_types.len(),
        name = shorten(run.op_types.first()?, MAX_NAME_WIDTH),
        other_name = shorten(run.op_types.last()?, MAX_NAME_WIDTH),
        other_count = run.count
    );
    let text = phrase("a run of small kernels is launched again and again");
    let advice = advice::fusion(view.workload);
    Some(
        Finding::new(FindingKind::FusibleRun, text)
            .with_cost(cost)
            .with_evidence(evidence)
            .with_advice(advice),
    )
}
