//! Adds each step of a rank to its summary.

use std::collections::BTreeMap;
use std::sync::Arc;

use borsh::{BorshDeserialize, BorshSerialize};
use foldhash::HashMap;

use super::by_shape::ShapeTotals;
use super::collectives::CollectiveRecords;
use super::counters::Counters;
use super::engine_steps::{EngineStep, EngineSteps};
use super::flops::Arithmetic;
use super::fusions::Fusions;
use super::host_waits::HostWaits;
use super::idleness::{ActivitySlice, Idleness};
use super::kernel_store::KernelStore;
use super::memory::DeviceMemory;
use super::patterns::KernelPatterns;
use super::reductions::{Reductions, reductions_in};
use super::rl_phases::RlPhases;
use super::step_flops::StepFlops;
use super::timeline::Timeline;
use super::totals::SliceTotals;
use crate::analysis::breakdown::Breakdown;
use crate::analysis::copies::{Copies, CopyVolume};
use crate::analysis::host_activity::{HostActivity, is_framework_range};
use crate::analysis::typical_steps::{is_ordinary, typical_indices};
use crate::model::{Category, Name, NameCache, Rank, Slice, StepData, Time, kernels, key, serving};

/// The FLOPs of at most this many operators are kept.
const MAX_ARITHMETIC_OPERATORS: usize = 256;
/// Once a rank has this many kernels and collectives, its later steps are only summed, and not replayed.
const MAX_TIMELINE_ITEMS: u64 = 10_000_000;
/// The prefixes of the framework's ranges that are bookkeeping, and not operators.
const BOOKKEEPING_RANGES: [&str; 3] = ["ProfilerStep#", "Enqueue", "Dequeue"];

/// A rank and the summary of its steps.
pub struct RankSummary {
    /// Which process this is.
    pub rank: Rank,
    /// What is kept of its steps.
    pub summary: Summary,
}

/// All that the analysis keeps of one rank's steps.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Default)]
pub struct Summary {
    /// The breakdown of each step, in the order in which they were added.
    pub steps: Vec<Breakdown>,
    /// The number of kernels.
    pub kernels: u64,
    /// The number of collectives.
    pub collectives: u64,
    /// The number of slices of all kinds.
    pub slices: u64,
    /// The statistics of each counter.
    pub counters: Counters,
    /// The device's memory.
    pub memory: DeviceMemory,
    /// The steps of an inference engine, if the rank runs one.
    pub engine: EngineSteps,

    /// The kernels that compute, by type.
    pub(in crate::analysis) by_kernel: SliceTotals,
    #[borsh(skip)]
    listed_names: NameCache<Name>,
    /// The same kernels by their full names, which differ with the sizes of their inputs.
    pub(in crate::analysis) by_symbol: SliceTotals,
    /// The same kernels by their operator, where the capture names it.
    pub(super) by_launching_operator: SliceTotals,
    /// The same kernels by the innermost module that launched them.
    pub(super) by_launching_module: SliceTotals,
    /// The kernels on the AI CPU, by type. One type can run on either kind of core.
    pub(in crate::analysis) on_ai_cpu: SliceTotals,
    /// The kernels that both compute and communicate, by type.
    pub(in crate::analysis) by_fused_kernel: SliceTotals,

    /// The framework's operators and ranges on the host.
    pub(in crate::analysis) by_operator: SliceTotals,
    /// The calls of modules on the host.
    pub(super) by_module: SliceTotals,
    /// The calls into the runtime.
    pub(in crate::analysis) by_call: SliceTotals,
    /// The kernels, their operators, and the operators on the host, by the shapes of their inputs.
    pub(in crate::analysis) kernel_shapes: ShapeTotals,
    pub(in crate::analysis) launching_operator_shapes: ShapeTotals,
    pub(in crate::analysis) operator_shapes: ShapeTotals,
    pub(in crate::analysis) fusions: Fusions,
    /// The FLOPs of each operator.
    pub(super) arithmetic: HashMap<Name, Arithmetic>,
    /// The FLOPs of each step.
    pub(in crate::analysis) flops: Vec<Option<StepFlops>>,
    /// The reductions of each communicator, in the first whole step that only trains and has any.
    pub(in crate::analysis) reductions: BTreeMap<Name, Reductions>,
    /// The total size that was requested from the driver.
    pub(in crate::analysis) allocated_bytes: i64,

