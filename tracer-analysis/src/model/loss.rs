//! The loss and the norm of the gradients, as a job prints them.

use serde::{Deserialize, Serialize};

/// The values of one quantity in one console, from one rank.
#[derive(Clone, Debug)]
pub struct LossSeries {
    /// The console's path.
    pub file: String,
    /// The rank, if the lines state it.
    pub rank: Option<u32>,
    /// Which quantity it is.
    pub quantity: LossQuantity,
    /// The values since the job last started, with the oldest first.
    pub values: Vec<LossValue>,
}

/// What a series measures.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize, strum::Display)]
pub enum LossQuantity {
    /// The loss of training.
    #[strum(serialize = "loss")]
    Loss,
    /// The loss of a policy, which swings around zero.
    #[strum(serialize = "policy's loss")]
    PolicyLoss,
    /// The norm of the gradients.
    #[strum(serialize = "norm of the gradients")]
    GradientNorm,
}

/// One printed value.
#[derive(Clone, Copy, Debug)]
pub struct LossValue {
    /// The step that its line states.
    pub step: Option<u64>,
    /// It may be NaN or infinite.
    pub value: f64,
}

/// What a series shows. This is all that leaves a host, so no text of the job's does.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct LossState {
    /// The console's path.
    pub file: String,
    /// The rank that printed it, if that is known.
    pub rank: Option<u32>,
    /// Which quantity it is.
    pub quantity: LossQuantity,
    /// The step of the newest value.
    pub last_step: Option<u64>,
    /// What is wrong with it now.
    pub trouble: Option<LossTrouble>,
}

/// A way in which training diverges.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct LossTrouble {
    /// The first step with a bad value, if a good value comes before it.
    pub first_step: Option<u64>,
    /// The last good value, or for a spike the usual one.
    pub before: Option<f64>,
    /// The newest value of a spike. It is `None` if the values are NaN or infinite.
    pub spike: Option<f64>,
}
