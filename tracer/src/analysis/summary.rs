//! One rank's steps and its most expensive kernels.

use foldhash::HashMap;
use serde::Serialize;

use super::breakdown::{Breakdown, is_computing, microseconds};
use crate::timeline::{Category, Name, Time, Unit};

#[derive(Debug, Default)]
pub struct Summary {
    pub units: Vec<Breakdown>,
    pub kernels: u64,
    pub collectives: u64,
    pub slices: u64,
    by_kernel: HashMap<Name, (u64, Time)>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct KernelTotal {
    pub name: String,
    pub count: u64,
    #[serde(rename = "total_us", serialize_with = "microseconds")]
    pub total: Time,
    /// Of the time of all computing kernels.
    pub share: f64,
}

impl Summary {
    pub fn add(&mut self, unit: &Unit) {
        self.units.push(Breakdown::of(unit));
        self.slices += unit.slices.len() as u64;
        for slice in &unit.slices {
            self.kernels += u64::from(slice.category == Category::Kernel);
            self.collectives += u64::from(slice.category == Category::Collective);
            if is_computing(slice) {
                let (count, total) = self.by_kernel.entry(slice.name.clone()).or_default();
                (*count, *total) = (*count + 1, total.saturating_add(slice.duration()));
            }
        }
    }

    /// The counts and the kernels of several ranks, without their units.
    pub fn of_all<'a>(ranks: impl Iterator<Item = &'a Self>) -> Self {
        let mut all = Self::default();
        for rank in ranks {
            all.kernels += rank.kernels;
            all.collectives += rank.collectives;
            all.slices += rank.slices;
            for (name, (count, total)) in &rank.by_kernel {
                let sums = all.by_kernel.entry(name.clone()).or_default();
                *sums = (sums.0 + count, sums.1.saturating_add(*total));
            }
        }
        all
    }

    pub fn top_kernels(&self, most: usize) -> Vec<KernelTotal> {
        let all = self.by_kernel.values().map(|(_, total)| *total as f64).sum::<f64>().max(1.0);
        let total = |(name, &(count, total)): (&Name, _)| KernelTotal {
            name: name.to_string(),
            count,
            total,
            share: total as f64 / all,
        };
        let mut totals: Vec<KernelTotal> = self.by_kernel.iter().map(total).collect();
        totals.sort_by(|a, b| b.total.cmp(&a.total).then_with(|| a.name.cmp(&b.name)));
        totals.truncate(most);
        totals
    }
}
