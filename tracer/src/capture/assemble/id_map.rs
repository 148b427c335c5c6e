//! A map whose keys are correlation ids.
//!
//! The ids come nearly in order and nearly without gaps. So the values are kept in pages, which keeps the
//! table small and neighbours close in memory. Scattered ids still work, but each takes a whole page: see
//! [`IdMap::capacity`].

use std::collections::BTreeSet;

use foldhash::HashMap;

const PAGE_SIZE: u64 = 32;
const MAX_SPARE_PAGES: usize = 64;

/// A map from correlation ids to values, in order of id.
pub struct IdMap<V> {
    pages: HashMap<u64, Page<V>>,
    page_numbers: BTreeSet<u64>,
    /// Pages that have become empty, for the next ids.
    spare_pages: Vec<Page<V>>,
}

/// The values of [`PAGE_SIZE`] consecutive ids.
struct Page<V> {
    /// How many slots hold a value. A page is removed when this falls to 0.
    used: usize,
    slots: Box<[Option<V>]>,
}

impl<V> Page<V> {
    fn empty() -> Self {
        Self {
            used: 0,
            slots: (0..PAGE_SIZE).map(|_| None).collect(),
        }
    }
}

impl<V> Default for IdMap<V> {
    fn default() -> Self {
        Self {
            pages: HashMap::default(),
            page_numbers: BTreeSet::new(),
            spare_pages: Vec::new(),
        }
    }
}

fn page_number(id: u64) -> u64 {
    id / PAGE_SIZE
}

fn slot_index(id: u64) -> usize {
    (id % PAGE_SIZE) as usize
}

impl<V> IdMap<V> {
    pub fn get(&self, id: u64) -> Option<&V> {
        self.pages.get(&page_number(id))?.slots[slot_index(id)].as_ref()
    }

    pub fn get_mut(&mut self, id: u64) -> Option<&mut V> {
        self.pages.get_mut(&page_number(id))?.slots[slot_index(id)].as_mut()
    }

    pub fn contains(&self, id: u64) -> bool {
        self.get(id).is_some()
    }

    pub fn insert(&mut self, id: u64, value: V) {
        let page = self.pages.entry(page_number(id)).or_insert_with_key(|number| {
            self.page_numbers.insert(*number);
            self.spare_pages.pop().unwrap_or_else(Page::empty)
        });
        if page.slots[slot_index(id)].replace(value).is_none() {
            page.used += 1;
        }
    }

    pub fn remove(&mut self, id: u64) -> Option<V> {
        let page = self.pages.get_mut(&page_number(id))?;
        let value = page.slots[slot_index(id)].take()?;
        page.used -= 1;
        if page.used == 0 {
            self.page_numbers.remove(&page_number(id));
            self.spare_pages.extend(self.pages.remove(&page_number(id)));
            self.spare_pages.truncate(MAX_SPARE_PAGES);
        }
        Some(value)
    }

    /// The ids and their values, in order of id.
    pub fn iter(&self) -> impl Iterator<Item = (u64, &V)> {
        self.page_numbers.iter().flat_map(|number| {
            let slots = self.pages[number].slots.iter().zip(0..);
            slots.filter_map(move |(slot, index)| Some((number * PAGE_SIZE + index, slot.as_ref()?)))
        })
    }

    /// How many values the map has allocated memory for.
    pub fn capacity(&self) -> usize {
        self.pages.len() * PAGE_SIZE as usize
    }
}
