//! Reads MSPTI's activity buffers.
//!
//! A record has no length field: its size follows from its kind. The structures are packed, so fields are read
//! by byte offset. `msptiActivityGetNextRecord` is avoided, as its cursor is hidden thread-local state.

use core::ffi::c_char;

use tracer_common::ring::{MAX_TEXT_BYTES, Record, kind};
use zerocopy::FromBytes;

use crate::sys;

const TYPICAL_RECORD_BYTES: usize = 56;

/// One record for the rings, with the texts that follow it there.
pub struct Activity<'a> {
    pub record: Record,
    pub texts: [&'a [u8]; 3],
}

/// About how many records a part of a buffer held that was never read.
pub fn estimate_records(bytes: usize) -> u64 {
    bytes.div_ceil(TYPICAL_RECORD_BYTES) as u64
}

/// The size of the structure for each `msptiActivityKind`, including the kinds that the ring does not carry.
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
    while let Some(size) = size_of_kind(field(buffer, 0))
        && let Some((bytes, rest)) = buffer.split_at_checked(size)
    {
        if let Some(DecodedRecord {
            mut record,
            text_addresses,
        }) = decode(bytes)
        {
            let texts = text_addresses.map(|address| {
                // SAFETY: each is null or one of libmspti's strings, which the caller says are alive.
                unsafe { sys::text_bytes(address as *const c_char, MAX_TEXT_BYTES) }
            });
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

/// A record whose texts are still in libmspti's memory.
struct DecodedRecord {
    record: Record,
    /// In the order of [`Record::text_bytes`], with 0 for a text that the kind does not have.
    text_addresses: [usize; 3],
}

/// The numbers here are the offsets of the fields in MSPTI's structure for each kind.
fn decode(bytes: &[u8]) -> Option<DecodedRecord> {
    let u64_at = |offset| field::<u64>(bytes, offset);
    let u32_at = |offset| u64::from(field::<u32>(bytes, offset));
    let address_at = |offset| field::<usize>(bytes, offset);
    let blank = Record {
        kind: u32_at(0) as u16,
        ..Record::default()
    };
    let kernel_or_call = || Record {
        start: u64_at(4),
        end: u64_at(12),
        location: field(bytes, 20),
        id: u64_at(28),
        ..blank
    };
    let decoded = match blank.kind {
        kind::KERNEL => DecodedRecord {
            record: kernel_or_call(),
            text_addresses: [address_at(44), address_at(36), 0],
        },
        kind::API | kind::RUNTIME_API => DecodedRecord {
            record: kernel_or_call(),
            text_addresses: [address_at(36), 0, 0],
        },
        kind::COMMUNICATION => DecodedRecord {
            record: Record {
                detail: u32_at(4),
                count: u64_at(8),
                location: field(bytes, 16),
                start: u64_at(24),
                end: u64_at(32),
                id: u64_at(64),
                ..blank
            },
            text_addresses: [address_at(48), address_at(56), address_at(40)],
        },
        kind::MARKER => DecodedRecord {
            record: Record {
                detail: u32_at(4),
                count: u32_at(8),
                start: u64_at(12),
                id: u64_at(20),
                location: field(bytes, 28),
                ..blank
            },
            text_addresses: [address_at(36), address_at(44), 0],
        },
        _ => return None,
    };
    Some(decoded)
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
            walk(&buffer, |activity| {
                seen.push((activity.record.start, activity.texts.map(<[u8]>::to_vec)))
            })
        };

        assert_eq!(seen, [(7, [b"MatMul".to_vec(), Vec::new(), Vec::new()])]);
        assert_eq!(unread, 40);
    }
}
