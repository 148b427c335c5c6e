//! Which files this process may replace: those that the same command wrote, or with `--force` any.
//!
//! A file is known by its content, so one that was copied or renamed keeps its author.

use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::OnceLock;

use serde_json::{Map, Value};

use super::fs::open_regular;
use super::perfetto::{TraceItem, TraceReader};
use crate::model::Usage;

/// How `convert --to chrome` begins its file.
const CHROME_HEAD: &str = "{\"traceEvents\":[\n{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":1,\"tid\":0,\"args\":{\"name\":\"rank ";
/// What the page of `report --html` has near its beginning.
const PAGE_TITLE: &str = "initial-scale=1\"><title>npu-trace: ";
/// What that title goes on with in the page of `compare`.
const COMPARISON_TITLE: &str = "npu-trace: compare</title>";
/// The first lines of the tables of `report --csv` and `compare --csv`.
const FINDINGS_HEADER: &str = "\u{feff}kind,ranks,cost_us,share,text,evidence,advice\n";
const CHANGES_HEADER: &str = "section,name,unit,a,b,change,a_count,b_count\n";
/// All of the above are within this many bytes of a file's start.
const HEAD_BYTES: u64 = 512;

/// The keys of an entry in a file of anomalies, and in `module_struct.json`.
const ANOMALY_KEYS: [&str; 3] = ["tag_name", "step", "rank"];
const MODULE_KEYS: [&str; 3] = ["type", "input", "output"];
/// SQLite's `application_id` of a database that holds only what `convert` has put there.
pub const CONVERTED_DATABASE_ID: i32 = i32::from_be_bytes(*b"NPTC");
const APPLICATION_ID_OFFSET: u64 = 68;

/// A process runs one command, so it has one author.
static AUTHOR: OnceLock<Author> = OnceLock::new();

/// The command that is writing files.
#[derive(Clone, Debug, Default)]
pub struct Author {
    /// The command's name, such as `attach`.
    pub command: String,
    /// Whether `--force` was given, which allows replacing any file.
    pub is_forced: bool,
}

impl Author {
    /// Makes this the author of all that the process writes. Call it before anything is written.
    pub fn declare(self) {
        let _ = AUTHOR.set(self);
    }

    /// The author that was declared.
    pub fn current() -> &'static Self {
        AUTHOR.get_or_init(Self::default)
    }

    /// Whether this author may replace the file. An empty file, such as `mktemp` makes, holds nothing to lose.
    pub fn may_replace(&self, path: &Path) -> bool {
        let is_empty = || path.metadata().is_ok_and(|metadata| metadata.len() == 0);
        self.is_forced || is_empty() || has_written(&self.command, path)
    }

    /// Refuses a file that may not be replaced. A command that writes only after its work calls this first.
    pub fn check(&self, path: &Path) -> Result<(), Usage> {
        if path.is_file() && !self.may_replace(path) {
            return Err(self.refusal(path));
        }
        Ok(())
    }

    /// The error for a file that may not be replaced.
    pub fn refusal(&self, path: &Path) -> Usage {
        let text = format!(
            "{} would be overwritten, and it is not an earlier output of `{}`",
            path.display(),
            self.command
        );
        Usage::new(text, "Choose another name, or add --force to replace it.")
    }
}

/// Whether the file is an output of `command`.
pub fn has_written(command: &str, path: &Path) -> bool {
    let Ok(mut file) = open_regular(path) else {
        return false;
    };
    if let Some(authors) = possible_authors_of_trace(&file) {
        return authors.iter().any(|author| author == command);
    }
    if file.rewind().is_err() {
        return false;
    }
    match command {
        "convert" => read_head(&file).starts_with(CHROME_HEAD) || is_converted_database(&file),
        "report" => {
            let head = read_head(&file);
            (head.contains(PAGE_TITLE) && !head.contains(COMPARISON_TITLE))
                || head.starts_with(FINDINGS_HEADER)
                || (!path.ends_with("anomaly.json") && has_entries_with(&file, &[ANOMALY_KEYS]))
        }
        "compare" => {
            let head = read_head(&file);
            head.contains(COMPARISON_TITLE) || head.starts_with(CHANGES_HEADER)
        }
        "tensors" => has_entries_with(&file, &[ANOMALY_KEYS, MODULE_KEYS]),
        _ => false,
    }
}

/// Whether the file is one of npu-trace's traces, whatever its name.
pub fn is_trace(path: &Path) -> bool {
    open_regular(path).is_ok_and(|file| possible_authors_of_trace(&file).is_some())
}

fn read_head(file: &File) -> String {
    let mut head = Vec::new();
    let _ = file.take(HEAD_BYTES).read_to_end(&mut head);
    String::from_utf8_lossy(&head).into_owned()
}

/// Returns `None` if the file is no trace. If a trace does not name its command, its options show which it may have been.
fn possible_authors_of_trace(file: &File) -> Option<Vec<String>> {
    let mut reader = TraceReader::new(BufReader::new(file));
    let TraceItem::Provenance(provenance) = reader.next()?.ok()? else {
        return None;
    };
    let commands: &[&str] = match reader.command() {
        Some(command) => &[command],
        None if provenance.options.contains_key("dump") => &["monitor"],
        None if provenance.options.contains_key("level") => &["attach", "run"],
        None => &["convert"],
    };
    Some(commands.iter().map(ToString::to_string).collect())
}

fn is_converted_database(mut file: &File) -> bool {
    let mut id = [0; 4];
    let read = file
        .seek(SeekFrom::Start(APPLICATION_ID_OFFSET))
        .and_then(|_| file.read_exact(&mut id));
    read.is_ok() && i32::from_be_bytes(id) == CONVERTED_DATABASE_ID
}

/// Whether the file is a JSON object, and each of its entries has one of these sets of keys.
fn has_entries_with(mut file: &File, key_sets: &[[&str; 3]]) -> bool {
    let _ = file.rewind();
    let Ok(entries) = serde_json::from_reader::<_, Map<String, Value>>(BufReader::new(file)) else {
        return false;
    };
    let has_keys = |entry: &Value, keys: &[&str; 3]| keys.iter().all(|key| entry.get(key).is_some());
    entries
        .values()
        .all(|entry| key_sets.iter().any(|keys| has_keys(entry, keys)))
}
