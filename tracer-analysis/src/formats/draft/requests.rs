//! Follows work back to the moment at which the framework asked for it, and to the operator that did.
//!
//! A kernel leads to its launch. A launch that the task queue's thread made leads to the enqueue of its operator.

use std::cmp::Reverse;

use foldhash::HashMap;

use super::slice::{DraftSlice, ThreadTime};
use crate::model::origins::CallTree;
use crate::model::{Category, Name, Slice, Time, Track, key, vocabulary};

const OPERATOR_NAMESPACES: [&str; 3] = ["aten::", "npu::", "c10d::"];
/// How torch's profilers name the call of a module, in a capture with stacks or modules.
const MODULE_PREFIX: &str = "nn.Module: ";

/// Some of the framework's slices, by thread and in order. Of slices that lie within each other, it has the outermost.
struct OutermostSlices(HashMap<u32, Vec<IndexedSpan>>);

struct IndexedSpan {
    start: Time,
    end: Time,
    /// The index among the draft's slices.
    index: usize,
}

impl OutermostSlices {
    fn new(slices: &[DraftSlice], is_wanted: impl Fn(&Slice) -> bool) -> Self {
        let mut by_thread: HashMap<u32, Vec<IndexedSpan>> = HashMap::default();
        for (index, DraftSlice { slice, .. }) in slices.iter().enumerate() {
            if slice.category == Category::Framework
                && is_wanted(slice)
                && let Track::Thread { id, .. } = slice.track
            {
                let span = IndexedSpan {
                    start: slice.start,
                    end: slice.end,
                    index,
                };
                by_thread.entry(id).or_default().push(span);
            }
        }
        for spans in by_thread.values_mut() {
            spans.sort_by_key(|span| (span.start, Reverse(span.end)));
            spans.dedup_by(|later, earlier| later.start < earlier.end);
        }
        Self(by_thread)
    }

    /// The index of the slice that was running at a moment.
    fn running_at(&self, moment: ThreadTime) -> Option<usize> {
        let spans = self.0.get(&moment.thread)?;
        let started = spans.partition_point(|span| span.start <= moment.time);
        let span = spans[..started].last()?;
        (moment.time <= span.end).then_some(span.index)
    }
}

/// Returns when each slice was asked for, where that is known. Kernels and collectives are given their operators and modules.
pub fn trace_requests(slices: &mut [DraftSlice]) -> Vec<Option<Time>> {
    let dequeues = OutermostSlices::new(slices, |slice| slice.cause.is_some());
    let operators = OutermostSlices::new(slices, is_operator);
    for DraftSlice { slice, .. } in slices.iter_mut() {
        if let Some(module) = slice.name.strip_prefix(MODULE_PREFIX) {
            slice.set(key::MODULE, Name::new(module));
        }
    }
    let modules = CallTree::of(slices.iter().map(|draft| &draft.slice), |_, slice| {
        slice.name.starts_with(MODULE_PREFIX)
    });

    let mut times = Vec::with_capacity(slices.len());
    for index in 0..slices.len() {
        let request = request_of(slices, index, &dequeues);
        times.push(request.map(|request| request.time));
        let DraftSlice { slice, origin, .. } = &mut slices[index];
        if let Some(origin) = origin.filter(|_| slice.cause.is_none()) {
            slice.set(key::REQUEST_DELAY, slice.start.saturating_sub(origin.time));
        }
        let Some(request) = request.filter(|_| slices[index].is_work()) else {
            continue;
        };
        if let Some(operator) = operators.running_at(request) {
            let name = slices[operator].slice.name.clone();
            set_operator(&mut slices[index].slice, name);
            if let Some(shapes) = slices[operator].slice.text(key::INPUT_SHAPES).cloned() {
                slices[index].slice.set(key::OPERATOR_SHAPES, shapes);
            }
        }
        let module = modules.open_at(Some(request.thread), request.time).next();
        if let Some(name) = module.and_then(|module| slices[module].slice.text(key::MODULE).cloned()) {
            slices[index].slice.set(key::MODULE, name);
        }
    }
    times
}

/// Before torch 2.2, only the operator tells an all-to-all from a send or a receive.
fn set_operator(work: &mut Slice, operator: Name) {
    if work.category == Category::Collective
        && work.operation() == "sendRecv"
        && let Some(operation) = vocabulary::hidden_operation(&work.name, &operator)
    {
        work.set(key::OPERATION, Name::new(operation));
    }
    work.set(key::OPERATOR, operator);
}

fn request_of(slices: &[DraftSlice], index: usize, dequeues: &OutermostSlices) -> Option<ThreadTime> {
    let start_of_cause = |effect: usize| start_on_thread(&slices[slices[effect].slice.cause? as usize].slice);
    let launch = slices[index]
        .origin
        .or_else(|| start_of_cause(index))
        .or_else(|| start_on_thread(&slices[index].slice))?;
    let enqueue = dequeues.running_at(launch).and_then(start_of_cause);
    Some(enqueue.unwrap_or(launch))
}

fn is_operator(slice: &Slice) -> bool {
    OPERATOR_NAMESPACES
        .iter()
        .any(|namespace| slice.name.starts_with(namespace))
}

fn start_on_thread(slice: &Slice) -> Option<ThreadTime> {
    match slice.track {
        Track::Thread { id, .. } => Some(ThreadTime {
            thread: id,
            time: slice.start,
        }),
        _ => None,
    }
}
