//! What the kernels' hardware counters, shapes and order show.

use std::hash::BuildHasher;

use borsh::{BorshDeserialize, BorshSerialize};
use foldhash::HashMap;
use foldhash::fast::FixedState;

use crate::analysis::statistics::scaled;
use crate::model::{Category, MICROSECOND, Name, Slice, StepData, Time, kernels, key};

/// The target for the busiest unit of a kernel, in thousandths of its time, where a trace has nothing but that unit's use.
const BOUND_PERMILLE: i64 = 800;
/// The use of the units is checked only for kernels that take this long.
const MIN_CHECKED_DURATION: Time = 20 * MICROSECOND;
/// With this many different kernels in a table, further ones are kept without their shapes, or not at all.
const MAX_KINDS: usize = 1 << 12;
/// The numbers of kernels in the runs that are searched for.
const RUN_LENGTHS: [usize; 5] = [2, 3, 4, 6, 10];
/// A run wastes time if the device is busy for less than this share of it.
const MAX_RUN_BUSY_SHARE: f64 = 0.4;
/// A run must occur this often in a step.
const MIN_RUN_COUNT: u64 = 6;
/// Runs are searched for only among this many kernels at the start of a step.
const MAX_SEARCHED_KERNELS: usize = 5000;

/// Patterns in the kernels of one rank.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Default)]
pub(in crate::analysis) struct KernelPatterns {
    /// The kernels in which no unit reaches its target.
    pub unbound: HashMap<KernelInputs, UnboundKernels>,
    /// The time of the kernels whose number of blocks is known.
    pub by_blocks: HashMap<KernelBlocks, Time>,
    /// For each step, whether it has a kernel on the AI CPU.
    pub uses_ai_cpu: Vec<bool>,
    pub has_static_kernels: bool,
    pub has_dynamic_kernels: bool,
    /// The number of elements in the inputs of all kernels. It is 0 if the capture has no shapes.
    pub input_elements: f64,
    /// The run that wastes the most time. Only the first complete step that has work is searched.
    pub worst_run: Option<KernelRun>,
    has_searched_runs: bool,
}

/// A type of kernel with the shapes of its inputs.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(in crate::analysis) struct KernelInputs {
    pub op_type: Name,
    pub shapes: Option<Name>,
}

/// Kernels of one type and shape that leave their units underused.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Default)]
pub(in crate::analysis) struct UnboundKernels {
    pub time: Time,
    /// The time that they would save if a unit reached its target.
    pub saving: Time,
    /// The unit that comes nearest to its target.
    pub pipe: Option<Name>,
}

/// A type of kernel with the number of blocks that its work is divided into.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(in crate::analysis) struct KernelBlocks {
    pub op_type: Name,
    pub blocks: u32,
    pub is_on_vector_cores: bool,
}

/// A sequence of kernels that repeats in a step, with the device mostly idle between them.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug)]
pub(in crate::analysis) struct KernelRun {
    /// The types of the kernels, in order.
    pub op_types: Vec<Name>,
    /// How often the sequence occurs.
    pub count: u64,
    /// The idle time within all occurrences.
    pub idle: Time,
}

/// A sequence of kernels, by the hash of their names.
#[derive(Eq, Hash, PartialEq)]
struct RunKey {
    length: usize,
    hash: u64,
}

/// The occurrences of one sequence of kernels that do not overlap each other.
#[derive(Default)]
struct RunOccurrences {
    /// The index of the first kernel of the first occurrence.
    first: usize,
    /// The index after the last occurrence.
    end: usize,
    count: u64,
    idle: Time,
}

impl KernelPatterns {
    /// `work` is the step's kernels and collectives, in order of start.
    pub fn add(&mut self, step: &StepData, work: &[&Slice]) {
        for kernel in work.iter().filter(|slice| slice.is_computing()) {
            self.add_kernel(kernel);
        }
        let is_on_ai_cpu = |slice: &&Slice| {
            let core = slice.text(key::KERNEL_TYPE);
            slice.is_computing() && core.is_some_and(|core| core.as_str() == kernels::AI_CPU)
        };
        self.uses_ai_cpu.push(work.iter().any(is_on_ai_cpu));
        if !self.has_searched_runs && !step.partial && !work.is_empty() {
            self.has_searched_runs = true;
            self.worst_run = find_worst_run(&work[..work.len().min(MAX_SEARCHED_KERNELS)]);
        }
    }

