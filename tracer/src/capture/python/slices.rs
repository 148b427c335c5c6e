//! Holds the slices that come from the job's Python until their step is sealed.
//!
//! They do not go through the assembler. A slice joins the step in which it starts, and is then linked to
//! that step's kernels. Beyond a fixed limit, the caller drops and counts operators and modules.

use tracer_analysis::model::inputs::{self, Input};
use tracer_analysis::model::{Category, Name, Slice, StepData, Time, Track, key, memory, origins};

use crate::sources::bridge::LineChange;

/// The most operators and modules that are held, however long a step is.
const MAX_HELD: usize = 4_000_000;
/// How many of the largest blocks of device memory are shown.
const MAX_MEMORY_BLOCKS: usize = 64;

/// The slices from the job's Python that are not yet in a sealed step.
#[derive(Default)]
pub struct PythonSlices {
    /// The calls of operators and modules.
    calls: Vec<Slice>,
    /// Instants that describe the device's memory. They may be older than the window.
    memory_instants: Vec<Slice>,
    /// Instants that say which lines kept memory in a step. They belong only to that step.
    comparisons: Vec<Slice>,
}

impl PythonSlices {
    pub fn is_full(&self) -> bool {
        self.calls.len() >= MAX_HELD
    }

    pub fn add_module(&mut self, mut call: Slice, module: Name) {
        call.set(key::MODULE, module);
        self.calls.push(call);
    }

    pub fn add_operator(&mut self, mut call: Slice, inputs: &[Input], wants_flops: bool) {
        if let Some([shapes, types]) = inputs::describe(inputs) {
            call.set(key::INPUT_SHAPES, Name::from(shapes));
            call.set(key::INPUT_TYPES, Name::from(types));
        }
        if wants_flops && let Some(flops) = inputs::flops(&call.name, inputs) {
            call.set(key::FLOPS, flops as i64);
        }
        self.calls.push(call);
    }

    /// Notes how much device memory was allocated when recording began.
    pub fn add_memory_before(&mut self, time: Time, bytes: u64) {
        self.memory_instants
            .push(memory_instant(memory::BEFORE, time, bytes));
    }

    /// Replaces the largest blocks of device memory. Each has its size, and whether it was there when
    /// recording began.
    pub fn set_largest_blocks(&mut self, time: Time, blocks: Vec<(u64, bool)>) {
        self.memory_instants
            .retain(|instant| instant.name != memory::BLOCK);
        for (bytes, is_earlier) in blocks.into_iter().take(MAX_MEMORY_BLOCKS) {
            let mut block = memory_instant(memory::BLOCK, time, bytes);
            block.set(key::EARLIER, is_earlier);
            self.memory_instants.push(block);
        }
    }

    /// Notes how the device memory of each line has changed in the `steps` steps up to `time`.
    pub fn add_comparison(&mut self, time: Time, steps: u64, changes: Vec<LineChange>) {
        let mut compared = instant(memory::COMPARED, time);
        compared.set(key::STEPS, steps);
        self.comparisons.push(compared);
        for change in changes {
            let (file, line, function) = change.line;
            let mut kept = instant(memory::KEPT, time);
            kept.set(key::BYTES, change.bytes);
            kept.set(key::BLOCKS, change.blocks);
            if !file.is_empty() {
                kept.set(key::FILE, file);
                kept.set(key::LINE, line);
                kept.set(key::FUNCTION, function);
            }
            self.comparisons.push(kept);
        }
    }

    pub fn forget_before(&mut self, time: Time) {
        self.comparisons.retain(|instant| instant.start >= time);
        if self.calls.first().is_some_and(|call| call.end < time) {
            self.calls.retain(|call| call.end >= time);
        }
    }

    /// Moves into a sealed step what started before its end. A call that started before the step is dropped.
    pub fn move_into(&mut self, step: &mut StepData) {
        let first_added = step.slices.len();
        let due_calls = self.calls.extract_if(.., |call| call.start < step.end);
        step.slices
            .extend(due_calls.filter(|call| call.start >= step.start));
        if step.slices.len() > first_added {
            origins::link(step, first_added);
        }
        let due_comparisons = self
            .comparisons
            .extract_if(.., |instant| instant.start < step.end);
        step.slices
            .extend(due_comparisons.filter(|instant| instant.start >= step.start));
        for mut instant in self
            .memory_instants
            .extract_if(.., |instant| instant.start < step.end)
        {
            instant.start = instant.start.max(step.start);
            instant.end = instant.end.max(step.start);
            step.slices.push(instant);
        }
    }
}

fn instant(name: Name, time: Time) -> Slice {
    Slice::new(Category::Derived, name, Track::Other(memory::TRACK), time, time)
}

fn memory_instant(name: Name, time: Time, bytes: u64) -> Slice {
    let mut instant = instant(name, time);
    instant.set(key::BYTES, bytes);
    instant
}
