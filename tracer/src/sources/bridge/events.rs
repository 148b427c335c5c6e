//! The events that the job's Python sends.

use serde::{Deserialize, Serialize};
use tracer_analysis::model::serving::{BatchKind, EnginePhase};
use tracer_analysis::model::{Diagnostic, Input, Name};

use super::tensor_events::{CollectiveSite, ModuleDescription, TensorStep};

/// How much more device memory one line of Python holds than before. The job sends the fields as a list.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct LineChange {
    /// The file, the line's number and the function. The file is empty if no line is known.
    pub line: (Name, i64, Name),
    pub bytes: i64,
    pub blocks: i64,
}

/// One event from our code in the job. Its times are nanoseconds on the job's wall clock.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum PythonEvent {
    /// A part has put its hooks in place.
    Started { part: String },
    /// A part has removed its hooks.
    Stopped { part: String },
    /// A command arrived during this step. It takes effect with the next step.
    #[serde(rename = "heard")]
    CommandReceived { step: u64 },
    /// A part has failed, and has stopped.
    Failed {
        part: String,
        #[serde(flatten)]
        text: Diagnostic,
    },
    /// The job's own count is `finished` at the first end of a step after `time`.
    Count {
        time: u64,
        finished: u64,
        /// Who keeps the count, as in "Megatron's".
        whose: String,
    },
    /// A call of the function that marks steps has started or ended.
    #[serde(rename = "edge")]
    MarkerEdge { time: u64, tid: u32, is_start: bool },
    /// An inference engine has ended a step.
    EngineStep {
        /// The kind, and the numbers of requests and of tokens.
        batch: (BatchKind, Option<u32>, Option<u32>),
        phase_ends: [u64; EnginePhase::COUNT],
    },
    /// The engine has had no request since `time`.
    EngineWaiting { time: u64 },
    /// The first batch after that has come. Without `has_waited`, it shows that the engine had requests after all.
    EngineWoke { time: u64, has_waited: bool },
    /// A call of an `nn.Module` has returned.
    Module {
        /// The start, the end, the thread, the module's name and its class.
        call: (u64, u64, u32, Name, Name),
    },
    /// An operator of torch has returned. These come as binary records, and not as JSON.
    #[serde(skip)]
    Operator {
        start: u64,
        end: u64,
        tid: u32,
        name: Name,
        inputs: Vec<Input>,
    },
    /// How much device memory was allocated when recording began.
    MemoryBefore { time: u64, bytes: u64 },
    /// A sample of the device's allocator.
    Memory {
        time: u64,
        /// The bytes that are allocated, reserved and free in split blocks, and the most that were ever allocated.
        #[serde(rename = "figures")]
        bytes: [u64; 4],
    },
    /// The largest blocks of device memory, at a new peak.
    Blocks {
        time: u64,
        /// The size of each, and whether it was already allocated when recording began.
        largest: Vec<(u64, bool)>,
    },
    /// The blocks of device memory at the end of a step were compared with those `steps` steps earlier.
    KeptBlocks {
        time: u64,
        steps: u64,
        changes: Vec<LineChange>,
    },
    /// The lines that allocate device memory cannot be recorded, for this reason.
    NoKeptBlocks { text: String },
    /// torch_npu's profiler has started.
    Profiling { time: u64, has_op_attr: bool },
    /// torch_npu's profiler has stopped, and has written to this directory.
    Profiled { directory: String },
    /// The interpreter is ending, and closes the socket next.
    Exiting,
    /// The part `tensors` reports a step.
    Step(TensorStep),
    /// The part `tensors` describes a module, after its first call.
    Structure(ModuleDescription),
    /// The part `tensors` describes a place that starts a collective.
    CollectiveSite(CollectiveSite),
    /// A piece of the file of saved inputs, in base64. The next step says what the file holds.
    #[serde(rename = "piece")]
    FilePiece { bytes: String },
}
