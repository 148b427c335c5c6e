//! What a trace consists of.

use crate::model::{CaptureOutcome, Provenance, Rank, StepData};

/// Identifies a rank within one trace. It is the id of the rank's packet sequence.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct RankId(pub(super) u32);

/// One record of a trace.
#[derive(Clone, Debug, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "items are read one at a time")]
pub enum TraceItem {
    /// How the capture was made. It comes first.
    Provenance(Provenance),
    /// A traced process. It comes before that rank's steps.
    Rank(RankId, Rank),
    /// One step, or one span of time, of a rank.
    Step(RankId, StepData),
    /// A description that replaces the rank's first one. It comes after that rank's steps, and few traces have it.
    AmendedRank(RankId, Rank),
    /// How the capture ended. It is the last item, and a trace that was cut off has none.
    Outcome(CaptureOutcome),
}
