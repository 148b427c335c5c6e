//! A map from correlation ids, which come nearly without gaps and nearly in order. It keeps them in pages, so that
//! the tree stays small and neighbours lie together.

use std::collections::BTreeMap;

const PAGE: u64 = 32;

pub struct IdMap<V> {
    pages: BTreeMap<u64, Page<V>>,
}

/// How many of its places are taken, which is never none, and the places.
type Page<V> = (usize, Box<[Option<V>]>);

impl<V> Default for IdMap<V> {
    fn default() -> Self {
        Self {
            pages: BTreeMap::new(),
        }
    }
}

fn place(id: u64) -> usize {
    (id % PAGE) as usize
}

impl<V> IdMap<V> {
    pub fn get(&self, id: u64) -> Option<&V> {
        self.pages.get(&(id / PAGE))?.1[place(id)].as_ref()
    }

    pub fn get_mut(&mut self, id: u64) -> Option<&mut V> {
        self.pages.get_mut(&(id / PAGE))?.1[place(id)].as_mut()
    }

    pub fn contains(&self, id: u64) -> bool {
        self.get(id).is_some()
    }

    pub fn insert(&mut self, id: u64, value: V) {
        let (taken, page) = self
            .pages
            .entry(id / PAGE)
            .or_insert_with(|| (0, (0..PAGE).map(|_| None).collect()));
        *taken += usize::from(page[place(id)].replace(value).is_none());
    }

    pub fn remove(&mut self, id: u64) -> Option<V> {
        let (taken, page) = self.pages.get_mut(&(id / PAGE))?;
        let value = page[place(id)].take()?;
        *taken -= 1;
        if *taken == 0 {
            self.pages.remove(&(id / PAGE));
        }
        Some(value)
    }

    /// In order of id.
    pub fn iter(&self) -> impl Iterator<Item = (u64, &V)> {
        self.pages.iter().flat_map(|(number, (_, page))| {
            page.iter()
                .zip(0..)
                .filter_map(move |(value, place)| Some((number * PAGE + place, value.as_ref()?)))
        })
    }

    /// How many values it takes the memory of.
    pub fn room(&self) -> usize {
        self.pages.len() * PAGE as usize
    }
}
