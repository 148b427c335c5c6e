//! Keeps the ids of launches in order of issue time, which is the order in which steps take them.
//!
//! A new launch nearly always comes last, so a sorted list is cheaper than a tree. A launch that comes out of
//! order only costs a search and a move.

use std::cell::Cell;
use std::collections::VecDeque;

use tracer_analysis::model::Time;

/// A launch's issue time and correlation id, which together give its position.
#[derive(Clone, Copy, Default, Eq, Ord, PartialEq, PartialOrd)]
pub struct IssueKey {
    pub issued: Time,
    pub id: u64,
}

impl IssueKey {
    /// A key that comes before every launch that was issued at `time` or later.
    fn first_at(time: Time) -> Self {
        Self { issued: time, id: 0 }
    }
}

/// The launches that are not yet sealed, sorted by issue time.
#[derive(Default)]
pub struct IssueOrder {
    keys: VecDeque<IssueKey>,
    /// Every launch before this key has its work. It saves searching the same launches at every poll.
    first_without_work: Cell<IssueKey>,
}

impl IssueOrder {
    /// Where a key is, or where it belongs.
    fn index_of(&self, key: IssueKey) -> usize {
        match self.keys.back() {
            Some(last) if *last < key => self.keys.len(),
            _ => self.keys.partition_point(|other| *other < key),
        }
    }

    fn index_at(&self, time: Time) -> usize {
        self.index_of(IssueKey::first_at(time))
    }

    pub fn insert(&mut self, key: IssueKey) {
        self.keys.insert(self.index_of(key), key);
        self.first_without_work.update(|first| first.min(key));
    }

    /// The key must be in the list.
    pub fn remove(&mut self, key: IssueKey) {
        self.keys.remove(self.index_of(key));
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    pub fn ids(&self) -> impl Iterator<Item = u64> {
        self.keys.iter().map(|key| key.id)
    }

    /// The ids of the launches that were issued from `from` on and before `to`.
    pub fn ids_between(&self, from: Time, to: Time) -> impl DoubleEndedIterator<Item = u64> {
        let indices = self.index_at(from)..self.index_at(to.max(from));
        self.keys.range(indices).map(|key| key.id)
    }

    /// Whether `has_work` holds for every launch issued before `time`. Once it holds for an id, it must go on
    /// holding.
    pub fn all_have_work_before(&self, time: Time, has_work: impl Fn(u64) -> bool) -> bool {
        let limit = IssueKey::first_at(time);
        let checked_until = self.first_without_work.get();
        let unchecked = self.index_of(checked_until.min(limit))..self.index_of(limit);
        let without_work = self.keys.range(unchecked).find(|key| !has_work(key.id));
        self.first_without_work
            .set(without_work.copied().unwrap_or(checked_until.max(limit)));
        without_work.is_none()
    }

    /// Offers `try_move` each launch issued from `end` on and before `until`. A launch for which it returns
    /// true gets the issue time `end - 1`.
    pub fn move_back(&mut self, end: Time, until: Time, mut try_move: impl FnMut(u64) -> bool) {
        // The range includes the launches that are already at `end - 1`, since the moved ones are sorted in
        // among them.
        let affected = self.index_at(end - 1)..self.index_at(until.max(end));
        for key in self.keys.range_mut(affected.clone()) {
            if key.issued >= end && try_move(key.id) {
                key.issued = end - 1;
            }
        }
        let mut sorted: Vec<IssueKey> = self.keys.range(affected.clone()).copied().collect();
        sorted.sort_unstable();
        for (slot, key) in self.keys.range_mut(affected).zip(sorted) {
            *slot = key;
        }
    }

    /// Removes the launches that were issued before `time`, and returns their ids.
    pub fn take_before(&mut self, time: Time) -> Vec<u64> {
        self.keys.drain(..self.index_at(time)).map(|key| key.id).collect()
    }
}
