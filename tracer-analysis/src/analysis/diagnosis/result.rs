//! The answer.

use serde::Serialize;

use crate::analysis::microseconds::microseconds;
use crate::model::Time;
use crate::model::language::{Bilingual, phrase};

/// What is the matter with a job.
#[derive(Clone, Debug, Serialize)]
pub struct Diagnosis {
    /// The job's state.
    pub state: State,
    /// The explanation, in whole sentences.
    pub text: String,
    /// The ranks that are to blame.
    pub culprits: Vec<u32>,
    /// The ranks that may be to blame.
    pub suspects: Vec<u32>,
    /// The cause in snake case, as the analysis that found it calls it.
    pub cause: Option<String>,
    /// The line of code, the line of a log, or the layer.
    pub location: Option<String>,
    /// What fixing it saves in each step.
    #[serde(rename = "cost_us", serialize_with = "microseconds")]
    pub cost: Option<Time>,
    /// That as a share of the step.
    pub share: Option<f64>,
    /// What to change, in whole sentences.
    pub advice: Option<String>,
    /// What to run next.
    #[serde(skip)]
    pub next: NextStep,
}

/// The states of a job. JSON holds their names in snake case, so a variant is never renamed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display, strum::EnumIter)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum State {
    /// It makes steps, and nothing was found that holds it up.
    Healthy,
    /// It waits for work.
    Idle,
    /// It makes steps, and something holds it up.
    Slow,
    /// It will not go on by itself.
    Hung,
    /// It makes steps, but its loss or its memory runs away.
    Diverging,
    /// It has failed.
    Dead,
    /// What was seen does not decide it.
    Undecided,
}

/// What helps most after a diagnosis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NextStep {
    /// Keep watching the job.
    Monitor,
    /// Record the steps of the next requests.
    AwaitRequests,
    /// Look at the trace.
    OpenTrace,
    /// Record whole steps, however long they take.
    Capture,
    /// Look again, and for longer.
    WaitLonger,
    /// Read the stacks of all threads.
    ReadStacks,
    /// Read the logs.
    ReadLogs,
    /// Find the layer that makes the first NaN.
    FindLayer,
    /// Follow the tensors of many steps.
    FollowTensors,
    /// Find the lines that keep tensors.
    ProfileMemory,
}

impl State {
    /// Whether something is known to be wrong.
    pub fn is_problem(self) -> bool {
        matches!(self, Self::Slow | Self::Hung | Self::Diverging | Self::Dead)
    }
}

impl Diagnosis {
    /// The answer that there is none, with a fixed text that says why.
    pub fn undecided(text: &str, next: NextStep) -> Bilingual<Self> {
        Bilingual::of(|| Self::new(State::Undecided, phrase(text), next))
    }

    /// A diagnosis that names no rank, cause or line.
    pub fn new(state: State, text: impl Into<String>, next: NextStep) -> Self {
        Self {
            state,
            text: text.into(),
            culprits: Vec::new(),
            suspects: Vec::new(),
            cause: None,
            location: None,
            cost: None,
            share: None,
            advice: None,
            next,
        }
    }
}

/// The name that a variant has in JSON.
pub(super) fn json_name(variant: impl Serialize) -> Option<String> {
    Some(serde_json::to_value(variant).ok()?.as_str()?.into())
}
