//! Kernels that should not be there, or should be faster.

use super::{Rule, Subject};
use crate::analysis::{Finding, share};
use crate::timeline::MICROSECOND;
use crate::timeline::quantity::{percent, time};

pub const RULES: [Rule; 4] = [ai_cpu, format_conversion, unbound_kernels, fusible_run];

fn ai_cpu(it: &Subject) -> Option<Finding> {
    let (count, total, dearest) = it.sum(&it.summary.by_kernel, |_, total| {
        total.kernel_type.as_deref() == Some("KERNEL_AICPU") && total.longest >= 20 * MICROSECOND
    })?;
    let evidence = format!("{count} of them, with most of the time in {dearest}.");
    let advice = "Give these operators a type that the AI Core has, such as int32 or float32 for int64 or float64, or use others.";
    Some(Finding::new("ai_cpu", total, "kernels fall back to the AI CPU".into(), evidence, advice))
}

fn format_conversion(it: &Subject) -> Option<Finding> {
    let (count, total, dearest) = it.sum(&it.summary.by_kernel, |name, total| {
        let kind = total.op_type.as_deref().unwrap_or(name);
        kind.contains("TransData")
            || kind.trim_end_matches(|c: char| c.is_ascii_digit()).ends_with("Transpose")
                && !kind.contains("Conv")
    })?;
    let of_computing = Some(share(total, it.step.computing?)).filter(|share| *share > 0.05)?;
    let evidence = format!(
        "{count} TransData and Transpose kernels are {} of the computing, most of it {dearest}.",
        percent(of_computing)
    );
    let advice = "Set torch_npu.npu.config.allow_internal_format = False, and keep tensors contiguous in the layout that their operators want.";
    Some(Finding::new(
        "format_conversion",
        total,
        "tensors keep being converted between formats".into(),
        evidence,
        advice,
    ))
}

fn unbound_kernels(it: &Subject) -> Option<Finding> {
    let patterns = &it.summary.patterns;
    let saving = it.per_step(patterns.unbound_saving);
    let (dearest, _) = patterns.unbound.iter().max_by_key(|(name, time)| (**time, *name))?;
    (share(saving, it.step.computing?) > 0.05).then(|| {
        let total = time(it.per_step(patterns.unbound.values().sum()));
        let evidence = format!("In {total} of kernels no unit is busy for 80% of the time, most of it in {dearest}.");
        let advice = "Use shapes that are multiples of 16 or 256, or a fused operator. The cost is what reaching 80% would save.";
        Finding::new("unbound_kernels", saving, "kernels leave their cores' units underused".into(), evidence, advice)
    })
}

fn fusible_run(it: &Subject) -> Option<Finding> {
    let run = it.summary.patterns.repeated.as_ref()?.as_ref().filter(|run| it.share(run.idle) > 0.01)?;
    let (length, first, last) = (run.names.len(), run.names.first()?, run.names.last()?);
    let evidence = format!(
        "{length} kernels from {first} to {last} come {} times, with the device under 40% busy.",
        run.count
    );
    let advice = "Replace them with a fused or a foreach operator, or compile that part.";
    Some(Finding::new(
        "fusible_run",
        run.idle,
        "a run of small kernels is launched again and again".into(),
        evidence,
        advice,
    ))
}
