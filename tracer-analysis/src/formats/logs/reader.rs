//! Finds the logs in folders and archives, and reads each.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use foldhash::HashSet;
use walkdir::WalkDir;

use super::file::{FileReader, MAX_PROCESSES};
use super::file_kind::{OTHER_ARCHIVES, is_log_name, is_text};
use super::place::Place;
use super::scanner::Scanner;
use crate::model::logs::{LogSummary, LogTime, ProcessLog};
use crate::model::{Diagnose, Diagnostic, Names, Notice, NoticeKind};

/// The most memory that the summary may take. A rank takes about 5 kB.
const MAX_SUMMARY_BYTES: usize = 90 << 20;
/// This much of a file shows what kind it is.
const HEAD_BYTES: u64 = 1024;
const MAX_ARCHIVE_DEPTH: u32 = 4;
/// More files that cannot be read are only counted.
const MAX_NOTICES: usize = 8;

/// Reads logs into one summary.
pub struct LogReader {
    summary: LogSummary,
    summary_bytes: usize,
    scanner: Scanner,
    names: Names,
    /// The files that have been read, so that overlapping paths count once.
    seen: HashSet<u64>,
    unreadable_count: usize,
    modified_since: Option<SystemTime>,
}

/// A file, or a member of an archive.
struct Entry {
    /// The path that users see.
    shown: String,
    /// The absolute path, in which an archive counts as a folder.
    logical: String,
    modified: Option<LogTime>,
    /// It lies in a subfolder of what the user named, which is then probably a host's.
    is_in_subfolder: bool,
    depth: u32,
}

impl Default for LogReader {
    fn default() -> Self {
        Self::since(None)
    }
}

impl LogReader {
    /// A reader that passes over the files in folders that were last written before this time.
    pub fn since(modified_since: Option<SystemTime>) -> Self {
        Self {
            summary: LogSummary::default(),
            summary_bytes: 0,
            scanner: Scanner::new(),
            names: Names::default(),
            seen: HashSet::default(),
            unreadable_count: 0,
            modified_since,
        }
    }

    /// Reads a file, an archive, or all logs in a folder. A file in it that cannot be read becomes a notice.
    pub fn read_path(&mut self, root: &Path) -> Result<()> {
        let cannot_read = || Diagnostic::new(format!("cannot read {}", root.display()));
        let is_folder = root.metadata().diagnose(cannot_read)?.is_dir();
        for found in WalkDir::new(root).follow_links(true).sort_by_file_name() {
            let found = match found {
                Ok(found) => found,
                Err(error) if error.depth() == 0 => return Err(cannot_read().caused_by(error)),
                // A link that leads nowhere or in a circle hides no log.
                Err(error)
                    if error
                        .io_error()
                        .is_none_or(|cause| cause.kind() == io::ErrorKind::NotFound) =>
                {
                    continue;
                }
                Err(error) => {
                    self.note_unreadable(&error.path().unwrap_or(root).to_string_lossy(), &error);
                    continue;
                }
            };
            let path = found.path();
            let shown = path.to_string_lossy();
            let modified = found
                .metadata()
                .ok()
                .and_then(|metadata| metadata.modified().ok());
            let is_wanted =
                found.file_type().is_file() && is_log_name(&shown) && modified >= self.modified_since;
            if is_folder && !is_wanted || !self.is_new(path) {
                continue;
            }
            let absolute = root.canonicalize().unwrap_or(root.into());
            let logical = absolute.join(path.strip_prefix(root).unwrap_or(path));
            let entry = Entry {
                shown: shown.to_string(),
                logical: logical
                    .to_string_lossy()
                    .replace('\\', "/")
                    .trim_end_matches('/')
                    .into(),
                modified: modified
                    .and_then(|time| Some(time.duration_since(UNIX_EPOCH).ok()?.as_secs() as LogTime)),
                is_in_subfolder: found.depth() > 1,
                depth: 0,
            };
            match File::open(path) {
                Ok(file) => self.read_file(&entry, file)?,
                Err(error) if is_folder => self.note_unreadable(&shown, &error),
                Err(error) => return Err(cannot_read().caused_by(error)),
            }
        }
        Ok(())
    }

    /// Reads a log or an archive that is not a file. `name` stands for its path.
    pub fn read_stream(&mut self, name: &str, mut stream: impl Read) -> Result<()> {
        let entry = Entry {
            shown: name.into(),
            logical: name.into(),
            modified: None,
            is_in_subfolder: false,
            depth: 0,
        };
        self.read_entry(&entry, &mut stream)
    }

    /// All that the logs have said.
    pub fn finish(mut self) -> LogSummary {
        if let Some(more @ 1..) = self.unreadable_count.checked_sub(MAX_NOTICES) {
            let text = format!("{more} more of the files could not be read");
            self.summary
                .notices
                .push(Notice::warning(NoticeKind::FileUnreadable, text));
        }
        self.summary
    }

    fn is_new(&mut self, path: &Path) -> bool {
        use std::hash::BuildHasher;
        let canonical = path.canonicalize().unwrap_or(path.into());
        self.seen.insert(self.seen.hasher().hash_one(canonical))
    }

