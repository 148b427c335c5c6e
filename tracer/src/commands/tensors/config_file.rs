//! Reads msprobe's file, and follows its edits. A wrong edit changes nothing.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use tracer_analysis::model::{Diagnose, Diagnostic, MILLISECOND, Notice, NoticeKind, Time};

use super::config::MonitorConfig;
use super::settings::TensorSettings;

const POLL_INTERVAL: Time = 250 * MILLISECOND;
const MAX_FILE_BYTES: u64 = 4 << 20;

/// msprobe Monitor's JSON file, with the last valid content that it had.
pub struct ConfigFile {
    /// Everything that there has been to say about the file. None of it makes a result incomplete.
    pub notices: Vec<Notice>,
    pub(super) config: MonitorConfig,
    path: PathBuf,
    /// The number of steps from the command line, which overrides the file's.
    step_count: Option<u64>,
    /// The file has no key for this, so it comes from the command line.
    skip_duplicates: bool,
    is_paused: bool,
    /// The content that was last parsed, whether or not it was valid.
    parsed_bytes: Vec<u8>,
    /// The content at the last poll. An edit counts once two polls agree, since the file may be half written.
    polled_bytes: Vec<u8>,
    next_poll_at: Time,
}

/// What a valid edit of the file asks for.
pub(super) struct ConfigEdit {
    pub settings: TensorSettings,
    pub is_paused: bool,
    pub asks_to_stop: bool,
}

impl ConfigFile {
    /// Reads the file. `step_count` takes the place of its `collect_times`, now and after every edit.
    pub fn open(path: &Path, step_count: Option<u64>, skip_duplicates: bool) -> Result<Self> {
        let unusable = || {
            Diagnostic::new(format!("cannot use {}", path.display()))
                .with_advice("Give --config an msprobe Monitor file.")
        };
        let bytes = read(path).diagnose(unusable)?;
        let config = MonitorConfig::parse(&bytes).diagnose(unusable)?;
        if config.settings.measurements.is_empty() {
            let advice = "Set wg_distribution, or another of its switches, to true.";
            bail!(Diagnostic::new(format!("{} asks for nothing", path.display())).with_advice(advice));
        }
        if step_count.or(config.settings.step_count) == Some(0) {
            let advice = "Raise it, or give --iterations.";
            bail!(Diagnostic::new("collect_times is 0, so there is nothing to do").with_advice(advice));
        }
        Ok(Self {
            notices: config.ignored.iter().map(|key| not_honoured(key)).collect(),
            config,
            path: path.into(),
            step_count,
            skip_duplicates,
            is_paused: false,
            parsed_bytes: bytes.clone(),
            polled_bytes: bytes,
            next_poll_at: Time::MIN,
        })
    }

    /// The settings that the file has now.
    pub fn settings(&self) -> TensorSettings {
        let mut settings = self.config.settings.clone();
        settings.step_count = self.step_count.or(settings.step_count);
        settings.measurements.skip_duplicates = self.skip_duplicates;
        settings
    }

    /// Returns the edit, if the file has a new and valid content. It may add to [`Self::notices`].
    pub(super) fn poll(&mut self, now: Time) -> Option<ConfigEdit> {
        if now < self.next_poll_at {
            return None;
        }
        self.next_poll_at = now + POLL_INTERVAL;
        let bytes = read(&self.path).ok()?;
        if bytes != self.polled_bytes {
            self.polled_bytes = bytes;
            return None;
        }
        if bytes == self.parsed_bytes {
            return None;
        }
        self.parsed_bytes = bytes;
        match MonitorConfig::parse(&self.parsed_bytes) {
            Ok(config) => Some(self.apply(config)),
            Err(error) => {
                let diagnostic = Diagnostic::of(&error).prefixed("the edit changes nothing");
                self.notices
                    .push(Notice::note(NoticeKind::ConfigInvalid, diagnostic));
                None
            }
        }
    }

    fn apply(&mut self, config: MonitorConfig) -> ConfigEdit {
        let old = std::mem::replace(&mut self.config, config);
        let new = &self.config;
        for key in new.ignored.iter().filter(|key| !old.ignored.contains(key)) {
            self.notices.push(not_honoured(key));
        }
        if old.settings.ranks != new.settings.ranks || old.output_format != new.output_format {
            self.notices.push(not_honoured(
                "a change of module_ranks, format, ndigits or step_count_per_record: they are read at the start",
            ));
        }
        if old.dynamic_on != new.dynamic_on {
            self.is_paused = !new.dynamic_on;
        }
        let text = if self.is_paused {
            "paused until dynamic_on is true"
        } else {
            "the edit holds from the next step that has not begun"
        };
        self.notices.push(Notice::note(NoticeKind::ConfigChanged, text));
        ConfigEdit {
            settings: self.settings(),
            is_paused: self.is_paused,
            asks_to_stop: new.settings.step_count == Some(0),
        }
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    ensure!(path.metadata()?.is_file(), "it is not a regular file");
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn not_honoured(key_and_reason: &str) -> Notice {
    Notice::note(
        NoticeKind::ConfigIgnored,
        format!("not honoured: {key_and_reason}"),
    )
}
