//! Appends records and intervals to a JSONL file, and rotates it. [`lines`] has the format.

mod lines;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;
use tracer_analysis::formats::fs::open_regular;
use tracer_analysis::model::metrics::MonitorMessage;

use super::directory::Directory;
use super::exporter::Exporter;

const MAX_BUFFER_BYTES: usize = 256 << 10;
/// No more than this is read of a file to decide whether it is ours.
const MAX_FIRST_LINE_BYTES: u64 = 256 << 10;
const EXTENSION: &str = ".jsonl";

/// When to start a new file, and how many files to keep.
#[derive(Clone, Copy, Default)]
pub struct Rotation {
    /// `None` never starts a new file.
    pub max_lines: Option<u64>,
    /// This includes the file that is being written. `None` keeps them all.
    pub max_files: Option<usize>,
}

/// The exporter to a JSONL file.
pub struct Jsonl {
    directory: Directory,
    name: String,
    file: File,
    rotation: Rotation,
    /// The lines that this run has added to the current file, with those in the buffer.
    lines_in_file: u64,
    /// It holds only whole lines.
    buffer: Vec<u8>,
    buffered_lines: u64,
}

impl Jsonl {
    /// Appends to the file if an earlier run wrote it, and refuses any other file with contents.
    pub fn open(path: &Path, rotation: Rotation) -> Result<Self> {
        let (directory, name) = Directory::of_file(path)?;
        let file = directory.append_to_own(&name, "JSONL file", is_own)?;
        Ok(Self {
            directory,
            name,
            file,
            rotation,
            lines_in_file: 0,
            buffer: Vec::new(),
            buffered_lines: 0,
        })
    }

    fn add_line(&mut self, line: &impl Serialize) -> Result<()> {
        if self
            .rotation
            .max_lines
            .is_some_and(|max| self.lines_in_file >= max)
        {
            self.rotate()?;
        }
        serde_json::to_writer(&mut self.buffer, line)?;
        self.buffer.push(b'\n');
        self.buffered_lines += 1;
        self.lines_in_file += 1;
        if self.buffer.len() > MAX_BUFFER_BYTES {
            self.flush()?;
        }
        Ok(())
    }

    /// `a.jsonl` becomes `a.1.jsonl`, and the next time `a.2.jsonl`. A pipe or a device is never rotated.
    fn rotate(&mut self) -> Result<()> {
        self.flush()?;
        if !self.file.metadata()?.is_file() {
            self.rotation.max_lines = None;
            return Ok(());
        }
        let mut numbers = self.rotated_numbers()?;
        let next = numbers.last().map_or(1, |last| last + 1);
        fs::rename(self.directory.pinned(&self.name), self.rotated_path(next))?;
        numbers.insert(next);
        self.remove_oldest(&numbers)?;
        self.file = self.directory.append_to(&self.name)?;
        self.lines_in_file = 0;
        Ok(())
    }

    /// The parts of the file's name before and after the number of a rotated file.
    fn stem_and_extension(&self) -> (&str, &str) {
        match self.name.strip_suffix(EXTENSION) {
            Some(stem) => (stem, EXTENSION),
            None => (&self.name, ""),
        }
    }

    fn rotated_path(&self, number: u64) -> PathBuf {
        let (stem, extension) = self.stem_and_extension();
        self.directory.pinned(&format!("{stem}.{number}{extension}"))
    }

    /// The numbers of the rotated files that exist.
    fn rotated_numbers(&self) -> io::Result<BTreeSet<u64>> {
        let (stem, extension) = self.stem_and_extension();
        let number_in = |name: &str| {
            let digits = name
                .strip_prefix(stem)?
                .strip_prefix('.')?
                .strip_suffix(extension)?;
            digits.parse::<u32>().ok().map(u64::from)
        };
        let entries = fs::read_dir(self.directory.pinned(""))?.flatten();
        Ok(entries
            .filter_map(|entry| number_in(entry.file_name().to_str()?))
            .collect())
    }

    /// Removes the rotated files beyond the limit. A file that we did not write is neither counted nor removed.
    fn remove_oldest(&self, numbers: &BTreeSet<u64>) -> io::Result<()> {
        let Some(max_files) = self.rotation.max_files.filter(|max| *max <= numbers.len()) else {
            return Ok(());
        };
        let newest_first = numbers.iter().rev().map(|number| self.rotated_path(*number));
        let own_files = newest_first.filter(|path| open_regular(path).is_ok_and(|file| is_own(&file)));
        for path in own_files.skip(max_files - 1) {
            fs::remove_file(path)?;
        }
        Ok(())
    }
}

impl Exporter for Jsonl {
    fn export(&mut self, message: &MonitorMessage) -> Result<()> {
        self.directory.check_free_space()?;
        match message {
            MonitorMessage::Joined(label) => self.add_line(&lines::rank_line(label))?,
            MonitorMessage::Records(label, records) => {
                for record in records {
                    self.add_line(&lines::record_line(label, record))?;
                }
            }
            MonitorMessage::Interval(interval) => {
                for metrics in &interval.ranks {
                    self.add_line(&lines::interval_line(interval, metrics))?;
                }
            }
            MonitorMessage::Tensors {
                label, step, rows, ..
            } => {
                for row in rows {
                    self.add_line(&lines::tensor_line(label, *step, row))?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        if self.buffer.is_empty() {
            return Ok(());
        }
        // Without the lock, a line that another monitor is just writing would be taken for an unfinished one.
        // Some file systems have no locks, so a failure is ignored.
        let _ = self.file.lock();
        let outcome = remove_unfinished_line(&self.file).and_then(|()| self.file.write_all(&self.buffer));
        if outcome.is_err() {
            let _ = remove_unfinished_line(&self.file);
        }
        let _ = self.file.unlock();
        self.buffer.clear();
        self.buffered_lines = 0;
        Ok(outcome?)
    }

    fn buffered_items(&self) -> u64 {
        self.buffered_lines
    }

    fn wants_records(&self) -> bool {
        true
    }
}

/// Whether we wrote the file, judged by its first line.
fn is_own(file: &File) -> bool {
    let mut line = Vec::new();
    let _ = BufReader::new(file.take(MAX_FIRST_LINE_BYTES)).read_until(b'\n', &mut line);
    let is_whole_file = file
        .metadata()
        .is_ok_and(|found| found.len() == line.len() as u64);
    lines::is_own_line(&line, is_whole_file)
}

/// Cuts the file after its last newline. A kill or a full disk leaves an unfinished line, at which readers would stop.
fn remove_unfinished_line(file: &File) -> io::Result<()> {
    let length = file.metadata()?.len();
    let mut end = length;
    let mut buffer = [0; 512];
    while end > 0 {
        let start = end.saturating_sub(buffer.len() as u64);
        let block = &mut buffer[..(end - start) as usize];
        file.read_exact_at(block, start)?;
        if let Some(newline) = memchr::memrchr(b'\n', block) {
            end = start + newline as u64 + 1;
            break;
        }
        end = start;
    }
    if end < length {
        file.set_len(end)?;
    }
    Ok(())
}
