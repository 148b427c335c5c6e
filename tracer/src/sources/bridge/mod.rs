//! The bridge to the job's Python: our end of the protocol that tracer-agent/python/bridge.py describes.

mod connection;
mod events;
mod frames;
mod operators;
mod program;
mod tensor_events;

pub use self::connection::Bridge;
pub use self::events::{LineChange, PythonEvent};
pub use self::tensor_events::{
    CollectiveSite, JobCount, ModuleDescription, RowHeader, SavedInputs, StepTable, TensorShape, TensorStep,
};
