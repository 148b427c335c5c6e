//! All that is kept of one rank's units.

mod activity;
mod collectives;
mod counters;
mod host_waits;
mod idleness;
mod lines;
pub mod memory;
mod patterns;
mod totals;

use foldhash::HashMap;

pub(super) use self::activity::Activity;
pub(super) use self::collectives::{CollectiveRecord, CollectiveRecords};
use self::counters::Counters;
use self::host_waits::HostWaits;
pub(super) use self::idleness::{Idleness, StepIdleness};
use self::memory::Memory;
use self::patterns::Patterns;
pub use self::totals::{Arithmetic, Listing, Row};
pub(super) use self::totals::{Total, Totals};
use super::Breakdown;
use super::copies::{Copies, Volume};
use crate::model::{Category, Name, Rank, Slice, StepData, Time, kernels, key, name};

pub struct RankSummary {
    pub rank: Rank,
    pub summary: Summary,
}

impl RankSummary {
    /// The most that was allocated, and reserved.
    pub fn peaks(&self) -> [Option<u64>; 2] {
        let (own, imported) = (&self.summary.memory, self.rank.imported.as_ref());
        [
            own.peak_allocated
                .or(imported.and_then(|it| it.peak_allocated_bytes)),
            own.peak_reserved
                .or(imported.and_then(|it| it.peak_reserved_bytes)),
        ]
    }
}

#[derive(Debug, Default)]
pub struct Summary {
    pub steps: Vec<Breakdown>,
    pub kernels: u64,
    pub collectives: u64,
    pub slices: u64,
    pub counters: Counters,
    pub memory: Memory,
    /// By operator.
    arithmetic: HashMap<Name, Arithmetic>,
    /// The kernels that each module launched itself, and its whole calls on the host.
    by_module: [Totals; 2],
    /// Of those that compute, by type. The next is by the full name, which tells their sizes apart.
    pub(super) by_kernel: Totals,
    pub(super) by_symbol: Totals,
    /// One type can run on either kind of core.
    pub(super) on_ai_cpu: Totals,
    pub(super) by_fused_kernel: Totals,
    /// Of each unit.
    pub(super) copies: Vec<Volume>,
    /// Where the capture says whose each kernel is, the time on the device by operator.
    by_launching_operator: Totals,
    /// The rest are on the host.
    pub(super) by_operator: Totals,
    pub(super) by_call: Totals,
    /// What the calls that allocate asked for.
    pub(super) allocated_bytes: i64,
    pub(super) exchanges: CollectiveRecords,
    pub(super) idleness: Idleness,
    pub(super) host_waits: HostWaits,
    pub(super) patterns: Patterns,
}

impl Summary {
    pub fn add(&mut self, unit: &StepData) {
        let mut work: Vec<&Slice> = Vec::with_capacity(unit.slices.len() / 2);
        let mut activities = Vec::new();
        for slice in &unit.slices {
            let activity = match slice.category {
                Category::Kernel | Category::Collective => {
                    work.push(slice);
                    self.add_work(slice);
                    None
                }
                Category::Api | Category::Framework | Category::Marker | Category::Python => {
                    self.add_host_slice(slice)
                }
                Category::Derived => {
                    self.memory.add_landmark(slice);
                    None
                }
                Category::Health | Category::System | Category::Task => None,
            };
            activities.extend(activity.map(|activity| (activity, slice)));
        }
        work.sort_by_key(|slice| slice.start);
        let copies = Copies::of(unit, &work);
        let breakdown = Breakdown::of_sorted(unit, &work, &copies.spans);
        self.copies.push(copies.volume);
        self.slices += unit.slices.len() as u64;
        let waits = breakdown.computing.is_none().then(|| self.host_waits.add(unit));
        self.idleness
            .add(unit, &breakdown, &work, &copies.spans, &activities, waits);
        self.exchanges.add(unit, &work);
        self.patterns.add(unit, &work);
        self.counters.add(unit);
        self.memory.add(unit);
        self.steps.push(breakdown);
    }

    fn add_work(&mut self, slice: &Slice) {
        self.kernels += u64::from(slice.category == Category::Kernel);
        self.collectives += u64::from(slice.category == Category::Collective);
        let is_on_ai_cpu = slice
            .text(key::KERNEL_TYPE)
            .is_some_and(|core| &**core == kernels::AI_CPU);
        // A fused operator's server runs beside it, and would double its time.
        if slice.is_fused() && !is_on_ai_cpu {
            self.by_fused_kernel.add(slice, &listed_name(slice));
        } else if slice.is_computing() {
            self.by_kernel.add(slice, &listed_name(slice));
            if is_on_ai_cpu {
                self.on_ai_cpu.add(slice, &listed_name(slice));
            }
            self.by_symbol
                .add(slice, slice.text(key::SYMBOL).unwrap_or(&slice.name));
            slice
                .text(key::MODULE)
                .into_iter()
                .for_each(|it| _ = self.by_module[0].add(slice, it));
            slice
                .text(key::OPERATOR)
                .into_iter()
                .for_each(|it| _ = self.by_launching_operator.add(slice, it));
        }
    }

