//! What the part `tensors` sends. Python sends some of these structs as lists, so the order of their fields matters.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, Serializer};
use tracer_analysis::model::Name;
use tracer_analysis::model::metrics::LayerName;

/// The report of one step of one rank. A step that will not end, or is too large to keep, is reported in parts.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct TensorStep {
    /// The step's number, counted from this rank's attach.
    pub step: u64,
    /// When the report was made.
    pub time: u64,
    /// It is false if this is only a part of the step.
    pub has_ended: bool,
    /// The job's own count at the end of the step, if it keeps one.
    pub count: Option<JobCount>,
    /// The sequence number of the last collective in the process group of all ranks.
    pub sequence: Option<u64>,
    /// The rank's pipeline stage, if the job has a pipeline.
    pub stage: Option<u32>,
    /// The ranks of that pipeline, if they are known.
    #[serde(default)]
    pub pipeline_ranks: Vec<u32>,
    /// The number of the job's ranks.
    #[serde(rename = "world")]
    pub world_size: u32,
    /// The statistics, if the step was sampled.
    #[serde(rename = "sheet")]
    pub table: Option<Box<StepTable>>,
}

/// The job's own count of its steps.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct JobCount {
    pub finished_steps: u64,
    /// Who keeps the count, as in "Megatron's".
    pub owner: String,
}

/// The statistics of one step of one rank, with a row for each tensor.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct StepTable {
    /// The statistics that an ordinary row has, such as `norm`.
    pub ops: Vec<Name>,
    pub rows: Vec<RowHeader>,
    /// The values of all rows, as doubles in hexadecimal.
    pub values: String,
    /// The metrics of the whole step, such as its loss. They are encoded like the values.
    #[serde(rename = "figures")]
    pub metrics: BTreeMap<String, String>,
    /// The optimizer did not update the weights.
    pub is_skipped: bool,
    /// The step was skipped with a finite loss and a loss scale that can still be lowered. That is normal in float16.
    pub is_overflow: bool,
    /// The job does not train, or the step is not that of its optimizer.
    pub has_no_gradients: bool,
    /// The names in the settings that matched a module or a parameter.
    pub matched: Vec<String>,
    /// The names of what could not be read, by cause.
    pub unseen: BTreeMap<Name, Vec<Name>>,
    /// The layers that this pipeline stage numbers differently from the whole model.
    pub layers: Vec<LayerName>,
    pub saved: Option<SavedInputs>,
}

/// Everything about a row but its values.
#[derive(Clone, Debug, Deserialize)]
pub struct RowHeader {
    pub kind: Name,
    /// The index of the tensor's model among the rank's models.
    pub virtual_stage: u32,
    pub name: Name,
    pub micro_step: Option<u32>,
    pub shape: Vec<u64>,
    pub data_type: Name,
}

/// What a file of saved inputs holds: the inputs of a module that made a NaN or an infinity.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SavedInputs {
    pub module: Name,
    /// It is false if some inputs were saved only as their shapes.
    pub is_whole: bool,
}

/// A module of the model, as its first call showed it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ModuleDescription {
    /// The index of the module's model among the rank's models.
    #[serde(rename = "stage")]
    pub virtual_stage: u32,
    pub name: Name,
    #[serde(rename = "type")]
    pub class: Name,
    pub inputs: Vec<TensorShape>,
    pub outputs: Vec<TensorShape>,
    /// The Python stack of the call, with the innermost frame first.
    pub stack: Vec<String>,
}

/// The sizes of a tensor, and the type of its elements.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct TensorShape {
    pub sizes: Vec<u64>,
    pub data_type: Name,
    pub has_gradient: bool,
}

/// A place in the job's code that starts a collective, as its first call showed it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct CollectiveSite {
    /// Such as `all_reduce`.
    pub function: Name,
    pub tensors: Vec<TensorShape>,
    /// The ranks of its group. It is empty if they are not known.
    pub ranks: Vec<u32>,
    /// The Python stack of the call, with the innermost frame first.
    pub stack: Vec<String>,
}

/// A step can have 100,000 rows, so a worker passes them on as lists too, without the names of the fields.
impl Serialize for RowHeader {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let fields = (
            &self.kind,
            self.virtual_stage,
            &self.name,
            self.micro_step,
            &self.shape,
            &self.data_type,
        );
        fields.serialize(serializer)
    }
}
