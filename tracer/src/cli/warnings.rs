//! Shows notices. A notice that many ranks have is shown once, with the list of those ranks.

use tracer_analysis::model::text::printable;
use tracer_analysis::model::{CaptureOutcome, Notice, RangeSet};

use super::terminal;

/// Notices of one kind that differ only in a count would otherwise fill the screen.
const MAX_NOTICES_PER_KIND: usize = 8;

/// The notices of a command: those that wait to be shown, and those that have been.
#[derive(Default)]
pub struct Warnings {
    /// Whether a notice says which ranks it is about. With one rank there is no need.
    pub names_ranks: bool,
    /// Only the notices are used. A `CaptureOutcome` holds them because it merges equal ones.
    pending: CaptureOutcome,
    shown: CaptureOutcome,
    hidden_count: usize,
}

impl Warnings {
    /// Shows all notices of an outcome at once.
    pub fn show_all(outcome: &CaptureOutcome, names_ranks: bool) {
        let mut warnings = Self {
            names_ranks,
            ..Self::default()
        };
        warnings.add_all(&outcome.notices);
        warnings.finish();
    }

    /// Keeps a notice for the next [`Self::flush`], without the ranks for which it has been shown already.
    pub fn add(&mut self, notice: &Notice) {
        let mut notice = notice.clone();
        let is_same =
            |shown: &&Notice| shown.kind == notice.kind && shown.diagnostic.text == notice.diagnostic.text;
        if let Some(shown) = self.shown.notices.iter().find(is_same) {
            notice.ranks.retain(|rank| !shown.ranks.contains(rank));
            if notice.ranks.is_empty() || !self.names_ranks {
                return;
            }
        }
        merge_into(&mut self.pending, notice);
    }

    pub fn add_all(&mut self, notices: &[Notice]) {
        for notice in notices {
            self.add(notice);
        }
    }

    /// Shows the notices that have been added since the last call, and returns whether there were any.
    pub fn flush(&mut self) -> bool {
        let pending = std::mem::take(&mut self.pending.notices);
        let has_any = !pending.is_empty();
        for notice in pending {
            let same_kind = || {
                self.shown
                    .notices
                    .iter()
                    .filter(|shown| shown.kind == notice.kind)
            };
            if same_kind().count() < MAX_NOTICES_PER_KIND {
                let is_advice_new =
                    same_kind().all(|shown| shown.diagnostic.advice != notice.diagnostic.advice);
                self.show(&notice, is_advice_new);
            } else {
                self.hidden_count += 1;
            }
            merge_into(&mut self.shown, notice);
        }
        has_any
    }

    /// Flushes, and says how many notices were left out.
    pub fn finish(&mut self) {
        self.flush();
        if self.hidden_count > 0 {
            terminal::note(&format!(
                "{} more like those above are in --json",
                self.hidden_count
            ));
        }
    }

    fn show(&self, notice: &Notice, with_advice: bool) {
        let mut text = printable(&notice.diagnostic.text);
        if self.names_ranks && !notice.ranks.is_empty() {
            let ranks: RangeSet = notice.ranks.iter().map(|rank| u64::from(*rank)).collect();
            text = format!("{}: {text}", ranks.labelled("rank"));
        }
        if with_advice && let Some(advice) = &notice.diagnostic.advice {
            text = format!("{text}\n{advice}");
        }
        if notice.incomplete {
            terminal::warning(&text);
        } else {
            terminal::note(&text);
        }
    }
}

fn merge_into(outcome: &mut CaptureOutcome, notice: Notice) {
    outcome.merge(CaptureOutcome {
        notices: vec![notice],
        ..CaptureOutcome::default()
    });
}
