//! The slices and steps of a draft.

use crate::model::{Category, Name, Slice, Time, Track, key};

/// The device of a stream whose file names none. It is replaced when the draft is finished.
pub const UNKNOWN_DEVICE: u32 = u32::MAX;

/// A slice, with what its file says about its step and its cause.
#[derive(Clone)]
pub struct DraftSlice {
    /// While the draft is being finished, the slice's cause is an index into all of the draft's slices.
    pub slice: Slice,
    /// The step that the file puts the slice in.
    pub step: Option<u64>,
    /// Where the file's arrow to the slice starts.
    pub origin: Option<ThreadTime>,
    pub link: Option<Link>,
}

/// A slice, with all that is known about the step it belongs to.
pub struct RequestedSlice {
    /// Its cause is a `draft_index`.
    pub slice: Slice,
    /// The step that the file puts the slice in.
    pub step: Option<u64>,
    /// When the framework asked for it.
    pub requested_at: Option<Time>,
    /// The index among all of the draft's slices.
    pub draft_index: u32,
}

/// A moment on one thread of the host.
#[derive(Clone, Copy)]
pub struct ThreadTime {
    pub thread: u32,
    pub time: Time,
}

/// An id that a cause shares with its effects.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Link {
    /// The host call that launches work on the device.
    Launch(i64),
    /// The work that the [`Link::Launch`] with this id launched.
    Launched(i64),
    /// The framework puts an operator in its task queue.
    Enqueue(i64),
    /// The framework runs the operator of the [`Link::Enqueue`] with this id.
    Dequeue(i64),
}

/// A step as the host saw it.
#[derive(Clone, Copy, Debug, Default)]
pub struct DraftStep {
    pub number: Option<u64>,
    pub start: Time,
    pub end: Time,
    /// Only a part of the step was recorded. Only npu-trace's own exports say so.
    pub partial: bool,
    /// How many device records are missing. Only npu-trace's own exports say so.
    pub missing: u64,
}

impl DraftSlice {
    /// The device that the slice ran on. Returns `None` for a slice of the host.
    pub(super) fn device(&self) -> Option<u32> {
        match self.slice.track {
            Track::Stream { device, .. } => Some(device),
            Track::Communicator(_) => {
                let device = self.slice.number(key::DEVICE);
                Some(device.map_or(UNKNOWN_DEVICE, |device| device as u32))
            }
            _ => None,
        }
    }

    /// Whether the slice is a kernel or a collective.
    pub(super) fn is_work(&self) -> bool {
        self.slice.category.is_work()
    }
}

impl DraftStep {
    /// A whole step that lasts as long as `slice`.
    pub fn spanning(slice: &Slice, number: Option<u64>) -> Self {
        Self {
            number,
            start: slice.start,
            end: slice.end,
            ..Self::default()
        }
    }

    /// The step that a slice stands for, if it is one of the profiler's ranges `ProfilerStep#N`.
    pub fn of_profiler_range(slice: &Slice) -> Option<Self> {
        let number = slice.name.strip_prefix("ProfilerStep#")?.parse().ok()?;
        (slice.category == Category::Framework).then(|| Self::spanning(slice, Some(number)))
    }
}

/// The track of a thread whose name is not known.
pub fn unnamed_thread(id: u32) -> Track {
    Track::Thread {
        id,
        name: Name::default(),
    }
}