    fn add_host_slice(&mut self, slice: &Slice) -> Option<Activity> {
        // Its length is a guess, which may be any amount too long.
        if slice.inferred.end {
            return Activity::of(slice.category, &slice.name);
        }
        let is_queues = |name: &str| {
            ["ProfilerStep#", "Enqueue", "Dequeue"]
                .iter()
                .any(|it| name.starts_with(it))
        };
        if let Some(flops) = slice.number(key::FLOPS).filter(|_| self.arithmetic.len() < 256) {
            self.arithmetic.entry(slice.name.clone()).or_default().add(
                1,
                flops as f64,
                slice.number(key::DEVICE_TIME),
            );
        }
        match slice.category {
            Category::Framework if let Some(module) = slice.text(key::MODULE) => {
                self.by_module[1].add(slice, module).activity
            }
            // An operator of a live capture, as it leaves the task queue.
            Category::Api if slice.arg(key::QUEUE_DELAY).is_some() && !slice.name.starts_with("Hccl") => {
                self.by_operator.add(slice, &slice.name).activity
            }
            Category::Api => {
                let activity = self.by_call.add(slice, &slice.name).activity;
                if activity == Some(Activity::Allocating) && slice.name.starts_with("aclrtMalloc") {
                    self.allocated_bytes = self
                        .allocated_bytes
                        .saturating_add(slice.number(key::BYTES).unwrap_or(0));
                }
                activity
            }
            // Our enqueues are drawn 1 ns long.
            Category::Framework if slice.duration() > 1 && !is_queues(&slice.name) => {
                self.by_operator.add(slice, &slice.name).activity
            }
            Category::Marker | Category::Python => Activity::of(slice.category, &slice.name),
            _ => None,
        }
    }

    pub fn whole_steps(&self) -> impl Iterator<Item = &Breakdown> + Clone {
        self.steps.iter().filter(|unit| unit.whole_step().is_some())
    }

    /// The mean of the whole steps, or with none, the total.
    pub fn mean(&self) -> Option<Breakdown> {
        Breakdown::mean(&self.steps)
    }

    /// The same without the steps that evaluate or save, and those that are far slower than the rest.
    pub fn typical(&self) -> Option<Breakdown> {
        Breakdown::mean(
            &self
                .typical_places()
                .into_iter()
                .map(|it| self.steps[it].clone())
                .collect::<Vec<_>>(),
        )
    }

    pub(super) fn typical_places(&self) -> Vec<usize> {
        Breakdown::typical_places(&self.steps)
    }

    /// Turns a total over all units into one for the mean step.
    pub(super) fn scale(&self) -> f64 {
        let all: f64 = self.steps.iter().map(|unit| unit.duration as f64).sum();
        self.mean()
            .filter(|_| all > 0.0)
            .map_or(1.0, |step| step.duration as f64 / all)
    }

    /// Time on the device by operator: by the capture's links, or else by the kernels' names.
    fn by_operator_on_device(&self) -> HashMap<Name, (u64, Time)> {
        let linked = self
            .by_launching_operator
            .iter()
            .map(|(name, total)| (name.clone(), total));
        let named = self
            .by_symbol
            .iter()
            .filter(|_| self.by_launching_operator.is_empty());
        let named = named.filter_map(|(name, total)| Some((kernels::launch_parts(name)?.0.into(), total)));
        let mut sums: HashMap<Name, (u64, Time)> = HashMap::default();
        for (name, total) in linked.chain(named) {
            let sum = sums.entry(name).or_default();
            *sum = (sum.0 + total.count, sum.1.saturating_add(total.time));
        }
        let all = self.by_kernel.iter().fold((0, 0), |sum, (_, it)| {
            (sum.0 + it.count, it.time.saturating_add(sum.1))
        });
        let rest = sums.values().fold(all, |rest, it| {
            (rest.0.saturating_sub(it.0), rest.1.saturating_sub(it.1))
        });
        if rest.0 > 0 && !self.by_launching_operator.is_empty() {
            sums.insert(name!("(operator unknown)"), rest);
        }
        sums
    }
}

/// A kernel's type. Only a trace of an earlier release has kernels that are named by symbols or by launches alone,
/// and those launches stay apart, as they name its operators.
fn listed_name(kernel: &Slice) -> Name {
    let in_symbol = || kernels::type_in_symbol(&kernel.name).map_or_else(|| kernel.name.clone(), Name::new);
    kernel.text(key::OP_TYPE).cloned().unwrap_or_else(in_symbol)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{DeviceCoverage, MILLISECOND, Track};

    #[test]
    fn a_slice_whose_end_is_a_guess_is_in_no_total_and_explains_no_gap() {
        let range = |name: &str, end| Slice::new(Category::Framework, name.into(), Track::Health, 0, end);
        let mut slices = vec![
            range("Stream.synchronize", 9 * MILLISECOND),
            range("forward", 10 * MILLISECOND),
        ];
        slices[0].inferred.end = true;
        let mut summary = Summary::default();
        summary.add(&StepData {
            end: 10 * MILLISECOND,
            device: Some(DeviceCoverage::default()),
            slices,
            ..StepData::default()
        });

        assert_eq!(
            Vec::from_iter(summary.by_operator.iter().map(|(name, _)| &**name)),
            ["forward"]
        );
        assert_eq!(
            summary.idleness.by_unit[0]
                .worst
                .as_ref()
                .unwrap()
                .during
                .as_deref(),
            Some("forward")
        );
    }
}
