//! What the monitor's thread receives from the threads that it has started.

use tracer_analysis::model::metrics::{MonitorMessage, RankMemory};
use tracer_analysis::model::{Notice, Rank, StepData};

use crate::capture::CaptureEvent;
use crate::target::Trainer;
use crate::target::jobs::JobKey;

/// The monitor's own number for a process. Rank numbers do not serve, because they repeat between jobs and restarts.
pub(super) type RankId = u64;

/// The identity of one capture. A rank gets a new capture whenever what is recorded must change.
#[derive(Clone, Copy)]
pub(super) struct CaptureId {
    pub rank: RankId,
    /// A rank's captures are numbered from 1.
    pub number: u32,
}

/// An event from a capture, from a watcher, or from the thread that writes a dump.
pub(super) enum MonitorEvent {
    /// A capture is under way. Its first step may have shown the rank's number and device.
    RankIdentified(RankId, Box<Rank>),
    Step(CaptureId, StepData),
    Capture(CaptureId, CaptureEvent),
    MemoryRead(RankId, RankMemory),
    /// A notice of the memory watcher.
    Notice(Notice),
    TrainersFound(Vec<Trainer>),
    /// No more trainers will be found. There is a notice if that is because the watcher has failed.
    WatcherEnded(Option<Notice>),
    /// The message is the dump, or a notice of why there is none.
    DumpEnded(MonitorMessage),
    /// No dump was written, because the ranks that exited had not failed.
    FoundNoFailure,
    /// No dump was written, because the job that made no step is an idle server.
    FoundIdle(JobKey),
}
