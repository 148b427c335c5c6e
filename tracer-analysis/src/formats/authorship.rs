//! Which files this process may replace: those that the same command wrote, or with `--force` any.
//!
//! A file is known by its content, so one that was copied or renamed keeps its author.

use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::path::Path;
use std::sync::OnceLock;

use serde_json::{Map, Value};

use super::import::open_regular;
use super::perfetto::{Item, Reader};
use crate::model::Usage;

/// How `convert --to chrome` begins its file.
const CHROME_HEAD: &str = "{\"traceEvents\":[\n{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":1,\"tid\":0,\"args\":{\"name\":\"rank ";
/// What the page of `report --html` has near its beginning.
const PAGE_TITLE: &str = "initial-scale=1\"><title>npu-trace: ";

/// A process runs one command.
static AUTHOR: OnceLock<Author> = OnceLock::new();

#[derive(Clone, Debug, Default)]
pub struct Author {
    /// Such as `attach`.
    pub command: String,
    pub is_forced: bool,
}

impl Author {
    /// To be called before anything is written.
    pub fn declare(self) {
        let _ = AUTHOR.set(self);
    }

    pub fn current() -> &'static Self {
        AUTHOR.get_or_init(Self::default)
    }

    /// An empty file, such as `mktemp` makes, holds nothing to lose.
    pub fn may_replace(&self, path: &Path) -> bool {
        self.is_forced || path.metadata().is_ok_and(|it| it.len() == 0) || has_written(&self.command, path)
    }

    /// For a command that would find out only after its work.
    pub fn check(&self, path: &Path) -> Result<(), Usage> {
        if path.is_file() && !self.may_replace(path) {
            Err(self.refusal(path))
        } else {
            Ok(())
        }
    }

    pub fn refusal(&self, path: &Path) -> Usage {
        Usage::new(
            format!(
                "{} would be overwritten, and it is not an earlier output of `{}`",
                path.display(),
                self.command
            ),
            "Choose another name, or add --force to replace it.",
        )
    }
}

pub fn has_written(command: &str, path: &Path) -> bool {
    let Ok(file) = open_regular(path) else {
        return false;
    };
    if let Some(authors) = authors_of_trace(&file) {
        return authors.iter().any(|it| it == command);
    }
    let head = || {
        let mut head = Vec::new();
        let _ = (&file).take(512).read_to_end(&mut head);
        String::from_utf8_lossy(&head).into_owned()
    };
    (&file).rewind().is_ok()
        && match command {
            "convert" => head().starts_with(CHROME_HEAD),
            "report" => head().contains(PAGE_TITLE),
            "tensors" => is_of_tensors(&file),
            _ => false,
        }
}

/// Whether it is one of our traces, whatever its name.
pub fn is_trace(path: &Path) -> bool {
    open_regular(path).is_ok_and(|file| authors_of_trace(&file).is_some())
}

/// A trace that does not name its command tells by its options which it may have been.
fn authors_of_trace(file: &File) -> Option<Vec<String>> {
    let mut reader = Reader::new(BufReader::new(file));
    let Item::Provenance(provenance) = reader.next()?.ok()? else {
        return None;
    };
    let possible: &[&str] = match &reader.command {
        Some(command) => &[command],
        None if provenance.options.contains_key("dump") => &["monitor"],
        None if provenance.options.contains_key("level") => &["attach", "run"],
        None => &["convert"],
    };
    Some(possible.iter().map(ToString::to_string).collect())
}

/// `anomaly.json` or `module_struct.json`.
fn is_of_tensors(file: &File) -> bool {
    let has = |entry: &Value, keys: [&str; 3]| keys.iter().all(|key| entry.get(key).is_some());
    let is_ours =
        |entry: &Value| has(entry, ["tag_name", "step", "rank"]) || has(entry, ["type", "input", "output"]);
    serde_json::from_reader(BufReader::new(file)).is_ok_and(|all: Map<_, _>| all.values().all(is_ours))
}
