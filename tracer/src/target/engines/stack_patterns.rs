//! The places in an engine's code that show whether a process has work.

use serde::Deserialize;
use tracer_analysis::model::Frame;

/// One `[engine.NAME.stack]` table.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StackPatterns {
    /// Here a process waits for work.
    pub idle: Vec<CallPattern>,
    /// This loop keeps turning when there is no work, and may issue collectives as it does.
    pub polls: Vec<CallPattern>,
    /// Here a process waits for another one.
    pub waits: Vec<CallPattern>,
    /// Under these functions a process has work, unless another pattern says more.
    pub works: Vec<CallPattern>,
}

/// Functions that call each other directly, such as `worker_busy_loop > shm_broadcast.py:dequeue`.
///
/// With `$` at its end, the last of them must be the innermost frame.
#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct CallPattern {
    /// The innermost comes first.
    calls: Vec<Call>,
    is_innermost: bool,
}

#[derive(Debug)]
struct Call {
    /// The end of the file's path. It may be empty.
    file: String,
    function: String,
}

impl TryFrom<String> for CallPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let without_end = text.trim_end().strip_suffix('$');
        let mut calls = Vec::new();
        for part in without_end.unwrap_or(&text).rsplit('>').map(str::trim) {
            let (file, function) = part.rsplit_once(':').unwrap_or(("", part));
            if function.is_empty()
                || !function
                    .chars()
                    .all(|letter| letter.is_alphanumeric() || letter == '_')
            {
                return Err(format!(
                    "{function:?} is not the name of a function; write it without its class, as in \"loop > queue.py:get\""
                ));
            }
            calls.push(Call {
                file: file.into(),
                function: function.into(),
            });
        }
        Ok(Self {
            calls,
            is_innermost: without_end.is_some(),
        })
    }
}

impl CallPattern {
    /// The depth of the innermost place in a stack that matches. The innermost frame has depth 0.
    pub fn depth_in(&self, stack: &[Frame]) -> Option<usize> {
        let is_match = |frames: &[Frame]| {
            let mut pairs = frames.iter().zip(&self.calls);
            pairs.all(|(frame, call)| {
                frame.bare_function() == call.function && frame.file.ends_with(&call.file)
            })
        };
        let depth = stack.windows(self.calls.len()).position(is_match)?;
        (depth == 0 || !self.is_innermost).then_some(depth)
    }
}
