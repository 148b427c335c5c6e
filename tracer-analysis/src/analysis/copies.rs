//! When a unit's copies between host and device were under way.
//!
//! MSPTI has no record of a copy on the device. One that blocks lasts as long as its call. One that does not is known to
//! be under way during its call, and then while something waits for it: a kernel that has been launched, or the host.

use super::summary::Activity;
use crate::model::{Category, MICROSECOND, Slice, Spans, StepData, Time, key, name, vocabulary};

/// A copy of up to this size is all latency, and only a way of waiting for the device.
const SMALL_BYTES: i64 = 64 << 10;
/// The same for one whose size is not known.
const SHORT: Time = 100 * MICROSECOND;
/// No link is slower, so a longer wait is for something else.
const SLOWEST_BYTES_PER_NANOSECOND: i64 = 1;
/// A kernel that starts later than this after its launch has waited for something.
const DISPATCH: Time = 50 * MICROSECOND;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Volume {
    pub count: u64,
    pub bytes: i64,
    /// How many of them hold the host up.
    pub blocking: u64,
}

#[derive(Default)]
pub struct Copies {
    pub spans: Spans,
    pub volume: Volume,
}

fn bytes(copy: &Slice) -> Option<i64> {
    let in_rows = || {
        Some(
            copy.number(name!("rows"))?
                .saturating_mul(copy.number(name!("row_bytes"))?),
        )
    };
    copy.number(key::BYTES).or_else(in_rows)
}

/// The vendor's profiler puts a call's level before its name.
fn call_name(call: &Slice) -> &str {
    call.name.split_once('@').map_or(&call.name, |(_, name)| name)
}

fn is_large(copy: &Slice) -> bool {
    bytes(copy).map_or(copy.duration() >= SHORT, |bytes| bytes > SMALL_BYTES)
}

fn is_call(slice: &Slice) -> bool {
    let copies =
        || call_name(slice).starts_with("aclrtMemcpy") || vocabulary::BLOCKING_COPIES.contains(&&*slice.name);
    slice.category == Category::Api && !slice.inferred.end && copies()
}

/// Another profiler's record of a copy on the device.
fn is_task(slice: &Slice) -> bool {
    slice.category == Category::Task
        && slice
            .name
            .get(..6)
            .is_some_and(|it| it.eq_ignore_ascii_case("memcpy"))
}

impl Copies {
    /// `work` is the unit's, in order of start.
    pub fn of(unit: &StepData, work: &[&Slice]) -> Self {
        let (mut spans, mut volume, mut queued) = (Vec::new(), Volume::default(), Vec::new());
        for copy in unit
            .slices
            .iter()
            .filter(|it| (is_call(it) || is_task(it)) && is_large(it))
        {
            let is_async = is_call(copy) && copy.name.contains("Async");
            match bytes(copy) {
                None if is_async => continue,
                bytes => queued.extend(bytes.filter(|_| is_async).map(|bytes| (copy.start, bytes))),
            }
            spans.push((copy.start, copy.end));
            volume.count += 1;
            volume.bytes = volume.bytes.saturating_add(bytes(copy).unwrap_or(0));
            volume.blocking += u64::from(is_call(copy) && !is_async);
        }
        if !queued.is_empty() {
            queued.sort_unstable();
            spans.extend(awaited(&queued, unit, work));
        }
        Self {
            spans: spans.into_iter().collect(),
            volume,
        }
    }
}

/// The stretches for which the copies that were `queued`, at those times and with those sizes, kept the device from its work.
fn awaited(queued: &[(Time, i64)], unit: &StepData, work: &[&Slice]) -> Vec<(Time, Time)> {
    // When each waiter began to wait, and when it was let go.
    let launched = work.iter().filter(|it| it.category == Category::Kernel);
    let launched = launched.filter_map(|it| Some((unit.slices[it.cause? as usize].start, it.start)));
    let is_wait = |it: &&Slice| {
        !it.inferred.end && Activity::of(it.category, &it.name) == Some(Activity::Synchronising)
    };
    let mut waiters: Vec<_> = launched
        .chain(unit.slices.iter().filter(is_wait).map(|it| (it.start, it.end)))
        .collect();
    waiters.sort_unstable();
    let busy: Spans = work.iter().map(|it| (it.start, it.end)).collect();
    let earlier_work = unit.device.and_then(|it| it.busy_until).unwrap_or(Time::MIN);

    let first_waiter = |time: Time| waiters.partition_point(|(began, _)| *began < time);
    let mut spans = Vec::new();
    for batch in queued.chunk_by(|a, b| first_waiter(a.0) == first_waiter(b.0)) {
        let Some(&(_, end)) = waiters
            .get(first_waiter(batch[0].0))
            .filter(|(began, end)| end - began > DISPATCH)
        else {
            continue;
        };
        let longest = batch
            .iter()
            .map(|(_, bytes)| bytes / SLOWEST_BYTES_PER_NANOSECOND)
            .fold(0, Time::saturating_add);
        // The stream comes to the copies when it has run the work ahead of them.
        let ahead = busy
            .within((batch[0].0, end))
            .map(|(_, end)| end)
            .last()
            .unwrap_or(batch[0].0);
        let start = ahead.max(earlier_work);
        spans.extend((start < end).then(|| (start, end.min(start.saturating_add(longest)))));
    }
    spans
}
