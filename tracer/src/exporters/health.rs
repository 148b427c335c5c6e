//! What an exporter has lost, and why.

use serde::{Deserialize, Serialize};
use tracer_analysis::model::Diagnostic;

/// The losses of one exporter. `monitor --status --json` prints this type, so its keys never change.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ExporterHealth {
    /// What the user calls the exporter, such as `--jsonl out.jsonl`.
    pub name: String,
    /// The records and other messages that did not fit in the queue, or could not be written.
    pub lost: u64,
    /// The most recent error. With losses and no error, the exporter is too slow.
    #[serde(with = "as_lines")]
    pub error: Option<Diagnostic>,
}

/// In JSON the error is one string: the cause on the first line, and the advice on the others.
mod as_lines {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};
    use tracer_analysis::model::Diagnostic;

    pub fn serialize<S: Serializer>(error: &Option<Diagnostic>, serializer: S) -> Result<S::Ok, S::Error> {
        let lines = error.as_ref().map(|error| match &error.advice {
            Some(advice) => format!("{}\n{advice}", error.text),
            None => error.text.clone(),
        });
        lines.serialize(serializer)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Option<Diagnostic>, D::Error> {
        let lines = Option::<String>::deserialize(deserializer)?;
        Ok(lines.map(|lines| match lines.split_once('\n') {
            Some((text, advice)) => Diagnostic::new(text).with_advice(advice),
            None => Diagnostic::new(lines),
        }))
    }
}
