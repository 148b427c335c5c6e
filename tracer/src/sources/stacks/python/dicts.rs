//! Reads the entries of dicts, and the attributes of objects, which newer versions keep without a dict.

use super::layout::{AttributeStorage, DictKeysFormat, Layout, TYPE};
use crate::target::{Bytes, Memory};

/// In a class: its flags.
const TYPE_FLAGS: usize = 168;
/// In a class: the offset at which its objects have their dict.
const DICT_OFFSET: usize = 288;
/// The flags of a class.
const MANAGED_DICT: u64 = 1 << 4;
const INLINE_VALUES: u64 = 1 << 2;
const DICT_SUBCLASS: u64 = 1 << 29;
/// In a dict: its keys, and its values if they are kept apart from the keys.
const DICT_KEYS: usize = 32;
const DICT_VALUES: usize = 40;
/// How far before an object's start its managed dict and its values are.
const MANAGED_DICT_DISTANCE: u64 = 24;
const MANAGED_VALUES_DISTANCE: u64 = 32;
const OBJECT_HEAD_BYTES: u64 = 16;
/// The size of the head of a dict's keys, in each of the two formats.
const SIZED_KEYS_HEAD_BYTES: u64 = 40;
const LOGARITHMIC_KEYS_HEAD_BYTES: u64 = 32;
const MAX_DICT_OFFSET: u64 = 4096;
const MAX_ENTRIES: u64 = 4096;

/// The addresses of a key and of its value.
#[derive(Clone, Copy)]
pub struct DictEntry {
    pub key: u64,
    pub value: u64,
}

/// Where the entries are in a dict's keys.
struct EntryTable {
    count: u64,
    /// The offset of the first entry, which follows the head and the index.
    start: u64,
    /// An entry is a key and a value, and may have a hash before them.
    words_per_entry: usize,
}

/// The reader of one interpreter's dicts.
pub struct DictReader<'a> {
    pub memory: Memory,
    pub layout: &'a Layout,
}

impl DictReader<'_> {
    /// The entries of an object's own `__dict__`.
    pub fn attributes(&self, object: u64) -> Option<Vec<DictEntry>> {
        let memory = self.memory;
        let class = memory.word(object, TYPE)?;
        let flags = memory.word(class, TYPE_FLAGS)?;
        let shared = |values: u64| self.read_entries(memory.word(class, self.layout.shared_keys)?, values);
        let before = |distance: u64| memory.word(object.checked_sub(distance)?, 0);
        match self.layout.attributes {
            AttributeStorage::InDict => self.entries(self.dict_at_offset(object, class)?),
            _ if flags & MANAGED_DICT == 0 => self.entries(self.dict_at_offset(object, class)?),
            AttributeStorage::DictAndValues => match before(MANAGED_DICT_DISTANCE)? {
                0 => shared(before(MANAGED_VALUES_DISTANCE)?),
                dict => self.entries(dict),
            },
            AttributeStorage::DictOrValues => match before(MANAGED_DICT_DISTANCE)? {
                values if values & 1 == 1 => shared(values + 1),
                dict => self.entries(dict),
            },
            AttributeStorage::Inline => match before(MANAGED_DICT_DISTANCE)? {
                0 if flags & INLINE_VALUES != 0 => shared(object + OBJECT_HEAD_BYTES),
                0 => None,
                dict => self.entries(dict),
            },
        }
    }

    fn dict_at_offset(&self, object: u64, class: u64) -> Option<u64> {
        let offset = self
            .memory
            .word(class, DICT_OFFSET)
            .filter(|offset| (1..MAX_DICT_OFFSET).contains(offset))?;
        self.memory.word(object, offset as usize)
    }

    /// The entries of a dict. Returns `None` for any other object.
    pub fn entries(&self, dict: u64) -> Option<Vec<DictEntry>> {
        let flags = self.memory.word(self.memory.word(dict, TYPE)?, TYPE_FLAGS)?;
        if flags & DICT_SUBCLASS == 0 {
            return None;
        }
        self.read_entries(
            self.memory.word(dict, DICT_KEYS)?,
            self.memory.word(dict, DICT_VALUES)?,
        )
    }

    /// Reads the head of a `PyDictKeysObject`.
    fn entry_table(&self, head: &Bytes) -> Option<EntryTable> {
        match self.layout.keys {
            DictKeysFormat::Sized => {
                const SLOTS: usize = 8;
                const ENTRY_COUNT: usize = 32;
                let slots = head.word(SLOTS).filter(|slots| *slots <= 4 * MAX_ENTRIES)?;
                let slot_bytes = if slots > 0xff { 2 } else { 1 };
                Some(EntryTable {
                    count: head.word(ENTRY_COUNT)?,
                    start: SIZED_KEYS_HEAD_BYTES + slots * slot_bytes,
                    words_per_entry: 3,
                })
            }
            DictKeysFormat::Logarithmic => {
                const LOG_INDEX_BYTES: usize = 9;
                const KIND: usize = 10;
                const ENTRY_COUNT: usize = 24;
                let index_bytes = 1u64.checked_shl(head.0[LOG_INDEX_BYTES].into())?;
                let has_hashes = head.0[KIND] == 0;
                Some(EntryTable {
                    count: head.word(ENTRY_COUNT)?,
                    start: LOGARITHMIC_KEYS_HEAD_BYTES.checked_add(index_bytes)?,
                    words_per_entry: if has_hashes { 3 } else { 2 },
                })
            }
        }
    }

    /// `values` is 0 unless the values are kept apart, as where the objects of one class share their keys.
    fn read_entries(&self, keys: u64, values: u64) -> Option<Vec<DictEntry>> {
        let head = self.memory.bytes(keys, SIZED_KEYS_HEAD_BYTES as usize)?;
        let EntryTable {
            count,
            start,
            words_per_entry,
        } = self.entry_table(&head)?;
        if count > MAX_ENTRIES {
            return None;
        }
        let count = count as usize;
        let table = self
            .memory
            .bytes(keys.checked_add(start)?, 8 * words_per_entry * count)?;
        let values_head_bytes = if self.layout.attributes == AttributeStorage::Inline {
            8
        } else {
            0
        };
        let separate_values = (values != 0).then(|| {
            self.memory
                .up_to(values.wrapping_add(values_head_bytes), 8 * count)
        });
        let entry = |index: usize| {
            // The key and the value are the last two words of an entry.
            let key_offset = 8 * (words_per_entry * (index + 1) - 2);
            let key = table.word(key_offset)?;
            let value = match &separate_values {
                Some(values) => values.word(8 * index)?,
                None => table.word(key_offset + 8)?,
            };
            (value != 0).then_some(DictEntry { key, value })
        };
        Some((0..count).filter_map(entry).collect())
    }
}
