//! What one rank's host asks for, in order: tasks on streams, pauses and synchronisations.

use smallvec::SmallVec;

use crate::conditions::Activity;
use crate::kernels::Kernel;
use crate::schedule::Direction;

/// The stream of all kernels. Each other stream is that of a communicator.
pub const COMPUTING_STREAM: usize = 0;

/// All steps of one rank.
#[derive(Default)]
pub struct Program {
    pub actions: Vec<Action>,
    /// The tasks, in the order of their launches.
    pub tasks: Vec<Task>,
    /// The indices of each stream's tasks.
    pub streams: Vec<Vec<usize>>,
}

/// One thing that the host does.
#[derive(Clone, Copy)]
pub enum Action {
    /// Launches the next task.
    Launch,
    Pause(Activity, f64),
    /// Waits until all tasks so far have ended.
    Synchronise,
    EndStep,
}

/// A kernel, a collective or a batch of transfers.
pub struct Task {
    pub work: Work,
    pub stream: usize,
    /// How long the host needs for it, if the stream's queue has room.
    pub launch_time: f64,
    /// The tasks of other streams that it waits for, through events.
    pub after: SmallVec<[usize; 3]>,
    /// How long it computes before it comes to its meetings.
    pub computing: f64,
    /// It ends when all of these have.
    pub meetings: Vec<Meeting>,
    /// How long after its last meeting it ends.
    pub lag: f64,
}

/// One rank's part in a collective, or in a send with its receive.
#[derive(Clone, Copy)]
pub struct Meeting {
    pub id: MeetingId,
    pub member_count: usize,
    /// The time from the last member's arrival to the end. If the members differ in it, the longest holds.
    pub transfer: f64,
}

/// What the members of a meeting agree on.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub struct MeetingId {
    pub channel: Channel,
    pub step: usize,
    /// The index among the channel's meetings in the step.
    pub index: usize,
}

/// A sequence of meetings whose members all come to them in the same order.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub enum Channel {
    Communicator(usize),
    Route { sender: usize, receiver: usize },
}

/// What a profiler shows of a task.
#[derive(Clone, Copy)]
pub enum Work {
    Kernel {
        kernel: Kernel,
        direction: Direction,
        tokens: u32,
    },
    Communication {
        operation: &'static str,
        communicator: usize,
        bytes: Option<u64>,
        /// The global rank at the other end of a single send or receive.
        peer: Option<usize>,
    },
}
