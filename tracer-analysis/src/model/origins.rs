//! Links each kernel to the framework's operator and module that it was launched for.

use std::cmp::Reverse;

use super::key;
use super::slice::{Category, Slice};
use super::step_data::StepData;
use super::time::Time;

/// Some of a step's host slices, arranged to find those that enclose a given instant on a thread.
pub(crate) struct CallTree {
    /// In order of thread and start, with a caller before what it calls.
    nodes: Vec<CallNode>,
}

struct CallNode {
    thread: u32,
    start: Time,
    end: Time,
    /// The index of the slice in the step.
    slice: usize,
    /// The index of the node that directly encloses this one.
    parent: Option<usize>,
}

impl CallTree {
    /// `is_wanted` gets the index of each slice, and the slice.
    pub fn of<'a>(
        slices: impl IntoIterator<Item = &'a Slice>,
        is_wanted: impl Fn(usize, &Slice) -> bool,
    ) -> Self {
        let mut nodes = Vec::new();
        for (index, slice) in slices.into_iter().enumerate() {
            if is_wanted(index, slice)
                && let Some(thread) = slice.thread_id()
            {
                nodes.push(CallNode {
                    thread,
                    start: slice.start,
                    end: slice.end,
                    slice: index,
                    parent: None,
                });
            }
        }
        nodes.sort_by_key(|node| (node.thread, node.start, Reverse(node.end)));

        let mut open: Vec<usize> = Vec::new();
        for index in 0..nodes.len() {
            while let Some(&outer) = open.last()
                && (nodes[outer].thread != nodes[index].thread || nodes[outer].end < nodes[index].end)
            {
                open.pop();
            }
            nodes[index].parent = open.last().copied();
            open.push(index);
        }
        Self { nodes }
    }

    /// The indices of the slices that were open on `slice`'s thread when it started, with the innermost first.
    fn enclosing(&self, slice: &Slice) -> impl Iterator<Item = usize> + use<'_> {
        self.open_at(slice.thread_id(), slice.start)
    }

    /// The indices of the slices that were open on a thread at an instant, with the innermost first.
    pub fn open_at(&self, thread: Option<u32>, time: Time) -> impl Iterator<Item = usize> + use<'_> {
        let last_started = self
            .nodes
            .partition_point(|node| (Some(node.thread), node.start) <= (thread, time))
            .checked_sub(1);
        std::iter::successors(last_started, |&index| self.nodes[index].parent)
            .map(|index| &self.nodes[index])
            .filter(move |node| Some(node.thread) == thread && node.end >= time)
            .map(|node| node.slice)
    }
}

/// Gives each kernel and collective the name and the inputs of its operator, and the name of its module.
///
/// The slices from index `first` on must be the operators and modules.
pub fn link(step: &mut StepData, first: usize) {
    let slices = &mut step.slices[..];
    let is_module = |slice: &Slice| slice.arg(key::MODULE).is_some();
    let operators = CallTree::of(&*slices, |index, slice| index >= first && !is_module(slice));
    let modules = CallTree::of(&*slices, |index, slice| index >= first && is_module(slice));
    let queued_calls = CallTree::of(&*slices, |_, slice| {
        slice.category == Category::Api && slice.cause.is_some()
    });
    keep_only_innermost_flops(slices, first);

    for work in 0..first {
        let Some(launch) = slices[work].cause.filter(|_| slices[work].category.is_work()) else {
            continue;
        };
        let launch = launch as usize;
        // With a task queue, the launch is on another thread than the operator, and the enqueue is on the same one.
        let origin = queued_calls
            .enclosing(&slices[launch])
            .find_map(|call| slices[call].cause)
            .map_or(launch, |enqueue| enqueue as usize);

        let module = modules.enclosing(&slices[origin]).next();
        if let Some(name) = module.and_then(|module| slices[module].text(key::MODULE).cloned()) {
            slices[work].set(key::MODULE, name);
        }

        let Some(operator) = operators.enclosing(&slices[origin]).next() else {
            continue;
        };
        copy_operator_details(slices, operator, work);
        // A collective's call already has an arrow from its enqueue.
        let arrow_target = if slices[launch].cause.is_none() {
            launch
        } else {
            origin
        };
        slices[arrow_target].cause.get_or_insert(operator as u32);

        let with_flops = operators
            .enclosing(&slices[origin])
            .find(|&operator| slices[operator].arg(key::FLOPS).is_some());
        if let Some(operator) = with_flops {
            let time = slices[operator].number(key::DEVICE_TIME).unwrap_or(0) + slices[work].duration();
            slices[operator].set(key::DEVICE_TIME, time);
        }
    }
}

/// Removes the FLOPs from each operator that calls another with FLOPs, so that they count once.
fn keep_only_innermost_flops(slices: &mut [Slice], first: usize) {
    let tree = CallTree::of(&*slices, |index, slice| {
        index >= first && slice.arg(key::FLOPS).is_some()
    });
    for parent in tree.nodes.iter().filter_map(|node| node.parent) {
        let outer = &mut slices[tree.nodes[parent].slice];
        outer.args.retain(|(name, _)| *name != key::FLOPS);
    }
}

/// Copies the name and the inputs of the slice at index `operator` to the slice at index `work`.
fn copy_operator_details(slices: &mut [Slice], operator: usize, work: usize) {
    let name = slices[operator].name.clone();
    let mut inputs = slices[operator].args.clone();
    inputs.retain(|(name, _)| [key::INPUT_SHAPES, key::INPUT_TYPES].contains(name));
    slices[work].set(key::OPERATOR, name);
    slices[work].args.extend(inputs);
}
