//! What ends a step.

#[derive(Clone, Debug, Default, PartialEq)]
pub enum StepRule {
    #[default]
    Optimizer,
    /// Each outermost range of this name ends a step. `A` also matches `A#...`, and `A*` whatever starts with `A`.
    Range(String),
    /// Each call of a chosen function ends a step.
    Function,
}

impl StepRule {
    pub const OPTIMIZER_RANGE: &str = "Optimizer.step";
    /// As a range's name, it means the start of each backward pass.
    pub const BACKWARD: &str = "backward";
    /// The ranges with which the job's Python ends a step, and one that it skipped.
    pub const TOLD_RANGES: [&str; 2] = ["end of step", "end of skipped step"];
}
