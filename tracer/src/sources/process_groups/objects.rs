//! Reads C++ objects through pointers that may be garbage.

use crate::target::{Bytes, Maps, Memory};

/// The size of a `std::string`.
pub const STRING_BYTES: usize = 32;
/// In a `std::string`: its length, and its capacity or, if it is short, its characters.
const STRING_LENGTH: usize = 8;
const STRING_BUFFER: usize = 16;
/// A string that does not hold its own characters has at least this capacity.
const MIN_HEAP_CAPACITY: usize = 16;
const MAX_STRING_LENGTH: u64 = 255;

/// A copy of the start of an object.
pub struct RemoteObject {
    pub address: u64,
    pub bytes: Bytes,
}

/// The reader of a process's heap.
#[derive(Clone, Copy)]
pub struct Heap<'a> {
    pub memory: Memory,
    pub maps: &'a Maps,
}

impl Heap<'_> {
    /// Copies up to `length` bytes. The address may be anything: a file's or a device's pages are never touched.
    pub fn object(&self, address: u64, length: usize) -> Option<RemoteObject> {
        let mapping = self.maps.mapping_at(address)?;
        if mapping.is_file() || !address.is_multiple_of(8) {
            return None;
        }
        Some(RemoteObject {
            address,
            bytes: self.memory.up_to(address, length),
        })
    }

    /// The `std::string` at an offset in an object, if there is one there and its text is printable.
    pub fn string(&self, object: &RemoteObject, offset: usize) -> Option<String> {
        let data = object.bytes.word(offset)?;
        let length = object
            .bytes
            .word(offset + STRING_LENGTH)
            .filter(|length| *length <= MAX_STRING_LENGTH)? as usize;
        let is_short = data == object.address + (offset + STRING_BUFFER) as u64;
        if !is_short && object.bytes.word(offset + STRING_BUFFER)? < length.max(MIN_HEAP_CAPACITY) as u64 {
            return None;
        }
        let Bytes(bytes) = self.object(data, length + 1)?.bytes;
        let text = bytes
            .strip_suffix(b"\0")
            .filter(|text| text.len() == length && text.iter().all(u8::is_ascii_graphic))?;
        String::from_utf8(text.into()).ok()
    }
}
