//! One capture of one process: from the target and its plan, through the sources, to sealed steps.
//!
//! While a capture waits for its window, only the probes that count steps are in place. The other sources are
//! *armed*, which means started, shortly before the window. What they record before the window is removed by
//! its time stamp.
//!
//! | To learn | read |
//! |---|---|
//! | the life of a capture, from attach to its last event | `rank_capture` |
//! | what is probed, and which steps are recorded | `options`, `engine`, `planning`, `schedule` |
//! | how the sources are armed, polled and stopped | `source_set`, and then `host_probes`, `device` and `python` |
//! | how events become steps | [`assemble`] |
//! | how a flood of events waits on disk until the window has closed | `deferral` |
//! | what the user is told about missing data | `outcome`, `notices` |
//! | how ranks record the same steps | `channel`, [`group`] |

pub mod assemble;
mod budget;
mod calibration;
mod channel;
mod context;
mod deferral;
mod device;
mod engine;
pub mod group;
mod host_probes;
mod notices;
mod options;
mod outcome;
mod output;
mod planning;
mod process;
mod python;
mod rank_capture;
mod recorder;
mod reporter;
mod schedule;
mod sink;
mod source_set;
pub mod thread;
mod training_loop;
mod vendor;

pub use self::channel::{
    CaptureChannel, CaptureCommand, CaptureEvent, CapturePhase, CaptureStatus, EngineStatus, StopReason,
};
pub use self::options::{CaptureOptions, ProfilerOptions, PythonOptions, SliceFilter, StartMode};
pub use self::planning::{CapturePlan, advice_naming_trainers};
pub use self::process::{OLD_MSPTI_COST, TracedProcess};
pub use self::recorder::{RankSink, Recorder};
pub use self::sink::StepSink;
pub use self::training_loop::counts_from_now;
