//! Names what lies in a folder and was not read.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::model::{Notice, NoticeKind};

const MAX_NAMED: usize = 8;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Reason {
    OtherCapture,
    Unreadable,
    Archive,
    TooDeep,
    Older,
    Copy,
}

#[derive(Default)]
pub struct PassedOver(BTreeMap<Reason, Vec<PathBuf>>);

impl PassedOver {
    pub fn add(&mut self, reason: Reason, path: PathBuf) {
        self.0.entry(reason).or_default().push(path);
    }

    pub fn absorb(&mut self, other: Self) {
        other
            .0
            .into_iter()
            .for_each(|(reason, paths)| self.0.entry(reason).or_default().extend(paths));
    }

    /// One for each reason. It makes the result incomplete where a capture is surely or likely left out.
    pub fn notices(&self) -> Vec<Notice> {
        let notice = |(reason, paths): (&Reason, &Vec<PathBuf>)| {
            let (why, advice) = match reason {
                Reason::OtherCapture => (
                    "as of another capture or rank",
                    "Name the captures that you mean.",
                ),
                Reason::Unreadable => ("as unreadable", "Check its permissions, and where a link leads."),
                Reason::Archive => ("as an archive", "If it holds ranks, unpack it."),
                Reason::TooDeep => ("as too far below the directory", "If it holds ranks, name it."),
                Reason::Older => ("as older than what was read", "To read it, name it."),
                Reason::Copy => ("as an export or a conversion", "To read it, name it."),
            };
            let mut names: Vec<_> = paths
                .iter()
                .take(MAX_NAMED)
                .map(|it| it.display().to_string())
                .collect();
            names.extend((paths.len() > MAX_NAMED).then(|| format!("and {} more", paths.len() - MAX_NAMED)));
            let notice = Notice::note(
                NoticeKind::PassedOver,
                format!("passed over {why}: {}", names.join(", ")),
            );
            Notice {
                incomplete: matches!(reason, Reason::OtherCapture | Reason::Unreadable),
                ..notice.with_advice(advice)
            }
        };
        self.0.iter().map(notice).collect()
    }
}
