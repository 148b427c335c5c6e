//! What is measured. tracer-agent/python/ reads `Measures` by these names.

use serde::Serialize;

pub const OPS: [&str; 6] = ["norm", "min", "max", "mean", "nans", "zeros"];

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Measures {
    pub ops: Vec<String>,
    /// Below this, an element counts as zero.
    pub eps: f64,
    /// Modules or parameters, each with all below it. None is all.
    pub targets: Vec<String>,
    /// Activations are taken whatever the targets.
    pub every_module: bool,
    pub squash: bool,
    pub weights: bool,
    pub grads: bool,
    /// Unreduced gradients after each micro-batch, and not only the last.
    pub micro_batches: bool,
    pub forward: bool,
    pub backward: bool,
    pub moments: bool,
    pub updates: bool,
    pub direction: bool,
    /// Of `cc_pre` and `cc_post`.
    pub collectives: Vec<&'static str>,
    pub collective_lines: Vec<String>,
    pub attention: Vec<String>,
    pub attention_order: String,
    /// An empty list is every module with a matrix for a weight.
    pub linear: Option<Vec<String>>,
    pub structure: bool,
    pub stacks: bool,
    /// Those of the first module that makes a NaN or an infinity.
    pub save_inputs: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub measures: Measures,
    /// Besides the one on NaN and infinity.
    pub rules: Vec<Rule>,
    pub interval: u64,
    /// Sampled steps.
    pub count: Option<u64>,
    /// By the job's count. It may have passed.
    pub not_before: u64,
    /// None is all.
    pub ranks: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    /// msprobe's AnomalyNan: a statistic is larger than this.
    Limit(f64),
    /// Its AnomalyTurbulence: a norm or a mean is above its history by this share.
    Turbulence(f64),
}

impl Default for Measures {
    fn default() -> Self {
        Self {
            ops: vec!["norm".into()],
            eps: 1e-8,
            targets: Vec::new(),
            every_module: false,
            squash: false,
            weights: false,
            grads: false,
            micro_batches: false,
            forward: false,
            backward: false,
            moments: false,
            updates: false,
            direction: false,
            collectives: Vec::new(),
            collective_lines: Vec::new(),
            attention: Vec::new(),
            attention_order: "s,b,h,d".into(),
            linear: None,
            structure: false,
            stacks: false,
            save_inputs: false,
        }
    }
}

impl Measures {
    /// The kinds of row that it should give.
    pub fn kinds(&self) -> Vec<&'static str> {
        let all = [
            ("param_origin", self.weights),
            ("grad_unreduced", self.grads),
            ("grad_reduced", self.grads),
            ("actv", self.forward),
            ("actv_grad", self.backward),
            ("exp_avg", self.moments),
            ("update", self.updates),
            ("mg_direction", self.direction),
            ("attention_hook", !self.attention.is_empty()),
            ("linear_hook", self.linear.is_some()),
        ];
        all.into_iter()
            .filter(|it| it.1)
            .map(|it| it.0)
            .chain(self.collectives.first().copied())
            .collect()
    }
}

/// As the job's own names are made, without what DDP and FSDP put in them.
pub fn bare(name: &str) -> String {
    let (stage, name) = name
        .split_once(':')
        .map_or((String::new(), name), |(stage, name)| (format!("{stage}:"), name));
    let is_wrapper = |part: &&str| {
        [
            "_fsdp_wrapped_module",
            "_checkpoint_wrapped_module",
            "_orig_mod",
            "",
        ]
        .contains(part)
    };
    stage
        + &name
            .split('.')
            .skip_while(|part| *part == "module")
            .filter(|part| !is_wrapper(part))
            .collect::<Vec<_>>()
            .join(".")
}
