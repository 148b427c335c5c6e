//! Reads a file of trace events once, for its index. Of each event it needs only the kind and the time.

use std::io::Read;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::delays::DelayMeter;
use super::index::{Block, FileIndex, StepEvent};
use super::json_stream::{JsonStream, Parsed, parse_first};
use crate::formats::chrome::parser::{RawJson, no_events, phase};
use crate::formats::content::{bad_copy, cut_off};
use crate::formats::microseconds;
use crate::model::Time;

const BLOCK_BYTES: u64 = 128 << 10;
/// The limit on the labels and the fields together. Every part has them all.
const MAX_SHARED_BYTES: usize = 64 << 20;

/// The members of an event that the index needs.
#[derive(Deserialize)]
struct EventHead<'a> {
    #[serde(borrow)]
    ph: Option<&'a RawValue>,
    #[serde(borrow)]
    name: Option<&'a RawValue>,
    #[serde(borrow)]
    cat: Option<&'a RawValue>,
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    #[serde(borrow)]
    ts: Option<&'a RawValue>,
}

#[derive(Default)]
struct Scanner {
    index: FileIndex,
    /// The next event may join the last block.
    is_block_open: bool,
    delays: DelayMeter,
}

/// Reads a list of events, or an object that has one as its `traceEvents`.
pub fn scan(input: impl Read) -> Result<FileIndex> {
    let mut json = JsonStream::new(input);
    let mut scanner = Scanner::default();
    match json.peek()? {
        // The format lets a bare list stay open after a whole event.
        Some('[') => scanner.scan_events(&mut json)?,
        Some('{') => scanner.scan_object(&mut json)?,
        _ => bail!(no_events()),
    }
    ensure!(
        scanner.index.is_cut_off || json.peek()?.is_none(),
        bad_copy(format!(
            "it is not valid JSON: it goes on after its end, at byte {}",
            json.offset()
        ))
    );
    let mut index = scanner.index;
    index.longest_delay = scanner.delays.longest;
    ensure!(index.slice_count > 0 || !index.is_cut_off, cut_off());
    ensure!(!index.blocks.is_empty(), no_events());
    index.steps.sort_by_key(|step| step.start);
    Ok(index)
}

fn unquoted(value: Option<&RawValue>) -> &str {
    value.map_or("", |value| RawJson::of(value).unquoted())
}

/// Returns `None` if the file ends first.
fn take_text(json: &mut JsonStream<impl Read>) -> Result<Option<String>> {
    let mut taken = None;
    json.peek()?;
    json.take_value(|text| {
        taken = parse_first::<&RawValue>(text)?.map(|parsed| parsed.text.to_owned());
        Ok(taken.as_ref().map(String::len))
    })?;
    Ok(taken)
}

impl Scanner {
    fn scan_object(&mut self, json: &mut JsonStream<impl Read>) -> Result<()> {
        json.pass_bracket();
        while json.peek()? != Some('}') {
            let key = take_text(json)?;
            if key.as_deref() == Some("\"traceEvents\"") && json.peek()? == Some('[') {
                self.scan_events(json)?;
            } else if let Some(key) = key
                && let Some(value) = take_text(json)?
            {
                self.index.fields += &format!("{key}:{value},");
                self.check_shared_size()?;
            } else {
                self.index.is_cut_off = true;
            }
            if self.index.is_cut_off {
                return Ok(());
            }
        }
        json.pass_bracket();
        Ok(())
    }

    fn scan_events(&mut self, json: &mut JsonStream<impl Read>) -> Result<()> {
        json.pass_bracket();
        while let Some(character) = json.peek()? {
            if character == ']' {
                json.pass_bracket();
                break;
            }
            let offset = json.offset();
            let is_whole = json.take_value(|text| {
                let event = parse_first(text)?;
                Ok(event.map(|event| self.add_event(&event, offset)))
            })?;
            if !is_whole {
                self.index.is_cut_off = true;
                break;
            }
            self.check_shared_size()?;
        }
        Ok(())
    }

    fn check_shared_size(&self) -> Result<()> {
        ensure!(
            self.index.fields.len() + self.index.labels.len() <= MAX_SHARED_BYTES,
            "its metadata and its events with no time have more than {} MiB, which is the limit",
            MAX_SHARED_BYTES >> 20
        );
        Ok(())
    }

    /// Returns the event's length.
    fn add_event(&mut self, Parsed { value: head, text }: &Parsed<EventHead>, offset: u64) -> usize {
        let phase = unquoted(head.ph).bytes().next().unwrap_or(0);
        let category = unquoted(head.cat);
        let is_slice = matches!(phase, phase::COMPLETE | phase::BEGIN);
        self.index.slice_count += u64::from(is_slice);

        // The readers say what is wrong with an event that needs a time and has none.
        let time = microseconds::parse(unquoted(head.ts)).filter(|_| phase != phase::METADATA);
        let Some(time) = time else {
            self.index.labels.extend([text, ","]);
            self.is_block_open = false;
            return text.len();
        };
        let is_profiler_step =
            unquoted(head.name).starts_with("ProfilerStep#") && category != "gpu_user_annotation";
        if phase == phase::COMPLETE && (is_profiler_step || category == "Iteration Time") {
            self.index.steps.push(StepEvent {
                start: time,
                json: (*text).into(),
            });
            self.is_block_open = false;
            return text.len();
        }
        if matches!(phase, phase::FLOW_START | phase::FLOW_END) {
            self.delays
                .add_end(category, unquoted(head.id), phase == phase::FLOW_START, time);
        }
        self.add_to_block(offset, text.len() as u64, time);
        text.len()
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
