//! Numbers the strings of a packet sequence, so that each is written once.

use foldhash::HashMap;

use crate::timeline::Name;

/// A job may put a counter in its names, so the table starts over at this size.
const CAPACITY: usize = 1 << 15;

#[derive(Default)]
pub struct Interner {
    by_text: HashMap<Name, u64>,
    /// Equal names nearly always share their bytes, and an address is quicker to hash. The name keeps them alive.
    by_address: HashMap<(usize, usize), (Name, u64)>,
    last_iid: u64,
}

impl Interner {
    /// The string's number, and whether it has yet to be written.
    pub fn get(&mut self, text: &Name) -> (u64, bool) {
        let address = (text.as_ptr().addr(), text.len());
        if let Some((_, iid)) = self.by_address.get(&address) {
            return (*iid, false);
        }
        if self.by_address.len() == CAPACITY {
            self.by_address.clear();
        }
        if self.by_text.len() == CAPACITY {
            self.by_text.clear();
        }
        let iid = *self.by_text.entry(text.clone()).or_insert(self.last_iid + 1);
        self.by_address.insert(address, (text.clone(), iid));
        let is_new = iid > self.last_iid;
        self.last_iid = self.last_iid.max(iid);
        (iid, is_new)
    }
}
