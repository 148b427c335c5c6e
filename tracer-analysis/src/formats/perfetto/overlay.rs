//! What a report adds to a trace: the tracks of its findings and of its critical path, and the record of its findings.
//!
//! The slices are outside any step, so a reader does not take them for a part of the capture.

use serde::{Deserialize, Serialize};

use crate::model::{Name, Time, name};

/// The group of the two tracks. It is named like a [`crate::model::Track::Other`], which every reader of the format accepts.
pub const REPORT_GROUP: Name = name!("Report");
/// The [`crate::model::Track::Other`] of the findings.
pub const FINDINGS_TRACK: Name = name!("Findings");
/// The [`crate::model::Track::Other`] of the critical path.
pub const CRITICAL_PATH_TRACK: Name = name!("Critical path");

/// A finding as a trace stores it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct StoredFinding {
    /// Its position in the report, counted from 1.
    pub number: usize,
    /// Its kind, such as `slow_rank`.
    pub kind: String,
    /// The problem, as one line.
    pub text: String,
    /// The job's ranks that show it. The trace may lack some.
    pub ranks: Vec<u32>,
    /// Where to look at it, if the trace has one of those ranks.
    pub place: Option<FindingPlace>,
}

/// Where a finding is seen best.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct FindingPlace {
    /// The rank to look at.
    pub rank: u32,
    /// Another rank of the trace, to compare that one with.
    pub peer: Option<u32>,
    /// The step that it is drawn over.
    pub step: Option<u64>,
    /// The start of the slice.
    pub start: Time,
    /// The end of the slice.
    pub end: Time,
}
