//! What the kernels' counters, shapes and order show.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::FixedState;

use crate::model::{Category, MICROSECOND, Name, Slice, StepData, Time, kernels, key};

/// A kernel that keeps one of its core's units busy for this much of its time is bound by that unit.
const BOUND_PERMILLE: i64 = 800;
const SHORTEST_JUDGED: Time = 20 * MICROSECOND;
const RUN_LENGTHS: [usize; 5] = [2, 3, 4, 6, 10];
const MAX_SEARCHED: usize = 5000;

#[derive(Debug, Default)]
pub struct Patterns {
    /// The time of the kernels that no unit bounds, by name, and what being bound would save.
    pub unbound: HashMap<Name, Time>,
    pub unbound_saving: Time,
    pub has_static_kernels: bool,
    pub has_dynamic_kernels: bool,
    /// The sum of the sizes of all kernels' inputs, if the capture has shapes.
    pub elements: f64,
    /// Of the first unit that has kernels and is not partial.
    pub repeated: Option<Option<Run>>,
}

/// Kernels that follow each other again and again, with the device mostly idle between them.
#[derive(Debug)]
pub struct Run {
    pub names: Vec<Name>,
    pub count: u64,
    pub idle: Time,
}

impl Patterns {
    /// `work` is in order of start.
    pub fn add(&mut self, unit: &StepData, work: &[&Slice]) {
        for kernel in work.iter().filter(|slice| slice.is_computing()) {
            let permille = kernel
                .number(key::PIPE_PERMILLE)
                .filter(|_| kernel.duration() >= SHORTEST_JUDGED);
            if let Some(permille @ 0..=BOUND_PERMILLE) = permille {
                *self.unbound.entry(kernels::op_type(kernel).into()).or_default() += kernel.duration();
                self.unbound_saving += kernel.duration() / BOUND_PERMILLE * (BOUND_PERMILLE - permille);
            }
            let state = kernel.text(key::OP_STATE).map(|state| &**state);
            self.has_static_kernels |= state == Some("static");
            self.has_dynamic_kernels |= state == Some("dynamic");
            let size = |shape: &str| {
                shape
                    .split(',')
                    .map(|side| side.trim().parse::<u32>().map_or(0.0, f64::from))
                    .product::<f64>()
            };
            self.elements += kernel
                .text(key::INPUT_SHAPES)
                .map_or(0.0, |shapes| shapes.split(';').map(size).sum());
        }
        if !unit.partial && !work.is_empty() {
            self.repeated
                .get_or_insert_with(|| most_wasteful_run(&work[..work.len().min(MAX_SEARCHED)]));
        }
    }
}

fn most_wasteful_run(work: &[&Slice]) -> Option<Run> {
    #[derive(Default)]
    struct Seen {
        first: usize,
        /// Occurrences are counted only if they do not overlap.
        next: usize,
        count: u64,
        busy: Time,
        span: Time,
    }
    let hashes: Vec<u64> = work
        .iter()
        .map(|slice| FixedState::default().hash_one(&slice.name))
        .collect();
    let mut runs: HashMap<(usize, u64), Seen> = HashMap::default();
    for length in RUN_LENGTHS {
        for (first, run) in work.windows(length).enumerate() {
            let busy: Time = run.iter().map(|slice| slice.duration()).sum();
            let span = run[length - 1].end - run[0].start;
            if (busy as f64) < 0.4 * span as f64
                && run.iter().all(|slice| slice.category != Category::Collective)
            {
                let hash = FixedState::default().hash_one(&hashes[first..first + length]);
                let seen = runs.entry((length, hash)).or_insert(Seen {
                    first,
                    ..Seen::default()
                });
                if first >= seen.next {
                    *seen = Seen {
                        next: first + length,
                        count: seen.count + 1,
                        busy: seen.busy + busy,
                        span: seen.span + span,
                        ..*seen
                    };
                }
            }
        }
    }
    let frequent = runs.iter().filter(|(_, seen)| seen.count > 5);
    let ((length, _), seen) =
        frequent.max_by_key(|((length, _), seen)| (seen.span - seen.busy, *length, seen.first))?;
    let names = work[seen.first..][..*length]
        .iter()
        .map(|slice| kernels::op_type(slice).into())
        .collect();
    Some(Run {
        names,
        count: seen.count,
        idle: seen.span - seen.busy,
    })
}
