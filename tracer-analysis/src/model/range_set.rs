//! Sets of ranks or steps.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::model::language::Language;

/// A set of numbers, such as ranks or steps, that is written as `0,4-7`.
///
/// It stores inclusive ranges as `(first, last)`. They are in order, with gaps between them.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct RangeSet(Vec<(u64, u64)>);

impl RangeSet {
    /// The union of inclusive ranges, each given as `(first, last)`.
    pub fn of_ranges(ranges: impl IntoIterator<Item = (u64, u64)>) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().collect();
        ranges.sort_unstable();
        ranges.dedup_by(|(next_first, next_last), (_, kept_last)| {
            let touches = *next_first <= kept_last.saturating_add(1);
            if touches {
                *kept_last = (*kept_last).max(*next_last);
            }
            touches
        });
        Self(ranges)
    }

    /// The set of these ranks.
    pub fn of_ranks(ranks: impl IntoIterator<Item = u32>) -> Self {
        ranks.into_iter().map(u64::from).collect()
    }

    /// Whether a number is in the set.
    pub fn contains(&self, number: u64) -> bool {
        self.0
            .iter()
            .any(|&(first, last)| (first..=last).contains(&number))
    }

    /// Its numbers, in order.
    pub fn numbers(&self) -> impl Iterator<Item = u64> {
        self.0.iter().flat_map(|&(first, last)| first..=last)
    }

    /// Whether the set has no number.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// How many numbers the set has.
    pub fn count(&self) -> u64 {
        self.0.iter().fold(0, |sum: u64, (first, last)| {
            sum.saturating_add(last - first).saturating_add(1)
        })
    }

    /// The numbers that are in this set and not in `others`.
    pub fn without(&self, others: &Self) -> Self {
        let mut ranges = self.0.clone();
        for &(hole_first, hole_last) in &others.0 {
            for (first, last) in std::mem::take(&mut ranges) {
                if first < hole_first {
                    ranges.push((first, last.min(hole_first - 1)));
                }
                if last > hole_last {
                    ranges.push((first.max(hole_last + 1), last));
                }
            }
        }
        Self(ranges)
    }

    /// The set after a noun in the singular or the plural, such as `rank 3` or `ranks 0-7`.
    pub fn labelled(&self, noun: &str) -> String {
        let is_plural = self.count() != 1 && Language::current() == Language::English;
        format!("{noun}{} {self}", if is_plural { "s" } else { "" })
    }
}

impl FromIterator<u64> for RangeSet {
    fn from_iter<I: IntoIterator<Item = u64>>(numbers: I) -> Self {
        Self::of_ranges(numbers.into_iter().map(|number| (number, number)))
    }
}

impl FromStr for RangeSet {
    type Err = String;

    /// Also accepts a list as Python writes it, in brackets and with a comma at the end.
    fn from_str(text: &str) -> Result<Self, String> {
        let list = text
            .trim()
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'))
            .unwrap_or(text);
        let ranges: Option<Vec<_>> = list
            .trim()
            .trim_end_matches(',')
            .split(',')
            .map(parse_range)
            .collect();
        ranges
            .map(Self::of_ranges)
            .ok_or_else(|| "expected numbers and rising ranges, such as 0,4-7".into())
    }
}

/// Parses `4` or `4-7`.
fn parse_range(text: &str) -> Option<(u64, u64)> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let first = first.trim().parse().ok()?;
    let last = last.trim().parse().ok()?;
    (first <= last).then_some((first, last))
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
    fn ranges_are_joined_and_subtracted() {
        let ranks: RangeSet = "[7, 0,4-6, 5,]".parse().unwrap();
        assert_eq!(ranks.labelled("rank"), "ranks 0,4-7");
        assert_eq!(ranks.count(), 5);
        assert_eq!(ranks.without(&"5,7-9".parse().unwrap()).to_string(), "0,4,6");
    }

    #[test]
    fn malformed_lists_are_refused() {
        for wrong in ["", "3-1", "-1", "1-", "a", "1,,2", "1 2"] {
            assert!(wrong.parse::<RangeSet>().is_err(), "{wrong}");
        }
    }
}
