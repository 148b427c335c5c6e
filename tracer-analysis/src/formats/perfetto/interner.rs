//! Numbers the strings of a packet sequence, so that each is written once.

use foldhash::HashMap;

use crate::model::Name;

/// A job may put a counter in its names, so the table starts over at this size.
const CAPACITY: usize = 1 << 15;
const RECENT_BITS: u32 = 8;

pub struct Interner {
    by_text: HashMap<Name, u64>,
    /// Equal names nearly always share their bytes, and an address is quicker to look up.
    recent: Box<[Option<(Name, u64)>; 1 << RECENT_BITS]>,
    last_iid: u64,
}

impl Default for Interner {
    fn default() -> Self {
        Self {
            by_text: HashMap::default(),
            recent: Box::new([const { None }; _]),
            last_iid: 0,
        }
    }
}

impl Interner {
    /// The string's number, and whether it has yet to be written.
    #[inline]
    pub fn get(&mut self, text: &Name) -> (u64, bool) {
        let place = (text.address() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - RECENT_BITS);
        match &self.recent[place as usize] {
            Some((known, iid)) if known.address() == text.address() => (*iid, false),
            _ => self.look_up(text, place as usize),
        }
    }

    fn look_up(&mut self, text: &Name, place: usize) -> (u64, bool) {
        if self.by_text.len() == CAPACITY {
            self.by_text.clear();
        }
        let iid = *self.by_text.entry(text.clone()).or_insert(self.last_iid + 1);
        self.recent[place] = Some((text.clone(), iid));
        let is_new = iid > self.last_iid;
        self.last_iid = self.last_iid.max(iid);
        (iid, is_new)
    }
}
