//! What is measured, how often, and what counts as an anomaly.

use std::collections::BTreeMap;

use serde::Serialize;
use tracer_analysis::model::{Notice, NoticeKind};

use tracer_analysis::analysis::tensors::AlertRule;
use tracer_analysis::analysis::tensors::row_kind::{self, MEAN, NORM};

/// The statistics that the user can choose. msprobe calls them ops.
pub const STATISTICS: [&str; 6] = [NORM, "min", "max", MEAN, "nans", "zeros"];
/// The possible orders of sequence, batch, head and head size in queries and keys. The first is the default.
pub const ATTENTION_ORDERS: [&str; 2] = ["s,b,h,d", "b,s,h,d"];

/// What FSDP, checkpointing and `torch.compile` add to the path of a module.
const WRAPPER_NAMES: [&str; 3] = ["_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"];
/// What DDP adds at the start of the path.
const DDP_WRAPPER_NAME: &str = "module";

/// Everything that the command line or msprobe's file sets.
#[derive(Clone, Debug, PartialEq)]
pub struct TensorSettings {
    pub measurements: Measurements,
    /// NaN and infinity are anomalies without any rule.
    pub rules: Vec<AlertRule>,
    /// One step in so many is sampled.
    pub interval: u64,
    /// How many steps are sampled. With `None` the window has no end.
    pub step_count: Option<u64>,
    /// No earlier step is sampled. It is a number of the job's own count, and may have passed.
    pub not_before: u64,
    /// The ranks to sample. An empty list means all.
    pub ranks: Vec<u32>,
}

/// What each rank measures in a sampled step. tracer-agent/python/ reads the fields by these names.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Measurements {
    /// Some of [`STATISTICS`], in the order of the columns.
    pub ops: Vec<String>,
    /// An element below this counts as zero.
    pub eps: f64,
    /// Modules or parameters, each with everything below it. An empty list means all.
    pub targets: Vec<String>,
    /// For some of the targets: the index of the one tensor to measure as `input`, `output`, `input_grad` or
    /// `output_grad`. What is not named there is left out, and so are the modules below that target.
    pub choices: BTreeMap<String, BTreeMap<String, usize>>,
    /// The activations of all modules are measured, whatever the targets are.
    pub every_module: bool,
    /// Names are shortened as by msprobe's `squash_name`.
    pub squash: bool,
    pub weights: bool,
    pub grads: bool,
    /// Unreduced gradients are measured after each micro-batch, and not only after the last.
    pub micro_batches: bool,
    /// A reduced gradient that an earlier rank has too is left out.
    pub skip_duplicates: bool,
    /// Activations.
    pub forward: bool,
    /// The gradients of activations.
    pub backward: bool,
    /// Adam's two moments.
    pub moments: bool,
    /// The histograms of Adam's update and ratio.
    pub updates: bool,
    /// How well the gradient agrees with the first moment.
    pub direction: bool,
    /// The wanted kinds of row: a collective's input, its output, or both.
    pub collectives: Vec<&'static str>,
    /// If there are any, only collectives with one of these texts in their stack are measured.
    pub collective_lines: Vec<String>,
    /// The stack, the tensors and the group of each place that starts a collective.
    pub collective_sites: bool,
    /// The modules whose first two inputs are queries and keys.
    pub attention: Vec<String>,
    /// One of [`ATTENTION_ORDERS`].
    pub attention_order: String,
    /// The modules whose weight matrix is measured. An empty list means every module that has one.
    pub linear: Option<Vec<String>>,
    /// The shapes of each module's inputs and outputs.
    pub structure: bool,
    /// The Python stack of each module's first call.
    pub stacks: bool,
    /// The inputs of the first module that makes a NaN or an infinity are saved.
    pub save_inputs: bool,
}

impl Default for Measurements {
    fn default() -> Self {
        Self {
            ops: vec![NORM.into()],
            eps: 1e-8,
            targets: Vec::new(),
            choices: BTreeMap::new(),
            every_module: false,
            squash: false,
            weights: false,
            grads: false,
            micro_batches: false,
            skip_duplicates: false,
            forward: false,
            backward: false,
            moments: false,
            updates: false,
            direction: false,
            collectives: Vec::new(),
            collective_lines: Vec::new(),
            collective_sites: false,
            attention: Vec::new(),
            attention_order: ATTENTION_ORDERS[0].into(),
            linear: None,
            structure: false,
            stacks: false,
            save_inputs: false,
        }
    }
}

impl Measurements {
    /// The kinds of row that must come if the measurements work.
    pub fn expected_kinds(&self) -> Vec<&'static str> {
        let switches = [
            (row_kind::WEIGHT_BEFORE_UPDATE, self.weights),
            (row_kind::UNREDUCED_GRADIENT, self.grads),
            (row_kind::REDUCED_GRADIENT, self.grads),
            (row_kind::ACTIVATION, self.forward),
            (row_kind::ACTIVATION_GRADIENT, self.backward),
            (row_kind::FIRST_MOMENT, self.moments),
            (row_kind::UPDATE, self.updates),
            (row_kind::DIRECTION, self.direction),
            (row_kind::ATTENTION, !self.attention.is_empty()),
            (row_kind::LINEAR, self.linear.is_some()),
        ];
        let kinds = switches
            .into_iter()
            .filter_map(|(kind, is_on)| is_on.then_some(kind));
        kinds.chain(self.collectives.first().copied()).collect()
    }

    /// Leaves out what only training has, and measures the activations in place of the gradients.
    ///
    /// Returns a notice if that changes what the user has asked for.
    pub(super) fn drop_training(&mut self) -> Option<Notice> {
        let wanted_optimizer = self.moments || self.updates || self.direction;
        let text = match (self.grads, wanted_optimizer) {
            (_, true) => Some("these steps have no optimizer, and no gradients"),
            (true, false) => Some("these steps have no gradients, so the activations are measured"),
            (false, false) => None,
        };
        self.forward |= self.grads;
        self.grads = false;
        self.micro_batches = false;
        self.backward = false;
        self.moments = false;
        self.updates = false;
        self.direction = false;
        Some(Notice {
            incomplete: wanted_optimizer,
            ..Notice::note(NoticeKind::NoTensors, text?)
        })
    }

    /// Whether nothing at all is asked for.
    pub fn is_empty(&self) -> bool {
        self.expected_kinds().is_empty() && !self.structure && !self.stacks && !self.collective_sites
    }
}

/// Removes from a name what DDP, FSDP and the like add to it, as the job's Python does. A prefix such as `0:` stays.
pub fn without_wrappers(name: &str) -> String {
    let path_start = name.find(':').map_or(0, |colon| colon + 1);
    let (stage_prefix, path) = name.split_at(path_start);
    let components: Vec<&str> = path
        .split('.')
        .skip_while(|component| *component == DDP_WRAPPER_NAME)
        .filter(|component| !component.is_empty() && !WRAPPER_NAMES.contains(component))
        .collect();
    format!("{stage_prefix}{}", components.join("."))
}
