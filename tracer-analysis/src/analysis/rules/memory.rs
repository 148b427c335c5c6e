//! The rule for device memory that grows from step to step.

use super::rank_view::{RankView, Rule};
use crate::analysis::finding::{Finding, FindingKind};
use crate::model::language::{phrase, tr};
use crate::model::quantity::size;
use crate::model::text::counted;

pub(super) const RULES: &[Rule] = &[memory_growth];

/// Many jobs keep a few numbers from each step until they next write their log.
const MIN_BYTES_PER_STEP: u64 = 256 << 10;

fn memory_growth(view: &RankView) -> Option<Finding> {
    let kept = &view.summary.memory.kept;
    let lines = kept.lines()?;
    let largest = lines.first()?;
    let total = lines
        .iter()
        .map(|line| line.bytes_per_step)
        .fold(0, u64::saturating_add);
    if total < MIN_BYTES_PER_STEP {
        return None;
    }
    let text = tr!(
        "tensors from {name} stay from step to step",
        name = largest.name()
    );
    let evidence = tr!(
        "Over {steps}, device memory grew by {size} a step, and this line allocated {other_size} of it.",
        steps = counted(kept.steps(), "step"),
        size = size(total),
        other_size = size(largest.bytes_per_step)
    );
    let advice = phrase(
        "Find the list, cache or sum that holds these tensors, and store `.item()` or `.detach().cpu()` in it. \
                  If the job empties it later, `npu-trace monitor` shows no lasting growth.",
    );
    Some(
        Finding::new(FindingKind::MemoryGrowth, text)
            .with_evidence(evidence)
            .with_advice(advice),
    )
}
