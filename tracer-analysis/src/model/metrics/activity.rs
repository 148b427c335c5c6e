//! Activities in the form in which msMonitor reports them.

use serde::{Deserialize, Serialize};

use crate::model::activity_kind::ActivityKind;
use crate::model::key;
use crate::model::name::Name;
use crate::model::slice::{Slice, Track};
use crate::model::time::Time;

/// The sum of some activities.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct ActivityTotal {
    /// How many there were.
    pub count: u64,
    /// Their total time.
    pub time_ns: Time,
    /// Their total size.
    pub bytes: u64,
}

/// One activity, of a kind for which msMonitor writes single records.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ActivityRecord {
    /// The kind of the activity.
    pub kind: ActivityKind,
    /// The name of the activity.
    pub name: Name,
    /// When it began.
    pub start: Time,
    /// When it ended.
    pub end: Time,
    /// The thread or the stream that it ran on.
    pub place: ActivityTrack,
    /// The correlation id, or the id of a marker.
    pub id: Option<i64>,
    /// The type of a kernel, the domain of a marker, or the communicator of a collective.
    pub class: Name,
    /// The details of a collective.
    pub transfer: Option<Box<CollectiveDetails>>,
}

/// The thread or the stream that an activity ran on.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum ActivityTrack {
    /// The host thread with this id.
    Thread(u32),
    /// A stream on a device.
    Stream {
        /// The device's id.
        device: u32,
        /// The stream's id.
        id: u32,
    },
}

/// The details that only the record of a collective has.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct CollectiveDetails {
    /// The type of its elements.
    pub data_type: Name,
    /// The number of its elements.
    pub count: i64,
    /// The algorithm that HCCL chose.
    pub algorithm: Name,
    /// The framework's sequence number.
    pub sequence: Option<i64>,
}

impl ActivityTotal {
    /// Adds another total to this one.
    pub fn add(&mut self, other: Self) {
        self.count += other.count;
        self.time_ns = self.time_ns.saturating_add(other.time_ns);
        self.bytes = self.bytes.saturating_add(other.bytes);
    }
}

impl ActivityRecord {
    /// The record of a slice. There is none if its kind has only totals, or if its stream is not known.
    pub fn of(kind: ActivityKind, slice: &Slice) -> Option<Self> {
        let text = |key| slice.text(key).cloned().unwrap_or_default();
        let (class_key, id_key) = match kind {
            ActivityKind::Kernel => (key::KERNEL_TYPE, key::CORRELATION_ID),
            ActivityKind::Communication | ActivityKind::Api => (key::COMMUNICATOR, key::CORRELATION_ID),
            ActivityKind::Marker => (key::DOMAIN, key::MARKER_ID),
            ActivityKind::Hccl | ActivityKind::Memory | ActivityKind::MemSet | ActivityKind::MemCpy => {
                return None;
            }
        };
        let place = match slice.track {
            Track::Thread { id, .. } => ActivityTrack::Thread(id),
            Track::Stream { device, id } => ActivityTrack::Stream { device, id },
            _ => ActivityTrack::Stream {
                device: slice.number(key::DEVICE)? as u32,
                id: slice.number(key::STREAM)? as u32,
            },
        };
        let transfer = (kind == ActivityKind::Communication).then(|| CollectiveDetails {
            data_type: text(key::DATA_TYPE),
            count: slice.number(key::COUNT).unwrap_or(0),
            algorithm: text(key::ALGORITHM),
            sequence: slice.number(key::SEQUENCE),
        });
        Some(Self {
            kind,
            name: slice.name.clone(),
            start: slice.start,
            end: slice.end,
            place,
            id: slice.number(id_key),
            class: text(class_key),
            transfer: transfer.map(Box::new),
        })
    }
}
