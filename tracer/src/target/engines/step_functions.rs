//! What the catalogue says of the steps of one engine. tracer-agent/python/engine.py acts on it.

use serde::{Deserialize, Serialize};

/// The `[engine.NAME.step]` table, which names the Python functions of the engine's loop.
///
/// Those that a release of the engine lacks are passed over.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct StepFunctions {
    /// A call of one of these begins a step. It also ends the step, unless the engine has one of `finishes`.
    pub begins: Vec<FunctionName>,
    /// The step ends when one of these returns.
    finishes: Vec<FunctionName>,
    /// A call of one of these is a whole step with a dummy batch.
    dummy: Vec<FunctionName>,
    /// The inputs are prepared when the last of these has returned.
    prepares: Vec<FunctionName>,
    /// Sampling begins with the first call of one of these.
    samples: Vec<FunctionName>,
    /// The engine calls one of these when it has no request.
    waits: Vec<FunctionName>,
    /// How to read the batch from the call that begins a step.
    batch: Option<BatchReader>,
    /// These functions may be called inside `torch.compile`.
    may_be_compiled: bool,
    /// A process with no title runs the engine if a thread is in a file whose path ends with one of these.
    #[serde(skip_serializing)]
    pub loop_files: Vec<String>,
}

/// The readers of tracer-agent/python/batches.py.
#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum BatchReader {
    Vllm,
    Sglang,
    Mindie,
    Transformers,
}

/// `module:function`, or `module:Class.method`, which also stands for the method's overrides in subclasses.
#[derive(Debug, Deserialize, Serialize)]
#[serde(try_from = "String")]
pub struct FunctionName(String);

impl TryFrom<String> for FunctionName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_word = |word: &str| !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || c == '_');
        let is_valid = text
            .split_once(':')
            .is_some_and(|(module, path)| module.split('.').all(is_word) && path.splitn(2, '.').all(is_word));
        if is_valid {
            Ok(Self(text))
        } else {
            Err(format!(
                "write {text:?} as \"module:Class.method\" or \"module:function\""
            ))
        }
    }
}
