//! A set of ranks or steps, written as people do: `0,4-7`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Ranges with both ends, in order and with gaps between them.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct RangeSet(Vec<(u64, u64)>);

impl RangeSet {
    pub fn of_ranges(ranges: impl IntoIterator<Item = (u64, u64)>) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().collect();
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1.saturating_add(1);
            kept.1 = if touches { kept.1.max(next.1) } else { kept.1 };
            touches
        });
        Self(ranges)
    }

    pub fn contains(&self, number: u64) -> bool {
        self.0
            .iter()
            .any(|(first, last)| (*first..=*last).contains(&number))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn count(&self) -> u64 {
        self.0.iter().fold(0, |sum: u64, (first, last)| {
            sum.saturating_add(last - first).saturating_add(1)
        })
    }

    pub fn without(&self, others: &Self) -> Self {
        let mut left = self.0.clone();
        for &(from, to) in &others.0 {
            let split = |(first, last): (u64, u64)| {
                [
                    (first < from).then(|| (first, last.min(from - 1))),
                    (last > to).then(|| (first.max(to + 1), last)),
                ]
            };
            left = left.into_iter().flat_map(split).flatten().collect();
        }
        Self(left)
    }

    /// Such as `rank 3`, or `ranks 0-7`.
    pub fn labelled(&self, noun: &str) -> String {
        format!("{noun}{} {self}", if self.count() == 1 { "" } else { "s" })
    }
}

impl FromIterator<u64> for RangeSet {
    fn from_iter<I: IntoIterator<Item = u64>>(numbers: I) -> Self {
        Self::of_ranges(numbers.into_iter().map(|number| (number, number)))
    }
}

impl FromStr for RangeSet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let [first, last] = [first, last].map(|end| end.trim().parse::<u64>().ok());
            first.zip(last).filter(|(first, last)| first <= last)
        };
        let list = text
            .trim()
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'))
            .unwrap_or(text);
        let ranges: Option<Vec<_>> = list.trim().trim_end_matches(',').split(',').map(range).collect();
        ranges
            .map(Self::of_ranges)
            .ok_or_else(|| "expected numbers and rising ranges, such as 0,4-7".into())
    }
}

impl fmt::Display for RangeSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |(first, last): &(u64, u64)| {
            if first == last {
                first.to_string()
            } else {
                format!("{first}-{last}")
            }
        };
        formatter.pad(&self.0.iter().map(text).collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_joined_and_taken_from_each_other() {
        let [some, others] = ["[7, 0,4-6, 5,]", "5,7-9"].map(|text| text.parse::<RangeSet>().unwrap());
        assert_eq!((some.labelled("rank"), some.count()), ("ranks 0,4-7".into(), 5));
        assert_eq!(some.without(&others).to_string(), "0,4,6");
        for wrong in ["", "3-1", "-1", "1-", "a", "1,,2", "1 2"] {
            assert!(wrong.parse::<RangeSet>().is_err(), "{wrong}");
        }
    }
}
