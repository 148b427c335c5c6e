//! Finds sequences of operators for which Ascend has one fused operator.
//!
//! The kernels of each stream become a line of words, such as `pow mean add rsqrt mul`, and each fused form is a pattern
//! of those words. A capture with no kernels is searched by its operators on the host.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;
use std::sync::LazyLock;

use borsh::{BorshDeserialize, BorshSerialize};
use regex::{Captures, Regex};
use strum::VariantArray;

use crate::analysis::statistics::CountAndTime;
use crate::model::{Category, Name, NameCache, Slice, StepData, Time, Track, kernels, key};

/// Each word, with the names that it stands for, as [`plain_name`] gives them.
const WORDS: [(&str, &[&str]); 25] = [
    ("add", &["add", "adds", "axpy"]),
    ("addcdiv", &["addcdiv"]),
    ("addcmul", &["addcmul"]),
    ("cat", &["cat", "concat", "concatd", "stack", "pack"]),
    (
        "clamp",
        &["clamp", "clampmax", "clipbyvalue", "minimum", "maximum"],
    ),
    ("div", &["div", "divs", "realdiv", "truedivide"]),
    ("dropout", &["dropout", "nativedropout", "dropoutdomask"]),
    ("gelu", &["gelu", "fastgelu"]),
    ("layernorm", &["layernorm", "nativelayernorm"]),
    ("lerp", &["lerp", "lerps"]),
    ("mask", &["maskedfill", "where", "swhere"]),
    (
        "matmul",
        &[
            "matmul",
            "batchmatmul",
            "mm",
            "bmm",
            "addmm",
            "baddbmm",
            "linear",
            "einsum",
        ],
    ),
    ("mean", &["mean", "reducemean"]),
    ("mul", &["mul", "muls"]),
    ("neg", &["neg"]),
    ("norm", &["norm", "lpnorm", "linalgvectornorm"]),
    ("pow", &["pow", "pows", "square"]),
    ("reciprocal", &["reciprocal"]),
    ("rsqrt", &["rsqrt"]),
    ("sigmoid", &["sigmoid"]),
    ("silu", &["silu", "swish"]),
    ("softmax", &["softmax", "safesoftmax"]),
    ("sqrt", &["sqrt"]),
    ("sub", &["sub", "subs"]),
    ("tanh", &["tanh"]),
];
/// The word for any other operator that computes.
const OTHER: &str = "other";
/// The word for a product of two tensors of the same shape, which scaling by a weight is not.
const GATING: &str = "mul_gate";
/// These only view, move or convert data. They may stand anywhere in a sequence, and fusing removes them too.
const TRANSPARENT: [&str; 33] = [
    "alias",
    "asstrided",
    "broadcastto",
    "cast",
    "chunk",
    "clone",
    "contiguous",
    "copy",
    "detach",
    "dropoutgenmask",
    "dsagenbitmask",
    "empty",
    "expand",
    "flatten",
    "item",
    "liftfresh",
    "memset",
    "permute",
    "reshape",
    "select",
    "slice",
    "split",
    "splitv",
    "squeeze",
    "stridedslice",
    "t",
    "tensormove",
    "to",
    "transdata",
    "transpose",
    "typeas",
    "unsqueeze",
    "view",
];

/// A sequence of operators that has a fused form.
#[derive(
    BorshDeserialize, BorshSerialize, Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, VariantArray,
)]
pub(in crate::analysis) enum FusedForm {
    Attention,
    RmsNorm,
    RotaryEmbedding,
    SwiGlu,
    GeGlu,
    Gelu,
    AddLayerNorm,
    Clipping,
    Adam,
    Sgd,
}

/// The sequences that one rank has run.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Default)]
pub(in crate::analysis) struct Fusions {
    /// How often each occurred, and how long its kernels took, or else its operators on the host.
    pub totals: BTreeMap<FusedForm, CountAndTime>,
    /// The word for each name. A transparent operator has none.
    #[borsh(skip)]
    words: NameCache<Option<&'static str>>,
    /// What each line of the last step had. Most steps run the same as the one before.
    #[borsh(skip)]
    occurrences_by_line: BTreeMap<String, Vec<Occurrence>>,
}

