//! Finds the steps that lack work because their file was cut off. Work that is missing must not count as idle time.

use foldhash::{HashMap, HashSet};

use crate::model::{Category, Rank, Slice, StepData, Track};

/// How the names of the calls begin that always give the device a kernel or a collective.
const LAUNCHES: [&str; 4] = [
    "Node@launch",
    "cudaLaunchKernel",
    "cuLaunchKernel",
    "hipLaunchKernel",
];

/// Marks as partial each step that may lack work: those from the first end of a track, and those with a launch that has no work.
pub fn mark_cut_steps(steps: &mut [StepData], rank: &Rank) {
    let whole_count = if lacks_all_collectives(steps, rank) {
        0
    } else {
        first_end_of_a_track(steps)
    };
    for (index, step) in steps.iter_mut().enumerate() {
        let lost_launches = launches_without_work(step);
        if index >= whole_count || lost_launches > 0 {
            step.partial = true;
            if let Some(device) = &mut step.device {
                device.missing = device.missing.max(lost_launches).max(1);
            }
        }
    }
}

fn lacks_all_collectives(steps: &[StepData], rank: &Rank) -> bool {
    let mut slices = steps.iter().flat_map(|step| &step.slices);
    rank.world_size > Some(1) && !slices.any(|slice| slice.category == Category::Collective)
}

/// The index of the earliest step that is the last one on some track.
///
/// Profilers write each track in order of time, but may write one track after another. So any track may be the one that was cut.
fn first_end_of_a_track(steps: &[StepData]) -> usize {
    let mut last_steps: HashMap<&Track, usize> = HashMap::default();
    for (index, step) in steps.iter().enumerate() {
        for slice in &step.slices {
            if step.device.is_none() || slice.category.is_work() {
                last_steps.insert(&slice.track, index);
            }
        }
    }
    last_steps.into_values().min().unwrap_or(0)
}

fn launches_without_work(step: &StepData) -> u64 {
    let causes: HashSet<u32> = step.slices.iter().filter_map(|slice| slice.cause).collect();
    let is_launch = |slice: &Slice| {
        slice.category == Category::Api && LAUNCHES.iter().any(|launch| slice.name.starts_with(launch))
    };
    let slices = step.slices.iter().zip(0..);
    slices
        .filter(|(slice, index)| is_launch(slice) && !causes.contains(index))
        .count() as u64
}
