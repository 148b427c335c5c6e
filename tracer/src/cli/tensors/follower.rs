//! Follows edits to msprobe's file. A wrong edit changes nothing.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tracer_analysis::model::{CaptureOutcome, Diagnose, Diagnostic, Notice, NoticeKind};

use crate::cli::warnings::Warnings;
use crate::commands::tensors::{Config, Session, Settings};

const INTERVAL: Duration = Duration::from_millis(250);
const LARGEST: u64 = 4 << 20;

pub struct Follower {
    path: PathBuf,
    pub config: Config,
    /// They have been shown.
    pub notices: Vec<Notice>,
    /// What was last acted on, and what was last seen: a file that is being written is not judged.
    bytes: [Vec<u8>; 2],
    read_at: Instant,
}

fn read(path: &Path) -> Result<Vec<u8>> {
    ensure!(path.metadata()?.is_file(), "it is not a regular file");
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(LARGEST).read_to_end(&mut bytes)?;
    Ok(bytes)
}

impl Follower {
    pub fn open(path: &Path) -> Result<Self> {
        let load = || read(path).and_then(|bytes| Ok((Config::parse(&bytes)?, bytes)));
        let (config, bytes) = load().diagnose(|| {
            Diagnostic::new(format!("cannot use {}", path.display()))
                .with_advice("Give --config an msprobe Monitor file.")
        })?;
        let wanted = &config.settings.measures;
        let asks = !wanted.kinds().is_empty() || wanted.structure || wanted.stacks;
        ensure!(
            asks,
            Diagnostic::new(format!("{} asks for nothing", path.display()))
                .with_advice("Set wg_distribution, or another of its switches, to true.")
        );
        let mut this = Self {
            path: path.into(),
            config,
            notices: Vec::new(),
            bytes: [bytes.clone(), bytes],
            read_at: Instant::now(),
        };
        this.config.ignored.clone().iter().for_each(|it| this.ignore(it));
        Ok(this)
    }

    fn say(&mut self, notice: Notice) {
        Warnings::show_all(
            &CaptureOutcome {
                notices: vec![notice.clone()],
                ..CaptureOutcome::default()
            },
            false,
        );
        self.notices.push(notice);
    }

    fn ignore(&mut self, what: &str) {
        self.say(Notice::note(
            NoticeKind::ConfigIgnored,
            format!("not honoured: {what}"),
        ));
    }

    /// Returns whether the file says to end.
    pub fn follow(&mut self, session: &mut Session, count: Option<u64>) -> bool {
        if self.read_at.elapsed() < INTERVAL {
            return false;
        }
        self.read_at = Instant::now();
        let Ok(bytes) = read(&self.path) else { return false };
        if bytes != std::mem::replace(&mut self.bytes[1], bytes.clone()) || bytes == self.bytes[0] {
            return false;
        }
        let parsed = Config::parse(&bytes);
        self.bytes[0] = bytes;
        let new = match parsed {
            Ok(new) => new,
            Err(error) => {
                self.say(Notice::note(
                    NoticeKind::ConfigInvalid,
                    format!("the edit changes nothing: {}", Diagnostic::of(&error)),
                ));
                return false;
            }
        };
        let old = std::mem::replace(&mut self.config, new.clone());
        new.ignored
            .iter()
            .filter(|it| !old.ignored.contains(it))
            .for_each(|it| self.ignore(it));
        let fixed = |it: &Config| {
            (
                it.settings.ranks.clone(),
                it.is_for_tensorboard,
                it.digits,
                it.steps_a_file,
            )
        };
        if fixed(&old) != fixed(&new) {
            self.ignore("a change of module_ranks, format, ndigits or step_count_per_record: they are read at the start");
        }
        let is_paused = if old.is_on == new.is_on {
            session.is_paused
        } else {
            !new.is_on
        };
        let text = if is_paused {
            "paused until dynamic_on is true"
        } else {
            "the edit holds from the next step that has not begun"
        };
        self.say(Notice::note(NoticeKind::ConfigChanged, text));
        let is_over = new.settings.count == Some(0);
        session.change(
            Settings {
                count: count.or(new.settings.count),
                ..new.settings
            },
            is_paused,
        );
        is_over
    }
}
