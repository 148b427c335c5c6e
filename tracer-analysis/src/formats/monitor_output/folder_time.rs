//! The time at the start of a folder's name, such as `Dec03_21-34-40`. It has no year, so the times form a circle.

use std::fmt;
use std::str::FromStr;

use jiff::civil::{DateTime, date};

const FORMAT: &str = "%b%d_%H-%M-%S";
/// Every day of every year is in this one too.
const LEAP_YEAR: i16 = 2024;
const SECONDS_IN_YEAR: i64 = 366 * 24 * 3600;

/// A time of the year.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct FolderTime(DateTime);

/// The times from `since` to `until`, with both of them. It may pass the new year.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TimeRange {
    /// With `None`, it begins with the first run.
    pub since: Option<FolderTime>,
    /// With `None`, it ends with the last run.
    pub until: Option<FolderTime>,
}

impl FolderTime {
    /// The seconds from `earlier` to this time, going forwards through the new year if need be.
    pub(super) fn seconds_after(self, earlier: Self) -> i64 {
        self.0
            .duration_since(earlier.0)
            .as_secs()
            .rem_euclid(SECONDS_IN_YEAR)
    }

    /// The first of some times is taken to be the one after the longest pause.
    pub(super) fn first_of(times: impl Iterator<Item = Self>) -> Option<Self> {
        let mut times: Vec<Self> = times.collect();
        times.sort_unstable();
        let previous_times = times.last().into_iter().chain(&times);
        let after_pauses = times.iter().zip(previous_times);
        let (first, _) = after_pauses.max_by_key(|(time, previous)| time.seconds_after(**previous))?;
        Some(*first)
    }
}

impl FromStr for FolderTime {
    type Err = String;

    /// A time with a year, such as `2026-12-03 21:34:40`, is accepted too.
    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let with_year = |time: DateTime| date(LEAP_YEAR, time.month(), time.day()).to_datetime(time.time());
        DateTime::strptime(format!("%Y {FORMAT}"), format!("{LEAP_YEAR} {text}"))
            .or_else(|_| text.parse().map(with_year))
            .map(Self)
            .map_err(|_| "expected the time that a folder's name begins with, such as Dec03_21-34-40".into())
    }
}

impl fmt::Display for FolderTime {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.strftime(FORMAT).fmt(formatter)
    }
}

impl TimeRange {
    /// `all` are the times of all folders, which show where an open end of the range lies.
    pub fn contains(&self, time: Option<FolderTime>, all: &[FolderTime]) -> bool {
        let Some(time) = time else {
            return *self == Self::default();
        };
        let ends = self.since.into_iter().chain(self.until);
        let first = FolderTime::first_of(all.iter().copied().chain(ends)).unwrap_or(time);
        match (self.since, self.until) {
            (Some(since), Some(until)) => time.seconds_after(since) <= until.seconds_after(since),
            (Some(since), None) => time.seconds_after(first) >= since.seconds_after(first),
            (None, Some(until)) => time.seconds_after(first) <= until.seconds_after(first),
            (None, None) => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_has_both_its_ends_and_may_pass_the_new_year() {
        let all = [
            "Dec30_10-00-00",
            "dec31_23-59-59",
            "2027-01-01 00:00:01",
            "Feb29_12-00-00",
        ];
        let all = all.map(|text| text.parse::<FolderTime>().unwrap());
        let inside = |since: Option<usize>, until: Option<usize>| {
            let range = TimeRange {
                since: since.map(|index| all[index]),
                until: until.map(|index| all[index]),
            };
            all.map(|time| range.contains(Some(time), &all))
        };

        assert_eq!(inside(Some(1), Some(2)), [false, true, true, false]);
        assert_eq!(inside(Some(1), None), [false, true, true, true]);
        assert_eq!(inside(None, Some(2)), [true, true, true, false]);
        assert_eq!(all[2].to_string(), "Jan01_00-00-01");
    }
}