    /// The copies of each step.
    pub(in crate::analysis) copies: Vec<CopyVolume>,
    pub(in crate::analysis) collective_records: CollectiveRecords,
    pub(in crate::analysis) timeline: Timeline,
    pub(in crate::analysis) idleness: Idleness,
    pub(in crate::analysis) host_waits: HostWaits,
    pub(in crate::analysis) patterns: KernelPatterns,

    pub(in crate::analysis) rl: RlPhases,
    /// In reinforcement learning, the summary of the updates alone, with each as a step.
    pub(in crate::analysis) updates: Option<Box<Summary>>,
}

impl RankSummary {
    /// The most device memory that tensors used, in bytes.
    pub fn peak_allocated(&self) -> Option<u64> {
        let imported = || self.rank.imported.as_ref()?.peak_allocated_bytes;
        self.summary.memory.peak_allocated.or_else(imported)
    }

    /// The most device memory that the allocator held, in bytes.
    pub fn peak_reserved(&self) -> Option<u64> {
        let imported = || self.rank.imported.as_ref()?.peak_reserved_bytes;
        self.summary.memory.peak_reserved.or_else(imported)
    }
}

impl Summary {
    /// The summary of a rank of which only the times of its steps are known.
    pub fn of_totals(steps: Vec<Breakdown>) -> Self {
        let mut summary = Self::default();
        summary.flops.resize(steps.len(), None);
        summary.copies.resize(steps.len(), CopyVolume::default());
        summary.idleness.by_step.resize(steps.len(), Default::default());
        summary.patterns.uses_ai_cpu.resize(steps.len(), false);
        summary.steps = steps;
        summary
    }

    /// Adds the rank's next step.
    pub fn add(&mut self, step: &StepData) {
        if let Some(update) = self.rl.add(step) {
            self.updates.get_or_insert_default().add(&update);
        }
        self.engine.recorded = self.engine.recorded.saturating_add(step.end - step.start);
        self.engine.waiting = self.engine.waiting.saturating_add(serving::waiting_time(step));
        // A device that has no request to work on is not held up by anything.
        if serving::only_waits(step) {
            self.counters.add(step);
            self.memory.add(step);
            return;
        }
        let is_kept = self.kernels + self.collectives < MAX_TIMELINE_ITEMS;
        let mut work: Vec<&Slice> = Vec::with_capacity(step.slices.len() / 2);
        let mut activities = Vec::new();
        for slice in &step.slices {
            match slice.category {
                Category::Kernel => {
                    work.push(slice);
                    self.add_kernel(slice);
                }
                Category::Collective => {
                    work.push(slice);
                    self.collectives += 1;
                }
                Category::Api | Category::Framework | Category::Marker | Category::Python => {
                    if let Some(activity) = self.add_host_slice(slice) {
                        activities.push(ActivitySlice { activity, slice });
                    }
                }
                Category::Derived => self.memory.add_slice(slice),
                Category::Health | Category::System | Category::Task => {}
            }
        }
        work.sort_by_key(|slice| slice.start);
        let copies = Copies::of(step, &work);
        let breakdown = Breakdown::of_sorted_work(step, &work, &copies.spans);

        let host_waits = if breakdown.computing.is_none() {
            Some(self.host_waits.add(step))
        } else {
            None
        };
        self.idleness
            .add(step, &breakdown, &work, &copies.spans, &activities, host_waits);
        self.collective_records.add(step, &work, is_kept);
        let earlier_elements = self.patterns.input_elements;
        self.patterns.add(step, &work);
        self.fusions.add(step, &work);
        if is_kept {
            self.timeline
                .add(step, &work, self.patterns.input_elements - earlier_elements);
        }
        self.flops.push(StepFlops::of(step));
        if self.reductions.is_empty() && self.collectives > 0 && is_ordinary(&breakdown) {
            self.reductions = reductions_in(&work);
        }
        self.counters.add(step);
        self.memory.add(step);
        self.copies.push(copies.volume);
        self.slices += step.slices.len() as u64;
        self.engine.steps.extend(EngineStep::of(step, &breakdown));
        self.steps.push(breakdown);
    }

