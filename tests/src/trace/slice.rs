//! One slice of a decoded trace.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::Time;

/// An event on a track. An instant has the same start and end.
#[derive(Clone, Debug, Default)]
pub struct Slice {
    /// Unique in its trace.
    pub id: usize,
    /// Each rank has a packet sequence of its own.
    pub(super) sequence: u32,
    pub category: String,
    pub name: String,
    pub track: String,
    pub start: Time,
    pub end: Time,
    pub args: BTreeMap<String, Value>,
    /// The slice from which an arrow comes, by its index among the trace's slices.
    pub(super) cause: Option<usize>,
}

impl Slice {
    pub fn duration(&self) -> Time {
        self.end - self.start
    }

    /// Its start as measured, where it is drawn later so that its arrow points forwards.
    pub fn measured_start(&self) -> Time {
        self.start - self.number("shifted_ns").unwrap_or(0)
    }

    pub fn encloses(&self, other: &Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    /// The argument of this name, if it is a whole number.
    pub fn number(&self, name: &str) -> Option<i64> {
        self.args.get(name)?.as_i64()
    }

    /// The argument of this name, if it is a string.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.args.get(name)?.as_str()
    }

    /// Whether the argument of this name is `true`.
    pub fn flag(&self, name: &str) -> bool {
        self.args.get(name).is_some_and(|value| value == true)
    }

    /// The id of the thread on whose track it lies.
    pub fn thread(&self) -> Option<u32> {
        self.track
            .strip_prefix("Host ")?
            .split([' ', '(', ')'])
            .find_map(|word| word.parse().ok())
    }

    /// The device and the stream on whose track it lies.
    pub fn stream(&self) -> Option<(u32, u32)> {
        let (device, stream) = self.track.strip_prefix("NPU ")?.split_once(" stream ")?;
        Some((device.parse().ok()?, stream.parse().ok()?))
    }
}
