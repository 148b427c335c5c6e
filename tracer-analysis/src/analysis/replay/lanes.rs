//! Turns a lane's kernels and calls into instructions: finds what each of them waited for.
//!
//! A kernel waited for a call only if the device computed nothing until the call ended. A call that ended earlier may
//! have been overlapped by chance, so it is not taken for a dependency.

use std::collections::BTreeSet;
use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::FixedState;

use super::graph::{Call, CallId, Instruction, Lane, Piece, StepDurations, StepGraph};
use super::kernel_types::KernelTypes;
use super::loading::rounding;
use super::positions::EarliestIssues;
use crate::align::CollectiveKind;
use crate::analysis::summary::Kernel;
use crate::model::{MICROSECOND, MILLISECOND, Name, Time};

/// A call that starts this soon after another has ended was queued behind it.
const MAX_QUEUE_GAP: Time = 50 * MICROSECOND;
/// A shorter gap between kernels is only the device's switch from one to the next.
const MIN_GAP: Time = 10 * MICROSECOND;
/// After a long wait, work may seem to go on this much before the call has ended.
const MAX_EARLY_START: Time = MILLISECOND;

/// Pairs of a kernel type and a count.
pub(super) type Composition = Vec<(u32, usize)>;

/// What the lanes of all steps share while they are built.
pub(super) struct LaneContext<'a> {
    pub types: &'a KernelTypes,
    pub earliest: &'a EarliestIssues,
    /// The number of each class of piece, by the hash of its kernels' types.
    pub classes: HashMap<u64, u32>,
    /// For each class, how many kernels of each type it has.
    pub compositions: Vec<Composition>,
}

/// The kernels and gaps since the last instruction.
#[derive(Default)]
struct OpenPiece {
    computing: Time,
    idle: Time,
    host: Time,
    follows_wait: bool,
    signature: u64,
    has_attention: bool,
}

struct LaneBuilder<'a, 'c> {
    graph: &'a mut StepGraph,
    durations: &'a mut StepDurations,
    context: &'a mut LaneContext<'c>,
    instructions: Vec<Instruction>,
    piece: OpenPiece,
    /// The types of the open piece's kernels.
    piece_types: Vec<u32>,
    /// The time up to which the lane is accounted for.
    now: Time,
    /// When the replay's host has launched the pieces so far.
    launched: Time,
    /// When the last kernel ended.
    computed_until: Time,
    /// The calls that were issued and not waited for, by their end.
    pending: BTreeSet<(Time, CallId)>,
    follows_all_to_all: bool,
}

/// Adds the pieces and the instructions of a lane, whose `kernels` only compute.
pub(super) fn build_lane(
    graph: &mut StepGraph,
    durations: &mut StepDurations,
    context: &mut LaneContext,
    lane: usize,
    kernels: &[Kernel],
) {
    let first_piece = graph.pieces.len();
    let Lane {
        length, host_lead, ..
    } = graph.lanes[lane];
    let issues = order_of_issue(graph, context.earliest, lane);
    let mut builder = LaneBuilder {
        graph,
        durations,
        context,
        launched: -host_lead,
        instructions: Vec::new(),
        piece: OpenPiece::default(),
        piece_types: Vec::new(),
        now: 0,
        computed_until: Time::MIN,
        pending: BTreeSet::new(),
        follows_all_to_all: false,
    };
    let mut rest = &issues[..];
    for (index, kernel) in kernels.iter().enumerate() {
        let before = rest.partition_point(|&(kernels_before, _)| kernels_before as usize <= index);
        builder.add_kernel(kernel, index, &rest[..before]);
        rest = &rest[before..];
    }
    builder.add_end(length, kernels.len(), rest);

    let mut instructions = builder.instructions;
    instructions.shrink_to_fit();
    graph.lanes[lane].instructions = instructions;
    graph.lanes[lane].pieces = first_piece..graph.pieces.len();
}

/// Sets each call's previous call. Returns the calls in order of issue, each with the number of kernels before it.
fn order_of_issue(graph: &mut StepGraph, earliest: &EarliestIssues, lane: usize) -> Vec<(u32, CallId)> {
    let kernel_count = graph.lanes[lane].kernel_count;
    let mut by_end: BTreeSet<(Time, CallId)> = BTreeSet::new();
    let mut last_on_stream: HashMap<(Name, Option<CollectiveKind>, Option<i64>), CallId> = HashMap::default();
    let mut issues = Vec::new();
    for id in graph.lanes[lane].calls.clone().map(|index| index as CallId) {
        let call = graph.call(id);
        let what = &call.what;
        // Sends and receives may have a stream for each direction and peer.
        let direction = (!what.kind.involves_all()).then_some(what.kind);
        let on_stream = last_on_stream
            .insert((what.communicator.clone(), direction, what.peer), id)
            .filter(|&previous| graph.call(previous).end <= call.start + MIN_GAP);
        let just_ended = (call.start - MAX_QUEUE_GAP, 0)..=(call.start + MIN_GAP, CallId::MAX);
        let queued_behind = by_end
            .range(just_ended)
            .next_back()
            .map(|&(_, previous)| previous);
        let kernels_before = match queued_behind {
            Some(_) => earliest.kernels_before(call, kernel_count),
            None => call.kernels_before,
        };
        by_end.insert((call.end, id));
        graph.calls[id as usize].previous = queued_behind.or(on_stream);
        issues.push((kernels_before, id));
    }
    issues.sort_unstable();
    issues
}

