//! What every form of a diagnosis is made from.

use std::path::PathBuf;

use crate::analysis::diagnosis::Diagnosis;
use crate::analysis::hang::HangDiagnosis;
use crate::analysis::postmortem::Run;
use crate::model::language::Bilingual;
use crate::model::snapshot::JobSnapshot;
use crate::model::{CaptureOutcome, Rank};
use crate::render::report::AnalysedCapture;

/// A diagnosis, and the results that it rests on.
pub struct ExaminedJob {
    /// The answer.
    pub diagnosis: Bilingual<Diagnosis>,
    /// The ranks that were found running.
    pub ranks: Vec<Rank>,
    /// The look from outside, if that gave the answer.
    pub hang: Option<(JobSnapshot, Bilingual<HangDiagnosis>)>,
    /// The run that failed, if logs gave the answer.
    pub run: Option<Bilingual<Run>>,
    /// The capture, if one was made or read.
    pub capture: Option<AnalysedCapture>,
    /// A trace of the capture.
    pub trace: Option<PathBuf>,
    /// All notices.
    pub outcome: CaptureOutcome,
}

impl ExaminedJob {
    /// A diagnosis with nothing beside it yet.
    pub fn new(diagnosis: Bilingual<Diagnosis>) -> Self {
        Self {
            diagnosis,
            ranks: Vec::new(),
            hang: None,
            run: None,
            capture: None,
            trace: None,
            outcome: CaptureOutcome::default(),
        }
    }
}
