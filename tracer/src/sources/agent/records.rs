//! Splits the ring's bytes into records. They come from the job, so any bytes must be harmless.

use tracer_analysis::model::Time;
use tracer_analysis::model::event::{Entry, ExitSeen, ProbeRole};
use tracer_common::ring::{Record, kind};
use zerocopy::FromBytes;

use crate::os::Clock;

/// Whole records as the agent wrote them.
#[derive(Clone, Copy, Default)]
pub struct Records<'a> {
    pub bytes: &'a [u8],
    pub count: u64,
}

/// One record, with the texts that follow it.
pub struct RawRecord<'a> {
    pub header: Record,
    pub texts: [&'a [u8]; 3],
    /// The header and the texts, as they were written. For an unpacked record, these are its template's.
    pub(super) bytes: &'a [u8],
}

impl<'a> Records<'a> {
    #[cfg(test)]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self::skim(bytes, |_| {})
    }

    /// Counts the records, and shows each to `visit`. This is many times cheaper than decoding them.
    pub fn skim(bytes: &'a [u8], mut visit: impl FnMut(&RawRecord)) -> Self {
        let count = split(bytes).inspect(|record| visit(record)).count() as u64;
        Self { bytes, count }
    }

    pub fn iter(self) -> impl Iterator<Item = RawRecord<'a>> {
        split(self.bytes)
    }
}

pub(super) fn split(mut bytes: &[u8]) -> impl Iterator<Item = RawRecord<'_>> {
    std::iter::from_fn(move || {
        let (header, mut rest) = Record::read_from_prefix(bytes).ok()?;
        let mut texts: [&[u8]; 3] = [&[]; 3];
        for (text, length) in texts.iter_mut().zip(header.text_bytes) {
            (*text, rest) = rest.split_at(rest.len().min(length.into()));
        }
        let bytes = bytes.split_off(..bytes.len() - rest.len())?;
        Some(RawRecord { header, texts, bytes })
    })
}

impl RawRecord<'_> {
    pub fn start(&self, clock: &Clock) -> Time {
        clock.of_wall(self.header.start)
    }

    /// Whether it is the record of a kernel or a collective on the device.
    pub fn is_work(&self) -> bool {
        matches!(self.header.kind, kind::KERNEL | kind::COMMUNICATION)
    }

    /// Whether it is MSPTI's record of a call on the host.
    pub fn is_call(&self) -> bool {
        matches!(self.header.kind, kind::API | kind::RUNTIME_API)
    }

    /// The thread of a call or of a marker on the host. It stands where a device's record has its stream.
    pub fn thread(&self) -> Option<u32> {
        let is_marker_on_host = self.header.kind == kind::MARKER && self.header.count == 0;
        (self.is_call() || is_marker_on_host).then_some(self.header.location[1])
    }

    /// For a record from torch's callbacks, what a probe on torch's function would have reported.
    pub fn framework_entry(&self, clock: &Clock) -> Option<Entry> {
        let (role, name, exit) = match self.header.kind {
            kind::RANGE_OPEN => (ProbeRole::RangeOpen, self.texts[0], ExitSeen::Usually),
            kind::RANGE_CLOSE => (ProbeRole::RangeClose, self.texts[0], ExitSeen::Never),
            kind::BACKWARD => (ProbeRole::Backward, &b"backward"[..], ExitSeen::Never),
            _ => return None,
        };
        let name = String::from_utf8_lossy(name).as_ref().into();
        let tid = self.header.location[1];
        Some(Entry::unprobed(role, name, tid, self.start(clock), exit))
    }
}
