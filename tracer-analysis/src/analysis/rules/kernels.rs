//! Rules for kernels that should be faster: by a fused form, by their use of the cores, or by their shapes.

use std::cmp::Reverse;

use foldhash::HashMap;

use super::rank_view::{RankView, Rule};
use crate::analysis::finding::{Finding, FindingKind};
use crate::analysis::statistics::{saturating_sum, scaled, share};
use crate::analysis::typical_steps::typical_indices;
use crate::analysis::workload::Framework;
use crate::model::Name;
use crate::model::language::{phrase, tr};
use crate::model::quantity::{percent, time};
use crate::model::text::shorten;

pub(super) const RULES: &[Rule] = &[
    fused_forms,
    unbound_kernels,
    idle_cores,
    unaligned_shapes,
    changing_shapes,
];

/// What is wrong with some kernels is reported if it is more than this share of the computing.
const MIN_COMPUTING_SHARE: f64 = 0.05;
const MAX_SHAPES_WIDTH: usize = 60;

fn fused_forms(view: &RankView) -> Option<Finding> {
    const MIN_SHARE: f64 = 0.01;

    let has_kernels = view.summary.kernels > 0;
    if (has_kernels && view.workload.is_gpu) || view.workload.framework == Some(Framework::MindSpore) {
        return None;
    }
    let mut forms: Vec<_> = view.summary.fusions.totals.iter().collect();
    forms.sort_by_key(|(_, total)| Reverse(total.time));
    let cost = view.time_per_step(saturating_sum(forms.iter().map(|(_, total)| total.time)));
    if share(cost, view.step.computing.unwrap_or(view.step.duration)) <= MIN_SHARE {
        return None;
    }
    let times: Vec<String> = forms
        .iter()
        .map(|(form, total)| format!("{} {}", form.name(), time(view.time_per_step(total.time))))
        .collect();
    let operators: Vec<&str> = forms.iter().map(|(form, _)| form.operator()).collect();
    let evidence = if has_kernels {
        tr!(
            "Their kernels take: {times}. Their backward passes are not counted.",
            times = times.join(", ")
        )
    } else {
        tr!(
            "On the host they take: {times}. Their backward passes are not counted.",
            times = times.join(", ")
        )
    };
    let advice = tr!(
        "Use these of torch_npu, in this order: {operators}. The cost is the time that the sequences take now.",
        operators = operators.join(", ")
    );
    Some(
        Finding::new(
            FindingKind::FusedForms,
            phrase("sequences of operators have a fused form on Ascend"),
        )
        .with_cost(cost)
        .with_evidence(evidence)
        .with_advice(advice),
    )
}

fn unbound_kernels(view: &RankView) -> Option<Finding> {
    let unbound = &view.summary.patterns.unbound;
    let saving = view.time_per_step(saturating_sum(unbound.values().map(|kernels| kernels.saving)));
    if share(saving, view.step.computing?) <= MIN_COMPUTING_SHARE {
        return None;
    }
    let (inputs, worst) = unbound
        .iter()
        .max_by_key(|&(inputs, kernels)| (kernels.saving, inputs))?;
    let total = time(view.time_per_step(saturating_sum(unbound.values().map(|kernels| kernels.time))));
    let mut evidence = tr!(
        "In {total} of kernels no unit reaches its target. Most would be saved in {kernel}.",
        total,
        kernel = with_shapes(&inputs.op_type, inputs.shapes.as_ref())
    );
    if let Some(pipe) = &worst.pipe {
        let reached = percent(1.0 - share(worst.saving, worst.time));
        evidence += &tr!(
            " There {pipe} comes nearest, at {reached} of its target.",
            pipe,
            reached
        );
    }
    let advice = phrase(
        "Use shapes that are multiples of 16 or 256, or a fused operator. \
        The cost is what reaching the targets would save.",
    );
    Some(
        Finding::new(
            FindingKind::UnboundKernels,
            phrase("kernels leave their cores' units underused"),
        )
        .with_cost(saving)
        .with_evidence(evidence)
        .with_advice(advice),
    )
}

/// The blocks of a kernel run in rounds, and in the last round some cores may have none.
fn idle_cores(view: &RankView) -> Option<Finding> {
    /// A chip with at least this many cube cores has two vector cores for each.
    const MIN_CORES_OF_KNOWN_CHIPS: u32 = 20;

    let chip = &view.rank.chip;
    let cube_cores = chip.cores.or(chip.cube_cores().map(|cube| cube.cores));
    let cube_cores = cube_cores.filter(|cores| *cores >= MIN_CORES_OF_KNOWN_CHIPS)?;
    let mut losses = Vec::new();
    for (kind, total) in &view.summary.patterns.by_blocks {
        let cores = u64::from(cube_cores) * if kind.is_on_vector_cores { 2 } else { 1 };
        let places = u64::from(kind.blocks).next_multiple_of(cores).max(1);
        losses.push((
            scaled(*total, 1.0 - f64::from(kind.blocks) / places as f64),
            kind,
            cores,
        ));
    }
    let cost = view.time_per_step(saturating_sum(losses.iter().map(|(loss, ..)| *loss)));
    if share(cost, view.step.computing?) <= MIN_COMPUTING_SHARE {
        return None;
    }
    let (_, worst, cores) = losses.into_iter().max()?;
    let evidence = tr!(
        "Their number of blocks is no multiple of the number of cores. Most is lost in {op_type}, with {blocks} blocks on {cores} cores.",
        op_type = worst.op_type,
        blocks = worst.blocks,
        cores
    );
    let advice = phrase(
        "Try a larger batch or other sizes for these operators, or tune their tiling. \
        The cost is what all cores at work would save at most.",
    );
    Some(
        Finding::new(
            FindingKind::IdleCores,
            phrase("kernels leave some of the cores without work"),
        )
        .with_cost(cost)
        .with_evidence(evidence)
        .with_advice(advice),
    )
}

