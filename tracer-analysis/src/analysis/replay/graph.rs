//! One step of all ranks, as work that depends on other work.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::analysis::summary::CollectiveCall;
use crate::model::Time;

/// An index into [`StepGraph::calls`].
pub(in crate::analysis) type CallId = u32;

/// The structure of one step. How long each part takes is in [`StepDurations`].
#[derive(Default)]
pub(in crate::analysis) struct StepGraph {
    /// The step's number, or `None` for the whole of a capture that has no aligned steps.
    pub number: Option<u64>,
    /// One lane for each replayed rank.
    pub lanes: Vec<Lane>,
    pub pieces: Vec<Piece>,
    pub calls: Vec<Call>,
    pub meetings: Vec<Meeting>,
}

/// What one rank does in one step.
#[derive(Default)]
pub(in crate::analysis) struct Lane {
    /// When it began, on a clock that all lanes of the step share.
    pub start: Time,
    /// When it began, on the clock of its rank's summary.
    pub own_start: Time,
    /// How long it took.
    pub length: Time,
    /// Its steps, as indices into its summary.
    pub steps: Range<usize>,
    /// Its calls, in order of start.
    pub calls: Range<usize>,
    pub pieces: Range<usize>,
    pub instructions: Vec<Instruction>,
    /// The number of its kernels that only compute.
    pub kernel_count: usize,
    /// How long before its start the host began to launch its work.
    pub host_lead: Time,
    /// The median time between two launches, or 0 if that is not known.
    pub launch_pace: Time,
}

impl Lane {
    /// The number of its kernels and calls.
    pub fn launch_count(&self) -> usize {
        self.kernel_count + self.calls.len()
    }
}

/// One action of a lane.
#[derive(Clone, Copy)]
pub(in crate::analysis) enum Instruction {
    /// Does the next of the lane's pieces.
    Work,
    /// Starts a call, and goes on.
    Issue(CallId),
    /// Waits until a call has ended.
    Await(CallId),
}

/// The kernels that a rank runs between two calls, with the gaps between them.
#[derive(Clone, Copy)]
pub(in crate::analysis) struct Piece {
    /// The same for all pieces that have the same types of kernel in the same order.
    pub class: u32,
    /// It follows an all-to-all and has no attention, so it is the work of a mixture's experts.
    pub is_expert: bool,
    /// The host waited for the device before it launched the piece's last kernel.
    pub follows_wait: bool,
}

/// One rank's part in a collective or a transfer, or a kernel in which it waits for other ranks.
pub(in crate::analysis) struct Call {
    pub what: Arc<CollectiveCall>,
    pub lane: u32,
    /// The measured times, from the start of its lane.
    pub start: Time,
    pub end: Time,
    /// How long the vendor's profiler saw it move data, or 0.
    pub transit: Time,
    /// How many of its lane's kernels ran before it.
    pub kernels_before: u32,
    /// How many were launched before it, or ran before it if that is not known.
    pub kernels_launched: u32,
    /// The same for the corresponding calls of all peers and steps.
    pub position: u32,
    /// The class of the piece before it, if its lane waits for it at once.
    pub after_piece: Option<u32>,
    /// The meetings that wait for it.
    pub arrives_at: SmallVec<[u32; 2]>,
    /// The call that has to end before it can start.
    pub previous: Option<CallId>,
    /// The time from the moment at which it could start to its start.
    pub delay: Time,
    /// How long before its end the lane went on. Time stamps are not exact.
    pub slack: Time,
    /// Whether it ends after a meeting. Otherwise its duration is all that is known of it.
    pub is_matched: bool,
    /// It links the stages of a pipeline.
    pub crosses_stages: bool,
}

/// Calls that wait for each other.
pub(in crate::analysis) struct Meeting {
    /// The calls that are waited for. The first `released_count` of them end after the last has arrived.
    pub calls: SmallVec<[CallId; 4]>,
    pub released_count: u32,
    /// All ranks that take part were captured.
    pub is_whole: bool,
}

/// How long each part of one step takes.
#[derive(Clone, Default)]
pub(in crate::analysis) struct StepDurations {
    /// For each piece, the time in kernels.
    pub computing: Vec<Time>,
    /// For each piece, the time in which the rank neither computes nor waits for a call.
    pub idle: Vec<Time>,
    /// For each piece, the host's work for its launches. A piece cannot end before the host has launched it.
    pub host: Vec<Time>,
    /// For each call, the time from the last arrival at its meeting to its end.
    pub transfer: Vec<Time>,
}

/// The durations of all replayed steps.
pub(in crate::analysis) type Durations = Vec<StepDurations>;

impl Call {
    pub(super) fn new(what: Arc<CollectiveCall>, lane: usize, start: Time, end: Time) -> Self {
        Self {
            what,
            lane: lane as u32,
            start,
            end,
            transit: 0,
            kernels_before: 0,
            kernels_launched: u32::MAX,
            position: 0,
            after_piece: None,
            arrives_at: SmallVec::new(),
            previous: None,
            delay: 0,
            slack: 0,
            is_matched: false,
            crosses_stages: false,
        }
    }

    pub fn lane(&self) -> usize {
        self.lane as usize
    }

    /// Whether it is a send, a receive or a batch whose other end was not found.
    pub fn is_lone_transfer(&self) -> bool {
        self.arrives_at.is_empty() && !self.what.kind.involves_all()
    }

    pub fn duration(&self) -> Time {
        self.end - self.start
    }
}

impl Meeting {
    /// The calls that end after this meeting.
    pub fn released(&self) -> &[CallId] {
        &self.calls[..self.released_count as usize]
    }
}

impl StepGraph {
    pub fn call(&self, id: CallId) -> &Call {
        &self.calls[id as usize]
    }

    /// The start of a call on the shared clock.
    pub fn start_of(&self, id: CallId) -> Time {
        let call = self.call(id);
        self.lanes[call.lane()].start + call.start
    }

    /// The end of a call on the shared clock.
    pub fn end_of(&self, id: CallId) -> Time {
        self.start_of(id) + self.call(id).duration()
    }

    /// The call that arrived last at a meeting.
    pub fn last_arrival(&self, meeting: &Meeting) -> CallId {
        let calls = meeting.calls.iter().copied();
        calls.max_by_key(|&id| self.start_of(id)).unwrap_or_default()
    }

    /// Adds a meeting of `calls`, of which the first `released_count` wait for all.
    pub(super) fn add_meeting(&mut self, calls: &[CallId], released_count: usize, is_whole: bool) {
        for (nth, &id) in calls.iter().enumerate() {
            let call = &mut self.calls[id as usize];
            call.arrives_at.push(self.meetings.len() as u32);
            call.is_matched |= nth < released_count;
        }
        self.meetings.push(Meeting {
            calls: calls.into(),
            released_count: released_count as u32,
            is_whole,
        });
    }
}