impl LaneBuilder<'_, '_> {
    /// Adds the kernel with this index, after the calls that were issued just before it.
    fn add_kernel(&mut self, kernel: &Kernel, index: usize, issues: &[(u32, CallId)]) {
        let is_before_kernel =
            |call: &Call| call.kernels_before as usize > index || call.start <= kernel.start;
        let before = issues
            .iter()
            .take_while(|&&(_, id)| is_before_kernel(self.graph.call(id)))
            .count();
        self.issue_all(&issues[..before], index);

        let gap = kernel.start - self.now;
        self.await_until(
            kernel.start,
            rounding(kernel),
            (gap / 10).clamp(0, MAX_EARLY_START),
        );
        self.idle_until(kernel.start);
        for &(_, id) in &issues[before..] {
            self.issue(id);
        }

        let kernel_type = self.context.types.get(kernel.type_index);
        if kernel.launch.follows_wait {
            self.piece.follows_wait = true;
            self.piece.host = 0;
        }
        self.piece.host = self.piece.host.saturating_add(kernel.launch.work);
        self.piece_types.push(kernel.type_index);
        self.piece.has_attention |= kernel_type.is_attention;
        self.piece.signature = FixedState::default().hash_one((self.piece.signature, kernel.type_index));
        self.piece.computing += (kernel.end - self.now).max(0);
        self.now = self.now.max(kernel.end);
        self.computed_until = self.now;
    }

    /// Adds the calls after the last kernel, and the time up to the end of the step.
    fn add_end(&mut self, length: Time, kernel_count: usize, issues: &[(u32, CallId)]) {
        self.issue_all(issues, kernel_count);
        while let Some((end, id)) = self.pending.pop_first() {
            self.wait_for(id, end);
        }
        self.idle_until(length);
        self.close_piece();
    }

    /// Issues calls while the device computes nothing.
    fn issue_all(&mut self, issues: &[(u32, CallId)], kernel_index: usize) {
        for &(_, id) in issues {
            let call = self.graph.call(id);
            let start = call.start;
            let was_queued_until_later = call.kernels_before as usize > kernel_index;
            if !was_queued_until_later {
                self.await_until(start, MIN_GAP, 0);
                self.idle_until(start);
            }
            self.issue(id);
        }
    }

    fn issue(&mut self, id: CallId) {
        self.close_piece();
        let call = self.graph.call(id);
        let previous_end = call.previous.map(|previous| self.graph.call(previous).end);
        let delay = call.start - self.now.max(previous_end.unwrap_or(Time::MIN));
        self.pending.insert((call.end, id));
        self.graph.calls[id as usize].delay = delay;
        self.instructions.push(Instruction::Issue(id));
    }

    /// Waits for the calls that held the lane up until `time`.
    ///
    /// A call may end after `time`: by `rounding` if it was issued since the last kernel, and by `early_start` anyway.
    fn await_until(&mut self, time: Time, rounding: Time, early_start: Time) {
        let from = self.now;
        let ended = self
            .pending
            .range((from + 1, 0)..(from.max(time + rounding.max(early_start)) + 1, 0));
        let ended: Vec<(Time, CallId)> = ended.copied().collect();
        for (nth, &(end, id)) in ended.iter().enumerate() {
            let call = self.graph.call(id);
            let is_new = call.start + rounding >= self.computed_until;
            let has_ended = end - time <= early_start || (is_new && 2 * (end - time) <= call.duration());
            // Of the calls that ran beside earlier kernels, only the last to end is known to have been waited for.
            let is_awaited = is_new || (nth + 1 == ended.len() && time - from >= MIN_GAP);
            if has_ended && is_awaited {
                self.pending.remove(&(end, id));
                self.wait_for(id, end.min(time));
            }
        }
    }

    fn wait_for(&mut self, id: CallId, until: Time) {
        self.close_piece();
        let call = &mut self.graph.calls[id as usize];
        call.slack = call.end - until;
        if let [.., Instruction::Work, Instruction::Issue(issued)] = self.instructions[..]
            && issued == id
            && self.durations.computing.last().is_some_and(|&time| time > 0)
        {
            call.after_piece = self.graph.pieces.last().map(|piece| piece.class);
        }
        let operation = call.what.operation.as_bytes();
        let has_word = |word: &[u8]| {
            operation
                .windows(word.len())
                .any(|part| part.eq_ignore_ascii_case(word))
        };
        self.follows_all_to_all = has_word(b"alltoall") || has_word(b"dispatch");
        self.now = self.now.max(until);
        self.instructions.push(Instruction::Await(id));
    }

    fn idle_until(&mut self, time: Time) {
        self.piece.idle += (time - self.now).max(0);
        self.now = self.now.max(time);
    }

    fn close_piece(&mut self) {
        let piece = std::mem::take(&mut self.piece);
        if piece.computing + piece.idle == 0 {
            self.piece_types.clear();
            return;
        }
        // Only the replay of a changed job may wait for the host, because the measured gaps include those waits.
        if piece.follows_wait {
            self.launched = self.launched.max(self.now - piece.computing - piece.idle);
        }
        let host = piece.host.min(self.now - self.launched).max(0);
        self.launched += host;
        self.durations.host.push(host);

        let compositions = &mut self.context.compositions;
        let class = *self.context.classes.entry(piece.signature).or_insert_with(|| {
            self.piece_types.sort_unstable();
            let runs = self.piece_types.chunk_by(u32::eq);
            compositions.push(runs.map(|run| (run[0], run.len())).collect());
            compositions.len() as u32 - 1
        });
        self.piece_types.clear();
        self.graph.pieces.push(Piece {
            class,
            is_expert: self.follows_all_to_all && !piece.has_attention,
            follows_wait: piece.follows_wait,
        });
        self.durations.computing.push(piece.computing);
        self.durations.idle.push(piece.idle);
        self.instructions.push(Instruction::Work);
    }
}
