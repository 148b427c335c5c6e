//! Counts and times by name, and the lists that are made of them.

use foldhash::HashMap;
use serde::Serialize;

use super::{Activity, RankSummary, Summary};
use crate::analysis::{microseconds, share};
use crate::model::{Name, Slice, Time, name};

/// A job may put a counter in its names. Those that come after this many are summed as one.
const MAX_NAMES: usize = 1 << 14;

#[derive(Debug, Default)]
pub struct Totals(HashMap<Name, Total>);

#[derive(Debug)]
pub struct Total {
    pub count: u64,
    pub time: Time,
    pub longest: Time,
    /// That of the first slice.
    pub activity: Option<Activity>,
}

impl Totals {
    pub fn add(&mut self, slice: &Slice, name: &Name) -> &Total {
        let is_full = self.0.len() >= MAX_NAMES && !self.0.contains_key(name);
        let name = if is_full { name!("(others)") } else { name.clone() };
        let total = self.0.entry(name).or_insert_with_key(|name| Total {
            count: 0,
            time: 0,
            longest: 0,
            activity: Activity::of(slice.category, name),
        });
        total.count += 1;
        (total.time, total.longest) = (
            total.time.saturating_add(slice.duration()),
            total.longest.max(slice.duration()),
        );
        total
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Name, &Total)> + Clone {
        self.0.iter()
    }

    pub fn get(&self, name: &Name) -> Option<&Total> {
        self.0.get(name)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Listing {
    Kernels,
    /// With the time of the kernels that they launched.
    OperatorsOnDevice,
    /// With the time of all that they call.
    OperatorsOnHost,
    Calls,
    /// With the time of the kernels that they launched themselves, in forward passes.
    ModulesOnDevice,
    ModulesOnHost,
    /// Python lines, with the time for which the device was idle at them.
    IdleLines,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Row {
    pub name: Name,
    pub count: u64,
    #[serde(rename = "total_us", serialize_with = "microseconds")]
    pub total: Time,
    /// Of the time of all such kernels, or on the host, of the steps, or of the idle time.
    pub share: f64,
}

impl Listing {
    /// Each name with its count and time. The vendor puts a call's level before its name in some files only.
    pub(in crate::analysis) fn entries(self, summary: &Summary) -> Vec<(Name, (u64, Time))> {
        let totals = match self {
            Self::Kernels => {
                let all = summary.by_kernel.iter().chain(summary.by_fused_kernel.iter());
                return all
                    .map(|(name, total)| (name.clone(), (total.count, total.time)))
                    .collect();
            }
            Self::OperatorsOnDevice => return summary.by_operator_on_device().into_iter().collect(),
            Self::OperatorsOnHost => &summary.by_operator,
            Self::Calls => &summary.by_call,
            Self::ModulesOnDevice => &summary.by_module[0],
            Self::ModulesOnHost => &summary.by_module[1],
            Self::IdleLines => return summary.idleness.lines.0.clone().into_iter().collect(),
        };
        let bare = |name: &Name| {
            name.split_once('@')
                .filter(|_| self == Self::Calls)
                .map_or(name.clone(), |it| it.1.into())
        };
        totals
            .iter()
            .map(|(name, total)| (bare(name), (total.count, total.time)))
            .collect()
    }

    /// Summed over the ranks, the longest first.
    pub fn top(self, ranks: &[RankSummary], most: usize) -> Vec<Row> {
        let (mut sums, mut whole): (HashMap<Name, (u64, Time)>, Time) = Default::default();
        for RankSummary { summary, .. } in ranks {
            for (name, (count, time)) in self.entries(summary) {
                let sum = sums.entry(name).or_default();
                *sum = (sum.0 + count, sum.1.saturating_add(time));
            }
            whole = match self {
                Self::Kernels => self
                    .entries(summary)
                    .iter()
                    .map(|it| it.1.1)
                    .fold(whole, Time::saturating_add),
                Self::OperatorsOnDevice | Self::ModulesOnDevice => summary
                    .by_kernel
                    .iter()
                    .map(|it| it.1.time)
                    .fold(whole, Time::saturating_add),
                Self::IdleLines => summary
                    .steps
                    .iter()
                    .filter_map(|it| it.idle)
                    .fold(whole, Time::saturating_add),
                Self::OperatorsOnHost | Self::Calls | Self::ModulesOnHost => summary
                    .steps
                    .iter()
                    .map(|it| it.duration)
                    .fold(whole, Time::saturating_add),
            };
        }
        let mut rows: Vec<Row> = sums
            .into_iter()
            .map(|(name, (count, total))| Row {
                name,
                count,
                total,
                share: share(total, whole),
            })
            .collect();
        rows.sort_by(|a, b| b.total.cmp(&a.total).then_with(|| a.name.cmp(&b.name)));
        rows.truncate(most);
        rows
    }
}

/// What the calls of one operator computed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arithmetic {
    pub count: u64,
    pub flops: f64,
    /// Of the calls whose kernels are known: their FLOPs, and the time of those.
    timed: (f64, Time),
}

impl Arithmetic {
    pub(super) fn add(&mut self, count: u64, flops: f64, time: Option<Time>) {
        (self.count, self.flops) = (self.count + count, self.flops + flops);
        self.timed = time.map_or(self.timed, |time| {
            (self.timed.0 + flops, self.timed.1.saturating_add(time))
        });
    }

    /// While its kernels ran.
    pub fn flops_per_second(&self) -> Option<f64> {
        (self.timed.1 > 0).then(|| 1e9 * self.timed.0 / self.timed.1 as f64)
    }

    /// Summed over the ranks, the most first.
    pub fn by_operator(ranks: &[RankSummary]) -> Vec<(Name, Self)> {
        let mut sums: HashMap<Name, Self> = HashMap::default();
        for (name, it) in ranks.iter().flat_map(|it| &it.summary.arithmetic) {
            let sum = sums.entry(name.clone()).or_default();
            sum.add(it.count, it.flops, None);
            sum.timed = (sum.timed.0 + it.timed.0, sum.timed.1.saturating_add(it.timed.1));
        }
        let mut rows: Vec<_> = sums.into_iter().collect();
        rows.sort_by(|a, b| b.1.flops.total_cmp(&a.1.flops).then_with(|| a.0.cmp(&b.0)));
        rows
    }
}
