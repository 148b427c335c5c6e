//! Sorts kernels into classes that can be compared between devices, whose kernels have different names.

use crate::model::kernels::{self, Purpose};
use crate::model::{Name, name};

/// Each class, with the keywords that show it in a kernel's type. The first class that matches is used.
///
/// A keyword that starts with an underscore matches only at the start of a word.
const CLASSES: [(&str, &[&str]); 7] = [
    ("attention", &["attention", "flash", "fmha", "sdpa"]),
    (
        "layout and type",
        &[
            "transdata",
            "transpose",
            "nchwto",
            "nhwcto",
            "_cast",
            "copy",
            "tensormove",
            "contiguous",
            "concat",
        ],
    ),
    (
        "convolution",
        &[
            "conv2d", "conv3d", "convol", "wgrad", "dgrad", "fprop", "winograd", "scudnn",
        ],
    ),
    ("matrix product", &["matmul", "gemm", "gemv", "nvjet", "cutlass"]),
    ("normalisation", &["norm", "softmax", "bn_"]),
    ("optimizer", &["adam", "foreach", "multi_tensor", "sgd", "lamb_"]),
    ("reduction and pooling", &["reduce", "pool"]),
];

/// The class of a kernel, such as `matrix product`.
pub(super) fn kernel_class(kernel: &str) -> Name {
    if Purpose::of_name(kernel) == Purpose::Fused {
        return name!("fused with communication");
    }
    let op_type = format!("_{}", kernels::type_in(kernel).to_ascii_lowercase());
    CLASSES
        .iter()
        .find(|(_, keywords)| keywords.iter().any(|keyword| op_type.contains(keyword)))
        .map_or("other", |(class, _)| class)
        .into()
}
