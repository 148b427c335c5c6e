//! What went wrong and what to do about it, as users read it.

use serde::{Deserialize, Serialize};

/// A cause, and perhaps advice. Errors, notices, checks and a worker's replies all hold one.
///
/// It displays as its text alone. Use [`Diagnostic::of`] on an error, and not `to_string`, to keep the advice.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize, thiserror::Error)]
#[error("{text}")]
#[serde(default)]
pub struct Diagnostic {
    /// What happened, as one line with no full stop.
    pub text: String,
    /// What the user can do, in whole sentences.
    pub advice: Option<String>,
}

/// A command line that parses but makes no sense. It gives exit status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub Diagnostic);

/// The job that the user has named does not run. It may have died.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotRunning(pub Diagnostic);

/// A diagnostic on top of the error that caused it.
#[derive(Debug, thiserror::Error)]
#[error("{diagnostic}")]
struct Explained {
    diagnostic: Diagnostic,
    #[source]
    cause: anyhow::Error,
}

/// Like anyhow's `Context`, for a context that has advice. `context` would drop the advice.
pub trait Diagnose<T> {
    /// Puts a diagnostic on top of the error, if there is one.
    fn diagnose(self, diagnostic: impl FnOnce() -> Diagnostic) -> anyhow::Result<T>;
}

impl Diagnostic {
    /// A cause with no advice.
    pub fn new(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            advice: None,
        }
    }

    /// The failure to create or fill a file in `TMPDIR`.
    pub(crate) fn no_temporary_file() -> Self {
        Self::new("cannot write a temporary file").with_advice("Set TMPDIR to a directory with room.")
    }

    /// Adds advice, on a line after any that it already has.
    pub fn with_advice(self, advice: impl Into<String>) -> Self {
        let advice = advice.into();
        let advice = match self.advice {
            earlier if advice.is_empty() => earlier,
            Some(earlier) => Some(format!("{earlier}\n{advice}")),
            None => Some(advice),
        };
        Self { advice, ..self }
    }

    /// Puts `prefix` and a colon before the text.
    pub fn prefixed(self, prefix: impl std::fmt::Display) -> Self {
        Self {
            text: format!("{prefix}: {}", self.text),
            ..self
        }
    }

    /// Puts another diagnostic after it, as its cause.
    pub fn because_of(self, cause: Self) -> Self {
        let joined = Self {
            text: format!("{}: {}", self.text, cause.text),
            ..self
        };
        joined.with_advice(cause.advice.unwrap_or_default())
    }

    /// Makes it an error whose cause is another error.
    pub fn caused_by(self, cause: impl Into<anyhow::Error>) -> anyhow::Error {
        Explained {
            diagnostic: self,
            cause: cause.into(),
        }
        .into()
    }

    /// The causes of an error's chain on one line, and the advice of each after them.
    pub fn of(error: &anyhow::Error) -> Self {
        let causes: Vec<String> = error.chain().map(ToString::to_string).collect();
        let advice = error
            .chain()
            .filter_map(|link| Self::held_by(link)?.advice.as_deref());
        advice.fold(Self::new(causes.join(": ")), Self::with_advice)
    }

    fn held_by<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a Self> {
        let in_usage = || error.downcast_ref::<Usage>().map(|usage| &usage.0);
        let in_explained = || {
            error
                .downcast_ref::<Explained>()
                .map(|explained| &explained.diagnostic)
        };
        error
            .downcast_ref::<Self>()
            .or_else(in_usage)
            .or_else(|| error.downcast_ref::<NotRunning>().map(|absence| &absence.0))
            .or_else(in_explained)
    }
}

impl From<String> for Diagnostic {
    fn from(text: String) -> Self {
        Self::new(text)
    }
}

impl From<&str> for Diagnostic {
    fn from(text: &str) -> Self {
        Self::new(text)
    }
}

impl Usage {
    /// Wrong usage always has advice.
    pub fn new(text: impl Into<String>, advice: impl Into<String>) -> Self {
        Self(Diagnostic::new(text).with_advice(advice))
    }

    /// Whether an error, or any of its causes, is wrong usage.
    pub fn is_cause_of(error: &anyhow::Error) -> bool {
        error.chain().any(|link| link.is::<Self>())
    }
}

impl<T, E: Into<anyhow::Error>> Diagnose<T> for Result<T, E> {
    fn diagnose(self, diagnostic: impl FnOnce() -> Diagnostic) -> anyhow::Result<T> {
        self.map_err(|cause| diagnostic().caused_by(cause))
    }
}

impl<T> Diagnose<T> for Option<T> {
    fn diagnose(self, diagnostic: impl FnOnce() -> Diagnostic) -> anyhow::Result<T> {
        self.ok_or_else(|| diagnostic().into())
    }
}

#[cfg(test)]
mod tests {
    use anyhow::Context;

    use super::*;

    #[test]
    fn every_link_of_a_chain_keeps_its_cause_and_its_advice() {
        let inner: anyhow::Result<()> = Err(Usage::new("no such host", "Check the name.").into());
        let error = inner
            .context("cannot connect")
            .diagnose(|| Diagnostic::new("lost node7").with_advice("The job is not affected."))
            .context("the capture failed")
            .unwrap_err();

        let diagnostic = Diagnostic::of(&error);
        assert_eq!(
            diagnostic.text,
            "the capture failed: lost node7: cannot connect: no such host"
        );
        assert_eq!(
            diagnostic.advice.as_deref(),
            Some("The job is not affected.\nCheck the name.")
        );
        assert!(Usage::is_cause_of(&error));
    }
}
