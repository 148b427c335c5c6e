//! Parses a file of trace events in one pass. Values stay pieces of the file's text until someone asks for them.

use std::borrow::Cow;
use std::ops::Range;
use std::str::FromStr;

use anyhow::{Result, ensure};
use jiter::Peek;
use serde::de::DeserializeOwned;

use super::cursor::{JsonCursor, JsonFault, JsonResult};
use crate::formats::content::{bad_copy, cut_off};
use crate::model::Diagnostic;

/// An estimate, by which room for the events is reserved.
const BYTES_PER_EVENT: usize = 256;

/// The kinds of event, which the format calls phases (`ph`).
pub mod phase {
    /// A slice with its duration.
    pub const COMPLETE: u8 = b'X';
    pub const BEGIN: u8 = b'B';
    pub const END: u8 = b'E';
    pub const COUNTER: u8 = b'C';
    /// A name or a label for a process or a thread.
    pub const METADATA: u8 = b'M';
    /// The start of an arrow.
    pub const FLOW_START: u8 = b's';
    pub const FLOW_END: u8 = b'f';
}

/// The text of a JSON value. It is empty for a value that is absent.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
pub struct RawJson<'a>(&'a str);

/// A key of a JSON object, and its value.
pub struct Member<'a> {
    pub key: RawJson<'a>,
    pub value: RawJson<'a>,
}

/// One trace event.
#[derive(Clone, Debug, Default)]
pub struct TraceEvent<'a> {
    /// One of the constants in [`phase`], or another letter.
    pub phase: u8,
    pub name: RawJson<'a>,
    pub category: RawJson<'a>,
    pub pid: RawJson<'a>,
    pub tid: RawJson<'a>,
    pub id: RawJson<'a>,
    pub(super) time: RawJson<'a>,
    pub(super) duration: RawJson<'a>,
    /// The event's part of [`ParsedFile::args`].
    pub(super) args: Range<u32>,
}

/// All that a file holds.
pub struct ParsedFile<'a> {
    pub events: Vec<TraceEvent<'a>>,
    /// The arguments of all events, one event after another.
    pub args: Vec<Member<'a>>,
    /// The members of the outermost object, except the events.
    pub fields: Vec<Member<'a>>,
}

impl<'a> RawJson<'a> {
    /// The value exactly as it is written.
    pub fn as_written(self) -> &'a str {
        self.0
    }

    pub fn is_absent(self) -> bool {
        self.0.is_empty()
    }

    /// A string's content with its escapes as they are written, or a number's digits.
    pub fn unquoted(self) -> &'a str {
        let content = self.0.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
        content.unwrap_or(self.0)
    }

    /// A string's content with its escapes resolved, or a number's digits.
    pub fn text(self) -> Cow<'a, str> {
        let unquoted = self.unquoted();
        if unquoted.contains('\\')
            && let Some(text) = self.parse()
        {
            return Cow::Owned(text);
        }
        Cow::Borrowed(unquoted)
    }

    /// The value as a number, whether or not it is in quotes.
    pub fn number<T: FromStr>(self) -> Option<T> {
        parse_number(self.unquoted())
    }

    pub fn parse<T: DeserializeOwned>(self) -> Option<T> {
        serde_json::from_str(self.0).ok()
    }
}

impl TraceEvent<'_> {
    pub fn is_slice(&self) -> bool {
        matches!(self.phase, phase::COMPLETE | phase::BEGIN)
    }
}

impl<'a> ParsedFile<'a> {
    /// Parses a list of events, or an object that has one as its `traceEvents`.
    pub fn parse(text: &'a str) -> Result<Self> {
        let mut parser = FileParser {
            text,
            file: Self {
                events: Vec::with_capacity(text.len() / BYTES_PER_EVENT),
                args: Vec::new(),
                fields: Vec::new(),
            },
        };
        let has_events = parser.read_file().map_err(|fault| match fault {
            JsonFault::EndsEarly => cut_off(),
            JsonFault::Invalid(reason) => bad_copy(format!("it is not valid JSON: {reason}")),
            JsonFault::Unexpected(reason) => not_a_trace(&reason),
            JsonFault::TooDeep(_) => Diagnostic::new(fault.to_string()),
        })?;
        ensure!(has_events, no_events());
        Ok(parser.file)
    }
}

pub(super) fn no_events() -> Diagnostic {
    not_a_trace("it has no traceEvents")
}

fn not_a_trace(reason: &str) -> Diagnostic {
    Diagnostic::new(format!("it is JSON, but not a trace: {reason}"))
        .with_advice("Name trace_view.json, or the folder that holds the capture.")
}

/// Parses a number. A script that rewrote the file may have written a whole number as `3.0`.
pub fn parse_number<T: FromStr>(text: &str) -> Option<T> {
    text.strip_suffix(".0").unwrap_or(text).parse().ok()
}

/// Fills a [`ParsedFile`] with pieces of its text.
struct FileParser<'a> {
    text: &'a str,
    file: ParsedFile<'a>,
}

impl<'a> FileParser<'a> {
    /// Returns whether the file has a list of events.
    fn read_file(&mut self) -> JsonResult<bool> {
        let mut json = JsonCursor::new(self.text.as_bytes());
        let mut has_events = json.peek()? == Peek::Array;
        if has_events {
            json.for_each_element(|json| self.read_event(json))?;
        } else {
            json.for_each_member(|json, key| {
                if &self.text[key.clone()] == "traceEvents" {
                    has_events = true;
                    return json.for_each_element(|json| self.read_event(json));
                }
                let field = self.read_member(json, key)?;
                self.file.fields.push(field);
                Ok(())
            })?;
        }
        json.finish()?;
        Ok(has_events)
    }

    fn read_event(&mut self, json: &mut JsonCursor) -> JsonResult<()> {
        let mut event = TraceEvent::default();
        let first_arg = self.file.args.len() as u32;
        json.for_each_member(|json, key| {
            let key = &self.text.as_bytes()[key];
            if key == b"args" && json.peek()? != Peek::Null {
                return self.read_args(json);
            }
            let value = RawJson(&self.text[json.pass_shallow_value()?]);
            match key {
                b"ph" => event.phase = value.unquoted().bytes().next().unwrap_or(0),
                b"name" => event.name = value,
                b"cat" => event.category = value,
                b"pid" => event.pid = value,
                b"tid" => event.tid = value,
                b"id" => event.id = value,
                b"ts" => event.time = value,
                b"dur" => event.duration = value,
                _ => {}
            }
            Ok(())
        })?;
        event.args = first_arg..self.file.args.len() as u32;
        self.file.events.push(event);
        Ok(())
    }

    fn read_args(&mut self, json: &mut JsonCursor) -> JsonResult<()> {
        json.for_each_member(|json, key| {
            let arg = self.read_member(json, key)?;
            self.file.args.push(arg);
            Ok(())
        })
    }

    #[inline]
    fn read_member(&self, json: &mut JsonCursor, key: Range<usize>) -> JsonResult<Member<'a>> {
        Ok(Member {
            key: RawJson(&self.text[key.start - 1..key.end + 1]),
            value: RawJson(&self.text[json.pass_shallow_value()?]),
        })
    }
}
