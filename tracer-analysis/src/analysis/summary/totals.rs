//! Counts and times of slices, by name.

use borsh::{BorshDeserialize, BorshSerialize};

use crate::analysis::host_activity::HostActivity;
use crate::analysis::statistics::CountAndTime;
use crate::model::{Name, NameMap, Slice, Time, name};

/// A job may put a counter in its names. After this many, all new names are summed as one.
const MAX_NAMES: usize = 1 << 14;

/// The totals of some slices, by name.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Default)]
pub(in crate::analysis) struct SliceTotals(NameMap<SliceTotal>);

/// The total of the slices that are counted under one name.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug)]
pub(in crate::analysis) struct SliceTotal {
    pub count: u64,
    pub time: Time,
    /// The duration of the longest slice.
    pub longest: Time,
    /// The activity that the name shows. It is stored so that it is not worked out again for each slice.
    pub activity: Option<HostActivity>,
}

impl SliceTotals {
    /// Counts a slice under `name`, and returns the new total.
    pub fn add(&mut self, slice: &Slice, name: &Name) -> &SliceTotal {
        let index = self.0.index_of(name).unwrap_or_else(|| self.insert(slice, name));
        let total = self.0.value_mut(index);
        total.count += 1;
        total.time = total.time.saturating_add(slice.duration());
        total.longest = total.longest.max(slice.duration());
        total
    }

    fn insert(&mut self, slice: &Slice, name: &Name) -> usize {
        let is_full = self.0.entries().len() >= MAX_NAMES;
        let name = if is_full { &name!("(others)") } else { name };
        self.0.index_or_insert_with(name, || SliceTotal {
            count: 0,
            time: 0,
            longest: 0,
            activity: HostActivity::of(slice.category, name),
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Name, &SliceTotal)> + Clone {
        self.0.entries().iter().map(|(name, total)| (name, total))
    }

    pub fn is_empty(&self) -> bool {
        self.0.entries().is_empty()
    }

    /// The count and the time of each name.
    pub fn entries(&self) -> impl Iterator<Item = (Name, CountAndTime)> {
        self.iter()
            .map(|(name, total)| (name.clone(), total.count_and_time()))
    }

    /// The count and the time of all names together.
    pub fn sum(&self) -> CountAndTime {
        self.iter().map(|(_, total)| total.count_and_time()).sum()
    }
}

impl SliceTotal {
    pub fn count_and_time(&self) -> CountAndTime {
        CountAndTime {
            count: self.count,
            time: self.time,
        }
    }
}
