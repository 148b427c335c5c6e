//! Reads a stretch of a file's list of events, for the index. Of each event it needs only the kind and the time.

use std::sync::LazyLock;

use anyhow::Result;
use regex::bytes::Regex;

use super::delays::ArrowEnd;
use super::index::{Block, FileIndex, StepEvent};
use super::json_stream::JsonStream;
use crate::formats::chrome::cursor::{JsonCursor, JsonResult};
use crate::formats::chrome::parser::phase;
use crate::formats::microseconds;
use crate::formats::shared_file::SharedFile;
use crate::model::Time;

const BLOCK_BYTES: u64 = 128 << 10;
/// How far the start of an event is searched for.
const SEARCHED_BYTES: u64 = 64 << 10;

/// What some events that follow each other in the file add to its index.
#[derive(Default)]
pub struct Stretch {
    pub index: FileIndex,
    pub arrow_ends: Vec<ArrowEnd>,
    /// The offset of the next event, or that after the list.
    pub end: u64,
    /// The list or the file ends here.
    pub is_last: bool,
    /// The next event may join the last block.
    is_block_open: bool,
}

/// The members of an event that the index needs, without their quotes.
#[derive(Default)]
struct EventHead<'a> {
    phase: u8,
    name: &'a [u8],
    category: &'a [u8],
    id: &'a [u8],
    time: Option<Time>,
    /// The whole event.
    text: &'a [u8],
}

/// The first place from `offset` on that looks like the start of an event. It may as well be inside one.
pub fn guess_event_start(file: &SharedFile, offset: u64) -> Result<Option<u64>> {
    static BETWEEN_EVENTS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?-u)\}\s*,\s*\{").expect("the pattern is valid"));
    let mut text = Vec::new();
    file.append_to(&mut text, offset, SEARCHED_BYTES)?;
    Ok(BETWEEN_EVENTS
        .find(&text)
        .map(|found| offset + found.end() as u64 - 1))
}

impl Stretch {
    /// Reads from `start` up to the first event that starts at `limit` or later.
    pub fn read(file: &SharedFile, start: u64, limit: u64) -> Result<Self> {
        let mut json = JsonStream::at(file, start);
        let mut stretch = Self::default();
        stretch.is_last = loop {
            let next = json.peek()?;
            let offset = json.offset();
            match next {
                None => break true,
                Some(b']') => {
                    json.pass_bracket();
                    break true;
                }
                Some(_) if offset >= limit => break false,
                Some(_) => {}
            }
            let is_whole = json.take_value(|text| {
                let event = EventHead::parse(text)?;
                stretch.add_event(&event, offset);
                Ok(event.text.len())
            })?;
            if !is_whole {
                stretch.index.is_cut_off = true;
                break true;
            }
        };
        stretch.end = json.offset();
        Ok(stretch)
    }

    fn add_event(&mut self, event: &EventHead, offset: u64) {
        self.index.slice_count += u64::from(matches!(event.phase, phase::COMPLETE | phase::BEGIN));

        // The readers say what is wrong with an event that needs a time and has none.
        let Some(time) = event.time.filter(|_| event.phase != phase::METADATA) else {
            self.index.labels.extend(event.text);
            self.index.labels.push(b',');
            self.is_block_open = false;
            return;
        };
        if event.stands_for_step() {
            self.index.steps.push(StepEvent {
                start: time,
                json: event.text.into(),
            });
            self.is_block_open = false;
            return;
        }
        if matches!(event.phase, phase::FLOW_START | phase::FLOW_END) {
            let is_start = event.phase == phase::FLOW_START;
            self.arrow_ends
                .extend(ArrowEnd::sampled(event.category, event.id, is_start, time));
        }
        self.add_to_block(offset, event.text.len() as u64, time);
    }

    fn add_to_block(&mut self, offset: u64, length: u64, time: Time) {
        match self.index.blocks.last_mut() {
            Some(block) if self.is_block_open && block.length() < BLOCK_BYTES => {
                block.bytes.end = offset + length;
                block.earliest = block.earliest.min(time);
                block.latest = block.latest.max(time);
            }
            _ => self.index.blocks.push(Block {
                bytes: offset..offset + length,
                earliest: time,
                latest: time,
            }),
        }
        self.is_block_open = true;
    }
}

impl<'a> EventHead<'a> {
    /// Parses the event at the start of `text`.
    fn parse(text: &'a [u8]) -> JsonResult<Self> {
        let mut json = JsonCursor::new(text);
        let mut head = Self::default();
        json.for_each_member(|json, key| {
            let value = match &text[json.pass_value()?] {
                [b'"', content @ .., b'"'] | content => content,
            };
            match &text[key] {
                b"ph" => head.phase = value.first().copied().unwrap_or(0),
                b"name" => head.name = value,
                b"cat" => head.category = value,
                b"id" => head.id = value,
                b"ts" => head.time = str::from_utf8(value).ok().and_then(microseconds::parse),
                _ => {}
            }
            Ok(())
        })?;
        head.text = &text[..json.offset()];
        Ok(head)
    }

    fn stands_for_step(&self) -> bool {
        let is_profiler_step =
            self.name.starts_with(b"ProfilerStep#") && self.category != b"gpu_user_annotation";
        self.phase == phase::COMPLETE && (is_profiler_step || self.category == b"Iteration Time")
    }
}
