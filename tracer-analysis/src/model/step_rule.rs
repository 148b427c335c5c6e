//! What ends a step.

/// The event in the job that ends one step and begins the next.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum StepRule {
    /// The optimizer's update ends a step. A job that has no optimizer needs one of the other rules.
    #[default]
    Optimizer,
    /// Each outermost range of this name ends a step. `A` also matches `A#...`, and `A*` whatever starts with `A`.
    Range(String),
    /// Each call of a chosen function ends a step.
    Function,
}

impl StepRule {
    /// The name of the range that torch opens for the optimizer's update.
    pub const OPTIMIZER_RANGE: &str = "Optimizer.step";
    /// The name that stands for the start of each backward pass in [`Self::Range`].
    pub const BACKWARD: &str = "backward";
    /// The ranges that our code in the job's Python opens: at the end of a step, and at the end of a skipped step.
    pub const STEP_END_RANGES: [&str; 2] = ["end of step", "end of skipped step"];
}
