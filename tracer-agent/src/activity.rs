//! Reads MSPTI's activity buffers.
//!
//! A record has no length field: its size follows from its kind. The structures are packed, so fields are read
//! by byte offset. `msptiActivityGetNextRecord` is avoided, as its cursor is hidden thread-local state.

use core::ffi::c_char;

use tracer_common::ring::{MAX_TEXT_BYTES, Record, kind};
use zerocopy::FromBytes;

use crate::sys;

/// The size of a typical record, for estimating how many an unread stretch of a buffer held.
pub const TYPICAL_BYTES: usize = 56;

pub struct Activity<'a> {
    pub record: Record,
    pub texts: [&'a [u8]; 3],
}

fn size_of_kind(kind: u32) -> Option<usize> {
    match kind {
        1 | 2 | 4 | 6 | 7 => Some(56),
        3 | 10..=12 => Some(48),
        5 => Some(64),
        8 => Some(24),
        9 => Some(72),
        _ => None,
    }
}

/// Visits the records of the kinds that the ring knows. Returns how many bytes were left unread
/// because a record's kind, and so its size, is unknown.
///
/// # Safety
/// libmspti filled `buffer`, and its static destructors have not run: records point to its strings.
pub unsafe fn walk(mut buffer: &[u8], mut visit: impl FnMut(&Activity)) -> usize {
    while let Some((record, rest)) =
        size_of_kind(field(buffer, 0)).and_then(|size| buffer.split_at_checked(size))
    {
        if let Some((mut record, pointers)) = decode(record) {
            // SAFETY: each is null or one of libmspti's strings, which the caller says are alive.
            let texts =
                pointers.map(|text| unsafe { sys::text_bytes(text as *const c_char, MAX_TEXT_BYTES) });
            record.text_bytes = texts.map(|text| text.len() as u16);
            visit(&Activity { record, texts });
        }
        buffer = rest;
    }
    buffer.len()
}

fn field<T: FromBytes + Default>(record: &[u8], offset: usize) -> T {
    record
        .get(offset..)
        .and_then(|bytes| T::read_from_prefix(bytes).ok())
        .map(|(value, _)| value)
        .unwrap_or_default()
}

/// The record, and the addresses of its texts.
fn decode(bytes: &[u8]) -> Option<(Record, [usize; 3])> {
    let word = |offset| field::<u64>(bytes, offset);
    let half = |offset| u64::from(field::<u32>(bytes, offset));
    let text = |offset| field::<usize>(bytes, offset);
    let blank = Record {
        kind: half(0) as u16,
        ..Record::default()
    };
    let timed = || Record {
        start: word(4),
        end: word(12),
        place: field(bytes, 20),
        id: word(28),
        ..blank
    };
    match blank.kind {
        kind::KERNEL => Some((timed(), [text(44), text(36), 0])),
        kind::API | kind::RUNTIME_API => Some((timed(), [text(36), 0, 0])),
        kind::COMMUNICATION => {
            let (start, end, place) = (word(24), word(32), field(bytes, 16));
            let record = Record {
                detail: half(4),
                count: word(8),
                place,
                start,
                end,
                id: word(64),
                ..blank
            };
            Some((record, [text(48), text(56), text(40)]))
        }
        kind::MARKER => {
            let (start, place) = (word(12), field(bytes, 28));
            let record = Record {
                detail: half(4),
                count: half(8),
                start,
                id: word(20),
                place,
                ..blank
            };
            Some((record, [text(36), text(44), 0]))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::vec::Vec;

    use super::*;

    fn record(size: usize, fields: &[(usize, &[u8])]) -> Vec<u8> {
        let mut bytes = std::vec![0xAA; size];
        for (offset, value) in fields {
            bytes[*offset..offset + value.len()].copy_from_slice(value);
        }
        bytes
    }

    #[test]
    fn walk_skips_foreign_kinds_and_stops_at_an_unknown_one() {
        let name = (c"MatMul".as_ptr() as usize).to_ne_bytes();
        let kernel = [
            (0, &2u32.to_ne_bytes()[..]),
            (4, &7u64.to_ne_bytes()),
            (36, &[0; 8]),
            (44, &name),
        ];
        let buffer = [
            record(24, &[(0, &8u32.to_ne_bytes())]),
            record(56, &kernel),
            record(40, &[(0, &99u32.to_ne_bytes())]),
        ]
        .concat();

        let mut seen = Vec::new();
        // SAFETY: the only pointers in the buffer are null and a string literal.
        let unread = unsafe {
            walk(&buffer, |it| {
                seen.push((it.record.start, it.texts.map(<[u8]>::to_vec)))
            })
        };

        assert_eq!(seen, [(7, [b"MatMul".to_vec(), Vec::new(), Vec::new()])]);
        assert_eq!(unread, 40);
    }
}
