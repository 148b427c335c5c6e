//! The exit status of a command.

use anyhow::Result;
use tracer_analysis::model::{Diagnostic, Usage};

use super::terminal;

/// How a command went. The number is the exit status.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Complete = 0,
    Failed = 1,
    WrongUsage = 2,
    /// There is a result, but a warning says what it lacks.
    Incomplete = 3,
    /// There is a regression or a finding, and the user asked for this status.
    Finding = 4,
}

impl Status {
    /// The status of a command that has a result.
    pub fn of(is_complete: bool) -> Self {
        if is_complete {
            Self::Complete
        } else {
            Self::Incomplete
        }
    }

    /// A finding that should fail the command matters more than whether the result is complete.
    pub fn or_finding(self, has_failing_finding: bool) -> Self {
        if has_failing_finding { Self::Finding } else { self }
    }
}

/// Does all the work of a command whose result is a fixed text.
pub fn print_result(text: &str) -> Result<Status> {
    terminal::result(text);
    Ok(Status::Complete)
}

/// Shows the error, if there is one, and returns the exit status. A result that could not be printed is an error.
pub fn conclude(result: Result<Status>) -> u8 {
    let result = result.and_then(|status| terminal::check_results().map(|()| status));
    let status = result.unwrap_or_else(|error| {
        terminal::error(&Diagnostic::of(&error));
        if Usage::is_cause_of(&error) {
            Status::WrongUsage
        } else {
            Status::Failed
        }
    });
    status as u8
}
