//! The lists of the costliest kernels, operators, calls, modules and lines.

use foldhash::HashMap;
use serde::Serialize;

use super::flops::Arithmetic;
use super::rank_summary::{RankSummary, Summary};
use crate::analysis::host_activity::without_level;
use crate::analysis::microseconds::microseconds;
use crate::analysis::statistics::{CountAndTime, saturating_sum, share};
use crate::model::{Name, Time, kernels, name};

/// The lists that a report can show.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Listing {
    /// Kernels, by type.
    Kernels,
    /// Operators, with the time of the kernels that they launched.
    OperatorsOnDevice,
    /// Operators, with their time on the host, which includes all that they call.
    OperatorsOnHost,
    /// Calls into the runtime.
    Calls,
    /// Modules, with the time of the kernels that they launched themselves, in forward passes.
    ModulesOnDevice,
    /// Modules, with their time on the host, which includes their submodules.
    ModulesOnHost,
    /// Python lines, with the time for which the device was idle while the host was at them.
    IdleLines,
    /// Sequences of operators that have a fused form, with the time of their kernels, or else their time on the host.
    Fusions,
}

/// One entry of a [`Listing`], summed over all steps and ranks.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ListingRow {
    /// The name of the kernel, operator, call, module or line.
    pub name: Name,
    /// How often it occurred.
    pub count: u64,
    /// Its total time.
    #[serde(rename = "total_us", serialize_with = "microseconds")]
    pub total: Time,
    /// Its share of the kernels' time on the device, of the steps' time on the host, or of the idle time for a line.
    pub share: f64,
}

impl Listing {
    /// The `limit` entries with the most time over all ranks, with the costliest first.
    pub fn top(self, ranks: &[RankSummary], limit: usize) -> Vec<ListingRow> {
        let sums = sum_by_name(ranks.iter().flat_map(|rank| self.entries(&rank.summary)));
        let whole = saturating_sum(ranks.iter().map(|rank| self.whole_time(&rank.summary)));
        let mut rows: Vec<ListingRow> = sums
            .into_iter()
            .map(|(name, sum)| ListingRow {
                name,
                count: sum.count,
                total: sum.time,
                share: share(sum.time, whole),
            })
            .collect();
        rows.sort_by(|one, other| {
            other
                .total
                .cmp(&one.total)
                .then_with(|| one.name.cmp(&other.name))
        });
        rows.truncate(limit);
        rows
    }

    /// The entries of one rank, in no order. A name may occur more than once.
    pub(in crate::analysis) fn entries(self, summary: &Summary) -> Vec<(Name, CountAndTime)> {
        match self {
            Self::Kernels => summary
                .by_kernel
                .entries()
                .chain(summary.by_fused_kernel.entries())
                .collect(),
            Self::OperatorsOnDevice => operators_on_device(summary).into_iter().collect(),
            Self::OperatorsOnHost => summary.by_operator.entries().collect(),
            Self::Calls => {
                let calls = summary.by_call.entries();
                calls
                    .map(|(name, total)| (without_level(&name).into(), total))
                    .collect()
            }
            Self::ModulesOnDevice => summary.by_launching_module.entries().collect(),
            Self::ModulesOnHost => summary.by_module.entries().collect(),
            Self::Fusions => {
                let totals = summary.fusions.totals.iter();
                totals
                    .map(|(form, total)| (format!("{}: {}", form.name(), form.operator()).into(), *total))
                    .collect()
            }
            Self::IdleLines => {
                let lines = summary.idleness.idle_lines.iter();
                lines.map(|(line, total)| (line.clone(), *total)).collect()
            }
        }
    }

    /// The time of one rank that the entries are shares of.
    fn whole_time(self, summary: &Summary) -> Time {
        let steps = summary.steps.iter();
        match self {
            Self::Kernels => summary
                .by_kernel
                .sum()
                .time
                .saturating_add(summary.by_fused_kernel.sum().time),
            Self::Fusions if summary.by_kernel.is_empty() => Self::OperatorsOnHost.whole_time(summary),
            Self::OperatorsOnDevice | Self::ModulesOnDevice | Self::Fusions => summary.by_kernel.sum().time,
            Self::IdleLines => saturating_sum(steps.filter_map(|step| step.idle)),
            Self::OperatorsOnHost | Self::Calls | Self::ModulesOnHost => {
                saturating_sum(steps.map(|step| step.duration))
            }
        }
    }
}

impl Arithmetic {
    /// Each operator's arithmetic over all ranks, with the most FLOPs first.
    pub fn by_operator(ranks: &[RankSummary]) -> Vec<(Name, Self)> {
        let mut sums: HashMap<Name, Self> = HashMap::default();
        for (name, arithmetic) in ranks.iter().flat_map(|rank| &rank.summary.arithmetic) {
            sums.entry(name.clone()).or_default().merge(arithmetic);
        }
        let mut rows: Vec<_> = sums.into_iter().collect();
        rows.sort_by(|(name, one), (other_name, other)| {
            other
                .flops
                .total_cmp(&one.flops)
                .then_with(|| name.cmp(other_name))
        });
        rows
    }
}

fn sum_by_name(entries: impl Iterator<Item = (Name, CountAndTime)>) -> HashMap<Name, CountAndTime> {
    let mut sums: HashMap<Name, CountAndTime> = HashMap::default();
    for (name, total) in entries {
        sums.entry(name).or_default().add(total);
    }
    sums
}

/// The time on the device by operator. It comes from the capture's links, or else from the kernels' names.
fn operators_on_device(summary: &Summary) -> HashMap<Name, CountAndTime> {
    if summary.by_launching_operator.is_empty() {
        return sum_by_name(summary.by_symbol.entries().filter_map(|(launch, total)| {
            let (operator, _) = kernels::launch_parts(&launch)?;
            Some((operator.into(), total))
        }));
    }
    let mut sums = sum_by_name(summary.by_launching_operator.entries());
    let all = summary.by_kernel.sum();
    let linked = summary.by_launching_operator.sum();
    if all.count > linked.count {
        let unlinked = CountAndTime {
            count: all.count - linked.count,
            time: all.time.saturating_sub(linked.time),
        };
        sums.insert(name!("(operator unknown)"), unlinked);
    }
    sums
}
