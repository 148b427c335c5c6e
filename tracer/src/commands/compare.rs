//! `compare`: reads two captures, or two parts of one, and finds what changed.
//!
//! Reading and judging are separate calls, so that the caller can show the captures' notices even if judging fails.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tracer_analysis::analysis::{Comparison, Pairing};
use tracer_analysis::merge::{Inputs, Selection};
use tracer_analysis::model::language::Bilingual;
use tracer_analysis::model::{Diagnose, Diagnostic, Notice, NoticeKind};
use tracer_analysis::render::comparison::{ComparedCaptures, RegressionCheck, Side};

use super::documents::Documents;

/// A step that is longer by exactly the limit passes, however the division rounds.
const ROUNDING_TOLERANCE: f64 = 1e-12;

/// What is to be compared.
pub struct Compare {
    /// The baseline.
    pub a: SideSource,
    pub b: SideSource,
    /// By how much B's step may be longer, as a share of A's.
    pub limit: Option<f64>,
    pub pairing: Pairing,
    pub documents: Documents,
}

/// Where one side of a comparison is read from.
pub struct SideSource {
    pub path: PathBuf,
    pub selection: Selection,
}

impl Compare {
    /// Reads A and B.
    pub fn read(&self) -> Result<[Side; 2]> {
        let side_a = self.a.read("A", &self.documents)?;
        let mut side_b = self.b.read("B", &self.documents)?;
        let side_without_steps = [&side_a, &side_b].into_iter().find(|side| !has_whole_step(side));
        if let Some(side) = side_without_steps {
            // Two whole runs can be judged, but not two windows whose lengths the user chose.
            let are_whole_runs = is_whole_run(&side_a) && is_whole_run(&side_b);
            ensure!(
                self.limit.is_none() || are_whole_runs,
                no_step_to_judge(&side.path)
            );
            let text = format!(
                "{} has no whole step, so its figures are those of the whole capture",
                side.path.display()
            );
            side_b
                .outcome
                .notices
                .push(Notice::note(NoticeKind::NoSteps, text));
        }
        Ok([side_a, side_b])
    }

    /// Compares the sides that [`Self::read`] returned, and checks B against the limit.
    pub fn judge(&self, sides: [Side; 2]) -> Result<ComparedCaptures> {
        for side in sides.iter().filter(|_| self.pairing.by_shape) {
            ensure!(
                side.ranks.iter().any(|rank| rank.summary.has_shapes()),
                Diagnostic::new(format!("{} has no shapes to compare by", side.path.display()))
                    .with_advice("Capture with --record-shapes, or leave out --by-shape.")
            );
        }
        let comparison = Bilingual::of(|| Comparison::of([&sides[0].ranks, &sides[1].ranks], &self.pairing));
        let regression = match self.limit {
            Some(limit) => Some(check_regression(comparison.step.ratio(), limit)?),
            None => None,
        };
        Ok(ComparedCaptures {
            sides,
            comparison,
            regression,
        })
    }
}

impl SideSource {
    fn read(&self, label: &str, documents: &Documents) -> Result<Side> {
        let inputs = Inputs::find(std::slice::from_ref(&self.path), None)?;
        documents.check(&inputs)?;
        let (ranks, mut outcome) = inputs.summarize(&self.selection)?;
        ensure!(
            ranks.iter().any(|rank| !rank.summary.steps.is_empty()),
            "{} holds no step and no span of time",
            self.path.display()
        );
        for notice in &mut outcome.notices {
            notice.diagnostic.text = format!("in {label}, {}", notice.diagnostic.text);
        }
        Ok(Side {
            path: self.path.clone(),
            ranks,
            outcome,
        })
    }
}

fn has_whole_step(side: &Side) -> bool {
    side.ranks
        .iter()
        .any(|rank| rank.summary.whole_steps().next().is_some())
}

/// Another profiler's capture that has no steps is taken to cover a whole run.
fn is_whole_run(side: &Side) -> bool {
    !has_whole_step(side) && side.ranks.iter().all(|rank| rank.rank.imported.is_some())
}

fn no_step_to_judge(path: &Path) -> Diagnostic {
    let text = format!(
        "{} has no whole step, so --fail-above has no step time to judge",
        path.display()
    );
    Diagnostic::new(text).with_advice("Capture steps, if need be with --step-marker.")
}

/// `ratio` is by how much B's step is longer, as a share of A's.
fn check_regression(ratio: Option<f64>, limit: f64) -> Result<RegressionCheck> {
    let ratio = ratio.diagnose(|| {
        Diagnostic::new("the step time of one side is not known, so --fail-above cannot judge")
            .with_advice("See the warnings.")
    })?;
    Ok(RegressionCheck {
        limit,
        has_failed: ratio > limit + ROUNDING_TOLERANCE,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_that_is_longer_by_exactly_the_limit_passes() {
        let has_failed = |ratio| check_regression(Some(ratio), 0.05).unwrap().has_failed;
        assert!(!has_failed(105.0 / 100.0 - 1.0));
        assert!(has_failed(0.0501));
        assert!(check_regression(None, 0.05).is_err());
    }
}
