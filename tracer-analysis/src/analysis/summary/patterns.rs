//! What the kernels' hardware counters, shapes and order show.

use std::hash::BuildHasher;

use borsh::{BorshDeserialize, BorshSerialize};
use foldhash::HashMap;
use foldhash::fast::FixedState;

use crate::model::{Category, MICROSECOND, Name, Slice, StepData, Time, kernels, key};

/// A kernel that keeps one unit of its core busy for this many thousandths of its time is bound by that unit.
const BOUND_PERMILLE: i64 = 800;
/// The use of the units is checked only for kernels that take this long.
const MIN_CHECKED_DURATION: Time = 20 * MICROSECOND;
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
    /// The time of the kernels that are not bound by any unit, by type.
    pub unbound: HashMap<Name, Time>,
    /// The time that these kernels would save if they were bound.
    pub unbound_saving: Time,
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
        let duration = kernel.duration();
        if duration >= MIN_CHECKED_DURATION
            && let Some(permille @ 0..=BOUND_PERMILLE) = kernel.number(key::PIPE_PERMILLE)
        {
            *self.unbound.entry(kernels::op_type(kernel).into()).or_default() += duration;
            self.unbound_saving += duration / BOUND_PERMILLE * (BOUND_PERMILLE - permille);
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
