//! Small values that all results show in the same way.

use crate::model::RangeSet;

/// The text of a value, or the word for one that the capture does not have.
pub(super) fn or_unknown(text: Option<String>) -> String {
    text.unwrap_or_else(|| "unknown".into())
}

/// Rank numbers as a set that displays as `0,4-7`.
pub(super) fn rank_set<'a>(ranks: impl IntoIterator<Item = &'a u32>) -> RangeSet {
    ranks.into_iter().map(|rank| u64::from(*rank)).collect()
}
