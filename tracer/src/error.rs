//! Errors as users read them.

use std::fmt;

/// A command line that parses but makes no sense.
#[derive(Debug)]
pub struct Usage(pub String);

impl fmt::Display for Usage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

/// Each link of an error's chain is a cause on its first line, and perhaps a remedy on the others.
/// The causes go on one line, and the remedies after it.
pub fn describe(error: &anyhow::Error) -> String {
    let texts: Vec<String> = error.chain().map(ToString::to_string).collect();
    let (causes, remedies): (Vec<&str>, Vec<&str>) =
        texts.iter().map(|text| text.split_once('\n').unwrap_or((text, ""))).unzip();
    let remedies = remedies.into_iter().filter(|remedy| !remedy.is_empty());
    remedies.fold(causes.join(": "), |text, remedy| format!("{text}\n{}", remedy.trim_end()))
}
