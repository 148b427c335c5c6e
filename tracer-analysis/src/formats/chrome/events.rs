//! Parses a trace's events in one pass. Values stay pieces of the file's text until someone asks for them.

use std::borrow::Cow;
use std::fmt;

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::formats::import::Detail;
use crate::formats::import::bytes::explain_json;
use crate::formats::microseconds;
use crate::model::{Category, Diagnostic, Names, Slice, Time, Track, Value};

const MAX_DEPTH: usize = 64;

/// The text of a JSON value. It is empty for one that is absent.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
pub struct Raw<'a>(&'a str);

#[derive(Clone, Debug, Default)]
pub struct Event<'a> {
    pub phase: u8,
    pub name: Raw<'a>,
    pub category: Raw<'a>,
    pub pid: Raw<'a>,
    pub tid: Raw<'a>,
    pub id: Raw<'a>,
    time: Raw<'a>,
    duration: Raw<'a>,
    /// Its part of the document's.
    args: (u32, u32),
}

pub struct Document<'a> {
    pub events: Vec<Event<'a>>,
    args: Vec<(Raw<'a>, Raw<'a>)>,
    fields: Vec<(Raw<'a>, Raw<'a>)>,
    /// What the events' times count from.
    base: Time,
    detail: Detail,
}

impl<'a> Raw<'a> {
    /// A string's content as it is written, or a number's digits.
    pub fn bare(self) -> &'a str {
        self.0
            .strip_prefix('"')
            .and_then(|rest| rest.strip_suffix('"'))
            .unwrap_or(self.0)
    }

    pub fn text(self) -> Cow<'a, str> {
        match self.bare() {
            bare if bare.contains('\\') => self.parse::<String>().map_or(bare.into(), Cow::Owned),
            bare => bare.into(),
        }
    }

    pub fn number<T: std::str::FromStr>(self) -> Option<T> {
        self.bare().parse().ok()
    }

    pub fn parse<T: DeserializeOwned>(self) -> Option<T> {
        serde_json::from_str(self.0).ok()
    }

    fn checked<E: de::Error>(value: &'a RawValue) -> Result<Self, E> {
        let text = value.get();
        if text.len() > MAX_DEPTH && text.starts_with(['[', '{']) && depth(text) > MAX_DEPTH {
            return Err(E::custom(format_args!(
                "a value is nested more than {MAX_DEPTH} deep, which is the limit,"
            )));
        }
        Ok(Self(text))
    }
}

fn depth(json: &str) -> usize {
    let (mut depth, mut deepest, mut in_string, mut bytes) = (0, 0, false, json.bytes());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => in_string = !in_string,
            b'[' | b'{' if !in_string => (depth, deepest) = (depth + 1, deepest.max(depth + 1)),
            b']' | b'}' if !in_string => depth -= 1,
            _ => {}
        }
    }
    deepest
}

impl<'a> Document<'a> {
    pub fn parse(text: &'a str, detail: Detail) -> Result<Self> {
        let events = Vec::with_capacity(text.len() / 256);
        let mut this = Self {
            events,
            args: Vec::new(),
            fields: Vec::new(),
            base: 0,
            detail,
        };
        let mut json = serde_json::Deserializer::from_str(text);
        let has_events = json
            .deserialize_any(Top(&mut this))
            .and_then(|it| json.end().map(|()| it));
        ensure!(
            has_events.map_err(explain_json)?,
            Diagnostic::new("it is JSON, but not a trace: it has no traceEvents")
                .with_advice("Name trace_view.json, or the folder that holds the capture.")
        );
        this.base = this
            .field("baseTimeNanoseconds")
            .and_then(Raw::number)
            .unwrap_or(0);
        this.close_begins();
        Ok(this)
    }

    /// Turns pairs of a begin and an end into complete events, whose `duration` is then their end.
    fn close_begins(&mut self) {
        let mut open: HashMap<_, Vec<usize>> = HashMap::default();
        for index in 0..self.events.len() {
            let Event {
                phase,
                pid,
                tid,
                time,
                ..
            } = self.events[index];
            match phase {
                b'B' => open.entry((pid, tid)).or_default().push(index),
                b'E' => open
                    .get_mut(&(pid, tid))
                    .and_then(Vec::pop)
                    .into_iter()
                    .for_each(|it| self.events[it].duration = time),
                _ => {}
            }
        }
    }