fn unaligned_shapes(view: &RankView) -> Option<Finding> {
    if view.workload.is_gpu {
        return None;
    }
    let kernels = view.summary.kernel_shapes.iter();
    let unaligned: Vec<_> = kernels
        .filter_map(|(op_type, shapes, total)| {
            Some((total.time, op_type, shapes, unaligned_axis(op_type, shapes)?))
        })
        .collect();
    let total = view.time_per_step(saturating_sum(unaligned.iter().map(|(time, ..)| *time)));
    if share(total, view.step.computing?) <= MIN_COMPUTING_SHARE {
        return None;
    }
    let (_, op_type, shapes, (size, unit)) = unaligned.into_iter().max()?;
    let evidence = tr!(
        "Such kernels take {time}, most of it in {kernel}, where {size} is no multiple of {unit}.",
        time = time(total),
        kernel = with_shapes(op_type, Some(shapes)),
        size,
        unit
    );
    let advice = phrase("Pad the vocabulary, the hidden sizes or the sequences to such a multiple.");
    Some(
        Finding::new(
            FindingKind::UnalignedShapes,
            phrase("matrix products or attention have sizes that do not suit the cores"),
        )
        .with_evidence(evidence)
        .with_advice(advice),
    )
}

/// The size of an axis that is no multiple of what suits the kernel, with that unit. An axis below the unit is left alone.
fn unaligned_axis(op_type: &str, shapes: &str) -> Option<(u64, u64)> {
    const PRODUCT_UNIT: u64 = 256;
    const ATTENTION_UNIT: u64 = 128;

    let sizes_of = |shape: &str| {
        shape
            .split(',')
            .map(|size| size.trim().parse().ok())
            .collect::<Option<Vec<u64>>>()
    };
    let mut matrices = shapes
        .split(';')
        .filter_map(sizes_of)
        .filter(|sizes| sizes.len() >= 2);
    let (axes, unit) = if op_type.to_ascii_lowercase().contains("matmul") {
        let inner_axes = matrices.take(2).filter_map(|sizes| sizes.last().copied());
        (inner_axes.collect(), PRODUCT_UNIT)
    } else if op_type.starts_with("FlashAttention") {
        // Of the query's two middle axes, the longer is the sequence, in either layout.
        let [_, first, second, head] = matrices.next()?[..] else {
            return None;
        };
        (vec![first.max(second), head], ATTENTION_UNIT)
    } else {
        return None;
    };
    let size = axes.into_iter().find(|size| *size > unit && size % unit != 0)?;
    Some((size, unit))
}

fn changing_shapes(view: &RankView) -> Option<Finding> {
    const MIN_LATER_STEPS: usize = 2;
    const MIN_NEW_SHAPES: u64 = 4;

    let summary = view.summary;
    let totals = [&summary.kernel_shapes, &summary.operator_shapes]
        .into_iter()
        .find(|totals| !totals.is_empty())?;
    let typical = typical_indices(&summary.steps);
    let later_steps = typical.get(1..).filter(|_| summary.has_whole_steps())?;
    let changed = later_steps
        .iter()
        .filter(|index| totals.new_in_step(**index) >= MIN_NEW_SHAPES)
        .count();
    // A server's batches differ by design.
    if view.rank.serving_engine.is_some() || changed < MIN_LATER_STEPS || 2 * changed <= later_steps.len() {
        return None;
    }
    let mut shapes_by_name: HashMap<&Name, u64> = HashMap::default();
    for (name, ..) in totals.iter() {
        *shapes_by_name.entry(name).or_default() += 1;
    }
    let (name, count) = shapes_by_name
        .into_iter()
        .max_by_key(|&(name, count)| (count, name))?;
    let evidence = tr!(
        "{changed} of the {other_count} steps after the first have shapes that no step before them had. {name} has the most, with {count}.",
        changed,
        other_count = later_steps.len(),
        name,
        count
    );
    let advice = phrase(
        "Pad the inputs to a few fixed lengths. Each new shape is tiled anew, \
        or compiled if jit_compile is on, and fragments the memory.",
    );
    Some(
        Finding::new(
            FindingKind::ChangingShapes,
            phrase("the operators' shapes change from step to step"),
        )
        .with_evidence(evidence)
        .with_advice(advice),
    )
}

fn with_shapes(op_type: &str, shapes: Option<&Name>) -> String {
    match shapes {
        Some(shapes) => format!("{op_type} [{}]", shorten(shapes, MAX_SHAPES_WIDTH)),
        None => op_type.into(),
    }
}