    fn add_kernel(&mut self, kernel: &Slice) {
        if kernel.duration() >= MIN_CHECKED_DURATION {
            self.add_use_of_units(kernel);
            self.add_blocks(kernel);
        }
        match kernel.text(key::OP_STATE).map(Name::as_str) {
            Some("static") => self.has_static_kernels = true,
            Some("dynamic") => self.has_dynamic_kernels = true,
            _ => {}
        }
        if let Some(shapes) = kernel.text(key::INPUT_SHAPES) {
            self.input_elements += shapes.split(';').map(element_count).sum::<f64>();
        }
    }

    fn add_use_of_units(&mut self, kernel: &Slice) {
        let Some(busiest) = kernel.number(key::PIPE_PERMILLE) else {
            return;
        };
        let of_target = match kernel.number(key::PIPE_TARGET_PERMILLE) {
            Some(permille) => permille as f64 / 1e3,
            None => busiest as f64 / BOUND_PERMILLE as f64,
        };
        if !(0.0..1.0).contains(&of_target) {
            return;
        }
        let inputs = KernelInputs {
            op_type: kernels::op_type(kernel).into(),
            shapes: kernel
                .text(key::INPUT_SHAPES)
                .filter(|_| self.unbound.len() < MAX_KINDS)
                .cloned(),
        };
        let unbound = self.unbound.entry(inputs).or_default();
        unbound.time += kernel.duration();
        unbound.saving += scaled(kernel.duration(), 1.0 - of_target);
        unbound.pipe = kernel.text(key::PIPE).cloned();
    }

    fn add_blocks(&mut self, kernel: &Slice) {
        let Some(blocks) = kernel
            .number(key::BLOCK_DIM)
            .and_then(|blocks| u32::try_from(blocks).ok())
        else {
            return;
        };
        let is_on_vector_cores = match kernel.text(key::KERNEL_TYPE).map(Name::as_str) {
            Some("KERNEL_AICORE" | "KERNEL_MIX_AIC") => false,
            Some("KERNEL_AIVEC") => true,
            _ => return,
        };
        let kind = KernelBlocks {
            op_type: kernels::op_type(kernel).into(),
            blocks,
            is_on_vector_cores,
        };
        if self.by_blocks.len() < MAX_KINDS || self.by_blocks.contains_key(&kind) {
            *self.by_blocks.entry(kind).or_default() += kernel.duration();
        }
    }
}

/// The number of elements in a shape such as `8,16`. It is 0 if the shape cannot be read.
fn element_count(shape: &str) -> f64 {
    shape
        .split(',')
        .map(|size| size.trim().parse::<u32>().map_or(0.0, f64::from))
        .product()
}

/// The idle time within a sequence of kernels, if the device is mostly idle in it.
fn wasted_time(run: &[&Slice]) -> Option<Time> {
    let busy: Time = run.iter().map(|slice| slice.duration()).sum();
    let length = run.last()?.end - run.first()?.start;
    let is_wasteful = (busy as f64) < MAX_RUN_BUSY_SHARE * length as f64
        && run.iter().all(|slice| slice.category != Category::Collective);
    is_wasteful.then_some(length - busy)
}

fn find_worst_run(work: &[&Slice]) -> Option<KernelRun> {
    let hasher = FixedState::default();
    let name_hashes: Vec<u64> = work.iter().map(|slice| hasher.hash_one(&slice.name)).collect();
    let mut runs: HashMap<RunKey, RunOccurrences> = HashMap::default();
    for length in RUN_LENGTHS {
        for (first, run) in work.windows(length).enumerate() {
            let Some(idle) = wasted_time(run) else { continue };
            let end = first + length;
            let key = RunKey {
                length,
                hash: hasher.hash_one(&name_hashes[first..end]),
            };
            let occurrences = runs.entry(key).or_insert(RunOccurrences {
                first,
                ..RunOccurrences::default()
            });
            if first >= occurrences.end {
                occurrences.end = end;
                occurrences.count += 1;
                occurrences.idle += idle;
            }
        }
    }
    let (key, worst) = runs
        .iter()
        .filter(|(_, occurrences)| occurrences.count >= MIN_RUN_COUNT)
        .max_by_key(|(key, occurrences)| (occurrences.idle, key.length, occurrences.first))?;
    let run = &work[worst.first..worst.first + key.length];
    Some(KernelRun {
        op_types: run.iter().map(|kernel| kernels::op_type(kernel).into()).collect(),
        count: worst.count,
        idle: worst.idle,
    })
}
