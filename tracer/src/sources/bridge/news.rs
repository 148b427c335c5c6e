//! What the job's Python says. Times are by its wall clock.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tracer_analysis::model::{Input, Name};

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum PythonEvent {
    Started {
        part: String,
    },
    Stopped {
        part: String,
    },
    /// An order came during this step, and holds from the next.
    Heard {
        step: u64,
    },
    /// The cause, and on further lines the remedy. The part has stopped.
    Failed {
        part: String,
        text: String,
    },
    /// With the step that ends next after this time, so many have finished.
    Count {
        time: u64,
        finished: u64,
        whose: String,
    },
    /// Of a call of the function that marks steps.
    Edge {
        time: u64,
        tid: u32,
        is_start: bool,
    },
    /// Start, end, thread, name and class.
    Module {
        call: (u64, u64, u32, Name, Name),
    },
    #[serde(skip)]
    Operator {
        start: u64,
        end: u64,
        tid: u32,
        name: Name,
        inputs: Vec<Input>,
    },
    MemoryBefore {
        time: u64,
        bytes: u64,
    },
    /// Allocated, reserved, free in split blocks, and the most that was ever allocated.
    Memory {
        time: u64,
        figures: [u64; 4],
    },
    /// Each with whether it was there when recording began.
    Blocks {
        time: u64,
        largest: Vec<(u64, bool)>,
    },
    Profiling {
        time: u64,
        has_op_attr: bool,
    },
    Profiled {
        directory: String,
    },
    /// The interpreter is ending, and hangs up next.
    Exiting,
    Step(TensorStep),
    Structure(Structure),
    /// Of the file that the next step names as saved, in base64.
    Piece {
        bytes: String,
    },
}

/// The end of a step, or a part of one that will not end or is too large to keep.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct TensorStep {
    /// Counted from the attach.
    pub step: u64,
    pub time: u64,
    pub has_ended: bool,
    /// How many have finished by the job's count, and whose that is.
    pub count: Option<(u64, String)>,
    /// The last collective of all ranks' group.
    pub sequence: Option<u64>,
    /// If the job has a pipeline.
    pub stage: Option<u32>,
    /// The number of the job's ranks.
    pub world: u32,
    pub sheet: Option<Box<Sheet>>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Sheet {
    pub ops: Vec<Name>,
    pub rows: Vec<Head>,
    /// Those of all rows, as doubles in hexadecimal.
    pub values: String,
    /// Of the step as a whole, spelled like the values.
    pub figures: BTreeMap<String, String>,
    /// The optimizer did not update the weights.
    pub is_skipped: bool,
    /// It was skipped with a finite loss and a scale that can still be lowered, as float16 is meant to.
    pub is_overflow: bool,
    /// The names in the settings that something went by.
    pub matched: Vec<String>,
    /// What could not be looked at, by cause.
    pub unseen: BTreeMap<Name, Vec<Name>>,
    /// The model's place among the rank's, a layer's name there, and its name in the whole model.
    pub layers: Vec<(u32, Name, Name)>,
    pub saved: Option<Saved>,
}

/// The inputs of a module that made a NaN or an infinity.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Saved {
    pub module: Name,
    pub is_whole: bool,
}

/// Kind, the model's place among the rank's, name, micro-batch, shape and type.
pub type Head = (Name, u32, Name, Option<u32>, Vec<u64>, Name);
pub type Shape = (Vec<u64>, Name);

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Structure {
    pub stage: u32,
    pub name: Name,
    pub r#type: Name,
    pub inputs: Vec<Shape>,
    pub outputs: Vec<Shape>,
    pub stack: Vec<String>,
}
