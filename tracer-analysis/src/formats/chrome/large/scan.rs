//! Reads a file of trace events once, for its index.
//!
//! Several stretches of the list of events are read at the same time. Where all but the first of them start is a
//! guess. So a stretch counts only if the one before it turns out to end exactly there.

use anyhow::{Result, bail, ensure};

use super::delays::DelayMeter;
use super::index::FileIndex;
use super::json_stream::JsonStream;
use super::stretch::{Stretch, guess_event_start};
use crate::formats::chrome::cursor::JsonCursor;
use crate::formats::chrome::parser::no_events;
use crate::formats::content::{bad_copy, cut_off};
use crate::formats::parallel::{map_in_parallel, reader_count};
use crate::formats::shared_file::SharedFile;

/// The limit on the labels and the fields together. Every part has them all.
const MAX_SHARED_BYTES: usize = 64 << 20;

struct Scanner<'f> {
    file: &'f SharedFile,
    json: JsonStream<'f>,
    stretch_bytes: u64,
    index: FileIndex,
    delays: DelayMeter,
}

/// Reads a list of events, or an object that has one as its `traceEvents`.
pub fn scan(file: &SharedFile, stretch_bytes: u64) -> Result<FileIndex> {
    let mut scanner = Scanner {
        file,
        json: JsonStream::at(file, 0),
        stretch_bytes,
        index: FileIndex::default(),
        delays: DelayMeter::default(),
    };
    match scanner.json.peek()? {
        // The format lets a bare list stay open after a whole event.
        Some(b'[') => scanner.scan_events()?,
        Some(b'{') => scanner.scan_object()?,
        _ => bail!(no_events()),
    }
    ensure!(
        scanner.index.is_cut_off || scanner.json.peek()?.is_none(),
        bad_copy(format!(
            "it is not valid JSON: it goes on after its end, at byte {}",
            scanner.json.offset()
        ))
    );
    let mut index = scanner.index;
    index.longest_delay = scanner.delays.longest;
    ensure!(index.slice_count > 0 || !index.is_cut_off, cut_off());
    ensure!(!index.blocks.is_empty(), no_events());
    index.steps.sort_by_key(|step| step.start);
    Ok(index)
}

impl Scanner<'_> {
    fn scan_object(&mut self) -> Result<()> {
        self.json.pass_bracket();
        while self.json.peek()? != Some(b'}') {
            let key = self.take_text()?;
            if key.as_deref() == Some(b"\"traceEvents\"") && self.json.peek()? == Some(b'[') {
                self.scan_events()?;
            } else if let Some(key) = key
                && let Some(value) = self.take_text()?
            {
                self.index.fields.extend([&key[..], b":", &value, b","].concat());
                self.check_shared_size()?;
            } else {
                self.index.is_cut_off = true;
            }
            if self.index.is_cut_off {
                return Ok(());
            }
        }
        self.json.pass_bracket();
        Ok(())
    }

    /// Returns `None` if the file ends first.
    fn take_text(&mut self) -> Result<Option<Vec<u8>>> {
        let mut taken = Vec::new();
        self.json.peek()?;
        let is_whole = self.json.take_value(|text| {
            taken = text[JsonCursor::new(text).pass_value()?].to_vec();
            Ok(taken.len())
        })?;
        Ok(is_whole.then_some(taken))
    }

    fn scan_events(&mut self) -> Result<()> {
        self.json.pass_bracket();
        let file = self.file;
        let mut offset = self.json.offset();
        loop {
            let bounds = self.guess_stretches(offset)?;
            let stretches = map_in_parallel(&bounds, |&[start, limit]| Stretch::read(file, start, limit));
            for ([start, _], stretch) in bounds.into_iter().zip(stretches) {
                if start != offset {
                    break;
                }
                let stretch = stretch?;
                offset = stretch.end;
                self.index.append(stretch.index);
                self.delays.add_ends(stretch.arrow_ends);
                self.check_shared_size()?;
                if stretch.is_last {
                    self.json = JsonStream::at(file, offset);
                    return Ok(());
                }
            }
        }
    }

    /// The start and the limit of the next stretches. There is at least one.
    fn guess_stretches(&self, mut start: u64) -> Result<Vec<[u64; 2]>> {
        let mut bounds = Vec::new();
        for _ in 0..reader_count() {
            let earliest_end = start + self.stretch_bytes;
            let next_start = guess_event_start(self.file, earliest_end)?;
            bounds.push([start, next_start.unwrap_or(earliest_end)]);
            let Some(next_start) = next_start else { break };
            start = next_start;
        }
        Ok(bounds)
    }

    fn check_shared_size(&self) -> Result<()> {
        ensure!(
            self.index.fields.len() + self.index.labels.len() <= MAX_SHARED_BYTES,
            "its metadata and its events with no time have more than {} MiB, which is the limit",
            MAX_SHARED_BYTES >> 20
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn text_inside_an_event_that_looks_like_the_next_event_is_not_taken_for_one() {
        let decoy = r#"{"ph": "X", "ts": 0, "dur": 1}"#;
        let events: Vec<String> = (1..=50)
            .map(|time| {
                let args = format!(r#"{{"list": [{decoy}, {decoy}, {decoy}], "text": "}}, {{ ]"}}"#);
                format!(r#"{{"ph": "X", "ts": {time}, "dur": 1, "args": {args}}}"#)
            })
            .collect();
        let mut file = tempfile::tempfile().unwrap();
        write!(
            file,
            r#"{{"traceEvents": [{}], "more": [{decoy}, {decoy}]}}"#,
            events.join(", ")
        )
        .unwrap();
        let file = SharedFile::new(file);

        for stretch_bytes in (1..400).step_by(7) {
            let index = scan(&file, stretch_bytes).unwrap();

            assert_eq!(index.slice_count, 50, "{stretch_bytes}");
            assert!(index.blocks.iter().all(|block| block.earliest > 0));
            assert!(index.fields.starts_with(b"\"more\":[") && !index.is_cut_off);
        }
    }
}
