//! Shows notices. What many ranks have to say is said once, with the list of them.

use super::terminal;
use crate::timeline::{Ending, Notice, Numbers};

/// Of one kind. Notices that differ in a count would otherwise fill the screen.
const MOST_OF_A_KIND: usize = 8;

#[derive(Default)]
pub struct Warnings {
    /// With one rank there is no need to name it.
    pub names_ranks: bool,
    pending: Ending,
    told: Ending,
    hidden: usize,
}

impl Warnings {
    pub fn show_all(ending: &Ending, names_ranks: bool) {
        let mut warnings = Self { names_ranks, ..Self::default() };
        ending.notices.iter().for_each(|notice| warnings.add(notice));
        warnings.finish();
    }

    /// Whatever has been shown already is not shown again.
    pub fn add(&mut self, notice: &Notice) {
        let mut notice = notice.clone();
        if let Some(told) =
            self.told.notices.iter().find(|told| (&told.kind, &told.text) == (&notice.kind, &notice.text))
        {
            notice.ranks.retain(|rank| !told.ranks.contains(rank));
            if notice.ranks.is_empty() || !self.names_ranks {
                return;
            }
        }
        self.pending.absorb(Ending { notices: vec![notice], ..Ending::default() });
    }

    /// Returns whether anything was shown.
    pub fn flush(&mut self) -> bool {
        let pending = std::mem::take(&mut self.pending.notices);
        for notice in &pending {
            let mut alike = self.told.notices.iter().filter(|told| told.kind == notice.kind);
            if alike.clone().count() >= MOST_OF_A_KIND {
                self.hidden += 1;
            } else {
                self.show(notice, alike.all(|told| told.advice != notice.advice));
            }
            self.told.absorb(Ending { notices: vec![notice.clone()], ..Ending::default() });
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
        let ranks: Numbers =
            notice.ranks.iter().filter(|_| self.names_ranks).map(|rank| u64::from(*rank)).collect();
        let whose = if ranks.is_empty() { String::new() } else { format!("{}: ", ranks.labelled("rank")) };
        let advice = notice.advice.as_deref().filter(|_| with_advice).unwrap_or_default();
        let text = format!("{whose}{}\n{advice}", terminal::printable(&notice.text));
        if notice.incomplete { terminal::warning(&text) } else { terminal::note(&text) }
    }
}
