//! Estimates how long a rank's collectives move data, without their waiting and without single slow ones.

use std::collections::BTreeMap;

use super::rank_view::{CollectiveView, RankView};
use crate::analysis::statistics::{CountAndTime, lower_median, saturating_sum, scaled};
use crate::analysis::summary::CollectiveRecord;
use crate::model::{MILLISECOND, Name, Time};

/// An all-reduce that takes longer than this, and a nanosecond for each byte, waits for a rank that was not captured.
const MAX_LATENCY: Time = 5 * MILLISECOND;
/// A collective counts for at most this many times the median of those that are like it, if their size is known.
const MAX_TIMES_THE_MEDIAN: Time = 3;

/// What collectives that should take the same time have in common.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct Likeness<'a> {
    pub communicator: &'a Name,
    pub operation: &'a Name,
    pub bytes: Option<i64>,
}

/// For each kind of the wanted collectives, its number among those that were kept, and its transfer time in one step.
pub(super) fn like_transfers<'a>(
    view: &RankView<'a>,
    is_wanted: impl Fn(&CollectiveRecord) -> bool,
) -> BTreeMap<Likeness<'a>, CountAndTime> {
    let mut times: BTreeMap<Likeness, Vec<Time>> = BTreeMap::new();
    for collective in view
        .collectives
        .iter()
        .filter(|collective| is_wanted(collective.record))
    {
        let record = collective.record;
        let likeness = Likeness {
            communicator: &record.communicator,
            operation: &record.operation,
            bytes: record.bytes,
        };
        times.entry(likeness).or_default().push(transfer_time(collective));
    }
    let all_per_kept = view.summary.collectives as f64 / view.collectives.len().max(1) as f64;
    let total_of = |likeness: &Likeness, times: &[Time]| {
        let median = lower_median(times.iter().copied()).unwrap_or(0);
        let limit = likeness
            .bytes
            .map_or(Time::MAX, |_| median.saturating_mul(MAX_TIMES_THE_MEDIAN));
        let kept_time = saturating_sum(times.iter().map(|&time| time.min(limit)));
        CountAndTime {
            count: times.len() as u64,
            time: view.time_per_step(scaled(kept_time, all_per_kept)),
        }
    };
    times
        .into_iter()
        .map(|(likeness, times)| (likeness, total_of(&likeness, &times)))
        .collect()
}

/// The sum of [`like_transfers`].
pub(super) fn transfers(view: &RankView, is_wanted: impl Fn(&CollectiveRecord) -> bool) -> CountAndTime {
    like_transfers(view, is_wanted).into_values().sum()
}

fn transfer_time(collective: &CollectiveView) -> Time {
    let record = collective.record;
    // The size of another collective is only this rank's part of what moves.
    let limit = match record.bytes {
        Some(bytes) if record.operation.eq_ignore_ascii_case("allReduce") => {
            bytes.max(0).saturating_add(MAX_LATENCY)
        }
        _ => Time::MAX,
    };
    record.transit.unwrap_or(collective.shortest.min(limit))
}