    /// Only a file can be a zip archive, whose index is at its end.
    fn read_file(&mut self, entry: &Entry, mut file: File) -> Result<()> {
        if !entry.shown.ends_with(".zip") {
            return self.read_entry(entry, &mut file);
        }
        let mut archive = match zip::ZipArchive::new(BufReader::new(file)) {
            Ok(archive) => archive,
            Err(error) => {
                self.note_unreadable(&entry.shown, &error);
                return Ok(());
            }
        };
        for index in 0..archive.len() {
            match archive.by_index(index) {
                Ok(mut member) => {
                    let name = String::from_utf8_lossy(member.name_raw()).replace('\\', "/");
                    if member.is_file() && is_log_name(&name) {
                        self.read_entry(&entry.member(&name, None), &mut member)?;
                    }
                }
                Err(error) => self.note_unreadable(&entry.shown, &error),
            }
        }
        Ok(())
    }

    fn read_entry(&mut self, entry: &Entry, stream: &mut dyn Read) -> Result<()> {
        let mut head = Vec::new();
        if let Err(error) = stream.take(HEAD_BYTES).read_to_end(&mut head) {
            self.note_unreadable(&entry.shown, &error);
        }
        let is_gzip = head.starts_with(b"\x1f\x8b");
        let is_tar = head.get(257..262) == Some(b"ustar");
        let other_archive = OTHER_ARCHIVES.iter().find(|(start, _)| head.starts_with(start));
        let is_text = is_text(&head);
        let mut stream = Cursor::new(head).chain(stream);

        if (is_gzip || is_tar) && entry.depth == 2 * MAX_ARCHIVE_DEPTH {
            self.note_unreadable(&entry.shown, &"it is inside too many archives");
        } else if is_gzip {
            let buffered: Box<dyn BufRead> = Box::new(BufReader::new(stream));
            return self.read_entry(&entry.unpacked(), &mut MultiGzDecoder::new(buffered));
        } else if is_tar {
            return self.read_tar(entry, &mut stream);
        } else if let Some((_, kind)) = other_archive {
            self.note_unreadable(
                &entry.shown,
                &format!("it is packed with {kind}, so unpack it first"),
            );
        } else if is_text {
            return self.read_text(entry, stream);
        }
        Ok(())
    }

    fn read_tar(&mut self, entry: &Entry, stream: &mut dyn Read) -> Result<()> {
        let mut archive = tar::Archive::new(stream);
        for member in archive.entries()? {
            let mut member = match member {
                Ok(member) => member,
                Err(error) => {
                    self.note_unreadable(&entry.shown, &error);
                    break;
                }
            };
            let name = String::from_utf8_lossy(&member.path_bytes()).into_owned();
            let modified = member.header().mtime().ok().and_then(|time| time.try_into().ok());
            if member.header().entry_type().is_file() && is_log_name(&name) {
                self.read_entry(&entry.member(&name, modified), &mut member)?;
            }
        }
        Ok(())
    }

    fn read_text(&mut self, entry: &Entry, stream: impl Read) -> Result<()> {
        let mut place = Place::of(&entry.logical);
        place.is_host_folder |= entry.is_in_subfolder;
        let mut reader = FileReader::new(entry.shown.as_str().into(), place, &mut self.names);
        let text = DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(stream);
        let result = self.scanner.scan(text, &mut reader, &mut self.summary.bytes);
        let is_full = reader.is_full();
        let summary = reader.finish(entry.modified);

        self.summary_bytes += summary
            .processes
            .iter()
            .map(ProcessLog::size_in_memory)
            .sum::<usize>();
        ensure!(
            !is_full && self.summary_bytes <= MAX_SUMMARY_BYTES,
            Diagnostic::new(format!("the logs hold too many processes, from {} on", entry.shown)).with_advice(format!(
                "The limit is {MAX_PROCESSES} in a file, and about 20000 failed ranks in all. Give only the logs of one run."
            ))
        );
        self.summary.merge(summary);
        self.summary.files += 1;
        if let Err(error) = result {
            self.note_unreadable(&entry.shown, &error);
        }
        Ok(())
    }

    fn note_unreadable(&mut self, path: &str, cause: &dyn std::fmt::Display) {
        self.unreadable_count += 1;
        if self.unreadable_count <= MAX_NOTICES {
            let text = format!("{path} could not be read to its end: {cause}");
            self.summary
                .notices
                .push(Notice::warning(NoticeKind::FileUnreadable, text));
        }
    }
}

impl Entry {
    fn unpacked(&self) -> Self {
        Self {
            shown: self.shown.clone(),
            logical: self
                .logical
                .trim_end_matches(".gz")
                .trim_end_matches(".tgz")
                .into(),
            depth: self.depth + 1,
            ..*self
        }
    }

    fn member(&self, name: &str, modified: Option<LogTime>) -> Self {
        let name = name.trim_start_matches("./").trim_start_matches('/');
        let folder = self.logical.trim_end_matches(".tar").trim_end_matches(".zip");
        Self {
            shown: format!("{}/{name}", self.shown),
            logical: format!("{folder}/{name}"),
            modified: modified.or(self.modified),
            is_in_subfolder: self.is_in_subfolder || name.contains('/'),
            depth: self.depth + 1,
        }
    }
}