/// A sequence in a line.
#[derive(Clone, Debug)]
struct Occurrence {
    form: FusedForm,
    /// Indices of the line's operators.
    operators: Range<usize>,
}

/// What one stream or thread ran in a step.
#[derive(Default)]
struct Line {
    /// Each word is followed by a space.
    text: String,
    operators: Vec<Operator>,
    /// The time of the transparent operators since the last word.
    transparent_time: Time,
}

struct Operator {
    /// Where its word starts in the line.
    offset: usize,
    is_product: bool,
    time: Time,
    /// The time of the transparent operators just before it.
    time_before: Time,
}

impl FusedForm {
    /// In a pattern, `MUL` is any product of elements.
    fn pattern(self) -> &'static str {
        match self {
            Self::Attention => {
                "matmul (?:MUL|div |add |sub |mask |tanh |clamp )*softmax (?:dropout )?matmul "
            }
            Self::RmsNorm => "(?:pow |MUL)mean (?:add )?(?:rsqrt MUL|sqrt div )(?:(?:add )?MUL)?",
            Self::RotaryEmbedding => "(?:MUL)?neg cat (?:MUL){1,2}add ",
            Self::SwiGlu => "(?:silu |sigmoid MUL)(?:matmul (?:add )?)?(?:mul_gate |mul )",
            // With no shapes, a product after the next layer may as well be that layer's scale.
            Self::GeGlu => "gelu (?:(?:matmul (?:add )?)?mul_gate |mul )",
            Self::Gelu => "(?:MUL)?pow MULadd MULtanh add MUL",
            Self::AddLayerNorm => "add layernorm ",
            Self::Clipping => "(?:norm )+(?:cat norm )+add (?:reciprocal MUL|div )clamp (?:MUL)+",
            Self::Adam => "(?:add |lerp |MUL)*(?:addcmul )+(?:sqrt |div |add |clamp |MUL)+(?:addcdiv )+",
            Self::Sgd => "(?:(?:add )?MULadd add ){8,}",
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Attention => "attention",
            Self::RmsNorm => "RMS norm",
            Self::RotaryEmbedding => "rotary embedding",
            Self::SwiGlu => "SwiGLU",
            Self::GeGlu => "GeGLU",
            Self::Gelu => "GELU",
            Self::AddLayerNorm => "add and layer norm",
            Self::Clipping => "gradient clipping",
            Self::Adam => "Adam",
            Self::Sgd => "SGD",
        }
    }

    /// The operator of `torch_npu` that takes its place.
    pub fn operator(self) -> &'static str {
        match self {
            Self::Attention => "npu_fusion_attention",
            Self::RmsNorm => "npu_rms_norm",
            Self::RotaryEmbedding => "npu_rotary_mul",
            Self::SwiGlu => "npu_swiglu",
            Self::GeGlu => "npu_geglu",
            Self::Gelu => "npu_fast_gelu",
            Self::AddLayerNorm => "npu_add_layer_norm",
            Self::Clipping => "clip_grad_norm_fused_",
            Self::Adam => "optim.NpuFusedAdamW",
            Self::Sgd => "optim.NpuFusedSGD",
        }
    }
}

/// All forms, each as a group. The first alternative uses up the variance of a layer norm, which is no RMS norm.
static FORMS: LazyLock<Regex> = LazyLock::new(|| {
    let groups: Vec<String> = FusedForm::VARIANTS
        .iter()
        .map(|form| format!("({})", form.pattern()))
        .collect();
    let pattern =
        format!(r"(?-u:\b)(?:sub pow mean |{})", groups.join("|")).replace("MUL", "(?:mul[a-z_]* )");
    Regex::new(&pattern).expect("the patterns are valid")
});

