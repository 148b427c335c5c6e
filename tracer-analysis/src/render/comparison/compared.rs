//! What both forms of a comparison are made from.

use std::path::PathBuf;

use crate::analysis::{Comparison, RankSummary, Section};
use crate::model::CaptureOutcome;
use crate::model::language::Bilingual;

/// The letters by which the user knows the sides.
pub(super) const LABELS: [&str; 2] = ["A", "B"];

/// Two captures, with the results of comparing them.
pub struct ComparedCaptures {
    /// The baseline A, and then B.
    pub sides: [Side; 2],
    /// What changed from A to B.
    pub comparison: Bilingual<Comparison>,
    /// It is `None` unless the user set a limit.
    pub regression: Option<RegressionCheck>,
}

/// One of the two captures that are compared.
pub struct Side {
    /// The file or directory, as the user named it.
    pub path: PathBuf,
    /// The summary of each selected rank.
    pub ranks: Vec<RankSummary>,
    /// The notices of the capture, which also say whether it is complete.
    pub outcome: CaptureOutcome,
}

/// The answer to whether B's step is longer than the user allows.
#[derive(Clone, Copy)]
pub struct RegressionCheck {
    /// By how much B's step may be longer, as a share of A's.
    pub limit: f64,
    /// Whether it is longer by more than that.
    pub has_failed: bool,
}

impl ComparedCaptures {
    /// Each side with the letter by which the user knows it.
    pub(super) fn labelled_sides(&self) -> impl Iterator<Item = (&'static str, &Side)> {
        LABELS.into_iter().zip(&self.sides)
    }
}

/// Whether a section shows all its rows, and not only the largest changes.
pub(super) fn shows_all_rows(section: Section) -> bool {
    matches!(section, Section::Breakdown | Section::Memory)
}
