//! Which ranks and steps of a capture are wanted.

use anyhow::{Result, ensure};

use crate::model::{Diagnostic, Notice, NoticeKind, RangeSet};

/// The ranks and steps that the user has asked for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selection {
    /// The wanted ranks, or `None` for all.
    pub ranks: Option<RangeSet>,
    /// The wanted steps, or `None` for all steps and for the spans of time that are no step.
    pub steps: Option<RangeSet>,
}

impl Selection {
    pub(super) fn keeps_rank(&self, rank: u32) -> bool {
        self.ranks
            .as_ref()
            .is_none_or(|ranks| ranks.contains(rank.into()))
    }

    pub(super) fn keeps_step(&self, step: Option<u64>) -> bool {
        self.steps
            .as_ref()
            .is_none_or(|steps| step.is_some_and(|step| steps.contains(step)))
    }

    /// Reports what was asked for and is not present. It is an error if no wanted rank, or no wanted step, is present.
    pub(super) fn check(&self, present_ranks: &RangeSet, present_steps: &RangeSet) -> Result<Vec<Notice>> {
        let mut notices = Vec::new();
        if let Some(wanted) = &self.ranks {
            notices.extend(check_present("rank", wanted, present_ranks)?);
        }
        if let Some(wanted) = &self.steps {
            notices.extend(check_present("step", wanted, present_steps)?);
        }
        Ok(notices)
    }
}

fn check_present(noun: &str, wanted: &RangeSet, present: &RangeSet) -> Result<Option<Notice>> {
    let absent = wanted.without(present);
    let advice = match present.count() {
        0 => format!("There are no {noun}s."),
        1 => format!("There is {}.", present.labelled(noun)),
        _ => format!("There are {}.", present.labelled(noun)),
    };
    let diagnostic = Diagnostic::new(format!("there is no {noun} {absent}")).with_advice(advice);
    ensure!(absent != *wanted, diagnostic);
    Ok((!absent.is_empty()).then(|| Notice::warning(NoticeKind::NotFound, diagnostic)))
}
