//! Numbers the strings of a packet sequence, so that each is written once.

use foldhash::HashMap;

use crate::model::Name;

/// A job may put a counter in its names, so the table starts over at this size.
const CAPACITY: usize = 1 << 15;
const CACHE_BITS: u32 = 8;
/// 2^64 divided by the golden ratio. Multiplying by it spreads addresses evenly over the cache.
const HASH_FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;

/// One table of interned strings. Perfetto calls a string's number its `iid`.
pub struct Interner {
    by_text: HashMap<Name, u64>,
    /// Recent names, by their address. Equal names nearly always share their bytes, and an address is quicker to look up.
    cache: Box<[Option<(Name, u64)>; 1 << CACHE_BITS]>,
    last_iid: u64,
}

/// A string's number in an [`Interner`].
pub struct InternedId {
    pub iid: u64,
    /// The string has yet to be written to the file.
    pub is_new: bool,
}

impl Default for Interner {
    fn default() -> Self {
        Self {
            by_text: HashMap::default(),
            cache: Box::new([const { None }; _]),
            last_iid: 0,
        }
    }
}

impl Interner {
    #[inline]
    pub fn get(&mut self, text: &Name) -> InternedId {
        let hash = (text.address() as u64).wrapping_mul(HASH_FACTOR);
        let slot = (hash >> (u64::BITS - CACHE_BITS)) as usize;
        match &self.cache[slot] {
            Some((cached, iid)) if cached.address() == text.address() => InternedId {
                iid: *iid,
                is_new: false,
            },
            _ => self.look_up(text, slot),
        }
    }

    fn look_up(&mut self, text: &Name, slot: usize) -> InternedId {
        if self.by_text.len() == CAPACITY {
            self.by_text.clear();
        }
        let iid = *self.by_text.entry(text.clone()).or_insert(self.last_iid + 1);
        self.cache[slot] = Some((text.clone(), iid));
        let is_new = iid > self.last_iid;
        self.last_iid = self.last_iid.max(iid);
        InternedId { iid, is_new }
    }
}
