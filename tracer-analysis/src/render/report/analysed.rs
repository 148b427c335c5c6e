//! What every form of the report is made from.

use crate::analysis::{RankSummary, Report};
use crate::model::CaptureOutcome;
use crate::model::language::Bilingual;

/// A capture, with the results of its analysis.
pub struct AnalysedCapture {
    /// The summary of each rank, in order of rank.
    pub ranks: Vec<RankSummary>,
    /// The verdict and the findings for those ranks.
    pub report: Bilingual<Report>,
    /// The notices of the capture, which also say whether it is complete.
    pub outcome: CaptureOutcome,
}
