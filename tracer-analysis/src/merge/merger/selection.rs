//! Which ranks and steps of a capture are wanted.

use anyhow::{Result, ensure};

use crate::model::{Diagnostic, Notice, NoticeKind, RangeSet};

/// `None` is all.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selection {
    pub ranks: Option<RangeSet>,
    pub steps: Option<RangeSet>,
}

impl Selection {
    pub fn keeps(&self, rank: u32) -> bool {
        self.ranks
            .as_ref()
            .is_none_or(|ranks| ranks.contains(rank.into()))
    }

    pub fn keeps_step(&self, step: Option<u64>) -> bool {
        self.steps
            .as_ref()
            .is_none_or(|steps| step.is_some_and(|step| steps.contains(step)))
    }

    /// What was asked for and is not among these. It is an error if that is everything.
    pub fn check(&self, ranks: RangeSet, steps: RangeSet) -> Result<Vec<Notice>> {
        let mut notices = Vec::new();
        for (noun, wanted, there) in [("rank", &self.ranks, ranks), ("step", &self.steps, steps)] {
            let Some(absent) = wanted.as_ref().map(|wanted| wanted.without(&there)) else {
                continue;
            };
            let advice = match there.is_empty() {
                true => format!("There are no {noun}s."),
                false => {
                    format!(
                        "There {} {}.",
                        if there.count() == 1 { "is" } else { "are" },
                        there.labelled(noun)
                    )
                }
            };
            ensure!(
                Some(&absent) != wanted.as_ref(),
                Diagnostic::new(format!("there is no {noun} {absent}")).with_advice(advice)
            );
            if !absent.is_empty() {
                notices.push(
                    Notice::warning(NoticeKind::NotFound, format!("there is no {noun} {absent}"))
                        .with_advice(advice),
                );
            }
        }
        Ok(notices)
    }
}
