//! Parses a file of trace events in one pass. Values stay pieces of the file's text until someone asks for them.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::formats::content::explain_json_error;
use crate::model::Diagnostic;

/// How deep the lists and objects in one value may nest.
const MAX_DEPTH: usize = 64;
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
    pub key: Cow<'a, str>,
    pub value: RawJson<'a>,
}

/// A key of a JSON object. It is copied only if it has an escape.
#[derive(Deserialize)]
#[serde(transparent)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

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
    pub(super) fn of(value: &'a RawValue) -> Self {
        Self(value.get())
    }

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

    fn with_depth_checked<E: de::Error>(value: &'a RawValue) -> Result<Self, E> {
        let text = value.get();
        if text.len() > MAX_DEPTH && text.starts_with(['[', '{']) && nesting_depth(text) > MAX_DEPTH {
            return Err(E::custom(format_args!(
                "a value is nested more than {MAX_DEPTH} deep, which is the limit,"
            )));
        }
        Ok(Self(text))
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
        let mut file = Self {
            events: Vec::with_capacity(text.len() / BYTES_PER_EVENT),
            args: Vec::new(),
            fields: Vec::new(),
        };
        let mut json = serde_json::Deserializer::from_str(text);
        let has_events = json
            .deserialize_any(FileVisitor(&mut file))
            .map_err(explain_json_error)?;
        json.end().map_err(explain_json_error)?;
        ensure!(has_events, no_events());
        Ok(file)
    }
}

pub(super) fn no_events() -> Diagnostic {
    Diagnostic::new("it is JSON, but not a trace: it has no traceEvents")
        .with_advice("Name trace_view.json, or the folder that holds the capture.")
}

/// Parses a number. A script that rewrote the file may have written a whole number as `3.0`.
pub fn parse_number<T: FromStr>(text: &str) -> Option<T> {
    text.strip_suffix(".0").unwrap_or(text).parse().ok()
}

fn nesting_depth(json: &str) -> usize {
    let mut depth = 0;
    let mut max_depth = 0;
    let mut in_string = false;
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => {
                bytes.next();
            }
            b'"' => in_string = !in_string,
            b'[' | b'{' if !in_string => {
                depth += 1;
                max_depth = max_depth.max(depth);
            }
            b']' | b'}' if !in_string => depth -= 1,
            _ => {}
        }
    }
    max_depth
}

/// Reads the whole file, or its list of events. It returns whether there was such a list.
struct FileVisitor<'f, 'a>(&'f mut ParsedFile<'a>);

impl<'a> Visitor<'a> for FileVisitor<'_, 'a> {
    type Value = bool;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list of trace events")
    }

    fn visit_seq<S: SeqAccess<'a>>(self, mut events: S) -> Result<bool, S::Error> {
        while events.next_element_seed(EventVisitor(self.0))?.is_some() {}
        Ok(true)
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<bool, M::Error> {
        let Self(file) = self;
        let mut has_events = false;
        while let Some(Key(key)) = map.next_key()? {
            if key == "traceEvents" {
                has_events = map.next_value_seed(FileVisitor(file))?;
            } else {
                file.fields.push(Member {
                    key,
                    value: RawJson::with_depth_checked(map.next_value()?)?,
                });
            }
        }
        Ok(has_events)
    }
}

impl<'a> DeserializeSeed<'a> for FileVisitor<'_, 'a> {
    type Value = bool;

    fn deserialize<D: Deserializer<'a>>(self, json: D) -> Result<bool, D::Error> {
        json.deserialize_seq(self)
    }
}

/// Reads one event, and adds it to the file.
struct EventVisitor<'f, 'a>(&'f mut ParsedFile<'a>);

impl<'a> Visitor<'a> for EventVisitor<'_, 'a> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a trace event")
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<(), M::Error> {
        let Self(file) = self;
        let mut event = TraceEvent::default();
        let first_arg = file.args.len() as u32;
        while let Some(Key(key)) = map.next_key()? {
            if key == "args" {
                map.next_value_seed(ArgsVisitor(&mut file.args))?;
                continue;
            }
            let value = RawJson::with_depth_checked(map.next_value()?)?;
            match &*key {
                "ph" => event.phase = value.unquoted().bytes().next().unwrap_or(0),
                "name" => event.name = value,
                "cat" => event.category = value,
                "pid" => event.pid = value,
                "tid" => event.tid = value,
                "id" => event.id = value,
                "ts" => event.time = value,
                "dur" => event.duration = value,
                _ => {}
            }
        }
        event.args = first_arg..file.args.len() as u32;
        file.events.push(event);
        Ok(())
    }
}

impl<'a> DeserializeSeed<'a> for EventVisitor<'_, 'a> {
    type Value = ();

    fn deserialize<D: Deserializer<'a>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_map(self)
    }
}

/// Reads an event's arguments, which may be null, and appends them.
struct ArgsVisitor<'f, 'a>(&'f mut Vec<Member<'a>>);

impl<'a> Visitor<'a> for ArgsVisitor<'_, 'a> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an event's arguments")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<(), M::Error> {
        while let Some((Key(key), value)) = map.next_entry()? {
            self.0.push(Member {
                key,
                value: RawJson::with_depth_checked(value)?,
            });
        }
        Ok(())
    }
}

impl<'a> DeserializeSeed<'a> for ArgsVisitor<'_, 'a> {
    type Value = ();

    fn deserialize<D: Deserializer<'a>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}
