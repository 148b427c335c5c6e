//! Tables by name that are looked up for every kernel.
//!
//! Equal names nearly always share their bytes. So a name is first searched by its address, which is quicker than to
//! hash a long symbol.

use borsh::{BorshDeserialize, BorshSerialize};
use foldhash::HashMap;

use super::name::Name;

/// A map from names to values, in the order of insertion. After deserializing, it can only be iterated.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug)]
pub struct NameMap<V> {
    entries: Vec<(Name, V)>,
    #[borsh(skip)]
    index_by_text: HashMap<Name, u32>,
    /// The addresses are those of the names in `entries`, so no other name can have one of them.
    #[borsh(skip)]
    index_by_address: HashMap<usize, u32>,
}

/// Remembers what has been worked out from each name.
#[derive(Clone, Debug)]
pub struct NameCache<V>(NameMap<V>);

impl<V> Default for NameMap<V> {
    fn default() -> Self {
        Self {
            entries: Vec::new(),
            index_by_text: HashMap::default(),
            index_by_address: HashMap::default(),
        }
    }
}

impl<V> NameMap<V> {
    /// The names and their values. An entry keeps its index.
    pub fn entries(&self) -> &[(Name, V)] {
        &self.entries
    }

    /// The index of a name's entry.
    #[inline]
    pub fn index_of(&self, name: &Name) -> Option<usize> {
        let by_address = self.index_by_address.get(&name.address());
        Some(*by_address.or_else(|| self.index_by_text.get(name))? as usize)
    }

    /// The index of a name's entry, which is added if it is missing.
    #[inline]
    pub fn index_or_insert_with(&mut self, name: &Name, value: impl FnOnce() -> V) -> usize {
        self.index_of(name).unwrap_or_else(|| self.push(name, value()))
    }

    /// The value of the entry at an index.
    pub fn value_mut(&mut self, index: usize) -> &mut V {
        &mut self.entries[index].1
    }

    #[cold]
    fn push(&mut self, name: &Name, value: V) -> usize {
        let index = self.entries.len();
        self.index_by_text.insert(name.clone(), index as u32);
        self.index_by_address.insert(name.address(), index as u32);
        self.entries.push((name.clone(), value));
        index
    }
}

impl<V> Default for NameCache<V> {
    fn default() -> Self {
        Self(NameMap::default())
    }
}

impl<V> NameCache<V> {
    /// A job may put a counter in its names, so the cache starts over at this size.
    const CAPACITY: usize = 1 << 14;

    /// Calls `work_out` only if the name is new.
    #[inline]
    pub fn get(&mut self, name: &Name, work_out: impl FnOnce(&Name) -> V) -> &V {
        if self.0.entries.len() == Self::CAPACITY {
            *self = Self::default();
        }
        let index = self.0.index_or_insert_with(name, || work_out(name));
        self.0.value_mut(index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_found_by_its_text_even_where_another_has_had_its_address() {
        let mut cache = NameCache::default();
        let mut worked_out = 0;
        for number in 0..3 * NameCache::<String>::CAPACITY {
            let text = (number / 2).to_string();
            let value = cache.get(&Name::new(&text), |name| {
                worked_out += 1;
                name.to_string()
            });
            assert_eq!(*value, text);
        }
        assert!(worked_out < 2 * NameCache::<String>::CAPACITY);
    }
}
