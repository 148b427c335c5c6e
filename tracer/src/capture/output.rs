//! Hands a capture's sealed steps to its sink.
//!
//! The sink must know the rank before its first step, and that step may still correct what we know about the
//! rank. So the rank is introduced with the first step, or at the end if there is none.

use tracer_analysis::model::{Category, Rank, StepData, Track, counter, key};

use super::options::SliceFilter;
use super::sink::StepSink;

/// The last stage of a capture, between the assembler and the sink.
pub struct RankOutput {
    filter: SliceFilter,
    is_introduced: bool,
    /// A numbered step has gone to the sink, and not only stretches of time.
    pub has_steps: bool,
}

impl RankOutput {
    pub fn new(filter: SliceFilter) -> Self {
        Self {
            filter,
            is_introduced: false,
            has_steps: false,
        }
    }

    /// Introduces the rank to the sink, unless that has been done.
    pub fn introduce_once(
        &mut self,
        sink: &mut dyn StepSink,
        rank: &mut Rank,
        first_step: Option<&StepData>,
        is_aligned: bool,
    ) {
        if self.is_introduced {
            return;
        }
        self.is_introduced = true;
        if let Some(step) = first_step {
            correct_rank(rank, step);
        }
        rank.has_own_steps = !is_aligned;
        sink.introduce(rank);
    }

    pub fn record(&mut self, sink: &mut dyn StepSink, mut step: StepData) {
        self.has_steps |= step.step.is_some();
        // The vendor says that utilisation reads 0 while the device is profiled.
        if step.slices.iter().any(|slice| slice.category.is_work()) {
            step.counter_values
                .retain(|reading| !(reading.value == 0.0 && reading.counter == counter::UTILISATION));
        }
        sink.record(self.filter.apply(step));
    }
}

/// Replaces guesses about a rank with what its first step shows.
fn correct_rank(rank: &mut Rank, step: &StepData) {
    let device_of_kernels = step.slices.iter().find_map(|slice| match slice.track {
        Track::Stream { device, .. } => Some(device),
        _ => None,
    });
    rank.device = device_of_kernels.or(rank.device);
    if rank.is_rank_inferred {
        // No group gives a process a higher rank than the group of all processes does.
        let calls = step.slices.iter().filter(|slice| slice.category == Category::Api);
        let ranks_in_groups = calls.filter_map(|call| call.number(key::RANK_IN_GROUP)?.try_into().ok());
        rank.rank = ranks_in_groups.max().unwrap_or(rank.rank);
    }
}
