//! Shows notices. What many ranks have to say is said once, with the list of them.

use tracer_analysis::model::{CaptureOutcome, Notice, RangeSet};

use super::terminal;

/// Of one kind. Notices that differ in a count would otherwise fill the screen.
const MAX_OF_A_KIND: usize = 8;

#[derive(Default)]
pub struct Warnings {
    /// With one rank there is no need to name it.
    pub names_ranks: bool,
    pending: CaptureOutcome,
    told: CaptureOutcome,
    hidden: usize,
}

impl Warnings {
    pub fn show_all(ending: &CaptureOutcome, names_ranks: bool) {
        let mut warnings = Self {
            names_ranks,
            ..Self::default()
        };
        ending.notices.iter().for_each(|notice| warnings.add(notice));
        warnings.finish();
    }

    /// Whatever has been shown already is not shown again.
    pub fn add(&mut self, notice: &Notice) {
        let mut notice = notice.clone();
        if let Some(told) = self
            .told
            .notices
            .iter()
            .find(|told| (&told.kind, &told.diagnostic.text) == (&notice.kind, &notice.diagnostic.text))
        {
            notice.ranks.retain(|rank| !told.ranks.contains(rank));
            if notice.ranks.is_empty() || !self.names_ranks {
                return;
            }
        }
        self.pending.merge(CaptureOutcome {
            notices: vec![notice],
            ..CaptureOutcome::default()
        });
    }

    /// Returns whether anything was shown.
    pub fn flush(&mut self) -> bool {
        let pending = std::mem::take(&mut self.pending.notices);
        for notice in &pending {
            let mut alike = self.told.notices.iter().filter(|told| told.kind == notice.kind);
            if alike.clone().count() >= MAX_OF_A_KIND {
                self.hidden += 1;
            } else {
                self.show(
                    notice,
                    alike.all(|told| told.diagnostic.advice != notice.diagnostic.advice),
                );
            }
            self.told.merge(CaptureOutcome {
                notices: vec![notice.clone()],
                ..CaptureOutcome::default()
            });
        }
        !pending.is_empty()
    }

    pub fn finish(&mut self) {
        self.flush();
        if self.hidden > 0 {
            terminal::note(&format!("{} more like those above are in --json", self.hidden));
        }
    }

    fn show(&self, notice: &Notice, with_advice: bool) {
        let ranks: RangeSet = notice
            .ranks
            .iter()
            .filter(|_| self.names_ranks)
            .map(|rank| u64::from(*rank))
            .collect();
        let whose = if ranks.is_empty() {
            String::new()
        } else {
            format!("{}: ", ranks.labelled("rank"))
        };
        let advice = notice
            .diagnostic
            .advice
            .as_deref()
            .filter(|_| with_advice)
            .unwrap_or_default();
        let text = format!(
            "{whose}{}\n{advice}",
            terminal::printable(&notice.diagnostic.text)
        );
        if notice.incomplete {
            terminal::warning(&text)
        } else {
            terminal::note(&text)
        }
    }
}
