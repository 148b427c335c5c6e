//! Finds when the copies between host and device were running in a step.
//!
//! MSPTI has no record of a copy on the device. A blocking copy lasts as long as its call. An asynchronous copy is
//! known to run during its call, and later while something waits for it: a kernel that has been launched, or the host.

use borsh::{BorshDeserialize, BorshSerialize};

use super::host_activity::{is_synchronisation, without_level};
use super::statistics::saturating_sum;
use crate::model::{Category, MICROSECOND, Slice, Span, Spans, StepData, Time, key, name, vocabulary};

/// A copy of up to this size is all latency. It is only a way of waiting for the device, and does not count.
const MAX_SMALL_BYTES: i64 = 64 << 10;
/// A copy of unknown size counts if it takes this long.
const MIN_LARGE_DURATION: Time = 100 * MICROSECOND;
/// No link is slower, so a longer wait is for something else.
const MIN_BYTES_PER_NANOSECOND: i64 = 1;
/// A kernel that starts later than this after its launch has waited for something.
const MAX_DISPATCH_TIME: Time = 50 * MICROSECOND;

/// How many large copies a step has, and how much they move.
#[derive(BorshDeserialize, BorshSerialize, Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct CopyVolume {
    pub count: u64,
    pub bytes: i64,
    /// How many of the copies block the host.
    pub blocking: u64,
}

/// The large copies of one step.
pub(super) struct Copies {
    /// The times at which any of them was running.
    pub spans: Spans,
    pub volume: CopyVolume,
}

/// An asynchronous copy that the host has put on a stream.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct QueuedCopy {
    time: Time,
    bytes: i64,
}

impl Copies {
    /// `work` is the step's kernels and collectives, in order of start.
    pub fn of(step: &StepData, work: &[&Slice]) -> Self {
        let mut spans = Vec::new();
        let mut volume = CopyVolume::default();
        let mut queued = Vec::new();
        for copy in &step.slices {
            let is_call = is_copy_call(copy);
            if !(is_call || is_copy_task(copy)) || !is_large(copy) {
                continue;
            }
            let bytes = size_of_copy(copy);
            let is_async = is_call && copy.name.contains("Async");
            if is_async {
                let Some(bytes) = bytes else { continue };
                queued.push(QueuedCopy {
                    time: copy.start,
                    bytes,
                });
            }
            spans.push(copy.span());
            volume.count += 1;
            volume.bytes = volume.bytes.saturating_add(bytes.unwrap_or(0));
            volume.blocking += u64::from(is_call && !is_async);
        }
        if !queued.is_empty() {
            queued.sort_unstable();
            spans.extend(awaited_spans(&queued, step, work));
        }
        Self {
            spans: spans.into_iter().collect(),
            volume,
        }
    }
}

fn size_of_copy(copy: &Slice) -> Option<i64> {
    copy.number(key::BYTES).or_else(|| {
        let rows = copy.number(name!("rows"))?;
        Some(rows.saturating_mul(copy.number(name!("row_bytes"))?))
    })
}

fn is_large(copy: &Slice) -> bool {
    match size_of_copy(copy) {
        Some(bytes) => bytes > MAX_SMALL_BYTES,
        None => copy.duration() >= MIN_LARGE_DURATION,
    }
}

fn is_copy_call(slice: &Slice) -> bool {
    slice.category == Category::Api
        && !slice.inferred.end
        && (without_level(&slice.name).starts_with("aclrtMemcpy")
            || vocabulary::BLOCKING_COPIES.contains(&slice.name.as_str()))
}

/// Whether a slice is another profiler's record of a copy on the device.
fn is_copy_task(slice: &Slice) -> bool {
    const PREFIX: &str = "memcpy";
    slice.category == Category::Task
        && slice
            .name
            .get(..PREFIX.len())
            .is_some_and(|start| start.eq_ignore_ascii_case(PREFIX))
}

/// The spans in which something waited for the device, in order: each kernel from its launch to its start, and each
/// synchronisation.
fn waits_for_device(step: &StepData, work: &[&Slice]) -> Vec<Span> {
    let mut waits = Vec::new();
    for kernel in work.iter().filter(|slice| slice.category == Category::Kernel) {
        if let Some(launch) = kernel.cause {
            waits.push((step.slices[launch as usize].start, kernel.start));
        }
    }
    for slice in &step.slices {
        if !slice.inferred.end && is_synchronisation(slice) {
            waits.push(slice.span());
        }
    }
    waits.sort_unstable();
    waits
}

/// The spans in which the `queued` copies, which are in order of time, kept something waiting.
fn awaited_spans(queued: &[QueuedCopy], step: &StepData, work: &[&Slice]) -> Vec<Span> {
    let waits = waits_for_device(step, work);
    let next_wait = |copy: &QueuedCopy| waits.partition_point(|&(start, _)| start < copy.time);
    let busy: Spans = work.iter().map(|slice| slice.span()).collect();

    let mut spans = Vec::new();
    for batch in queued.chunk_by(|one, other| next_wait(one) == next_wait(other)) {
        let Some(&(wait_start, wait_end)) = waits.get(next_wait(&batch[0])) else {
            continue;
        };
        if wait_end - wait_start <= MAX_DISPATCH_TIME {
            continue;
        }
        // The stream reaches the copies when it has run the work that is ahead of them.
        let queued_at = batch[0].time;
        let work_ahead_end = busy
            .within((queued_at, wait_end))
            .last()
            .map_or(queued_at, |(_, end)| end);
        let start = work_ahead_end.max(step.earlier_work_end());
        let max_duration = saturating_sum(batch.iter().map(|copy| copy.bytes / MIN_BYTES_PER_NANOSECOND));
        if start < wait_end {
            spans.push((start, wait_end.min(start.saturating_add(max_duration))));
        }
    }
    spans
}