    pub fn field(&self, name: &str) -> Option<Raw<'a>> {
        look_up(&self.fields, name)
    }

    pub fn args(&self, event: &Event) -> &[(Raw<'a>, Raw<'a>)] {
        &self.args[event.args.0 as usize..event.args.1 as usize]
    }

    pub fn arg(&self, event: &Event, name: &str) -> Option<Raw<'a>> {
        look_up(self.args(event), name)
    }

    pub fn number(&self, event: &Event, name: &str) -> Option<i64> {
        self.arg(event, name)?.number()
    }

    /// What the metadata events of a name say, by process and thread.
    pub fn labels(&self, name: &str, arg: &str) -> impl Iterator<Item = (&Event<'a>, Cow<'a, str>)> {
        let events = self
            .events
            .iter()
            .filter(move |event| event.phase == b'M' && event.name.bare() == name);
        events.filter_map(move |event| Some((event, self.arg(event, arg)?.text())))
    }

    pub fn time(&self, event: &Event) -> Result<Time> {
        self.microseconds(event, event.time, "ts")
            .map(|time| time.saturating_add(self.base))
    }

    fn microseconds(&self, event: &Event, raw: Raw, key: &str) -> Result<Time> {
        let shown = |raw: Raw| raw.0.chars().take(60).collect::<String>();
        microseconds::parse(raw.bare()).with_context(|| {
            format!(
                "the event {} has no time in microseconds as its \"{key}\": {}",
                shown(event.name),
                shown(raw)
            )
        })
    }

    /// Of an event that [is one](Event::is_slice). Its arguments come too, if everything is wanted.
    pub fn slice(&self, event: &Event, category: Category, track: Track, names: &mut Names) -> Result<Slice> {
        let start = self.time(event)?;
        let end = match event.phase {
            _ if event.duration.0.is_empty() => start,
            b'B' => self
                .microseconds(event, event.duration, "ts")?
                .saturating_add(self.base),
            _ => start.saturating_add(self.microseconds(event, event.duration, "dur")?),
        };
        let mut slice = Slice::new(category, names.get(&*event.name.text()), track, start, end);
        slice.inferred.end = event.phase == b'B' && event.duration.0.is_empty();
        if self.detail == Detail::Everything {
            self.copy_args(event, &mut slice, names);
        }
        Ok(slice)
    }

    pub fn copy_args(&self, event: &Event, slice: &mut Slice, names: &mut Names) {
        /// These mean something of their own in our trace.
        const RESERVED: [&str; 3] = ["step", "inferred", "shifted_ns"];
        for (name, raw) in self
            .args(event)
            .iter()
            .filter(|(name, _)| !RESERVED.contains(&name.bare()))
        {
            let value = match raw.0 {
                "true" | "false" => Value::Flag(raw.0 == "true"),
                digits => digits
                    .parse()
                    .map_or_else(|_| Value::Text(names.get(&*raw.text())), Value::Number),
            };
            slice.args.push((names.get(&*name.text()), value));
        }
    }
}

impl Event<'_> {
    pub fn is_slice(&self) -> bool {
        matches!(self.phase, b'X' | b'B')
    }
}

fn look_up<'a>(pairs: &[(Raw<'a>, Raw<'a>)], name: &str) -> Option<Raw<'a>> {
    pairs
        .iter()
        .find(|(key, _)| key.0.len() == name.len() + 2 && key.bare() == name)
        .map(|(_, value)| *value)
}

/// The whole file. It gives whether there was a list of events.
struct Top<'d, 'a>(&'d mut Document<'a>);
struct One<'d, 'a>(&'d mut Document<'a>);
struct Args<'d, 'a>(&'d mut Vec<(Raw<'a>, Raw<'a>)>);

impl<'a> Visitor<'a> for Top<'_, 'a> {
    type Value = bool;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list of trace events")
    }

    fn visit_seq<S: SeqAccess<'a>>(self, mut events: S) -> Result<bool, S::Error> {
        while events.next_element_seed(One(self.0))?.is_some() {}
        Ok(true)
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<bool, M::Error> {
        let mut has_events = false;
        while let Some(key) = map.next_key::<&RawValue>()? {
            match key.get() {
                "\"traceEvents\"" => has_events = map.next_value_seed(Top(self.0))?,
                key => self.0.fields.push((Raw(key), Raw::checked(map.next_value()?)?)),
            }
        }
        Ok(has_events)
    }
}

impl<'a> DeserializeSeed<'a> for Top<'_, 'a> {
    type Value = bool;

    fn deserialize<D: Deserializer<'a>>(self, json: D) -> Result<bool, D::Error> {
        json.deserialize_seq(self)
    }
}

impl<'a> Visitor<'a> for One<'_, 'a> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a trace event")
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<(), M::Error> {
        let (mut event, first_arg) = (Event::default(), self.0.args.len() as u32);
        while let Some(key) = map.next_key::<&RawValue>()? {
            if key.get() == "\"args\"" {
                map.next_value_seed(Args(&mut self.0.args))?;
                continue;
            }
            let value = Raw::checked(map.next_value()?)?;
            match Raw(key.get()).bare() {
                "ph" => event.phase = value.bare().bytes().next().unwrap_or(0),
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
        event.args = (first_arg, self.0.args.len() as u32);
        self.0.events.push(event);
        Ok(())
    }
}

impl<'a> DeserializeSeed<'a> for One<'_, 'a> {
    type Value = ();

    fn deserialize<D: Deserializer<'a>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_map(self)
    }
}

impl<'a> Visitor<'a> for Args<'_, 'a> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an event's arguments")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<(), M::Error> {
        while let Some((name, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            self.0.push((Raw(name.get()), Raw::checked(value)?));
        }
        Ok(())
    }
}

impl<'a> DeserializeSeed<'a> for Args<'_, 'a> {
    type Value = ();

    fn deserialize<D: Deserializer<'a>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}