impl Fusions {
    /// `work` is the step's kernels and collectives, in order of start.
    pub fn add(&mut self, step: &StepData, work: &[&Slice]) {
        let mut lines: BTreeMap<&Track, Line> = BTreeMap::new();
        let mut add = |slice, name: &Name| {
            let word = self.word_for(name, slice);
            lines
                .entry(&slice.track)
                .or_default()
                .push(word, slice.duration());
        };
        if step.device.is_none() {
            for operator in outermost_operators(step) {
                add(operator, &operator.name);
            }
        }
        for &kernel in work.iter().filter(|slice| slice.is_computing()) {
            add(kernel, kernel.text(key::OP_TYPE).unwrap_or(&kernel.name));
        }
        let mut earlier = mem::take(&mut self.occurrences_by_line);
        for line in lines.into_values() {
            let occurrences = earlier.remove(&line.text).unwrap_or_else(|| line.search());
            for occurrence in &occurrences {
                self.totals
                    .entry(occurrence.form)
                    .or_default()
                    .add_one(line.time_of(occurrence));
            }
            self.occurrences_by_line.insert(line.text, occurrences);
        }
    }

    fn word_for(&mut self, name: &Name, slice: &Slice) -> Option<&'static str> {
        let word = *self.words.get(name, |name| word_of(name));
        match slice.text(key::INPUT_SHAPES).filter(|_| word == Some("mul")) {
            Some(shapes) if shapes.split_once(';').is_some_and(|(left, right)| left == right) => Some(GATING),
            Some(_) => Some("mul_scale"),
            None => word,
        }
    }
}

impl Line {
    fn search(&self) -> Vec<Occurrence> {
        let index_at = |offset| {
            self.operators
                .partition_point(|operator| operator.offset < offset)
        };
        let occurrence_in = |groups: Captures| {
            let mut forms = FusedForm::VARIANTS.iter().zip(groups.iter().skip(1));
            let (&form, found) = forms.find_map(|(form, group)| Some((form, group?)))?;
            let operators = index_at(found.start())..index_at(found.end());
            Some(Occurrence { form, operators })
        };
        FORMS
            .captures_iter(&self.text)
            .filter_map(occurrence_in)
            .collect()
    }

    /// The time of what the fused operator would replace.
    fn time_of(&self, occurrence: &Occurrence) -> Time {
        let operators = &self.operators[occurrence.operators.clone()];
        // A layer's matrix product stays, except within attention.
        let fused = operators
            .iter()
            .filter(|operator| !operator.is_product || occurrence.form == FusedForm::Attention);
        let between = operators[1..].iter().map(|operator| operator.time_before);
        fused
            .map(|operator| operator.time)
            .chain(between)
            .fold(0, Time::saturating_add)
    }

    fn push(&mut self, word: Option<&'static str>, time: Time) {
        let Some(word) = word else {
            self.transparent_time = self.transparent_time.saturating_add(time);
            return;
        };
        self.operators.push(Operator {
            offset: self.text.len(),
            is_product: word == "matmul",
            time,
            time_before: mem::take(&mut self.transparent_time),
        });
        self.text.extend([word, " "]);
    }
}

/// The operators that no other calls, by thread and in order.
fn outermost_operators(step: &StepData) -> Vec<&Slice> {
    let is_operator = |slice: &&Slice| {
        slice.category == Category::Framework
            && (slice.name.starts_with("aten::") || slice.name.starts_with("npu::"))
    };
    let mut operators: Vec<&Slice> = step.slices.iter().filter(is_operator).collect();
    operators.sort_by_key(|slice| (slice.thread_id(), slice.start, Reverse(slice.end)));
    operators.dedup_by(|later, earlier| later.track == earlier.track && later.start < earlier.end);
    operators
}

fn word_of(name: &str) -> Option<&'static str> {
    // As an operator of torch, `select` is a view. As a kernel, it chooses between two tensors.
    if kernels::type_in(name).starts_with("Select") {
        return Some("mask");
    }
    let name = plain_name(name);
    if TRANSPARENT.contains(&name.as_str()) {
        return None;
    }
    let known = WORDS.iter().find(|(_, names)| names.contains(&name.as_str()));
    Some(known.map_or(OTHER, |(word, _)| word))
}

