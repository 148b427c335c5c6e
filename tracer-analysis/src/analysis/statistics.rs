//! Medians, shares and sums of times.

use borsh::{BorshDeserialize, BorshSerialize};

use crate::model::Time;

/// The median. For an even number of values, it is the upper of the two in the middle.
pub(super) fn median(times: impl IntoIterator<Item = Time>) -> Option<Time> {
    let mut times: Vec<Time> = times.into_iter().collect();
    if times.is_empty() {
        return None;
    }
    let middle = times.len() / 2;
    let (_, median, _) = times.select_nth_unstable(middle);
    Some(*median)
}

/// The median. For an even number of values, it is the lower of the two in the middle.
pub(super) fn lower_median(times: impl IntoIterator<Item = Time>) -> Option<Time> {
    median(times.into_iter().map(|time| -time)).map(|time| -time)
}

/// The value that a quarter of the values are below.
pub(super) fn lower_quartile(times: impl IntoIterator<Item = Time>) -> Option<Time> {
    let mut times: Vec<Time> = times.into_iter().collect();
    let index = times.len().checked_sub(1)? / 4;
    let (_, quartile, _) = times.select_nth_unstable(index);
    Some(*quartile)
}

/// A percentile of sorted times. It uses the nearest-rank method, so the result is always one of the times.
pub fn percentile(sorted: &[Time], percent: usize) -> Option<Time> {
    let index = (sorted.len() * percent).div_ceil(100).checked_sub(1)?;
    sorted.get(index).copied()
}

/// `part / whole`, with a `whole` of at least 1.
pub(super) fn share(part: Time, whole: Time) -> f64 {
    part as f64 / whole.max(1) as f64
}

/// A sum that cannot overflow, even for the times of a damaged file.
pub(super) fn saturating_sum(times: impl IntoIterator<Item = Time>) -> Time {
    times.into_iter().fold(0, Time::saturating_add)
}

/// `time * factor`, rounded towards zero.
pub(super) fn scaled(time: Time, factor: f64) -> Time {
    (time as f64 * factor) as Time
}

/// A number of occurrences, and their total time.
#[derive(BorshDeserialize, BorshSerialize, Clone, Copy, Debug, Default)]
pub(super) struct CountAndTime {
    pub count: u64,
    pub time: Time,
}

impl CountAndTime {
    /// Adds one occurrence.
    pub fn add_one(&mut self, time: Time) {
        self.add(Self { count: 1, time });
    }

    /// Adds all occurrences of another.
    pub fn add(&mut self, other: Self) {
        self.count += other.count;
        self.time = self.time.saturating_add(other.time);
    }
}

impl std::iter::Sum for CountAndTime {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut sum = Self::default();
        for part in parts {
            sum.add(part);
        }
        sum
    }
}
