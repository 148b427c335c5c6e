//! Names the files that are in a folder and were not read.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::model::{Notice, NoticeKind};

/// A notice names at most this many paths.
const MAX_NAMED_PATHS: usize = 8;

/// Why a file or a folder was not read.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum SkipReason {
    OtherCapture,
    Unreadable,
    Archive,
    TooDeep,
    Older,
    /// npu-trace made it from what was read.
    Copy,
}

/// The paths that were not read, by reason.
#[derive(Default)]
pub struct PassedOver(BTreeMap<SkipReason, Vec<PathBuf>>);

impl PassedOver {
    pub fn add(&mut self, reason: SkipReason, path: impl Into<PathBuf>) {
        self.0.entry(reason).or_default().push(path.into());
    }

    pub fn append(&mut self, other: Self) {
        for (reason, paths) in other.0 {
            self.0.entry(reason).or_default().extend(paths);
        }
    }

    /// One notice for each reason.
    pub fn notices(&self) -> Vec<Notice> {
        self.0
            .iter()
            .map(|(reason, paths)| reason.notice(paths))
            .collect()
    }
}

impl SkipReason {
    fn notice(self, paths: &[PathBuf]) -> Notice {
        let mut names: Vec<String> = paths
            .iter()
            .take(MAX_NAMED_PATHS)
            .map(|path| path.display().to_string())
            .collect();
        if paths.len() > MAX_NAMED_PATHS {
            names.push(format!("and {} more", paths.len() - MAX_NAMED_PATHS));
        }
        let text = format!("passed over {}: {}", self.description(), names.join(", "));
        let notice = match self {
            // A capture is surely or probably left out, so the result is incomplete.
            Self::OtherCapture | Self::Unreadable => Notice::warning(NoticeKind::PassedOver, text),
            _ => Notice::note(NoticeKind::PassedOver, text),
        };
        notice.with_advice(self.advice())
    }

    fn description(self) -> &'static str {
        match self {
            Self::OtherCapture => "as of another capture or rank",
            Self::Unreadable => "as unreadable",
            Self::Archive => "as an archive",
            Self::TooDeep => "as too far below the directory",
            Self::Older => "as older than what was read",
            Self::Copy => "as an export or a conversion",
        }
    }

    fn advice(self) -> &'static str {
        match self {
            Self::OtherCapture => "Name the captures that you mean.",
            Self::Unreadable => "Check its permissions, and where a link leads.",
            Self::Archive => "If it holds ranks, unpack it.",
            Self::TooDeep => "If it holds ranks, name it.",
            Self::Older | Self::Copy => "To read it, name it.",
        }
    }
}
