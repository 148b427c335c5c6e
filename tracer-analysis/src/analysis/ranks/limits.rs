//! The limits that several comparisons share.

/// A suspect is reported only if fixing it would save more than this share of a step.
pub(super) const MIN_SLOW_SHARE: f64 = 0.05;
/// A slow rank is compared with at most this many peers, which is enough for a median.
pub(super) const MAX_PEERS: usize = 31;
