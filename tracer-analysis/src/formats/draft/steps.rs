//! Puts each slice of one device in the step that asked for it.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::graphs::infer_request_times;
use super::slice::{DraftStep, RequestedSlice};
use crate::model::{DeviceCoverage, StepData, Time};

/// The start of the two spans before and after the steps, until their work gives them one.
const UNKNOWN_START: Time = Time::MAX;

/// Where a slice has been put.
#[derive(Clone, Copy)]
struct Position {
    step_index: u32,
    slice_index: u32,
}

/// Returns the steps in order. `slices` must not be empty. If `known_steps` is, the steps are inferred from the slices.
pub fn split_into_steps(
    mut slices: Vec<RequestedSlice>,
    known_steps: &[DraftStep],
    has_device: bool,
) -> Vec<StepData> {
    let is_inferred = known_steps.is_empty();
    let mut steps = if is_inferred {
        infer_steps(&slices)
    } else {
        known_steps.to_vec()
    };
    steps.sort_by_key(|step| step.start);
    infer_request_times(&mut slices, &steps);

    // Work that was asked for before the first step, or after the last, goes into a span of its own.
    let outer_span = DraftStep {
        start: UNKNOWN_START,
        ..DraftStep::default()
    };
    let mut step_data = vec![empty_step(&outer_span, true, has_device)];
    step_data.extend(steps.iter().map(|step| empty_step(step, is_inferred, has_device)));
    step_data.push(empty_step(&outer_span, true, has_device));

    let positions = distribute(slices, &steps, &mut step_data);
    renumber_causes(&mut step_data, &positions);
    step_data.retain(|step| step.start != UNKNOWN_START || !step.slices.is_empty());
    settle_times(&mut step_data, steps[0].start);
    step_data
}

/// Finds the steps of a capture that has them only as a column of its kernel table, or not at all.
fn infer_steps(slices: &[RequestedSlice]) -> Vec<DraftStep> {
    let has_numbers = slices.iter().any(|slice| slice.step.is_some());
    let mut steps: BTreeMap<Option<u64>, DraftStep> = BTreeMap::new();
    for RequestedSlice {
        slice, step: number, ..
    } in slices
    {
        if number.is_some() == has_numbers {
            let step = steps
                .entry(*number)
                .or_insert(DraftStep::spanning(slice, *number));
            step.start = step.start.min(slice.start);
            step.end = step.end.max(slice.end);
        }
    }
    steps.into_values().collect()
}

fn empty_step(step: &DraftStep, is_inferred: bool, has_device: bool) -> StepData {
    StepData {
        step: step.number,
        start: step.start,
        end: step.end,
        partial: step.partial,
        is_inferred,
        device: has_device.then_some(DeviceCoverage {
            missing: step.missing,
            busy_until: None,
        }),
        ..StepData::default()
    }
}

/// Moves the slices into `step_data`, which has one entry before those of `steps` and one after them.
///
/// Returns their positions, by draft index. The slices of other devices have none.
fn distribute(
    slices: Vec<RequestedSlice>,
    steps: &[DraftStep],
    step_data: &mut [StepData],
) -> Vec<Option<Position>> {
    let first_step_start = steps[0].start;
    let last_step_end = steps[steps.len() - 1].end;
    let index_by_number: HashMap<u64, usize> = steps
        .iter()
        .zip(1..)
        .filter_map(|(step, index)| Some((step.number?, index)))
        .collect();
    let mut positions = vec![None; slices.last().map_or(0, |last| last.draft_index as usize + 1)];
    for RequestedSlice {
        slice,
        step,
        requested_at,
        draft_index,
    } in slices
    {
        let time = requested_at.unwrap_or(slice.start);
        let step_index = match step.and_then(|number| index_by_number.get(&number)) {
            Some(index) => *index,
            None if slice.category.is_work() && time < first_step_start => 0,
            None if slice.category.is_work() && time > last_step_end => step_data.len() - 1,
            None => steps.partition_point(|step| step.start <= time).max(1),
        };
        let step_slices = &mut step_data[step_index].slices;
        positions[draft_index as usize] = Some(Position {
            step_index: step_index as u32,
            slice_index: step_slices.len() as u32,
        });
        step_slices.push(slice);
    }
    positions
}

/// Turns each cause from a draft index into an index within the step. A cause in another step is dropped.
fn renumber_causes(steps: &mut [StepData], positions: &[Option<Position>]) {
    for (step, step_index) in steps.iter_mut().zip(0..) {
        for slice in &mut step.slices {
            slice.cause = slice
                .cause
                .and_then(|cause| *positions.get(cause as usize)?)
                .filter(|position| position.step_index == step_index)
                .map(|position| position.slice_index);
        }
    }
}

/// Makes the steps follow each other, as writers need, and notes in each when the device became free for it.
fn settle_times(steps: &mut [StepData], first_step_start: Time) {
    let mut previous_end = 0;
    let mut busy_until = None;
    for (index, step) in steps.iter_mut().enumerate() {
        let work = || step.slices.iter().filter(|slice| slice.category.is_work());
        let work_start = work().map(|slice| slice.start).min();
        let work_end = work().map(|slice| slice.end).max();
        if step.start == UNKNOWN_START {
            let limit = if index == 0 { first_step_start } else { Time::MAX };
            step.start = work_start.unwrap_or(0).min(limit);
            step.end = work_end.unwrap_or(0).min(limit);
        }
        // Where the host's times are unknown, the gap before a step's first kernel belongs to that step.
        step.start = if step.is_inferred && index > 0 {
            previous_end
        } else {
            step.start.max(previous_end)
        };
        step.end = step.end.max(step.start);
        previous_end = step.end;
        if let Some(device) = &mut step.device {
            device.busy_until = busy_until;
        }
        busy_until = busy_until.max(work_end);
    }
}