    /// Offers the store the kernels of the step that was added last.
    pub(crate) fn store_newest_kernels(&mut self, store: &Arc<dyn KernelStore>) {
        self.timeline.store_newest(store);
        if let Some(updates) = &mut self.updates {
            updates.store_newest_kernels(store);
        }
    }

    fn add_kernel(&mut self, kernel: &Slice) {
        self.kernels += 1;
        let is_on_ai_cpu = kernel
            .text(key::KERNEL_TYPE)
            .is_some_and(|core| core.as_str() == kernels::AI_CPU);
        // A fused operator has a second kernel on the AI CPU that runs beside it, which would double its time.
        if kernel.is_fused() && !is_on_ai_cpu {
            let name = self.listed_name(kernel);
            self.by_fused_kernel.add(kernel, &name);
        }
        if !kernel.is_computing() {
            return;
        }
        let name = self.listed_name(kernel);
        self.by_kernel.add(kernel, &name);
        let shapes = kernel.text(key::INPUT_SHAPES);
        self.kernel_shapes.add(kernel, &name, shapes, self.steps.len());
        if is_on_ai_cpu {
            self.on_ai_cpu.add(kernel, &name);
        }
        self.by_symbol
            .add(kernel, kernel.text(key::SYMBOL).unwrap_or(&kernel.name));
        if let Some(module) = kernel.text(key::MODULE) {
            self.by_launching_module.add(kernel, module);
        }
        if let Some(operator) = kernel.text(key::OPERATOR) {
            self.by_launching_operator.add(kernel, operator);
            let shapes = kernel.text(key::OPERATOR_SHAPES).or(shapes);
            self.launching_operator_shapes
                .add(kernel, operator, shapes, self.steps.len());
        }
    }

    /// The name under which a kernel is listed, which is its type.
    ///
    /// In a stored trace of an earlier release, a kernel has only its symbol or the name of its launch. The name of a
    /// launch is then kept whole, because it names the operator.
    fn listed_name(&mut self, kernel: &Slice) -> Name {
        let type_in = |name: &Name| kernels::type_in_symbol(name).map_or_else(|| name.clone(), Name::new);
        let op_type = kernel.text(key::OP_TYPE);
        op_type
            .unwrap_or_else(|| self.listed_names.get(&kernel.name, type_in))
            .clone()
    }

    /// Adds a slice on the host to its totals, and returns its activity.
    fn add_host_slice(&mut self, slice: &Slice) -> Option<HostActivity> {
        // An inferred end may be much too late, so such a slice is in no total.
        if slice.inferred.end {
            return HostActivity::of(slice.category, &slice.name);
        }
        if let Some(flops) = slice.number(key::FLOPS)
            && self.arithmetic.len() < MAX_ARITHMETIC_OPERATORS
        {
            let arithmetic = self.arithmetic.entry(slice.name.clone()).or_default();
            arithmetic.add_call(flops as f64, slice.number(key::DEVICE_TIME));
        }
        match slice.category {
            Category::Framework | Category::Python if let Some(module) = slice.text(key::MODULE) => {
                self.by_module.add(slice, module).activity
            }
            Category::Framework | Category::Api if is_operator(slice) => {
                let shapes = slice.text(key::INPUT_SHAPES);
                self.operator_shapes
                    .add(slice, &slice.name, shapes, self.steps.len());
                self.by_operator.add(slice, &slice.name).activity
            }
            Category::Api => self.add_call(slice),
            Category::Marker | Category::Python => HostActivity::of(slice.category, &slice.name),
            _ => None,
        }
    }

