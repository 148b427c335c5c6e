//! Looks things up in a parsed file of trace events, and turns its events into slices.

use std::borrow::Cow;
use std::cell::RefCell;
use std::ops::Range;

use anyhow::{Context, Result};
use foldhash::HashMap;

use super::parser::{Member, ParsedFile, RawJson, TraceEvent, phase};
use crate::formats::draft::{Detail, DraftStep, INPUT_DIMS, shapes_of_dims};
use crate::formats::microseconds;
use crate::formats::perfetto::layout::annotation;
use crate::model::{Category, Name, Names, Slice, Time, Track, Value, key};

/// These arguments are not copied, as they have a meaning of their own in our trace.
const RESERVED_ARGS: [&str; 3] = ["step", "inferred", "shifted_ns"];
/// An error quotes at most this many characters of a value.
const MAX_QUOTED_CHARACTERS: usize = 60;

/// A file of trace events. It borrows the file's text.
pub struct Document<'a> {
    file: ParsedFile<'a>,
    /// What the events' times count from.
    base_time: Time,
    detail: Detail,
    /// Most operators have the same inputs as an earlier one.
    shapes_by_dims: RefCell<HashMap<RawJson<'a>, Option<Name>>>,
    /// The file ends early, and these are the events before the cut.
    pub is_cut_off: bool,
}

impl<'a> Document<'a> {
    pub fn parse(text: &'a str, detail: Detail) -> Result<Self> {
        let mut file = ParsedFile::parse(text)?;
        pair_begins_with_ends(&mut file.events);
        let base_time = look_up(&file.fields, "baseTimeNanoseconds").and_then(RawJson::number);
        Ok(Self {
            file,
            base_time: base_time.unwrap_or(0),
            detail,
            shapes_by_dims: RefCell::default(),
            is_cut_off: false,
        })
    }

    pub fn events(&self) -> &[TraceEvent<'a>] {
        &self.file.events
    }

    /// What the events' times count from.
    pub fn base_time(&self) -> Time {
        self.base_time
    }

    /// Drops the events that begin outside `times`, except labels and the last `kept_count`. The times do not count
    /// from [`Self::base_time`].
    pub(super) fn keep_events_in(&mut self, times: &Range<Time>, kept_count: usize) {
        let mut remaining = self.file.events.len();
        self.file.events.retain(|event| {
            remaining -= 1;
            remaining < kept_count
                || event.phase == phase::METADATA
                || microseconds::parse(event.time.unquoted()).is_none_or(|time| times.contains(&time))
        });
    }

    /// A member of the file's outermost object.
    pub fn field(&self, name: &str) -> Option<RawJson<'a>> {
        look_up(&self.file.fields, name)
    }

    pub fn arg(&self, event: &TraceEvent, name: &str) -> Option<RawJson<'a>> {
        look_up(self.args(event), name)
    }

    pub fn number_arg<T: std::str::FromStr>(&self, event: &TraceEvent, name: &str) -> Option<T> {
        self.arg(event, name)?.number()
    }

    /// The metadata events that are called `name`, such as `thread_name`, each with its argument `arg`.
    pub fn labels(&self, name: &str, arg: &str) -> impl Iterator<Item = (&TraceEvent<'a>, Cow<'a, str>)> {
        self.events()
            .iter()
            .filter(move |event| event.phase == phase::METADATA && event.name.unquoted() == name)
            .filter_map(move |event| Some((event, self.arg(event, arg)?.text())))
    }

    pub fn time(&self, event: &TraceEvent) -> Result<Time> {
        Ok(parse_time(event, event.time, "ts")?.saturating_add(self.base_time))
    }

    /// Makes a slice of an event that [is one](TraceEvent::is_slice). With [`Detail::Everything`] it has its arguments.
    pub fn slice(
        &self,
        event: &TraceEvent,
        category: Category,
        track: Track,
        names: &mut Names,
    ) -> Result<Slice> {
        let start = self.time(event)?;
        let is_begin = event.phase == phase::BEGIN;
        let end = if event.duration.is_absent() {
            start
        } else if is_begin {
            parse_time(event, event.duration, "ts")?.saturating_add(self.base_time)
        } else {
            start.saturating_add(parse_time(event, event.duration, "dur")?)
        };
        let mut slice = Slice::new(category, names.get(&*event.name.text()), track, start, end);
        slice.inferred.end = is_begin && event.duration.is_absent();
        if self.detail == Detail::Everything {
            self.copy_args(event, &mut slice, names);
        }
        if category == Category::Framework
            && let Some(shapes) = self.input_shapes(event, names)
        {
            slice.set(key::INPUT_SHAPES, shapes);
        }
        Ok(slice)
    }

    fn input_shapes(&self, event: &TraceEvent, names: &mut Names) -> Option<Name> {
        let dims = self.arg(event, INPUT_DIMS)?;
        let parse = || shapes_of_dims(&dims.text()).map(|shapes| names.get(shapes));
        let mut known = self.shapes_by_dims.borrow_mut();
        known.entry(dims).or_insert_with(parse).clone()
    }

    pub fn copy_args(&self, event: &TraceEvent, slice: &mut Slice, names: &mut Names) {
        for Member { key, value } in self.args(event) {
            let key = key.text();
            if RESERVED_ARGS.contains(&&*key) {
                continue;
            }
            let value = match value.as_written() {
                "true" => Value::Flag(true),
                "false" => Value::Flag(false),
                written => match written.parse() {
                    Ok(number) => Value::Number(number),
                    Err(_) => Value::Text(names.get(&*value.text())),
                },
            };
            slice.args.push((names.get(&*key), value));
        }
    }

    /// Adds to a step what npu-trace's exports say on its event: whether it is partial, and how many records it lacks.
    pub fn with_completeness(&self, event: &TraceEvent, step: DraftStep) -> DraftStep {
        DraftStep {
            partial: self.arg(event, &annotation::PARTIAL).is_some(),
            missing: self.number_arg(event, &annotation::MISSING).unwrap_or(0),
            ..step
        }
    }

    fn args(&self, event: &TraceEvent) -> &[Member<'a>] {
        &self.file.args[event.args.start as usize..event.args.end as usize]
    }
}

/// Stores the time of each end event as the `duration` of its begin event.
fn pair_begins_with_ends(events: &mut [TraceEvent]) {
    let mut open_by_thread: HashMap<_, Vec<usize>> = HashMap::default();
    for index in 0..events.len() {
        let event = &events[index];
        let thread = (event.pid, event.tid);
        if event.phase == phase::BEGIN {
            open_by_thread.entry(thread).or_default().push(index);
        } else if event.phase == phase::END
            && let Some(begin) = open_by_thread.get_mut(&thread).and_then(Vec::pop)
        {
            events[begin].duration = event.time;
        }
    }
}

fn parse_time(event: &TraceEvent, value: RawJson, key: &str) -> Result<Time> {
    let quote = |json: RawJson| -> String { json.as_written().chars().take(MAX_QUOTED_CHARACTERS).collect() };
    microseconds::parse(value.unquoted()).with_context(|| {
        format!(
            "the event {} has no time in microseconds as its \"{key}\": {}",
            quote(event.name),
            quote(value)
        )
    })
}

/// `name` must be one that JSON writes with no escape.
fn look_up<'a>(members: &[Member<'a>], name: &str) -> Option<RawJson<'a>> {
    let member = members.iter().find(|member| member.key.unquoted() == name)?;
    Some(member.value)
}
