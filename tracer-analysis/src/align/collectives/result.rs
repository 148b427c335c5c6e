//! The result of matching one collective.

use crate::model::CollectiveMatching;

/// Whether the ranks agree on one collective.
pub(super) enum MatchResult {
    Matched,
    /// Only one rank shows it, and no other should.
    Alone,
    /// A rank lacks it, or the ranks disagree. The string says how.
    Unmatched(String),
}

impl MatchResult {
    /// Counts this result of a collective of `communicator`.
    pub fn add_to(self, counts: &mut CollectiveMatching, communicator: &str) {
        match self {
            Self::Matched => counts.matched += 1,
            Self::Alone => counts.alone += 1,
            Self::Unmatched(reason) => {
                counts.unmatched += 1;
                counts
                    .example
                    .get_or_insert_with(|| format!("in communicator {communicator}, {reason}"));
            }
        }
    }
}