    fn add_call(&mut self, call: &Slice) -> Option<HostActivity> {
        let activity = self.by_call.add(call, &call.name).activity;
        if activity == Some(HostActivity::Allocation) && call.name.starts_with("aclrtMalloc") {
            let bytes = call.number(key::BYTES).unwrap_or(0);
            self.allocated_bytes = self.allocated_bytes.saturating_add(bytes);
        }
        activity
    }

    /// The steps that were recorded from their start to their end.
    pub fn whole_steps(&self) -> impl Iterator<Item = &Breakdown> + Clone {
        self.steps.iter().filter(|step| step.whole_step().is_some())
    }

    pub(in crate::analysis) fn has_whole_steps(&self) -> bool {
        self.whole_steps().next().is_some()
    }

    /// The mean of the whole steps, or the total if there are none.
    pub fn mean(&self) -> Option<Breakdown> {
        Breakdown::mean(&self.steps)
    }

    /// One time of the mean step, or 0 if it is not known.
    pub(in crate::analysis) fn mean_time(&self, time_of: fn(&Breakdown) -> Option<Time>) -> Time {
        self.mean().as_ref().and_then(time_of).unwrap_or(0)
    }

    /// The mean without the steps that evaluate or save, and without those that are far slower than the rest.
    pub fn typical(&self) -> Option<Breakdown> {
        let indices = typical_indices(&self.steps).into_iter();
        let steps: Vec<Breakdown> = indices.map(|index| self.steps[index].clone()).collect();
        Breakdown::mean(&steps)
    }

    /// The factor that turns a total over the whole capture into a value for the mean step.
    pub(in crate::analysis) fn per_step_factor(&self) -> f64 {
        let total: f64 = self.steps.iter().map(|step| step.duration as f64).sum();
        match self.mean() {
            Some(mean) if total > 0.0 => mean.duration as f64 / total,
            _ => 1.0,
        }
    }
}

/// Whether a slice on the host is an operator or a range of the framework.
fn is_operator(slice: &Slice) -> bool {
    if slice.category == Category::Api {
        // A live capture sees an operator as a call, when it leaves the task queue.
        slice.arg(key::QUEUE_DELAY).is_some() && !slice.name.starts_with("Hccl")
    } else {
        is_framework_range(slice)
            && !BOOKKEEPING_RANGES
                .iter()
                .any(|prefix| slice.name.starts_with(prefix))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{DeviceCoverage, MILLISECOND, Track};

    #[test]
    fn a_slice_with_an_inferred_end_is_in_no_total_and_explains_no_gap() {
        let range = |name: &str, end| Slice::new(Category::Framework, name.into(), Track::Health, 0, end);
        let mut unfinished = range("Stream.synchronize", 9 * MILLISECOND);
        unfinished.inferred.end = true;
        let mut summary = Summary::default();
        summary.add(&StepData {
            step: Some(1),
            end: 10 * MILLISECOND,
            device: Some(DeviceCoverage::default()),
            slices: vec![unfinished, range("forward", 10 * MILLISECOND)],
            ..StepData::default()
        });

        let operators: Vec<&str> = summary
            .by_operator
            .iter()
            .map(|(name, _)| name.as_str())
            .collect();
        assert_eq!(operators, ["forward"]);
        let stretch = summary.idleness.by_step[0].worst_stretch.as_ref().unwrap();
        assert_eq!(stretch.during.as_deref(), Some("forward"));
    }
}