/// What is common to the spellings of an operator: `aten::_foreach_mul_`, `ForeachMulScalarV2` and `InplaceMul` give `mul`.
fn plain_name(name: &str) -> String {
    let name = name
        .strip_prefix("aten::")
        .unwrap_or_else(|| kernels::type_in(name));
    let name = name.replace('_', "").to_ascii_lowercase();
    let mut rest = name.trim_start_matches("inplace").trim_start_matches("foreach");
    while let Some(shorter) = ["v2", "v3", "v4", "list", "scalar", "tensor"]
        .iter()
        .find_map(|ending| rest.strip_suffix(ending))
    {
        rest = shorter;
    }
    rest.into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::DeviceCoverage;

    /// The forms in a list of kernels that each take 1 ns, with the time of each form. `Mul:8;1` has shapes.
    fn found(kernels: &str) -> Vec<(FusedForm, Time)> {
        let kernel = |(word, start): (&str, Time)| {
            let (name, shapes) = word.split_once(':').unwrap_or((word, ""));
            let stream = Track::Stream { device: 0, id: 1 };
            let mut slice = Slice::new(Category::Kernel, name.into(), stream, start, start + 1);
            if !shapes.is_empty() {
                slice.set(key::INPUT_SHAPES, Name::new(shapes));
            }
            slice
        };
        let step = StepData {
            slices: kernels.split(' ').zip(0..).map(kernel).collect(),
            device: Some(DeviceCoverage::default()),
            ..StepData::default()
        };
        let mut fusions = Fusions::default();
        fusions.add(&step, &Vec::from_iter(&step.slices));
        fusions
            .totals
            .into_iter()
            .map(|(form, total)| (form, total.time))
            .collect()
    }

    #[test]
    fn each_form_is_found_among_the_vendors_kernels() {
        use FusedForm::*;
        let cases = [
            ("Cast Pows ReduceMean Add Rsqrt Mul Cast Mul MatMulV2", RmsNorm, 7),
            ("Mul Slice Slice Neg ConcatD Mul Add", RotaryEmbedding, 7),
            ("MatMulV3 Swish MatMulV3 Mul MatMulV3", SwiGlu, 2),
            ("Gelu MatMulV2 Mul:2,8;2,8", GeGlu, 2),
            (
                "BatchMatMulV2 Muls SelectV2 Cast SoftmaxV2 DropOutDoMask BatchMatMulV2",
                Attention,
                7,
            ),
            ("Mul Pow Mul Add Mul Tanh Add Mul", Gelu, 8),
            ("MatMulV2 Add LayerNormV3", AddLayerNorm, 2),
            (
                "LpNormV2 LpNormV2 Pack LpNormV2 Add Reciprocal Mul ClipByValueV2 Mul Mul",
                Clipping,
                10,
            ),
            (
                "ForeachLerpScalar ForeachMulScalar ForeachAddcmulScalar ForeachSqrt ForeachAddcdivScalarList",
                Adam,
                5,
            ),
            (&["Mul Add Axpy"; 8].join(" "), Sgd, 24),
        ];
        assert_eq!(cases.len(), FusedForm::VARIANTS.len());
        for (kernels, form, time) in cases {
            assert_eq!(found(kernels), [(form, time)], "{kernels}");
        }
    }

    #[test]
    fn what_only_resembles_a_form_is_not_one() {
        for kernels in [
            "ReduceMean Sub Pows ReduceMean Add Sqrt RealDiv Mul Add",
            "Gelu MatMulV2 Mul",
            "Swish MatMulV2 Mul:2,8;8",
            "MatMulV2 SoftmaxV2 TopKV2 MatMulV2",
            "MatMulV2 LogSoftmaxV2 MatMulV2",
            "RmsNorm MatMulV3 SwiGlu Cos Mul RotaryPositionEmbedding FlashAttentionScore ApplyAdamWV2",
        ] {
            assert_eq!(found(kernels), [], "{kernels}");
        }
    }
}
