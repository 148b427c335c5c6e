//! The names and numbers in the vendor's files that both the readers and the writers use.

/// The folder in which Ascend PyTorch Profiler and MindSpore put their results.
pub const OUTPUT_FOLDER: &str = "ASCEND_PROFILER_OUTPUT";
/// The folder in which msprof puts its results.
pub const MSPROF_FOLDER: &str = "mindstudio_profiler_output";
pub const METADATA_FILE: &str = "profiler_metadata.json";
/// Our own entry in [`METADATA_FILE`]: the notices of the trace that was exported.
pub const NOTICES_KEY: &str = "npu_trace_notices";
pub const COMMUNICATION_FILE: &str = "communication.json";
pub const MATRIX_FILE: &str = "communication_matrix.json";
pub const MEMORY_RECORD_FILE: &str = "memory_record.csv";
/// What the vendor writes for a number that it does not have.
pub const NO_NUMBER: u32 = u32::MAX;

/// The kinds of host event. The numbers and the names are those of the table `ENUM_API_TYPE`.
#[derive(Clone, Copy, PartialEq, strum::EnumIter, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum ApiType {
    Runtime = 5000,
    Hccl = 5500,
    Node = 10000,
    Model = 15000,
    Acl = 20000,
    /// An operator of the framework.
    Op = 50001,
    /// An enqueue or a dequeue of the framework's task queue.
    Queue = 50002,
    /// A Python function.
    Trace = 50003,
    /// A marker.
    Mstx = 50004,
}

impl ApiType {
    pub fn number(self) -> i64 {
        self as i64
    }

    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The type of a call to CANN, and the call's name without a prefix such as `Node@`.
    pub fn of_call(name: &str) -> (Self, &str) {
        match name.split_once('@') {
            Some(("Node", name)) => (Self::Node, name),
            Some(("Hccl", name)) => (Self::Hccl, name),
            Some(("Runtime", name)) => (Self::Runtime, name),
            Some(("Model", name)) => (Self::Model, name),
            Some((_, name)) => (Self::Acl, name),
            None if name.starts_with("acl") => (Self::Acl, name),
            None if name.starts_with("Hccl") || name.starts_with("hcom") => (Self::Hccl, name),
            None if name == "launch" => (Self::Node, name),
            None => (Self::Runtime, name),
        }
    }

    /// What stands before the `@` of such a call in a timeline.
    pub fn timeline_prefix(self) -> &'static str {
        match self {
            Self::Acl => "AscendCL",
            Self::Hccl => "Hccl",
            Self::Node => "Node",
            Self::Model => "Model",
            _ => "Runtime",
        }
    }
}
