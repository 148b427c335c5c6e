//! Copies and kernels that should not be there, or should be faster.

use super::{Rule, Subject};
use crate::analysis::copies::Volume;
use crate::analysis::{Finding, FindingKind, share};
use crate::model::quantity::{percent, size, time};
use crate::model::{MICROSECOND, kernels};

pub const RULES: [Rule; 5] = [copies, ai_cpu, format_conversion, unbound_kernels, fusible_run];

fn copies(it: &Subject) -> Option<Finding> {
    let cost = it.step.copying.filter(|cost| it.share(*cost) > 0.05)?;
    let in_step = |figure: fn(&Volume) -> f64| it.summary.copies.iter().map(figure).sum::<f64>() * it.scale;
    let [count, blocking, bytes] = [
        in_step(|it| it.count as f64),
        in_step(|it| it.blocking as f64),
        in_step(|it| it.bytes as f64),
    ]
    .map(|it| it.round() as u64);
    let moved = if bytes > 0 {
        format!(" move {}, and", size(bytes))
    } else {
        String::new()
    };
    let evidence = format!(
        "{count} large copies{moved} run with no kernel beside them. {blocking} of them block the host."
    );
    let advice = match 2 * blocking > count {
        true => {
            "Pin the host's memory and copy with non_blocking=True on a second stream. Keep on the device what need not move."
        }
        false => {
            "Copy on a second stream, a step ahead, so that kernels run meanwhile. Keep on the device what need not move."
        }
    };
    Some(Finding::new(
        FindingKind::Copies,
        cost,
        "the device waits for copies of memory".into(),
        evidence,
        advice,
    ))
}

fn ai_cpu(it: &Subject) -> Option<Finding> {
    let (count, total, costliest) = it.sum(&it.summary.on_ai_cpu, |_, total| {
        total.longest >= 20 * MICROSECOND
    })?;
    let evidence = format!("{count} of them, with most of the time in {costliest}.");
    let advice = "Give these operators a type that the AI Core has, such as int32 or float32 for int64 or float64, or use others.";
    Some(Finding::new(
        FindingKind::AiCpu,
        total,
        "kernels fall back to the AI CPU".into(),
        evidence,
        advice,
    ))
}

fn format_conversion(it: &Subject) -> Option<Finding> {
    let (count, total, costliest) = it.sum(&it.summary.by_kernel, |name, _| {
        let kind = kernels::type_in(name).to_ascii_lowercase();
        kind.contains("transdata")
            || kind
                .trim_end_matches(|c: char| c.is_ascii_digit())
                .ends_with("transpose")
                && !kind.contains("conv")
    })?;
    let of_computing = Some(share(total, it.step.computing?)).filter(|share| *share > 0.05)?;
    let launches = it.sum(&it.summary.by_symbol, |name, _| {
        kernels::launch_parts(name).is_some_and(|parts| *parts.1 == **costliest)
    });
    let operator = launches.and_then(|(.., launch)| kernels::launch_parts(launch));
    let operator = operator
        .map(|(operator, _)| format!(", above all for {operator}"))
        .unwrap_or_default();
    let evidence = format!(
        "{count} TransData and Transpose kernels are {} of the computing, most of it {costliest}{operator}.",
        percent(of_computing)
    );
    let advice = "Set torch_npu.npu.config.allow_internal_format = False, and keep tensors contiguous in the layout that their operators want.";
    Some(Finding::new(
        FindingKind::FormatConversion,
        total,
        "tensors keep being converted between formats".into(),
        evidence,
        advice,
    ))
}

fn unbound_kernels(it: &Subject) -> Option<Finding> {
    let patterns = &it.summary.patterns;
    let saving = it.per_step(patterns.unbound_saving);
    let (costliest, _) = patterns
        .unbound
        .iter()
        .max_by_key(|(name, time)| (**time, *name))?;
    (share(saving, it.step.computing?) > 0.05).then(|| {
        let total = time(it.per_step(patterns.unbound.values().sum()));
        let evidence = format!("In {total} of kernels no unit is busy for 80% of the time, most of it in {costliest}.");
        let advice = "Use shapes that are multiples of 16 or 256, or a fused operator. The cost is what reaching 80% would save.";
        Finding::new(FindingKind::UnboundKernels, saving, "kernels leave their cores' units underused".into(), evidence, advice)
    })
}

fn fusible_run(it: &Subject) -> Option<Finding> {
    let run = it
        .summary
        .patterns
        .repeated
        .as_ref()?
        .as_ref()
        .filter(|run| it.share(run.idle) > 0.01)?;
    let (length, first, last) = (run.names.len(), run.names.first()?, run.names.last()?);
    let evidence = format!(
        "{length} kernels from {first} to {last} come {} times, with the device under 40% busy.",
        run.count
    );
    let advice = "Replace them with a fused or a foreach operator, or compile that part.";
    Some(Finding::new(
        FindingKind::FusibleRun,
        run.idle,
        "a run of small kernels is launched again and again".into(),
        evidence,
        advice,
    ))
}
