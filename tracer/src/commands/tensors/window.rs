//! Which steps are sampled, and how they are numbered.

use anyhow::{Result, bail};
use tracer_analysis::model::Diagnostic;

/// Where the user wants the window to start.
#[derive(Clone, Copy)]
pub enum WindowStart {
    /// When this many steps have ended since the attach.
    AfterSteps(u64),
    /// When this many steps have finished by the job's own count.
    AtJobStep(u64),
}

/// What the step numbers that all ranks share are counted from.
#[derive(Clone, Debug, PartialEq)]
pub enum Numbering {
    /// They are the job's own. `owner` says who keeps the count, as in "Megatron's".
    Job { owner: String },
    /// Step 0 is the one in which the last rank was attached.
    Attach,
}

/// The start of the sampled steps. It is known once the ranks' steps are aligned.
#[derive(Clone, Debug)]
pub struct TensorWindow {
    pub first_step: u64,
    pub numbering: Numbering,
}

impl WindowStart {
    /// The window's first step, if the last rank was attached during `attach_step`.
    pub(super) fn first_step(self, attach_step: u64, numbering: &Numbering) -> Result<u64> {
        match (self, numbering) {
            (Self::AfterSteps(steps), _) => Ok(attach_step + steps),
            (Self::AtJobStep(step), Numbering::Job { .. }) if step > attach_step => Ok(step),
            (Self::AtJobStep(step), Numbering::Job { owner }) => {
                let current = attach_step + 1;
                let text = format!("step {step} has passed: the job is at step {current}, by {owner} count");
                bail!(Diagnostic::new(text).with_advice("Choose a later one, or none."))
            }
            (Self::AtJobStep(_), Numbering::Attach) => {
                let advice = "Use --start-step, which counts from now.";
                bail!(Diagnostic::new("the job keeps no count of its steps").with_advice(advice))
            }
        }
    }
}
