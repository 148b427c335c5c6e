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
    /// An inference engine's loop opens the [ranges](Self::engine_ranges) that have this tag. Each capture has its own
    /// tag, because several can be in one job.
    Engine(String),
}

impl StepRule {
    /// The name of the range that torch opens for the optimizer's update.
    pub const OPTIMIZER_RANGE: &str = "Optimizer.step";
    /// The name that stands for the start of each backward pass in [`Self::Range`].
    pub const BACKWARD: &str = "backward";
    /// The ranges that our code in the job's Python opens: at the end of a step, and at the end of a skipped step.
    pub const STEP_END_RANGES: [&str; 2] = ["end of step", "end of skipped step"];
    /// How the names of all [`Self::engine_ranges`] begin. Such ranges are only signals, and are in no trace.
    pub const ENGINE_RANGE_PREFIX: &str = "npu-trace ";

    /// The ranges that mark the start of an engine's step after a wait for work, and the end of any step.
    pub fn engine_ranges(tag: &str) -> [String; 2] {
        ["start", "end"].map(|edge| format!("{}{tag} {edge}", Self::ENGINE_RANGE_PREFIX))
    }
}
