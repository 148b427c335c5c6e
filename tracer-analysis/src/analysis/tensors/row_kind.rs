//! The kinds of row that `tensors` has, and their columns. Files and JSON hold these names, and most of them are msprobe's.

/// The statistic that is always computed, because it shows every NaN and infinity.
pub const NORM: &str = "norm";
/// The mean of a tensor's elements.
pub const MEAN: &str = "mean";
/// The columns of a histogram are this prefix and a number.
pub const BIN_PREFIX: &str = "bin_";

/// A module's input or output.
pub const ACTIVATION: &str = "actv";
/// The gradient of a module's input or output.
pub const ACTIVATION_GRADIENT: &str = "actv_grad";
/// A rank's own gradient of a parameter.
pub const UNREDUCED_GRADIENT: &str = "grad_unreduced";
/// A parameter's gradient after the reduction over the ranks.
pub const REDUCED_GRADIENT: &str = "grad_reduced";
/// A weight before the update.
pub const WEIGHT_BEFORE_UPDATE: &str = "param_origin";
/// A weight after the update.
pub const WEIGHT_AFTER_UPDATE: &str = "param_updated";
/// Adam's first moment.
pub const FIRST_MOMENT: &str = "exp_avg";
/// A histogram of Adam's update.
pub const UPDATE: &str = "update";
/// A histogram of the same without Adam's epsilon.
pub const RATIO: &str = "ratio";
/// The share of elements in which the gradient and the first moment have the same sign.
pub const DIRECTION: &str = "mg_direction";
/// The entropy and the largest weight of an attention.
pub const ATTENTION: &str = "attention_hook";
/// The stable rank and the largest singular value of a weight matrix.
pub const LINEAR: &str = "linear_hook";
/// What goes into a collective.
pub const COLLECTIVE_INPUT: &str = "cc_pre";
/// What comes out of a collective.
pub const COLLECTIVE_OUTPUT: &str = "cc_post";
/// A gradient that one of a module's own operators made.
pub const BACKWARD_CHECK: &str = "backward";
/// The tensor from which a backward pass starts.
pub const LOSS_CHECK: &str = "loss";

/// Whether such a row is sent only when it is not finite, to show where that began. It is in no table.
pub fn is_check(kind: &str) -> bool {
    matches!(kind, BACKWARD_CHECK | LOSS_CHECK)
}

/// Whether the row is of a collective's input or output.
pub fn is_collective(kind: &str) -> bool {
    matches!(kind, COLLECTIVE_INPUT | COLLECTIVE_OUTPUT)
}

/// Whether the row is of a weight.
pub fn is_weight(kind: &str) -> bool {
    matches!(kind, WEIGHT_BEFORE_UPDATE | WEIGHT_AFTER_UPDATE)
}

/// Whether the row's name is that of a module, followed by `.input` or `.output`.
pub fn is_of_module(kind: &str) -> bool {
    matches!(kind, ACTIVATION | ACTIVATION_GRADIENT)
}
